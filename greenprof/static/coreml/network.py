"""Reads the layers of Core ML's older neural network form as nodes."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from greenprof.flops.graph import (
    Graph,
    Node,
    Slot,
    Tensor,
    UnresolvedError,
    check_limits,
    inference_problem,
    key_of,
    look_up,
)
from greenprof.static import accounting, control_flow
from greenprof.static.coreml.layers import LAYERS, weight_shapes
from greenprof.static.file_formats import Message

_NOT_LEARNED = ("mean", "variance")
_SLOTS = {"weights": "weight", "scale": "gamma"}


def walk(
    graph: Graph, network: Message, description: Message, given: dict[str, Tensor], prefix: str
) -> dict[str, Tensor]:
    """Adds a network's nodes, and gives its outputs by name."""
    tensors = {}
    for feature in description.input:
        source = tensors[feature.name] = given.get(feature.name, Tensor())
        is_image = feature.type.HasField("imageType")
        is_exact = network.imageInputShapeMapping if is_image else network.arrayInputShapeMapping
        if source.shape is not None and not is_exact:
            # The oldest models see every tensor as sequence, batch, channels, height, width.
            shape = (*source.shape, 1, 1) if len(source.shape) == 1 else source.shape
            tensors[feature.name] = Tensor((1,) * (5 - len(shape)) + shape, source.bits, base=source)
    _NetworkWalker(graph).layers(network, tensors, prefix, 0)
    return {feature.name: tensors[feature.name] for feature in description.output if feature.name in tensors}


class _NetworkWalker:
    """Walks a network's layers. It stores each layer's weights once, however often a loop repeats it."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._weights: dict[str, dict[Slot, Tensor]] = {}

    def layers(self, network: Message, tensors: dict[str, Tensor], prefix: str, nesting: int) -> None:
        check_limits(nesting=nesting)
        for number, layer in enumerate(network.layers):
            self._graph.count_visit()
            kind = layer.WhichOneof("layer") or "unknown layer"
            name = prefix + layer.name
            node = Node(
                name, kind, f"layer:{kind}", {slot: look_up(text, tensors) for slot, text in enumerate(layer.input)}
            )
            if kind in ("branch", "loop"):
                self._control_flow(getattr(layer, kind), node, tensors, nesting + 1)
                continue
            node.outputs = [Tensor() for _ in layer.output]
            if kind in LAYERS and layer.output:
                self._add(getattr(layer, kind), node, f"{prefix}{number}")
            else:
                self._graph.nodes.append(node)
            tensors.update(zip(layer.output, node.outputs, strict=False))

    def _add(self, settings: Message, node: Node, place: str) -> None:
        op, shape_rule = LAYERS[node.op]
        node.key = key_of(op)
        operands = list(node.inputs.values())
        values = [operand.value for operand in operands if operand.value is not None]
        try:
            shapes = shape_rule(settings, [operand.dims for operand in operands], node)
            shapes = shapes if isinstance(shapes, list) else [shapes] * len(node.outputs)
            node.outputs = [Tensor(tuple(map(int, shape))) for shape in shapes[: len(node.outputs)]]
        except UnresolvedError:
            pass  # the outputs stay unresolved, which the analysis reports
        except (ArithmeticError, LookupError, ValueError) as error:
            node.problem = inference_problem(error)
        if place not in self._weights:
            self._weights[place] = self._stored(settings, node)
        if node.op.startswith("loadConstant"):
            node.output.stored = self._weights[place].get("data", Tensor(stored=())).stored
            if 0 < len(settings.data.floatValue) <= 16:
                node.output.value = np.array(settings.data.floatValue)
            return
        if node.op == "getShape" and operands[0].is_resolved:
            node.output.value = np.array(operands[0].dims)
        elif node.key in ("lstm", "gru", "rnn"):
            node.inputs = {slot if slot == 0 else f"state.{slot}": tensor for slot, tensor in node.inputs.items()}
        elif len(values) == len(operands) and node.output.is_resolved:
            node.output.value = _value(node, settings, values)
        node.inputs |= self._weights[place]
        accounting.add_or_fold(self._graph, node)

    def _stored(self, settings: Message, node: Node) -> dict[Slot, Tensor]:
        """Stores every WeightParams in a layer's settings at its width, and gives them as operands."""
        found: dict[Slot, Tensor] = {}
        shapes = weight_shapes(node.op, settings)
        for number, (field, params) in enumerate(_weight_params(settings)):
            bits, size = _bits_and_bytes(params)
            if not size:
                continue
            count = size * 8 // bits
            shape = shapes.get(field) or ((1, count) if field.endswith("Matrix") else (count,))
            slot = f"weight.{number}" if field.endswith(("Matrix", "Vector")) else _SLOTS.get(field, field)
            is_learned = None if field == "data" else field not in _NOT_LEARNED
            found[slot] = self._graph.store(Tensor(shape, bits), is_learned=is_learned)
        return found

    def _control_flow(self, settings: Message, node: Node, tensors: dict[str, Tensor], nesting: int) -> None:
        """Counts a branch or a loop layer, whose inner networks write to the outer one's names."""

        def inner(network: Message, label: str, names: list[str], values: list[Tensor]) -> list[Tensor]:
            scope = tensors | dict(zip(names, values, strict=False))
            self.layers(network, scope, f"{node.name}/{label}/", nesting)
            return [scope.get(name, Tensor()) for name in names]

        if node.op == "branch":
            networks = {"then": settings.ifBranch, "else": settings.elseBranch}
            names = list(dict.fromkeys(n for net in networks.values() for layer in net.layers for n in layer.output))
            branches = [functools.partial(inner, network, label, names, []) for label, network in networks.items()]
            outputs = control_flow.branch(self._graph, node.name, control_flow.truth_of(node.find(0)), branches)
        else:
            names = [name for layer in settings.bodyNetwork.layers for name in layer.output if name in tensors]
            going_on = None if settings.conditionVar else True

            def body(trip: int | None, values: list[Tensor]) -> control_flow.Trip:
                return going_on, inner(settings.bodyNetwork, "body", names, values), []

            node.key = "controlflow"
            carried = [tensors[name] for name in names]
            _, outputs, _ = control_flow.loop(self._graph, node, _trip_limit(settings, node), True, carried, body)
        tensors.update(zip(names, outputs, strict=True))


