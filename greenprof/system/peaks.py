"""Follows the peaks of memory over a window: the process's resident memory, and torch's CUDA allocator."""

import contextlib
import ctypes
import functools
import mmap
import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import psutil

from greenprof._util.kernel_files import read_attribute
from greenprof._util.patching import Function, Patch
from greenprof.results.records.notes import Failures
from greenprof.results.records.usage import MemoryUse
from greenprof.results.units import quantity
from greenprof.torch_utils import compat, devices

_EXACT = "This is exact: it is the operating system's own high-water mark."
_SAMPLED = "Sampled at intervals, because the process had used more memory before, so a short spike may be missed."
_MISSED = " Page faults show that memory may have reached {} between two samples."
_FOR_EXACT = " On Linux, `memory=True` gives the exact peak." if sys.platform == "linux" else ""
_STATUS_FILE = Path("/proc/self/status")
_STATUS = re.compile(rb"VmHWM:\s+(\d+) kB.*?VmRSS:\s+(\d+) kB", re.DOTALL)

_NOISE_BYTES = 4 << 20  # the kernel's counts lag by about this much
_SPIKE_BYTES = 64 << 20  # the smallest that sampling sets out to catch
_FASTEST_BYTES_PER_S = 8e9  # at which a process can fill new pages
_RISING_INTERVAL_S, _IDLE_INTERVAL_S = 0.001, 1.0
_WANTED_SAMPLES = 1000  # the interval grows with the time since a spike was last missed


class HighWater:
    """Follows a level and its high-water mark. The mark may hold an earlier record, and anybody may reset it.

    A mark that has moved was set inside the window, so it is the window's. Below an earlier record, only the levels
    that were read tell the peak.
    """

    def __init__(self, level_bytes: int, mark_bytes: int) -> None:
        self.peak_bytes = level_bytes
        self._mark_bytes = self._ceiling_bytes = mark_bytes

    def observe(self, level_bytes: int, mark_bytes: int) -> int:
        """Gives the highest level that is known to have been reached since the last reading."""
        reached = max(level_bytes, mark_bytes if mark_bytes != self._mark_bytes else 0)
        self._mark_bytes, self._ceiling_bytes = mark_bytes, max(self._ceiling_bytes, mark_bytes)
        self.peak_bytes = max(self.peak_bytes, reached)
        return reached

    @property
    def uncertainty_bytes(self) -> int:
        """Gives how much higher the true peak could be."""
        return max(0, self._ceiling_bytes - self.peak_bytes)


