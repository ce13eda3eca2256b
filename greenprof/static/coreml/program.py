"""Reads the operations of a Core ML model's ML Program as nodes."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import re
from collections import ChainMap
from collections.abc import Hashable
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from greenprof.errors import FileError, require, warnings_ignored
from greenprof.flops.graph import Graph, Node, Slot, Tensor, check_limits, inference_problem, key_of, look_up
from greenprof.static import accounting, control_flow
from greenprof.static.file_formats import Message

if TYPE_CHECKING:
    from coremltools.converters.mil.mil import Var


Scope = ChainMap[str, Tensor]
_FIRST_OPERANDS = ("x", "query", "data", "input", "values")
_DATA_OPERANDS = (*_FIRST_OPERANDS, "y", "indices")


def walk(graph: Graph, program: Message, name: str, given: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Adds the nodes of the program's function `name`, and gives its outputs by name."""
    function = program.functions.get(name)
    if function is None or function.opset not in function.block_specializations:
        raise FileError(f"The model is damaged: its ML Program has no function {name!r}. Convert the model again.")
    scope: Scope = ChainMap()
    for entry in function.inputs:
        tensor = scope[entry.name] = _of_type(entry.type)
        if entry.type.HasField("stateType"):
            graph.inputs[entry.name] = tensor
            graph.outputs.append(tensor)
            graph.note(
                "state_counted",
                "The model's state tensors, such as a key-value cache, are counted as activation memory.",
            )
        elif source := given.get(entry.name):
            source.shape = tensor.shape or source.shape
            source.bits = tensor.bits
            source.dtype = tensor.dtype
            scope[entry.name] = source
    is_flexible = any(_of_type(entry.type).shape is None for entry in function.inputs)
    block = function.block_specializations[function.opset]
    outputs = _ProgramWalker(graph, function.opset, is_flexible).block(block, scope, [], prefix, 0)
    return dict(zip(block.outputs, outputs, strict=True))


