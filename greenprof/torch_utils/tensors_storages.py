"""The storages behind a tensor. Views and tied weights share one, so counting storages counts each byte once."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING

from greenprof.torch_utils import compat

if TYPE_CHECKING:
    from torch import Tensor, UntypedStorage

_CUDA_UNIT_BYTES = 512  # torch's allocator rounds every request up to a multiple of this


def storages_of(tensor: Tensor) -> list[UntypedStorage]:
    """It runs none of a subclass's own code."""
    torch = sys.modules["torch"]
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) or compat.is_fake(tensor):
        return _of_plain(tensor)
    attributes = compat.attributes_of_wrapper(tensor)
    if inner := [value for value in attributes if issubclass(type(value), torch.Tensor) and value is not tensor]:
        return [storage for part in inner for storage in storages_of(part)]
    with compat.without_subclass_code():
        return _of_plain(tensor)


def _of_plain(tensor: Tensor) -> list[UntypedStorage]:
    torch = sys.modules["torch"]
    try:
        return [torch.Tensor.untyped_storage(tensor)]
    except RuntimeError:  # it is sparse, or its memory belongs to a library such as oneDNN
        return [part.untyped_storage() for part in _parts_of_sparse(tensor)]


def _parts_of_sparse(tensor: Tensor) -> tuple[Tensor, ...]:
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
    """None for a storage that has a size but no memory."""
    return _name_of(storage.device)


@functools.cache
def _name_of(device: object) -> str | None:
    return None if str(device) == "meta" else str(device)


def allocated_bytes(size: int, device: str) -> int:
    return -(-size // _CUDA_UNIT_BYTES) * _CUDA_UNIT_BYTES if device.startswith("cuda") else size
