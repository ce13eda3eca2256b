"""What torch knows about CUDA and MPS. Nothing here imports torch or initialises CUDA."""

import contextlib
import sys
from types import ModuleType
from typing import NamedTuple

from greenprof import torch_compat


def loaded_torch() -> ModuleType | None:
    """torch, if the user's code has finished importing it."""
    torch = sys.modules.get("torch")
    return None if getattr(getattr(torch, "__spec__", None), "_initializing", False) else torch


def _torch_with_cuda() -> ModuleType | None:
    torch = loaded_torch()
    return torch if torch is not None and torch.cuda.is_initialized() else None


def _devices_in_use(torch: ModuleType) -> list[int]:
    """Synchronising any other device would create a context on it, which takes its memory."""
    has_context = torch_compat.HAS_CUDA_CONTEXT.get(lambda index: index == torch.cuda.current_device())
    return [index for index in range(torch.cuda.device_count()) if has_context(index)]


def cuda() -> ModuleType:
    return sys.modules["torch"].cuda


def cuda_devices_in_use() -> list[int]:
    torch = _torch_with_cuda()
    return _devices_in_use(torch) if torch else []


def can_record_events() -> bool:
    """An event that is recorded or read while a CUDA graph is being captured would spoil the graph."""
    torch = _torch_with_cuda()
    return torch is not None and not torch.cuda.is_current_stream_capturing()


def allocated_bytes() -> int:
    """By torch's allocator, on all GPUs."""
    stats = (cuda().memory_stats_as_nested_dict(index) for index in cuda_devices_in_use())
    return sum(device["allocated_bytes"]["all"]["current"] for device in stats)


def cuda_uuids() -> list[str]:
    """The visible NVIDIA devices in torch's order; empty until CUDA is initialised."""
    torch = _torch_with_cuda()
    if torch is None or torch.version.hip:
        return []
    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]


def may_queue_work() -> bool:
    """Whether `synchronize` can have anything to wait for."""
    return _torch_with_cuda() is not None or (sys.platform == "darwin" and loaded_torch() is not None)


def synchronize() -> None:
    """Wait for queued GPU work."""
    if torch := _torch_with_cuda():
        for index in _devices_in_use(torch):
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.synchronize(index)
    if sys.platform == "darwin" and (torch := loaded_torch()) and torch.backends.mps.is_available():
        torch.mps.synchronize()


def release_cache() -> None:
    with contextlib.suppress(RuntimeError):
        if torch := _torch_with_cuda():
            torch.cuda.empty_cache()


class CudaPeak(NamedTuple):
    allocated_bytes: int = 0
    reserved_bytes: int = 0


class CudaPeaks:
    """torch's peak allocated and reserved bytes per device, while this window is open.

    torch has one mark per device, so opening a window first hands that mark to the open ones.
    """

    def __init__(self) -> None:
        self.peaks: dict[int, CudaPeak] = {}
        for window in list(_open):
            window._take_marks()
        if torch := _torch_with_cuda():
            for index in _devices_in_use(torch):
                torch.cuda.reset_peak_memory_stats(index)
        _open.add(self)

    def close(self) -> None:
        _open.discard(self)
        with contextlib.suppress(RuntimeError):  # the block may have left CUDA in an error state
            self._take_marks()

    def _take_marks(self) -> None:
        if (torch := _torch_with_cuda()) is None:
            return
        for index in _devices_in_use(torch):
            stats, before = torch.cuda.memory_stats_as_nested_dict(index), self.peaks.get(index, CudaPeak())
            self.peaks[index] = CudaPeak(
                max(before.allocated_bytes, stats["allocated_bytes"]["all"]["peak"]),
                max(before.reserved_bytes, stats["reserved_bytes"]["all"]["peak"]),
            )


_open: set[CudaPeaks] = set()
