"""A graph's costs, as the data of an `Analysis`."""

from typing import Any

from greenprof.costs import operators as costs
from greenprof.costs.graph import Graph, Node, UnresolvedError
from greenprof.errors import describe
from greenprof.results.schema import Row
from greenprof.static import liveness, weights

_SUMMED = ("macs", "flops", "params", "param_bytes", "moved_bytes")
_MALFORMED = (ArithmeticError, LookupError, TypeError, ValueError)


def account(graph: Graph) -> dict[str, Any]:
    learned = weights.first_uses(graph)
    rows = {node: _row(node) for node in graph.nodes}
    params = param_bytes = 0
    for stored, node in learned.items():
        elements = 0 if stored.same_as in learned else stored.elements
        params, param_bytes = params + elements, param_bytes + stored.bytes
        if node:
            rows[node]["params"] += elements
            rows[node]["param_bytes"] += stored.bytes
    levels = liveness.live_bytes(graph)
    layers = [row | {"live_bytes": level} for row, level in zip(rows.values(), levels, strict=True)]
    unknown = [row for node, row in rows.items() if row["reason"] and not node.is_unreachable]
    input_bytes = sum(tensor.bytes for tensor in graph.inputs.values() if tensor.is_resolved)
    return {
        "model_format": graph.model_format,
        "macs": _total(layers, "macs"),
        "flops": _total(layers, "flops"),
        "params": params,
        "param_bytes": param_bytes,
        "constant_bytes": sum(stored.bytes for stored in graph.constants if stored not in learned),
        "peak_activation_bytes": max([input_bytes, *filter(None, levels)]),
        "moved_bytes": _total(layers, "moved_bytes"),
        "complete": not unknown,
        "input_shapes": {name: tensor.shape for name, tensor in graph.inputs.items()},
        "open_dims": graph.open_dims,
        "notes": [note.text for note in graph.notes],
        "layers": layers,
        "by_op": _by_op(layers),
        "unknown": unknown,
    }


def work_of(nodes: list[Node]) -> tuple[int, int]:
    """The MACs and FLOPs that are known, for choosing the costlier branch."""
    rows = [_row(node) for node in nodes]
    return _total(rows, "macs"), _total(rows, "flops")


def _total(rows: list[Row], tag: str) -> int:
    return sum(row.get(tag) or 0 for row in rows)


def _row(node: Node) -> Row:
    row: Row = {
        "layer": node.name,
        "op": node.op,
        "calls": node.calls,
        "params": 0,
        "param_bytes": 0,
        "input_shapes": [tensor.shape for tensor in node.inputs.values()],
        "output_shape": node.output.shape if node.outputs else None,
        "reason": node.problem,
    }
    rule = costs.RULES.get(node.key)
    if rule is None:
        return row | {"reason": "The operator has no cost rule."}
    try:
        macs, flops = costs.cost_of(node, rule)
        row |= {"macs": macs * node.calls, "flops": flops * node.calls}
        row["output_bytes"] = sum(tensor.bytes for tensor in node.outputs)
        row["moved_bytes"] = costs.moved_bytes(node, rule) * node.calls
    except UnresolvedError:
        is_inherited = not all(tensor.is_resolved for tensor in node.inputs.values())
        cause = "An input's shape is unknown." if is_inherited else "Its output's shape depends on data."
        row["reason"] = node.problem or cause
    except _MALFORMED as error:
        row["reason"] = node.problem or f"Its operands do not fit the operator ({describe(error)})."
    return _with_intensity(row)


def _with_intensity(row: Row) -> Row:
    is_known = row.get("flops") is not None and row.get("moved_bytes")
    return row | {"flops_per_byte": row["flops"] / row["moved_bytes"] if is_known else None}


def _by_op(layers: list[Row]) -> list[Row]:
    groups: dict[str, list[Row]] = {}
    for row in layers:
        groups.setdefault(row["op"], []).append(row)
    rows = [
        {"op": op, "layer_count": len(members)}
        | {tag: _total(members, tag) for tag in _SUMMED if any(row.get(tag) is not None for row in members)}
        for op, members in groups.items()
    ]
    return sorted(map(_with_intensity, rows), key=lambda row: -row.get("flops", 0))
