"""The layers of Core ML's older neural network form as nodes."""

import functools
import math
from typing import Any

import numpy as np

from greenprof.costs.graph import Graph, Node, Tensor, UnresolvedError, check_limits, key_of
from greenprof.errors import FileError, describe
from greenprof.static import control_flow, weights
from greenprof.static.coreml.layers import LAYERS, weight_shapes

_NOT_LEARNED = ("mean", "variance")
_SLOTS = {"weights": "weight", "scale": "gamma"}


def walk(graph: Graph, network: Any, description: Any, given: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    tensors = {}
    for feature in description.input:
        source = tensors[feature.name] = given.get(feature.name, Tensor())
        is_image = feature.type.HasField("imageType")
        is_exact = network.imageInputShapeMapping if is_image else network.arrayInputShapeMapping
        if source.shape is not None and not is_exact:
            # The oldest models see every tensor as sequence, batch, channels, height, width.
            shape = (*source.shape, 1, 1) if len(source.shape) == 1 else source.shape
            tensors[feature.name] = Tensor((1,) * (5 - len(shape)) + shape, source.bits, base=source)
    _Walker(graph).layers(network, tensors, prefix, 0)
    return {feature.name: tensors[feature.name] for feature in description.output if feature.name in tensors}


class _Walker:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._weights: dict[str, dict[Any, Tensor]] = {}

    def layers(self, network: Any, tensors: dict[str, Tensor], prefix: str, nesting: int) -> None:
        check_limits(nesting=nesting)
        for number, layer in enumerate(network.layers):
            self._graph.step()
            kind, name = layer.WhichOneof("layer") or "unknown layer", prefix + layer.name
            if missing := [text for text in layer.input if text not in tensors]:
                raise FileError(f"The model is damaged: it uses {missing[0]!r:.80}, which nothing makes before that.")
            node = Node(name, kind, f"layer:{kind}", {slot: tensors[text] for slot, text in enumerate(layer.input)})
            if kind in ("branch", "loop"):
                self._control_flow(getattr(layer, kind), node, tensors, nesting + 1)
                continue
            node.outputs = [Tensor() for _ in layer.output]
            if kind in LAYERS and layer.output:
                self._add(getattr(layer, kind), node, f"{prefix}{number}")
            else:
                self._graph.nodes.append(node)
            tensors.update(zip(layer.output, node.outputs, strict=False))

    def _add(self, settings: Any, node: Node, place: str) -> None:
        op, shape_rule = LAYERS[node.op]
        node.key, operands = key_of(op), list(node.inputs.values())
        try:
            shapes = shape_rule(settings, [operand.dims for operand in operands], node)
            shapes = shapes if isinstance(shapes, list) else [shapes] * len(node.outputs)
            node.outputs = [Tensor(tuple(map(int, shape))) for shape in shapes[: len(node.outputs)]]
        except UnresolvedError:
            pass
        except (ArithmeticError, LookupError, ValueError) as error:
            node.problem = f"Its inputs do not fit it ({describe(error)})."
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
        elif all(operand.value is not None for operand in operands) and node.output.is_resolved:
            node.output.value = _value(node, settings, [operand.value for operand in operands])
        node.inputs |= self._weights[place]
        weights.add_or_fold(self._graph, node)

    def _stored(self, settings: Any, node: Node) -> dict[Any, Tensor]:
        """Every WeightParams in a layer's settings, at its stored width."""
        found, shapes = {}, weight_shapes(node.op, settings)
        for number, (field, params) in enumerate(_weight_params(settings)):
            bits = params.quantization.numberOfBits or 8
            size = len(params.rawValue) + len(params.int8RawValue)
            if params.floatValue or params.float16Value:
                bits, size = (32, 4 * len(params.floatValue)) if params.floatValue else (16, len(params.float16Value))
            if not size:
                continue
            count = size * 8 // bits
            shape = shapes.get(field) or ((1, count) if field.endswith("Matrix") else (count,))
            slot = f"weight.{number}" if field.endswith(("Matrix", "Vector")) else _SLOTS.get(field, field)
            is_learned = None if field == "data" else field not in _NOT_LEARNED
            found[slot] = self._graph.store(Tensor(shape, bits), is_learned=is_learned)
        return found

    def _control_flow(self, settings: Any, node: Node, tensors: dict[str, Tensor], nesting: int) -> None:
        """Inner networks write to the outer one's names."""

        def inner(network: Any, label: str, names: list[str], values: list[Tensor]) -> list[Tensor]:
            scope = tensors | dict(zip(names, values, strict=False))
            self.layers(network, scope, f"{node.name}/{label}/", nesting)
            return [scope.get(name, Tensor()) for name in names]

        if node.op == "branch":
            networks = {"then": settings.ifBranch, "else": settings.elseBranch}
            names = list(dict.fromkeys(n for net in networks.values() for layer in net.layers for n in layer.output))
            ways = [functools.partial(inner, network, label, names, []) for label, network in networks.items()]
            outputs = control_flow.branch(self._graph, node.name, control_flow.truth_of(node.find(0)), ways)
        else:
            names = [name for layer in settings.bodyNetwork.layers for name in layer.output if name in tensors]
            limit = node.inputs[0].value if node.inputs else settings.maxLoopIterations or None
            node.key, going_on = "controlflow", None if settings.conditionVar else True
            outputs = control_flow.loop(
                self._graph,
                node,
                None if limit is None else int(np.ravel(limit)[0]),
                True,
                [tensors[name] for name in names],
                lambda _, values: (going_on, inner(settings.bodyNetwork, "body", names, values), []),
            )[1]
        tensors.update(zip(names, outputs, strict=True))


def _weight_params(message: Any) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    for field, value in message.ListFields():
        if field.message_type is not None and field.name != "parameters":
            for part in [value] if hasattr(value, "ListFields") else value:
                found += [(field.name, part)] if field.message_type.name == "WeightParams" else _weight_params(part)
    return found


def _value(node: Node, settings: Any, values: list[Any]) -> Any:
    """The few steps with which converters build a shape from another."""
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
