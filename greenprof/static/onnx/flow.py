"""Follows the ONNX operators that shape inference cannot: those with subgraphs, sequences or optionals."""

import functools
import itertools
from collections.abc import Callable

import numpy as np
from onnx import GraphProto, TensorProto

from greenprof.errors import FileError
from greenprof.flops.graph import Graph, Node, Tensor, UnresolvedError
from greenprof.static import control_flow
from greenprof.static.onnx.shapes import make_tensor, tensor_of_array

Walk = Callable[[GraphProto, list[Tensor], str], list[Tensor]]


def walk_subgraphs(graph: Graph, node: Node, graphs: dict[str, GraphProto], walk_graph: Walk) -> list[Tensor]:
    """Counts an If, Loop, Scan or SequenceMap node, and gives its outputs. `walk_graph` adds one subgraph's nodes."""
    node.key = "controlflow"
    try:
        return WITH_SUBGRAPHS[node.op](graph, node, graphs, walk_graph)
    except (LookupError, ValueError, ZeroDivisionError) as error:
        raise FileError(
            f"The model is damaged: the inputs, outputs or attributes of the {node.op} node {node.name!r:.80} do not "
            "match its subgraph. Export the model again."
        ) from error


def _if(graph: Graph, node: Node, graphs: dict[str, GraphProto], walk_graph: Walk) -> list[Tensor]:
    branches = [functools.partial(walk_graph, graphs[f"{w}_branch"], [], f"{node.name}/{w}/") for w in ("then", "else")]
    return control_flow.branch(graph, node.name, control_flow.truth_of(node.inputs[0]), branches)


def _loop(graph: Graph, node: Node, graphs: dict[str, GraphProto], walk_graph: Walk) -> list[Tensor]:
    limit = node.find(0)
    has_condition = 1 in node.inputs
    carried = [operand for slot, operand in node.inputs.items() if slot not in (0, 1)]

    def body(trip: int | None, values: list[Tensor]) -> control_flow.Trip:
        counter = make_tensor((), TensorProto.INT64) if trip is None else tensor_of_array(np.array(trip, np.int64))
        going_on, *outputs = walk_graph(
            graphs["body"], [counter, tensor_of_array(np.array(True)), *values], f"{node.name}/"
        )
        condition = control_flow.truth_of(going_on) if has_condition else True
        if limit is not None and limit.value is None:
            condition = None
        return condition, outputs[: len(values)], outputs[len(values) :]

    count = None if limit is None or limit.value is None else int(limit.value.flat[0])
    if count is not None and count >= 2**31 - 1:  # how exporters write `while`
        count = None
    trips, last, others = control_flow.loop(graph, node, count, control_flow.truth_of(node.find(1)), carried, body)
    node.outputs = [*last, *(_stacked(output, trips, 0) for output in others)]
    return node.outputs


def _scan(graph: Graph, node: Node, graphs: dict[str, GraphProto], walk_graph: Walk) -> list[Tensor]:
    operands = list(node.inputs.values())
    count = node.attributes["num_scan_inputs"]
    carried, scanned = operands[:-count], operands[-count:]
    if not all(operand.is_resolved for operand in operands):
        return _add_unresolved(graph, node, graphs["body"])
    batch = scanned[0].dims[0] if 0 not in node.inputs else None  # before opset 9, Scan had a batch axis
    if batch is not None:
        carried = [_sliced(operand, 0) for operand in carried]
        scanned = [_sliced(operand, 0) for operand in scanned]
    axes = node.attributes.get("scan_input_axes", [0] * count)
    slices = [_sliced(operand, axis) for operand, axis in zip(scanned, axes, strict=True)]

    def body(trip: int | None, values: list[Tensor]) -> control_flow.Trip:
        outputs = walk_graph(graphs["body"], [*values, *slices], f"{node.name}/")
        return True, outputs[: len(values)], outputs[len(values) :]

    length = scanned[0].dims[axes[0]]
    _, last, others = control_flow.loop(graph, node, length * (batch or 1), True, carried, body)
    output_axes = node.attributes.get("scan_output_axes", [0] * len(others))
    node.outputs = [*last, *(_stacked(output, length, axis) for output, axis in zip(others, output_axes, strict=True))]
    if batch is not None:
        node.outputs = [_stacked(output, batch, 0) for output in node.outputs]
    return node.outputs