class PeakMemory:
    """Follows resident memory from when it is made until `close`.

    Resetting the process's high-water mark makes the peak exact, but lowers the `ru_maxrss` that the user may read.
    """

    def __init__(self, *, resets_mark: bool) -> None:
        self._missed_at_s = 0.0
        self._is_rising = self._has_just_missed = False
        self._possible_bytes = 0  # an upper bound: the faults may also be of many small temporaries
        with _rss_lock:
            if resets_mark:
                for window in _open_rss:  # they take the mark before it goes
                    window.resident_bytes()
                _reset_mark()
            self._latest = _read_rss()
            self.start_bytes = self._recent_peak = self._latest.rss_bytes
            self._high_water = HighWater(self.start_bytes, self._latest.mark_bytes)
            _open_rss.add(self)

    def resident_bytes(self) -> int:
        """Takes a reading, and notes whether a peak is building up or may have been missed."""
        with _rss_lock:
            before, self._latest = self._latest, _read_rss()
            rss_bytes, mark_bytes, page_faults = self._latest
            self._recent_peak = max(self._recent_peak, self._high_water.observe(rss_bytes, mark_bytes))
            peak_bytes = self._high_water.peak_bytes
            if rss_bytes - before.rss_bytes > _NOISE_BYTES / 4 and rss_bytes > peak_bytes - _SPIKE_BYTES:
                self._is_rising = True
            touched_bytes = (page_faults - before.page_faults) * mmap.PAGESIZE
            possible_bytes = min(before.rss_bytes + touched_bytes, peak_bytes + self._high_water.uncertainty_bytes)
            if possible_bytes > peak_bytes + _SPIKE_BYTES:
                self._has_just_missed, self._possible_bytes = True, max(self._possible_bytes, possible_bytes)
            return rss_bytes

    def interval_s(self, elapsed_s: float) -> float:
        """Chooses the time to the next reading: as long as a new peak would take to build, and short while one does."""
        is_rising, self._is_rising = self._is_rising, False
        if self._has_just_missed:
            self._has_just_missed, self._missed_at_s = False, elapsed_s
        to_new_peak_s = (self._high_water.peak_bytes - self._latest.rss_bytes + _SPIKE_BYTES) / _FASTEST_BYTES_PER_S
        if self._high_water.uncertainty_bytes < _SPIKE_BYTES / 2:  # the mark will catch any spike
            return _IDLE_INTERVAL_S
        usual_s = max(to_new_peak_s, (elapsed_s - self._missed_at_s) / _WANTED_SAMPLES)
        return _RISING_INTERVAL_S if is_rising else usual_s

    def sample(self) -> int:
        """Gives the highest level since the last sample, for the timeline."""
        with _rss_lock:
            self.resident_bytes()
            recent, self._recent_peak = self._recent_peak, 0
        return recent

    def close(self) -> None:
        with _rss_lock:
            _open_rss.discard(self)

    def use(self) -> MemoryUse:
        is_exact = self._high_water.uncertainty_bytes < _NOISE_BYTES
        peak_bytes = self._high_water.peak_bytes
        has_missed = self._possible_bytes > peak_bytes + _SPIKE_BYTES
        sampled = _SAMPLED + _MISSED.format(quantity(self._possible_bytes, "B")) * has_missed + _FOR_EXACT
        return MemoryUse(
            peak_bytes=peak_bytes,
            peak_delta_bytes=peak_bytes - self.start_bytes,
            growth_bytes=self._latest.rss_bytes - self.start_bytes,
            is_sampled=not is_exact,
            method=_EXACT if is_exact else sampled,
        )


class _MemoryReading(NamedTuple):
    """The process's resident memory, its high-water mark and its count of minor page faults, at one moment."""

    rss_bytes: int
    mark_bytes: int
    page_faults: int


def _read_rss() -> _MemoryReading:
    if sys.platform == "win32":
        info = psutil.Process().memory_info()
        return _MemoryReading(info.rss, info.peak_wset, 0)  # its faults include those of mapped files
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    if sys.platform == "linux" and (status := _STATUS.search(read_attribute(_STATUS_FILE))):
        rss_bytes, mark_bytes = int(status[2]) * 1024, int(status[1]) * 1024
    elif footprint := _footprint_on_macos():
        rss_bytes, mark_bytes = footprint
    else:  # some sandboxes leave the mark out of that file
        rss_bytes = psutil.Process().memory_info().rss
        mark_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return _MemoryReading(rss_bytes, mark_bytes, usage.ru_minflt)


def _footprint_on_macos() -> tuple[int, int] | None:
    """Gives the physical footprint and its high-water mark. RSS leaves out Metal's buffers and compressed memory."""
    read = _rusage_reader() if sys.platform == "darwin" else None
    usage = (ctypes.c_uint64 * 64)()  # a `struct rusage_info_v4`, with room to spare
    return (usage[9], usage[30]) if read and read(os.getpid(), 4, usage) == 0 else None


@functools.cache
def _rusage_reader() -> Callable[..., int] | None:
    return getattr(ctypes.PyDLL(None), "proc_pid_rusage", None)


def _reset_mark() -> None:
    with contextlib.suppress(OSError):  # only Linux can
        Path("/proc/self/clear_refs").write_bytes(b"5")


class DevicePeaks(NamedTuple):
    """The peaks of the allocated and the reserved bytes on one GPU."""

    allocated: HighWater
    reserved: HighWater

    @property
    def is_sampled(self) -> bool:
        return bool(self.allocated.uncertainty_bytes or self.reserved.uncertainty_bytes)


