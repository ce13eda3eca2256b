"""Adds up a graph's costs into an `Analysis`."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence

from greenprof.errors import describe
from greenprof.flops import operators
from greenprof.flops.graph import Graph, Node, UnresolvedError
from greenprof.results.graph_analysis import Analysis, AnalysisRecords, NodeRow, OperatorTotal, UnknownNode
from greenprof.static import liveness, weights

_MALFORMED = (ArithmeticError, LookupError, TypeError, ValueError)


@dataclasses.dataclass
class _Costs:
    """Of all calls of one node. Whatever could not be worked out stays None, and `problem` says why."""

    macs: int | None = None
    flops: int | None = None
    output_bytes: int | None = None
    moved_bytes: int | None = None
    problem: str | None = None
    hides_macs: bool = True  # if there is a problem


def account(graph: Graph, name: str) -> Analysis:
    learned = weights.first_uses(graph)
    params, param_bytes = Counter[Node | None](), Counter[Node | None]()
    for stored, user in learned.items():
        params[user] += 0 if stored.same_as in learned else stored.elements
        param_bytes[user] += stored.bytes
    levels = liveness.live_activation_bytes(graph)
    rows, unknown = [], []
    for node, level in zip(graph.nodes, levels, strict=True):
        costs = _costs_of(node)
        rows.append(_row(node, costs, params[node], param_bytes[node], level))
        if costs.problem and not node.is_unreachable:
            unknown.append(
                UnknownNode(layer=node.name, op=node.op, reason=costs.problem, has_products=costs.hides_macs)
            )
    input_bytes = sum(tensor.bytes for tensor in graph.inputs.values() if tensor.is_resolved)
    return Analysis(
        name=name,
        model_format=graph.model_format,
        # A lower bound of nothing says nothing.
        macs=_known_sum(row.macs for row in rows) or (None if any(one.has_products for one in unknown) else 0),
        flops=_known_sum(row.flops for row in rows) or (None if unknown else 0),
        params=params.total(),
        param_bytes=param_bytes.total(),
        constant_bytes=sum(stored.bytes for stored in graph.constants if stored not in learned),
        peak_activation_bytes=max([input_bytes, *filter(None, levels)]),
        moved_bytes=_known_sum(row.moved_bytes for row in rows) or 0,
        complete=not unknown,
        input_shapes={name: tensor.shape for name, tensor in graph.inputs.items()},
        open_dims=graph.open_dims,
        records=AnalysisRecords(layers=rows, by_op=_by_operator(rows), unknown=unknown, note_details=graph.notes),
    )


def work_of(nodes: list[Node]) -> tuple[int, int]:
    """The MACs and FLOPs that are known, for choosing the costlier branch."""
    costs = [_costs_of(node) for node in nodes]
    return sum(one.macs or 0 for one in costs), sum(one.flops or 0 for one in costs)


def _costs_of(node: Node) -> _Costs:
    if (rule := operators.RULES.get(node.key)) is None:
        return _Costs(problem="greenprof has no cost rule for this operator.")
    is_without_products = rule.macs is None and node.key != "controlflow"
    costs = _Costs(macs=0 if is_without_products else None, problem=node.problem, hides_macs=not is_without_products)
    try:
        if rule.macs:
            costs.macs, costs.hides_macs = int(rule.macs(node)) * node.calls, bool(node.problem)
        macs, flops = operators.cost_of(node, rule)
        costs.macs, costs.flops = macs * node.calls, flops * node.calls
        costs.output_bytes = sum(tensor.bytes for tensor in node.outputs)
        costs.moved_bytes = operators.moved_bytes(node, rule) * node.calls
    except UnresolvedError:
        is_inherited = not all(tensor.is_resolved for tensor in node.inputs.values())
        cause = "An input's shape is unknown." if is_inherited else "Its output's shape depends on data."
        costs.problem = node.problem or cause
    except _MALFORMED as error:
        costs.problem = node.problem or f"Its operands do not fit the operator ({describe(error)})."
    return costs


def _row(node: Node, costs: _Costs, params: int, param_bytes: int, live_bytes: int | None) -> NodeRow:
    return NodeRow(
        layer=node.name,
        op=node.op,
        calls=node.calls,
        macs=costs.macs,
        flops=costs.flops,
        params=params,
        param_bytes=param_bytes,
        moved_bytes=costs.moved_bytes,
        flops_per_byte=_intensity(costs.flops, costs.moved_bytes),
        input_shapes=[tensor.shape for tensor in node.inputs.values()],
        output_shape=node.output.shape if node.outputs else None,
        output_bytes=costs.output_bytes,
        live_bytes=live_bytes,
    )


def _by_operator(rows: Sequence[NodeRow]) -> list[OperatorTotal]:
    groups: dict[str, list[NodeRow]] = {}
    for row in rows:
        groups.setdefault(row.op, []).append(row)
    totals = []
    for op, members in groups.items():
        flops = _known_sum(row.flops for row in members)
        moved_bytes = _known_sum(row.moved_bytes for row in members)
        totals.append(
            OperatorTotal(
                op=op,
                layer_count=len(members),
                macs=_known_sum(row.macs for row in members),
                flops=flops,
                params=sum(row.params for row in members),
                param_bytes=sum(row.param_bytes for row in members),
                moved_bytes=moved_bytes,
                flops_per_byte=_intensity(flops, moved_bytes),
            )
        )
    return sorted(totals, key=lambda total: -(total.flops or 0))


def _known_sum(values: Iterable[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _intensity(flops: int | None, moved_bytes: int | None) -> float | None:
    return flops / moved_bytes if flops is not None and moved_bytes else None
