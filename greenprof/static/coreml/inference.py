"""Sizes that an ML Program leaves open, from coremltools' own type inference for one operation at a time."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from greenprof.errors import require, warnings_ignored
from greenprof.flops.graph import Node, Tensor, inference_problem

if TYPE_CHECKING:
    from coremltools.converters.mil.mil import Var

# What coremltools raises on an operation that it does not know or accept. It has no error class of its own for this.
_REFUSED = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    MemoryError,
    RuntimeError,
    TypeError,
    ValueError,
)


def resolve(node: Node, arguments: dict[str, list[Tensor]], opset: str) -> None:
    """Fill in the node's open output shapes, and the values of small outputs, which may become shapes."""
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
    except _REFUSED as error:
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
    """The import logs about every framework and native library that it does not find."""
    logger = logging.getLogger("coremltools")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with contextlib.redirect_stderr(io.StringIO()), warnings_ignored():
            return require("coremltools.converters.mil.mil", "greenprof[coreml]")
    finally:
        logger.setLevel(level)


def _inferred(mil: ModuleType, node: Node, arguments: dict[str, list[Tensor]], opset: str) -> list[Var]:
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
