"""Sizes of a module's outputs and parameters."""

from __future__ import annotations

import copy
import sys
from collections.abc import Hashable
from typing import TYPE_CHECKING

from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import is_tensor, tensors_in

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


def bytes_of(tensor: Tensor) -> int:
    torch, layout = sys.modules["torch"], tensor.layout
    if layout is torch.sparse_coo:
        return sum(map(bytes_of, compat.parts_of_coo(tensor)))
    if layout in (torch.sparse_csr, torch.sparse_bsr):
        return sum(map(bytes_of, (tensor.crow_indices(), tensor.col_indices(), tensor.values())))
    if layout in (torch.sparse_csc, torch.sparse_bsc):
        return sum(map(bytes_of, (tensor.ccol_indices(), tensor.row_indices(), tensor.values())))
    dense = compat.values_of_jagged(tensor) if layout is torch.jagged else tensor
    return int(dense.numel()) * tensor.element_size()


def measure_output(output: object) -> tuple[int, Tensor | None]:
    """The bytes of all its tensors, and the first of them."""
    torch = sys.modules["torch"]
    if is_tensor(output) and type(output) is torch.Tensor and output.layout is torch.strided:
        return output.nbytes, output
    tensors = {id(tensor): tensor for tensor in tensors_in(output)}.values()
    return sum(map(bytes_of, tensors)), next(iter(tensors), None)


def is_lazy(model: Module) -> bool:
    return any(map(sys.modules["torch"].nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def copy_of_lazy(model: Module) -> Module:
    """torch cannot copy a buffer that has no size yet, so `deepcopy` is given those ready-made."""
    parameter = sys.modules["torch"].nn.parameter
    empty = (buffer for buffer in model.buffers() if parameter.is_lazy(buffer))
    made = {id(one): parameter.UninitializedBuffer(one.requires_grad, one.device, one.dtype) for one in empty}
    return copy.deepcopy(model, made)


def learned_tensors(module: Module) -> dict[Hashable, Tensor]:
    """A module's own weights, packed ones too, each under a key that tied weights share."""
    torch = sys.modules["torch"]
    found: dict[Hashable, Tensor] = {}
    for weight in compat.own_parameters(module):
        if weight is not None and (type(weight) is torch.nn.Parameter or not torch.nn.parameter.is_lazy(weight)):
            found[id(weight)] = weight
    if type(module).__module__.startswith(("torch.nn.modules.", "transformers.")):
        return found
    unpacked = [tensor for _, tensors in packed_tensors(module) for tensor in tensors]
    return found | {(id(module), number): tensor for number, tensor in enumerate(unpacked)}


def packed_tensors(module: Module) -> list[tuple[object, list[Tensor]]]:
    """Each of a module's opaque containers, and the weights in it."""
    containers = [value for value in vars(module).values() if type(value) is sys.modules["torch"].ScriptObject]
    return [(packed, list(tensors_in(compat.unpacked_weights(module, packed)))) for packed in containers]
