"""An ML Program's operations as nodes."""

import functools
import re
from collections import ChainMap
from typing import Any

import numpy as np

from greenprof.costs.graph import Graph, Node, Tensor, check_limits, key_of
from greenprof.errors import FileError
from greenprof.static import control_flow, weights
from greenprof.static.coreml import inference as coreml_inference

Scope = ChainMap[str, Tensor]
_FIRST_OPERANDS = ("x", "query", "data", "input", "values")


def walk(graph: Graph, program: Any, name: str, given: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    if (
        name not in program.functions
        or program.functions[name].opset not in program.functions[name].block_specializations
    ):
        raise FileError(f"The model is damaged: its program has no function {name!r}.")
    function = program.functions[name]
    scope: Scope = ChainMap()
    for entry in function.inputs:
        tensor = scope[entry.name] = _of_type(entry.type)
        if entry.type.HasField("stateType"):
            graph.inputs[entry.name] = tensor
            graph.outputs.append(tensor)
            graph.note("state_counted", "The model's state is counted in its activation memory.")
        elif source := given.get(entry.name):
            source.shape, source.bits, source.dtype = tensor.shape or source.shape, tensor.bits, tensor.dtype
            scope[entry.name] = source
    is_flexible = any(_of_type(entry.type).shape is None for entry in function.inputs)
    block = function.block_specializations[function.opset]
    outputs = _Walker(graph, function.opset, is_flexible).block(block, scope, [], prefix, 0)
    return dict(zip(block.outputs, outputs, strict=True))


class _Walker:
    def __init__(self, graph: Graph, opset: str, is_flexible: bool) -> None:
        self._graph, self._opset, self._is_flexible = graph, opset, is_flexible
        self._constants: dict[Any, Tensor] = {}
        self._has_loop = False

    def block(self, block: Any, outer: Scope, operands: list[Tensor], prefix: str, nesting: int) -> list[Tensor]:
        check_limits(nesting=nesting)
        scope = outer.new_child(dict(zip((entry.name for entry in block.inputs), operands, strict=False)))
        for operation in block.operations:
            self._graph.step()
            outputs = self._visit(operation, scope, prefix, nesting)
            scope.update(zip((entry.name for entry in operation.outputs), outputs, strict=False))
        return [_lookup(name, scope) for name in block.outputs]

    def _visit(self, operation: Any, scope: Scope, prefix: str, nesting: int) -> list[Tensor]:
        name = prefix + (operation.outputs[0].name if operation.outputs else operation.type)
        if operation.type == "const":
            return [self._constant(operation.attributes["val"], name)]
        arguments = {
            slot: [
                _lookup(bound.name, scope) if bound.name else self._constant(bound.value, (name, slot, number))
                for number, bound in enumerate(operation.inputs[slot].arguments)
            ]
            for slot in sorted(operation.inputs, key=lambda slot: (*_FIRST_OPERANDS, slot).index(slot))
        }
        if operation.type.startswith("constexpr_"):  # before iOS 18 their operands are attributes
            slots = (slot for slot in operation.attributes if slot != "name")
            arguments |= {slot: [self._constant(operation.attributes[slot], (name, slot))] for slot in slots}
        operands: dict[Any, Tensor] = {
            f"{slot}.{number}" if number else slot: tensor
            for slot, tensors in arguments.items()
            for number, tensor in enumerate(tensors)
        }
        node = Node(
            name, operation.type, key_of(operation.type), operands, [_of_type(o.type) for o in operation.outputs]
        )
        if operation.type in ("cond", "while_loop") and len(operation.blocks) == 2:
            return self._control_flow(operation, node, scope, nesting + 1)
        if operation.type.startswith("constexpr_"):
            _decompress(node)
            return node.outputs
        # Sizes and settings are constants too, but are no traffic.
        settings = {
            slot: t for slot, t in operands.items() if t.stored and t.value is not None and t.stored[0].is_index
        }
        node.attributes = {slot: tensor.value.tolist() for slot, tensor in settings.items()}
        if self._is_flexible or self._has_loop:
            coreml_inference.resolve(node, arguments, self._opset)
        is_data = (*_FIRST_OPERANDS, "y", "indices")
        node.inputs = {s: t for s, t in operands.items() if s not in settings or s.partition(".")[0] in is_data}
        weights.add_or_fold(self._graph, node)
        return node.outputs

    def _control_flow(self, operation: Any, node: Node, scope: Scope, nesting: int) -> list[Tensor]:
        def inner(number: int, label: str, operands: list[Tensor]) -> list[Tensor]:
            return self.block(operation.blocks[number], scope, operands, f"{node.name}/{label}/", nesting)

        if operation.type == "cond":
            ways = [functools.partial(inner, number, label, []) for number, label in enumerate(("then", "else"))]
            return control_flow.branch(self._graph, node.name, control_flow.truth_of(node.find("pred")), ways)

        def body(trip: int | None, carried: list[Tensor]) -> tuple[bool | None, list[Tensor], list[Tensor]]:
            carried = inner(1, "body", carried)
            return control_flow.truth_of(inner(0, "condition", carried)[0]), carried, []

        self._has_loop, node.key, first = True, "controlflow", list(node.inputs.values())
        condition = control_flow.truth_of(inner(0, "condition", first)[0])
        node.outputs = control_flow.loop(self._graph, node, None, condition, first, body)[1]
        return node.outputs

    def _constant(self, value: Any, place: Any) -> Tensor:
        """Constants that point to one place in the weight file are one weight."""
        if value.HasField("blobFileValue"):
            place = (value.blobFileValue.fileName, value.blobFileValue.offset)
        tensor = _of_type(value.type)
        if place in self._constants:
            tensor.stored, tensor.value = self._constants[place].stored, self._constants[place].value
            return tensor
        is_index = tensor.dtype in ("BOOL", "STRING", "INT32", "INT64", "UINT32", "UINT64")
        if tensor.shape is not None and tensor.size <= (512 if is_index else 16):
            tensor.value = _array(value.immediateValue.tensor, tensor)
        self._constants[place] = self._graph.store(tensor, is_index=is_index)
        return tensor


def _decompress(node: Node) -> None:
    """A compressed weight has the elements of its output, and the bytes of its indices or codes."""
    slots = ("indices", "quantized_data", "data", "source_val", "nonzero_data", "indices_nonzero_data")
    source = node.find(*slots)
    masks = [tensor for slot, tensor in node.inputs.items() if slot.endswith("mask")]  # type: ignore[union-attr]
    for output in node.outputs:
        output.stored = source.stored if source else ()
    if len(node.outputs) == 2:  # still sparse: a mask, and the values
        node.outputs[0].stored = masks[0].stored if masks else ()
    elif source and source.stored and node.output.is_resolved:
        weight = source.stored[0]
        weight.elements, weight.is_index = node.output.size, False
        for mask in (stored for tensor in masks for stored in tensor.stored or ()):
            weight.bytes, mask.bytes = weight.bytes + mask.bytes, 0


def _lookup(name: str, scope: Scope) -> Tensor:
    if name not in scope:
        raise FileError(f"The model is damaged: it uses {name!r:.80}, which nothing makes before that.")
    return scope[name]


def _of_type(kind: Any) -> Tensor:
    which = kind.WhichOneof("type")
    if which == "stateType":
        return _of_type(kind.stateType.wrappedType)
    if which != "tensorType":  # a list or a dictionary holds tensors that are counted where they are made
        return Tensor(items=[])
    described = kind.tensorType
    names = described.DESCRIPTOR.fields_by_name["dataType"].enum_type.values_by_number
    dtype = names[described.dataType].name if described.dataType in names else "FLOAT32"
    is_known = described.rank >= 0 and all(axis.HasField("constant") for axis in described.dimensions)
    shape = tuple(axis.constant.size for axis in described.dimensions) if is_known else None
    return Tensor(shape, int((re.findall(r"\d+", dtype) or [8])[0]), dtype)


def _array(values: Any, tensor: Tensor) -> Any:
    field = values.WhichOneof("value")
    if field is None:
        return None
    content = getattr(values, field).values
    try:
        dtype = str if field == "strings" else np.dtype(tensor.dtype.lower())
        return (np.frombuffer(content, dtype) if field == "bytes" else np.array(content, dtype)).reshape(tensor.dims)
    except (TypeError, ValueError, OverflowError):  # a type that numpy lacks
        return None