class _ProgramWalker:
    """Walks a function's blocks. The file's shapes are used, unless a flexible input or a loop leaves them open."""

    def __init__(self, graph: Graph, opset: str, is_flexible: bool) -> None:
        self._graph = graph
        self._opset = opset
        self._is_flexible = is_flexible
        self._constants: dict[Hashable, Tensor] = {}
        self._has_loop = False

    def block(self, block: Message, outer: Scope, operands: list[Tensor], prefix: str, nesting: int) -> list[Tensor]:
        check_limits(nesting=nesting)
        scope = outer.new_child(dict(zip((entry.name for entry in block.inputs), operands, strict=False)))
        for operation in block.operations:
            self._graph.count_visit()
            outputs = self._visit(operation, scope, prefix, nesting)
            scope.update(zip((entry.name for entry in operation.outputs), outputs, strict=False))
        return [look_up(name, scope) for name in block.outputs]

    def _visit(self, operation: Message, scope: Scope, prefix: str, nesting: int) -> list[Tensor]:
        name = prefix + (operation.outputs[0].name if operation.outputs else operation.type)
        if operation.type == "const":
            return [self._constant(operation.attributes["val"], name)]
        arguments = {
            slot: [
                look_up(bound.name, scope) if bound.name else self._constant(bound.value, (name, slot, number))
                for number, bound in enumerate(operation.inputs[slot].arguments)
            ]
            for slot in sorted(operation.inputs, key=_operand_order)
        }
        if operation.type.startswith("constexpr_"):  # before iOS 18 their operands are attributes
            slots = (slot for slot in operation.attributes if slot != "name")
            arguments |= {slot: [self._constant(operation.attributes[slot], (name, slot))] for slot in slots}
        operands: dict[Slot, Tensor] = {
            f"{slot}.{number}" if number else slot: tensor
            for slot, tensors in arguments.items()
            for number, tensor in enumerate(tensors)
        }
        outputs = [_of_type(output.type) for output in operation.outputs]
        node = Node(name, operation.type, key_of(operation.type), operands, outputs)
        if operation.type in ("cond", "while_loop") and len(operation.blocks) == 2:
            return self._control_flow(operation, node, scope, nesting + 1)
        if operation.type.startswith("constexpr_"):
            _decompress(node)
            return node.outputs
        # Sizes and settings are constants too, but are no traffic.
        node.attributes = {
            str(slot): tensor.value.tolist()
            for slot, tensor in operands.items()
            if tensor.stored and tensor.stored[0].is_index and tensor.value is not None
        }
        if self._is_flexible or self._has_loop:
            _infer_outputs(node, arguments, self._opset)
        node.inputs = {
            slot: tensor
            for slot, tensor in operands.items()
            if slot not in node.attributes or str(slot).partition(".")[0] in _DATA_OPERANDS
        }
        accounting.add_or_fold(self._graph, node)
        return node.outputs

    def _control_flow(self, operation: Message, node: Node, scope: Scope, nesting: int) -> list[Tensor]:
        def inner(number: int, label: str, operands: list[Tensor]) -> list[Tensor]:
            return self.block(operation.blocks[number], scope, operands, f"{node.name}/{label}/", nesting)

        if operation.type == "cond":
            branches = [functools.partial(inner, number, label, []) for number, label in enumerate(("then", "else"))]
            return control_flow.branch(self._graph, node.name, control_flow.truth_of(node.find("pred")), branches)

        def body(trip: int | None, carried: list[Tensor]) -> control_flow.Trip:
            carried = inner(1, "body", carried)
            return control_flow.truth_of(inner(0, "condition", carried)[0]), carried, []

        self._has_loop = True
        node.key = "controlflow"
        first = list(node.inputs.values())
        condition = control_flow.truth_of(inner(0, "condition", first)[0])
        _, node.outputs, _ = control_flow.loop(self._graph, node, None, condition, first, body)
        return node.outputs

    def _constant(self, value: Message, place: Hashable) -> Tensor:
        """Stores a constant. Those that point to one place in the weight file are one weight."""
        if value.HasField("blobFileValue"):
            place = (value.blobFileValue.fileName, value.blobFileValue.offset)
        tensor = _of_type(value.type)
        if place in self._constants:
            tensor.stored = self._constants[place].stored
            tensor.value = self._constants[place].value
            return tensor
        is_index = tensor.dtype in ("BOOL", "STRING", "INT32", "INT64", "UINT32", "UINT64")
        if tensor.shape is not None and tensor.size <= (512 if is_index else 16):
            tensor.value = _array(value.immediateValue.tensor, tensor)
        self._constants[place] = self._graph.store(tensor, is_index=is_index)
        return tensor


def _operand_order(slot: str) -> tuple[int, str]:
    """Sorts the main operand first, as the cost formulas expect. A file keeps operands in no order."""
    place = _FIRST_OPERANDS.index(slot) if slot in _FIRST_OPERANDS else len(_FIRST_OPERANDS)
    return place, slot


def _decompress(node: Node) -> None:
    """Counts a compressed weight with the elements of its output, and the bytes of its indices or codes."""
    slots = ("indices", "quantized_data", "data", "source_val", "nonzero_data", "indices_nonzero_data")
    source = node.find(*slots)
    masks = [tensor for slot, tensor in node.inputs.items() if str(slot).endswith("mask")]
    for output in node.outputs:
        output.stored = source.stored if source else ()
    if len(node.outputs) == 2:  # still sparse: a mask, and the values
        node.outputs[0].stored = masks[0].stored if masks else ()
    elif source and source.stored and node.output.is_resolved:
        weight = source.stored[0]
        weight.elements = node.output.size
        weight.is_index = False
        for mask in (stored for tensor in masks for stored in tensor.stored or ()):
            weight.bytes += mask.bytes
            mask.bytes = 0


def _of_type(kind: Message) -> Tensor:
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
    width = re.search(r"\d+", dtype)  # only BOOL and STRING have none in their names
    return Tensor(shape, int(width[0]) if width else 8, dtype)


