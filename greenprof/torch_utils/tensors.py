"""Finds the sizes and the storages of tensors, a module's weights, and all the tensors in the process."""

from __future__ import annotations

import copy
import functools
import gc
import itertools
import math
import operator
import sys
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import tensors_in

if TYPE_CHECKING:
    from torch import Tensor, UntypedStorage
    from torch.nn import Module
    from torch.optim import Optimizer


_CUDA_UNIT_BYTES = 512  # torch's allocator rounds every request up to a multiple of this


def bytes_of(tensor: Tensor) -> int:
    """Gives the bytes of a tensor's elements. For a sparse tensor, that is its indices and its values."""
    torch = sys.modules["torch"]
    if tensor.layout is not torch.strided and (parts := _parts_of_sparse(tensor)):
        return sum(map(bytes_of, parts))
    dense = compat.values_of_jagged(tensor) if tensor.layout is torch.jagged else tensor
    return int(dense.numel()) * tensor.element_size()


def measure_output(output: Any) -> tuple[int, Tensor | None]:
    """Gives the bytes of all the tensors in a module's output, and the first of them."""
    torch = sys.modules["torch"]
    plain, strided = torch.Tensor, torch.strided
    if type(output) is plain and output.layout is strided:
        return output.nbytes, output
    parts: Any = [one for one in output if one is not None] if type(output) is tuple else None
    is_flat = parts and all(type(part) is plain for part in parts)  # the walker would take many times as long
    tensors = {id(tensor): tensor for tensor in (parts if is_flat else tensors_in(output))}.values()
    return sum(map(bytes_of, tensors)), next(iter(tensors), None)


def is_lazy(model: Module) -> bool:
    """Says whether some of a model's weights or buffers get their sizes only in its first call."""
    return any(map(sys.modules["torch"].nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def copy_of_lazy(model: Module) -> Module:
    """Copies a lazy model. torch cannot copy a buffer that has no size yet, so `deepcopy` gets those ready-made."""
    parameter = sys.modules["torch"].nn.parameter
    empty = (buffer for buffer in model.buffers() if parameter.is_lazy(buffer))
    made = {id(one): parameter.UninitializedBuffer(one.requires_grad, one.device, one.dtype) for one in empty}
    return copy.deepcopy(model, made)


def learned_tensors(module: Module) -> dict[Hashable, Tensor]:
    """Gives a module's own weights, packed ones too, each under a key that tied weights share."""
    found: dict[Hashable, Tensor] = {}
    for weight in compat.own_parameters(module):
        if weight is not None and type(weight).__name__ != "UninitializedParameter":
            found[id(weight)] = weight
    if not may_pack_weights(type(module)):
        return found
    unpacked = [tensor for _, tensors in packed_tensors(module) for tensor in tensors]
    return found | {(id(module), number): tensor for number, tensor in enumerate(unpacked)}


def may_pack_weights(kind: type) -> bool:
    """Says whether modules of this class could keep weights in the opaque containers of quantised kernels."""
    return not kind.__module__.startswith(("torch.nn.modules.", "transformers."))


def elements_of(weight: Tensor) -> int:
    """Counts a weight's elements. bitsandbytes packs two 4-bit ones into a byte, and keeps the true shape apart."""
    shape = (
        None if type(weight).__name__ != "Params4bit" else getattr(getattr(weight, "quant_state", None), "shape", None)
    )
    return weight.numel() if shape is None else math.prod(shape)


def packed_tensors(module: Module) -> list[tuple[object, list[Tensor]]]:
    """Lists a quantised module's opaque containers, each with the weights in it."""
    containers = [value for value in vars(module).values() if type(value) is sys.modules["torch"].ScriptObject]
    return [(packed, list(tensors_in(compat.unpacked_weights(module, packed)))) for packed in containers]


def storages_of(tensor: Tensor) -> list[UntypedStorage]:
    """Lists the storages behind a tensor, without running any of a subclass's own code.

    Views and tied weights share a storage, so counting storages counts each byte once.
    """
    torch = sys.modules["torch"]
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) or compat.is_fake(tensor):
        return _storages_of_plain(tensor)
    attributes = compat.attributes_of_wrapper(tensor)
    if inner := [value for value in attributes if issubclass(type(value), torch.Tensor) and value is not tensor]:
        return [storage for part in inner for storage in storages_of(part)]
    with compat.without_subclass_code():
        return _storages_of_plain(tensor)


def _storages_of_plain(tensor: Tensor) -> list[UntypedStorage]:
    torch = sys.modules["torch"]
    try:
        return [torch.Tensor.untyped_storage(tensor)]
    except RuntimeError:  # it is sparse, or its memory belongs to a library such as oneDNN
        return [part.untyped_storage() for part in _parts_of_sparse(tensor)]


def _parts_of_sparse(tensor: Tensor) -> tuple[Tensor, ...]:
    """Gives the indices and the values of a sparse tensor, and nothing for any other."""
    torch = sys.modules["torch"]
    with torch.no_grad():
        if tensor.layout is torch.sparse_coo:
            return compat.parts_of_coo(tensor)
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            return tensor.crow_indices(), tensor.col_indices(), tensor.values()
        if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
            return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    return ()


def device_of(storage: UntypedStorage) -> str | None:
    """Gives the name of a storage's device, or None for a meta storage, which has a size but no memory."""
    return _device_name(storage.device)


@functools.cache
def _device_name(device: object) -> str | None:
    return None if str(device) == "meta" else str(device)


def allocated_bytes(size: int, device: str) -> int:
    """Rounds a size up as the device's allocator does."""
    return -(-size // _CUDA_UNIT_BYTES) * _CUDA_UNIT_BYTES if device.startswith("cuda") else size


class Instances(NamedTuple):
    """The tensors and the optimizers that are alive in the process."""

    tensors: list[Tensor]
    optimizers: list[Optimizer]


def all_instances() -> Instances:
    """Finds every tensor and optimizer through the garbage collector, so that nothing has to be registered."""
    torch = sys.modules["torch"]
    found = instances_of(_with_subclasses(torch.Tensor) | _with_subclasses(torch.optim.Optimizer))
    tensors = [one for one in found if issubclass(type(one), torch.Tensor)]
    with compat.without_subclass_code():
        gradients = [gradient for tensor in tensors if (gradient := compat.gradient_of(tensor)) is not None]
    return Instances(tensors + gradients, [one for one in found if not issubclass(type(one), torch.Tensor)])


def instances_of(kinds: set[type]) -> list[Any]:
    """Lists the live objects of exactly these types."""
    # All in one call into C. Python could otherwise switch to a thread whose half-built tuples we were holding.
    objects: list[Any] = []
    found: list[Any] = []
    steps: list[Callable[[], None]] = [
        functools.partial(objects.extend, itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()]))),
        functools.partial(found.extend, itertools.compress(objects, map(kinds.__contains__, map(type, objects)))),
        objects.clear,  # it holds itself, and so would keep every object alive until the next full collection
    ]
    list(map(operator.call, steps))
    return found


def _with_subclasses(base: type) -> set[type]:
    kinds = [base]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return set(kinds)