def _sequence_map(graph: Graph, node: Node, graphs: dict[str, GraphProto], walk_graph: Walk) -> list[Tensor]:
    operands = list(node.inputs.values())
    count = len(graphs["body"].output)
    if operands[0].items is None or not all(operand.is_resolved for operand in operands):
        return _add_unresolved(graph, node, graphs["body"])
    results = [
        walk_graph(graphs["body"], [o if o.items is None else o.items[number] for o in operands], f"{node.name}/")
        for number in range(len(operands[0].items))
    ]
    return [Tensor(items=[result[number] for result in results]) for number in range(count)]


def _add_unresolved(graph: Graph, node: Node, body: GraphProto) -> list[Tensor]:
    node.outputs = [Tensor() for _ in body.output]
    graph.nodes.append(node)
    return node.outputs


def _sliced(whole: Tensor, axis: int) -> Tensor:
    """Makes a view of one slice along an axis, without that axis."""
    shape = list(whole.dims)
    del shape[axis]
    return Tensor(tuple(shape), whole.bits, whole.dtype, stored=whole.stored, base=whole)


def _stacked(part: Tensor, count: int | None, axis: int) -> Tensor:
    """Makes the tensor that `count` such parts give when they are stacked along a new axis."""
    if part.shape is None or count is None:
        return make_tensor(None, part.dtype)
    axis %= len(part.shape) + 1
    return make_tensor((*part.shape[:axis], count, *part.shape[axis:]), part.dtype)


WITH_SUBGRAPHS = {"If": _if, "Loop": _loop, "Scan": _scan, "SequenceMap": _sequence_map}


def _items(node: Node) -> list[Tensor]:
    items = node.operand(0).items
    if items is None:
        raise UnresolvedError
    return items


def _position(node: Node, slot: int, default: int) -> int:
    """Gives the place in a sequence that a node works on. It need not be known if all items have one shape."""
    if slot not in node.inputs:
        return default
    position = node.inputs[slot].value
    if position is not None:
        return int(position.flat[0])
    shapes = {item.shape for item in _items(node)}
    if node.op == "SequenceInsert":
        shapes.add(node.inputs[1].shape)
    if len(shapes) > 1:
        raise UnresolvedError
    return 0  # any place gives the same shapes


def _at(node: Node) -> Tensor:
    item = _items(node)[_position(node, 1, 0)]
    return Tensor(item.shape, item.bits, item.dtype, item.value, stored=item.stored, base=item)


def _insert(node: Node) -> Tensor:
    items = list(_items(node))
    items.insert(_position(node, 2, len(items)), node.operand(1))
    return Tensor(items=items)


def _erase(node: Node) -> Tensor:
    items = list(_items(node))
    del items[_position(node, 1, -1)]
    return Tensor(items=items)


def _split(node: Node) -> Tensor:
    whole, split = node.operand(0), node.find(1)
    axis = node.attributes.get("axis", 0) % len(whole.dims)
    length = whole.dims[axis]
    if length > 100_000:
        raise UnresolvedError
    if split is None:
        sizes = [(1,) if node.attributes.get("keepdims", 1) else ()] * length
    elif split.value is None:
        raise UnresolvedError
    elif split.value.ndim:
        sizes = [(int(size),) for size in split.value]
    else:
        edges = [*range(0, length, int(split.value)), length]
        sizes = [(end - start,) for start, end in itertools.pairwise(edges)]
    return Tensor(
        items=[make_tensor((*whole.dims[:axis], *size, *whole.dims[axis + 1 :]), whole.dtype) for size in sizes]
    )


def _concatenate(node: Node) -> Tensor:
    items = _items(node)
    shape = list(items[0].dims)
    if node.attributes.get("new_axis"):
        shape.insert(node.attributes["axis"] % (len(shape) + 1), len(items))
    else:
        axis = node.attributes["axis"] % len(shape)
        shape[axis] = sum(item.dims[axis] for item in items)
    return make_tensor(shape, items[0].dtype)


def _same(node: Node) -> Tensor:
    source = node.find(0) or Tensor(items=[])
    return Tensor(source.shape, source.bits, source.dtype, source.value, items=source.items)


ON_SEQUENCES: dict[str, Callable[[Node], Tensor]] = {
    "SequenceEmpty": lambda node: Tensor(items=[]),
    "SequenceConstruct": lambda node: Tensor(items=list(node.inputs.values())),
    "SequenceAt": _at,
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SequenceLength": lambda node: tensor_of_array(np.array(len(_items(node)), np.int64)),
    "SplitToSequence": _split,
    "ConcatFromSequence": _concatenate,
    "Identity": _same,
    "Optional": _same,
    "OptionalGetElement": _same,
    "OptionalHasElement": lambda node: make_tensor((), TensorProto.BOOL),
}