def _array(values: Message, tensor: Tensor) -> NDArray | None:
    """Reads the values of a small constant, or gives None if NumPy cannot hold them."""
    field = values.WhichOneof("value")
    if field is None:
        return None
    content = getattr(values, field).values
    try:
        dtype = str if field == "strings" else np.dtype(str(tensor.dtype).lower())
        flat = np.frombuffer(content, dtype) if field == "bytes" else np.array(content, dtype)
        return flat.reshape(tensor.dims)
    except (TypeError, ValueError, OverflowError):  # a type that numpy lacks
        return None


def _infer_outputs(node: Node, arguments: dict[str, list[Tensor]], opset: str) -> None:
    """Fills in a node's open output shapes, and the values of small outputs, which may become shapes."""
    if not all(tensor.shape is not None for tensor in node.inputs.values()) or not node.outputs:
        return
    if node.op == "shape":
        node.output.value = np.array(node.operand().dims, np.int32)
        return
    has_values = all(tensor.value is not None for tensor in node.inputs.values()) and not node.op.startswith("random")
    if all(tensor.is_resolved for tensor in node.outputs) and not has_values:
        return
    mil = _mil()
    try:
        with warnings_ignored():
            results = _inferred(mil, node, arguments, opset)
    except Exception as error:  # coremltools has no error class for an operation that it refuses
        if not node.output.is_resolved:  # with a known shape, only the output's values are lost
            node.problem = inference_problem(error)
        return
    for output, result in zip(node.outputs, results, strict=False):
        if output.items is None and all(isinstance(size, int | np.integer) for size in result.shape):
            output.shape = tuple(map(int, result.shape))
            if has_values and output.size <= 512 and result.val is not None:
                output.value = np.asarray(result.val)


@functools.cache
def _mil() -> ModuleType:
    """Imports coremltools' MIL package quietly. It would log about every framework and library that is missing."""
    logger = logging.getLogger("coremltools")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with contextlib.redirect_stderr(io.StringIO()), warnings_ignored():
            return require("coremltools.converters.mil.mil", "greenprof[coreml]")
    finally:
        logger.setLevel(level)


def _inferred(mil: ModuleType, node: Node, arguments: dict[str, list[Tensor]], opset: str) -> list[Var]:
    """Builds one operation in coremltools, whose type inference gives the shapes and values of the results."""
    from coremltools import target
    from coremltools.converters.mil.mil.input_type import TupleInputType
    from coremltools.converters.mil.mil.ops.registry import SSAOpRegistry

    def type_of(tensor: Tensor) -> type:
        return mil.types.string_to_builtin(str(tensor.dtype).lower().replace("float", "fp"))

    version = target(int(opset.removeprefix("CoreML")) + 1)
    expected = SSAOpRegistry.core_ops[node.op][version].input_spec.input_types
    # A fill or a range of known size would be worked out in full; only its shape is wanted.
    if node.op == "fill" and (shape := arguments["shape"][0].value) is not None and np.prod(shape) > 512:
        return [np.broadcast_to(0, shape)]
    variables = {
        f"v{id(tensor)}": mil.Builder.placeholder(tensor.dims, type_of(tensor), allow_rank0_input=True)
        for slot, tensors in arguments.items()
        for tensor in tensors
        if tensor.value is None and not expected[slot].const
    }
    with mil.Function(variables, opset_version=version) as function:

        def operand(tensor: Tensor) -> object:
            if tensor.value is not None:
                return tensor.value.item() if tensor.dtype == "STRING" else tensor.value[()]
            if f"v{id(tensor)}" in variables:
                return function.inputs[f"v{id(tensor)}"]
            return np.zeros(tensor.dims, mil.types.nptype_from_builtin(type_of(tensor)))

        given = {
            slot: list(map(operand, tensors)) if isinstance(expected[slot], TupleInputType) else operand(tensors[0])
            for slot, tensors in arguments.items()
        }
        results = getattr(mil.Builder, node.op)(**given)
    return list(results) if isinstance(results, list | tuple) else [results]
