"""ONNX's operators that hold graphs: If, Loop, Scan and SequenceMap."""

import functools
from collections.abc import Callable

import numpy as np
from onnx import GraphProto, TensorProto

from greenprof.errors import FileError
from greenprof.flops.graph import Graph, Node, Tensor
from greenprof.static import control_flow
from greenprof.static.onnx.shapes import of_array, tensor

Walk = Callable[[GraphProto, list[Tensor], str], list[Tensor]]


def walk(graph: Graph, node: Node, graphs: dict[str, GraphProto], walk_graph: Walk) -> list[Tensor]:
    node.key = "controlflow"
    try:
        return OPERATORS[node.op](graph, node, graphs, walk_graph)
    except (LookupError, ValueError, ZeroDivisionError) as error:
        raise FileError(
            f"The model is damaged: the inputs, outputs or attributes of the {node.op} node {node.name!r:.80} do not "
            "match its subgraph. Export the model again."
        ) from error


def _if(graph: Graph, node: Node, graphs: dict[str, GraphProto], walk_graph: Walk) -> list[Tensor]:
    ways = [functools.partial(walk_graph, graphs[f"{w}_branch"], [], f"{node.name}/{w}/") for w in ("then", "else")]
    return control_flow.branch(graph, node.name, control_flow.truth_of(node.inputs[0]), ways)


def _loop(graph: Graph, node: Node, graphs: dict[str, GraphProto], walk_graph: Walk) -> list[Tensor]:
    limit = node.find(0)
    has_condition = 1 in node.inputs
    carried = [operand for slot, operand in node.inputs.items() if slot not in (0, 1)]

    def body(trip: int | None, values: list[Tensor]) -> tuple[bool | None, list[Tensor], list[Tensor]]:
        counter = tensor((), TensorProto.INT64) if trip is None else of_array(np.array(trip, np.int64))
        going_on, *outputs = walk_graph(graphs["body"], [counter, of_array(np.array(True)), *values], f"{node.name}/")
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
        node.outputs = [Tensor() for _ in graphs["body"].output]
        graph.nodes.append(node)
        return node.outputs
    batch = scanned[0].dims[0] if 0 not in node.inputs else None  # before opset 9, Scan had a batch axis
    if batch is not None:
        carried = [_sliced(operand, 0) for operand in carried]
        scanned = [_sliced(operand, 0) for operand in scanned]
    axes = node.attributes.get("scan_input_axes", [0] * count)
    slices = [_sliced(operand, axis) for operand, axis in zip(scanned, axes, strict=True)]

    def body(trip: int | None, values: list[Tensor]) -> tuple[bool | None, list[Tensor], list[Tensor]]:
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
        node.outputs = [Tensor() for _ in range(count)]
        graph.nodes.append(node)
        return node.outputs
    results = [
        walk_graph(graphs["body"], [o if o.items is None else o.items[number] for o in operands], f"{node.name}/")
        for number in range(len(operands[0].items))
    ]
    return [Tensor(items=[result[number] for result in results]) for number in range(count)]


def _sliced(whole: Tensor, axis: int) -> Tensor:
    shape = list(whole.dims)
    del shape[axis]
    return Tensor(tuple(shape), whole.bits, whole.dtype, stored=whole.stored, base=whole)


def _stacked(part: Tensor, count: int | None, axis: int) -> Tensor:
    if part.shape is None or count is None:
        return tensor(None, part.dtype)
    axis %= len(part.shape) + 1
    return tensor((*part.shape[:axis], count, *part.shape[axis:]), part.dtype)


OPERATORS = {"If": _if, "Loop": _loop, "Scan": _scan, "SequenceMap": _sequence_map}