def _trip_limit(settings: Message, node: Node) -> int | None:
    """Gives the most trips of a loop layer. Its input, if it has one, overrides its setting."""
    if not node.inputs:
        return settings.maxLoopIterations or None
    limit = node.inputs[0].value
    return None if limit is None else int(np.ravel(limit)[0])


def _bits_and_bytes(params: Message) -> tuple[int, int]:
    """Gives the bits of each weight in a WeightParams, and the bytes of them all."""
    if params.floatValue:
        return 32, 4 * len(params.floatValue)
    if params.float16Value:
        return 16, len(params.float16Value)
    return params.quantization.numberOfBits or 8, len(params.rawValue) + len(params.int8RawValue)


def _weight_params(message: Message) -> list[tuple[str, Message]]:
    """Finds every WeightParams inside a message, each with the name of its field."""
    found: list[tuple[str, Message]] = []
    for field, value in message.ListFields():
        if field.message_type is None or field.name == "parameters":
            continue
        parts = [value] if hasattr(value, "ListFields") else value  # one message, or a repeated field
        for part in parts:
            if field.message_type.name == "WeightParams":
                found.append((field.name, part))
            else:
                found += _weight_params(part)
    return found


def _value(node: Node, settings: Message, values: list[NDArray]) -> NDArray | None:
    """Computes a small output, for the few layers with which converters build one shape from another."""
    arithmetic = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply, "floorDiv": np.floor_divide}
    if not values or math.prod(node.output.dims) > 16:
        return None
    if function := arithmetic.get(node.op.removesuffix("Broadcastable")):
        return function(values[0], values[1] if len(values) > 1 else settings.alpha)
    if node.op in ("concatND", "stack"):
        return np.concatenate([np.ravel(value) for value in values])
    if node.op == "gather" and np.all(np.abs(values[1]) < values[0].size):
        return np.ravel(values[0])[values[1].astype(int)]
    if node.op == "sliceStatic" and len(node.operand().dims) == 1:
        first = 0 if settings.beginMasks[0] else settings.beginIds[0]
        return np.ravel(values[0])[first :: settings.strides[0]][: node.output.size]
    return values[0] if node.key in ("reshape", "identity") or node.op == "floor" else None
