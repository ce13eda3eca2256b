"""What torch knows about CUDA and MPS. Nothing here imports torch or initialises CUDA."""

import contextlib
import sys
from typing import Any


def loaded_torch() -> Any:
    """torch, if the user's code has finished importing it."""
    torch = sys.modules.get("torch")
    return None if getattr(getattr(torch, "__spec__", None), "_initializing", False) else torch


def _cuda() -> Any:
    torch = loaded_torch()
    return torch.cuda if torch is not None and torch.cuda.is_initialized() else None


def _devices_in_use() -> list[int]:
    """Synchronising any other device would create a context on it, which takes its memory."""
    if (cuda := _cuda()) is None:
        return []
    return [index for index in range(cuda.device_count()) if loaded_torch()._C._cuda_hasPrimaryContext(index)]


def cuda_uuids() -> list[str]:
    """The visible NVIDIA devices in torch's order; empty until CUDA is initialised."""
    cuda = _cuda()
    if cuda is None or loaded_torch().version.hip:
        return []
    return [str(cuda.get_device_properties(index).uuid) for index in range(cuda.device_count())]


def synchronize() -> None:
    """Wait for queued GPU work."""
    for index in _devices_in_use():
        if not _cuda().is_current_stream_capturing():
            _cuda().synchronize(index)
    torch = loaded_torch()
    if sys.platform == "darwin" and torch is not None and torch.backends.mps.is_available():
        torch.mps.synchronize()


def release_cache() -> None:
    with contextlib.suppress(RuntimeError):
        if cuda := _cuda():
            cuda.empty_cache()


class CudaPeaks:
    """torch's peak allocated and reserved bytes per device, while this window is open.

    torch has one mark per device, so opening a window first hands that mark to the open ones.
    """

    def __init__(self) -> None:
        self.peaks: dict[int, dict[str, int]] = {}
        for window in list(_open):
            window._take_marks()
        for index in _devices_in_use():
            _cuda().reset_peak_memory_stats(index)
        _open.add(self)

    def close(self) -> dict[int, dict[str, int]]:
        _open.discard(self)
        with contextlib.suppress(RuntimeError):  # the block may have left CUDA in an error state
            self._take_marks()
        return self.peaks

    def _take_marks(self) -> None:
        for index in _devices_in_use():
            stats = _cuda().memory_stats_as_nested_dict(index)
            peaks = self.peaks.setdefault(index, {})
            for kind in ("allocated", "reserved"):
                name = f"peak_{kind}_bytes"
                peaks[name] = max(peaks.get(name, 0), stats[f"{kind}_bytes"]["all"]["peak"])


_open: set[CudaPeaks] = set()
