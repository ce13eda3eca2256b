"""Adds up a graph's costs into an `Analysis`. A file does not say which constants are learned, so their use decides."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from greenprof.errors import describe
from greenprof.flops.graph import Graph, Node, Slot, Stored, Tensor, UnresolvedError
from greenprof.flops.operators import RULES
from greenprof.results.graph_analysis import Analysis, AnalysisRecords, NodeRow, OperatorTotal, UnknownNode


def analysis_of(graph: Graph, name: str) -> Analysis:
    """Counts every node of a graph, and adds them up. A weight counts at the first node that uses it."""
    learned = _learned_constants(graph)
    params, param_bytes = Counter[Node | None](), Counter[Node | None]()
    for stored, user in learned.items():
        params[user] += 0 if stored.same_as in learned else stored.elements
        param_bytes[user] += stored.bytes
    levels = _live_activation_bytes(graph)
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
    """Adds up the MACs and FLOPs that are known, for choosing the costlier branch."""
    costs = [_costs_of(node) for node in nodes]
    return sum(one.macs or 0 for one in costs), sum(one.flops or 0 for one in costs)


@dataclasses.dataclass
class _Costs:
    """The costs of all calls of one node. Whatever could not be worked out stays None, and `problem` says why."""

    macs: int | None = None
    flops: int | None = None
    output_bytes: int | None = None
    moved_bytes: int | None = None
    problem: str | None = None
    hides_macs: bool = True  # if there is a problem


def _costs_of(node: Node) -> _Costs:
    if (rule := RULES.get(node.key)) is None:
        return _Costs(problem="greenprof has no cost rule for this operator.")
    costs = _Costs(problem=node.problem)
    try:
        costs.macs = int(rule.macs(node)) * node.calls if rule.macs else 0
        costs.hides_macs = bool(node.problem) if rule.macs else node.key == "controlflow"
        costs.flops = 2 * costs.macs + (int(rule.others(node)) * node.calls if rule.others else 0)
        costs.output_bytes = sum(tensor.bytes for tensor in node.outputs)
        costs.moved_bytes = rule.moved_bytes(node) * node.calls
    except UnresolvedError:
        is_inherited = not all(tensor.is_resolved for tensor in node.inputs.values())
        cause = "An input's shape is unknown." if is_inherited else "Its output's shape depends on data."
        costs.problem = node.problem or cause
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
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


def _live_activation_bytes(graph: Graph) -> list[int | None]:
    """Gives the bytes alive while each node runs, or None for a node that never runs.

    A tensor lives from the node that makes it to the last that reads it. One of unknown shape adds nothing.
    """
    first_use: dict[Tensor, int] = {}
    last_use: dict[Tensor, int] = {}

    def touch(tensors: list[Tensor], position: int) -> None:
        for tensor in tensors:
            for owner in tensor.owners():
                first_use.setdefault(owner, position)
                last_use[owner] = position

    touch(list(graph.inputs.values()), 0)
    for position, node in enumerate(graph.nodes):
        if node.calls:
            touch([*node.inputs.values(), *node.outputs], position)
    touch(graph.outputs, max(0, len(graph.nodes) - 1))

    changes = [0] * (len(graph.nodes) + 2)
    for tensor, first in first_use.items():
        if tensor.is_resolved:
            changes[first] += tensor.bytes
            changes[last_use[tensor] + 1] -= tensor.bytes
    levels = itertools.accumulate(changes)
    return [level if node.calls else None for node, level in zip(graph.nodes, levels, strict=False)]


def add_or_fold(graph: Graph, node: Node) -> None:
    """Adds a node to the graph, unless it only rearranges constants: a runtime does that once, on loading."""
    rule = RULES.get(node.key)
    if rule and rule.reads == "view" and node.inputs and node.outputs:
        node.output.base = node.operand()
    is_constant = node.inputs and all(tensor.stored is not None for tensor in node.inputs.values())
    if not rule or rule.macs or not is_constant or not all(tensor.is_resolved for tensor in node.outputs):
        graph.nodes.append(node)
        return
    sources: list[Stored] = []
    for slot, tensor in node.inputs.items():
        for stored in tensor.stored or ():
            if isinstance(rule.weights, tuple):
                if slot in rule.weights:
                    stored.is_index = False
                    sources.append(stored)
            elif tensor is node.operand() or (stored.elements > 1 and not stored.is_index):
                sources.append(stored)
    for output in node.outputs:
        output.stored = tuple(dict.fromkeys(sources))


def _learned_constants(graph: Graph) -> dict[Stored, Node | None]:
    """Finds each learned constant, and the first node that uses it."""
    neighbours = _Neighbours(graph.nodes)
    found: dict[Stored, Node | None] = {}
    for node in sorted(graph.nodes, key=lambda node: not node.calls):
        rule = RULES.get(node.key)
        for slot, tensor in node.inputs.items():
            for stored in tensor.stored or ():
                if stored in found or not neighbours.is_learned(node, slot, stored):
                    continue
                found[stored] = node
                if rule and rule.unpacked and not node.problem:
                    stored.elements = rule.unpacked(node, slot, tensor)
    return found | {stored: None for stored in graph.constants if stored.is_learned and stored not in found}


class _Neighbours:
    """Tells from the nodes around a constant whether it is learned."""

    def __init__(self, nodes: list[Node]) -> None:
        self._makers = {output: node for node in nodes for output in node.outputs}
        self._users: dict[Tensor, list[Node]] = defaultdict(list)
        for node in nodes:
            for tensor in node.inputs.values():
                self._users[tensor].append(node)

    def is_learned(self, node: Node, slot: Slot, stored: Stored) -> bool:
        if stored.is_learned is not None:
            return stored.is_learned
        weights = RULES[node.key].weights if node.key in RULES else "maybe"
        if weights != "maybe":
            return slot in (weights or ())
        tensor = node.inputs[slot]
        if stored.is_index or self._is_rescaling(node) or self._is_attention_mask(node, tensor):
            return False
        if stored.elements > 1:
            return True
        return node.key == "add" and tensor.shape == (1,) and self._follows_one_unit(node)

    def _makers_of(self, node: Node) -> list[Node]:
        return [self._makers[tensor] for tensor in node.inputs.values() if tensor in self._makers]

    def _follows_one_unit(self, node: Node) -> bool:
        """Tells whether a node adds to a layer with one output, whose bias is a single number and still learned."""
        is_narrow = (node.output.shape or ())[-1:] == (1,)
        return is_narrow and any(maker.key == "matmul" for maker in self._makers_of(node))

    def _is_rescaling(self, node: Node) -> bool:
        """Tells whether a node is the plain Mul by which dynamic quantisation applies its per-channel scales."""
        return node.key == "mul" and any(
            maker.key == "dynamicquantizelinear"
            or (maker.key == "cast" and any("integer" in earlier.key for earlier in self._makers_of(maker)))
            for maker in self._makers_of(node)
        )

    def _is_attention_mask(self, node: Node, tensor: Tensor) -> bool:
        """Tells whether a constant is added just before a softmax, and is not shaped like a bias."""
        shape = tensor.shape or ()
        is_like_bias = len(shape) < 2 or shape[-1] == 1 or (shape[-2] == 1 and len(shape) < 4)
        if node.key != "add" or is_like_bias:
            return False
        users = self._users[node.output]
        after_casts = [later for user in users if user.key == "cast" for later in self._users[user.output]]
        return any(user.key == "softmax" for user in users + after_casts)
