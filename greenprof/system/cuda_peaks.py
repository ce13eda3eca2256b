"""The peaks of torch's CUDA allocator over a window."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

from greenprof._util.patching import Function, Patch
from greenprof.results.records.notes import Failures
from greenprof.system.process_memory import HighWater
from greenprof.torch_utils import compat, devices

_ACTION = "Reading torch's GPU memory"


class DevicePeaks(NamedTuple):
    allocated: HighWater
    reserved: HighWater

    @property
    def is_sampled(self) -> bool:
        return bool(self.allocated.doubt_bytes or self.reserved.doubt_bytes)


class CudaPeaks:
    """Follows torch's allocated and reserved bytes on each device, from `start` until `close`.

    torch keeps one mark for each, which the user may read with `max_memory_allocated()` and may reset.
    """

    def __init__(self, failures: Failures) -> None:
        self.devices: dict[int, DevicePeaks] = {}
        self._failures = failures
        self._patches: list[Patch] = []
        self._has_started = False

    def start(self, *, resets_marks: bool) -> None:
        if resets_marks:
            read_allocator()  # other windows take the marks before they go
            for index in devices.cuda_devices_in_use():
                devices.cuda().reset_peak_memory_stats(index)
        _open.append(self)
        self.read()
        self._has_started = True

    def read(self) -> None:
        """Any thread may call it."""
        with self._failures.contained(_ACTION), _lock:
            if self in _open and devices.cuda_devices_in_use():
                self._watch_resets()
                read_allocator()

    def close(self) -> None:
        self.read()
        with _lock:
            if self in _open:
                _open.remove(self)
            while self._patches:
                self._patches.pop().undo()

    def _watch_resets(self) -> None:
        for private in () if self._patches else compat.RESETS_OF_PEAKS:
            if private.get():
                patch = _patch_of(private.owner(), private.name)
                patch.apply()
                self._patches.append(patch)

    def _observe(self, index: int, readings: list[tuple[int, int]]) -> None:
        if index not in self.devices:  # a device that is first used inside the window starts from nothing
            starts = [(0, 0)] * 2 if self._has_started else readings
            self.devices[index] = DevicePeaks(*(HighWater(*start) for start in starts))
        for high_water, reading in zip(self.devices[index], readings, strict=True):
            high_water.observe(*reading)


def read_allocator(*, with_temporaries: bool = False) -> int:
    """Gives the bytes that are allocated on all GPUs. Every open window takes this as a sample.

    `with_temporaries` counts all that was allocated since the last reading as alive at once, as within one expression.
    """
    allocated_bytes = 0
    with _lock:
        for index in devices.cuda_devices_in_use():
            stats = devices.cuda().memory_stats_as_nested_dict(index)
            allocated, reserved = (stats[name]["all"] for name in ("allocated_bytes", "reserved_bytes"))
            level, freed = allocated["current"], allocated.get("freed", 0)
            allocated_bytes += level
            if with_temporaries:
                level = min(level + freed - _freed_bytes.get(index, freed), allocated["peak"])
            _freed_bytes[index] = freed
            for window in _open:
                window._observe(index, [(level, allocated["peak"]), (reserved["current"], reserved["peak"])])
    return allocated_bytes


def needs_samples() -> bool:
    """Whether some window is below an earlier record, so that only samples can tell its peak."""
    return any(peaks.allocated.doubt_bytes for window in _open[:] for peaks in list(window.devices.values()))


def sample_after_each_operator() -> Callable[[], object]:
    """Samples after each call of a torch function in this thread. Gives the function that ends this."""
    torch = sys.modules["torch"]

    def sample(frame: FrameType, event: str, function: object) -> None:
        if event == "c_return":
            is_method = isinstance(getattr(function, "__self__", None), torch.Tensor)
            if is_method or getattr(function, "__module__", None) == "torch":
                _sample(with_temporaries=True)

    def end() -> None:
        if sys.getprofile() is sample:
            sys.setprofile(None)

    if sys.getprofile() is not None:  # another profiler is at work
        return bool
    compat.hide_from_dynamo(sample, with_callees=True)
    _sample()
    sys.setprofile(sample)
    return end


def _sample(*, with_temporaries: bool = False) -> None:
    with contextlib.suppress(Exception):  # each window notes the failure when it next reads
        read_allocator(with_temporaries=with_temporaries)


@functools.cache
def _patch_of(owner: object, name: str) -> Patch:
    def wrap(original: Function, is_active: Callable[[], bool]) -> Function:
        def reset(*args: object, **kwargs: object) -> object:
            _sample()
            return original(*args, **kwargs)

        return reset

    return Patch(owner, name, wrap)


_lock = threading.RLock()
_open: list[CudaPeaks] = []
_freed_bytes: dict[int, int] = {}  # by each device, in all, at the last reading


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