class CudaPeaks:
    """Follows torch's allocated and reserved bytes on each device, from `start` until `close`.

    torch keeps one mark for each, which the user may read with `max_memory_allocated()` and may reset.
    """

    def __init__(self, failures: Failures) -> None:
        self.devices: dict[int, DevicePeaks] = {}
        self._failures = failures
        self._patches: list[Patch] = []  # on torch's functions that reset the marks
        self._has_started = False

    def start(self, *, resets_marks: bool) -> None:
        if resets_marks:
            read_allocator()  # other windows take the marks before they go
            for index in devices.cuda_devices_in_use():
                devices.cuda().reset_peak_memory_stats(index)
        _open_cuda.append(self)
        self.read()
        self._has_started = True

    def read(self) -> None:
        """Takes a reading on each GPU in use. Any thread may call it."""
        with self._failures.contained("Reading torch's GPU memory"), _cuda_lock:
            if self in _open_cuda and devices.cuda_devices_in_use():
                self._watch_resets()
                read_allocator()

    def close(self) -> None:
        self.read()
        with _cuda_lock:
            if self in _open_cuda:
                _open_cuda.remove(self)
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
    with _cuda_lock:
        for index in devices.cuda_devices_in_use():
            stats = devices.cuda().memory_stats_as_nested_dict(index)
            allocated, reserved = (stats[name]["all"] for name in ("allocated_bytes", "reserved_bytes"))
            level, freed = allocated["current"], allocated.get("freed", 0)
            allocated_bytes += level
            if with_temporaries:
                level = min(level + freed - _freed_bytes.get(index, freed), allocated["peak"])
            _freed_bytes[index] = freed
            for window in _open_cuda:
                window._observe(index, [(level, allocated["peak"]), (reserved["current"], reserved["peak"])])
    return allocated_bytes


def needs_samples() -> bool:
    """Says whether some window is below an earlier record on a GPU, so that only samples can tell its peak."""
    return any(peaks.allocated.uncertainty_bytes for window in _open_cuda[:] for peaks in list(window.devices.values()))


def sample_after_each_operator() -> Callable[[], object]:
    """Samples after each call of a torch function in this thread. Gives the function that ends this."""
    torch = sys.modules["torch"]

    def sample(frame: FrameType, event: str, function: object) -> None:
        if event == "c_return":
            is_method = isinstance(getattr(function, "__self__", None), torch.Tensor)
            if is_method or getattr(function, "__module__", None) == "torch":
                _sample_allocator(with_temporaries=True)

    def end() -> None:
        if sys.getprofile() is sample:
            sys.setprofile(None)

    if sys.getprofile() is not None:  # another profiler is at work
        return bool
    compat.hide_from_dynamo(sample, with_callees=True)
    _sample_allocator()
    sys.setprofile(sample)
    return end


def _sample_allocator(*, with_temporaries: bool = False) -> None:
    with contextlib.suppress(Exception):  # each window notes the failure when it next reads
        read_allocator(with_temporaries=with_temporaries)


@functools.cache
def _patch_of(owner: object, name: str) -> Patch:
    """Gives the patch that takes a reading just before this function resets the marks. All windows share it."""

    def wrap(original: Function, is_active: Callable[[], bool]) -> Function:
        def reset(*args: object, **kwargs: object) -> object:
            _sample_allocator()
            return original(*args, **kwargs)

        return reset

    return Patch(owner, name, wrap)


_rss_lock, _cuda_lock = threading.RLock(), threading.RLock()
_open_rss: set[PeakMemory] = set()
_open_cuda: list[CudaPeaks] = []
_freed_bytes: dict[int, int] = {}  # by each device, in all, at the last reading


def _forget_parent() -> None:
    global _rss_lock, _cuda_lock
    _rss_lock, _cuda_lock = threading.RLock(), threading.RLock()
    _open_rss.clear()
    _open_cuda.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
