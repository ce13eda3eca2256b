"""The memory that one object owns, and the objects that it holds out of the garbage collector's sight.

Everything is read through the base classes' own descriptors, so that no property of a subclass runs.
"""

import mmap
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from greenprof.torch_utils import autograd, compat
from greenprof.torch_utils.tensors_storages import allocated_bytes, device_of, storages_of


class Buffer(NamedTuple):
    device: str
    address: int
    size: int


Contents = tuple[list[Buffer], Iterable[object]]


def of_tensor(tensor: Any) -> Contents:
    buffers = [buffer for storage in storages_of(tensor) for buffer in of_storage(storage)[0]]
    node = sys.modules["torch"].Tensor.grad_fn.__get__(tensor)
    return buffers, [compat.gradient_of(tensor), node]


def of_storage(storage: Any) -> Contents:
    if (device := device_of(storage)) is None:
        return [], ()
    try:
        return [Buffer(device, storage.data_ptr(), allocated_bytes(storage.nbytes(), device))], ()
    except RuntimeError:  # it only stands in for data that is elsewhere
        return [], ()


def of_node(node: Any) -> Contents:
    return [], [*autograd.kept_by(node), *autograd.nodes_before(node), *compat.unpack_hooks_of(node)]


def of_saved_slot(slot: Any) -> Contents:
    """A checkpoint keeps its inputs in these."""
    try:
        return [], [getattr(slot, "data", None)]
    except RuntimeError:  # already freed
        return [], ()


def of_array(array: Any) -> Contents:
    """A view keeps the whole of its base alive. A mapped file is the operating system's to drop."""
    ndarray = sys.modules["numpy"].ndarray
    base, plain = ndarray.base.__get__(array), ndarray.view(array, ndarray)
    if issubclass(type(base), ndarray | mmap.mmap):
        return [], [base]
    # A window or a broadcast shows the same memory many times, so its extent counts and not its `nbytes`.
    reaches = [stride * (length - 1) for length, stride in zip(plain.shape, plain.strides, strict=True)]
    start = plain.__array_interface__["data"][0] + sum(reach for reach in reaches if reach < 0)
    buffer = Buffer("cpu", start, sum(map(abs, reaches)) + plain.itemsize if plain.size else 0)
    return [buffer], plain.flat if plain.dtype == object else [base]


def of_arrow(data: Any) -> Contents:
    """pandas keeps its text in these."""
    if hasattr(data, "columns"):
        return [], data.columns
    if hasattr(data, "chunks"):
        return [], data.chunks
    return [Buffer("cpu", buffer.address, buffer.size) for buffer in data.buffers() if buffer is not None], ()
