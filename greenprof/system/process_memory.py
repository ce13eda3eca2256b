"""The peak of this process's resident memory over a window."""

import contextlib
import mmap
import os
import re
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import psutil

from greenprof._util.kernel_files import read_attribute
from greenprof.results.records.usage import MemoryUse
from greenprof.results.units import quantity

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


class _MemoryReading(NamedTuple):
    rss_bytes: int
    mark_bytes: int
    page_faults: int


def _read() -> _MemoryReading:
    if sys.platform == "win32":
        info = psutil.Process().memory_info()
        return _MemoryReading(info.rss, info.peak_wset, 0)  # its faults include those of mapped files
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    if sys.platform == "linux" and (status := _STATUS.search(read_attribute(_STATUS_FILE))):
        rss_bytes, mark_bytes = int(status[2]) * 1024, int(status[1]) * 1024
    else:  # some sandboxes leave the mark out of that file
        rss_bytes = psutil.Process().memory_info().rss
        mark_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return _MemoryReading(rss_bytes, mark_bytes, usage.ru_minflt)


def _reset_mark() -> None:
    with contextlib.suppress(OSError):  # only Linux can
        Path("/proc/self/clear_refs").write_bytes(b"5")


class PeakMemory:
    """Follows resident memory from when it is made until `close`.

    Resetting the process's high-water mark makes the peak exact, but lowers the `ru_maxrss` that the user may read.
    """

    def __init__(self, *, resets_mark: bool) -> None:
        self._missed_at_s = 0.0
        self._is_rising = self._has_just_missed = False
        self._possible_bytes = 0  # an upper bound: the faults may also be of many small temporaries
        with _lock:
            if resets_mark:
                for window in _open:  # they take the mark before it goes
                    window.resident_bytes()
                _reset_mark()
            self._latest = _read()
            self.start_bytes = self._recent_peak = self._latest.rss_bytes
            self._high_water = HighWater(self.start_bytes, self._latest.mark_bytes)
            _open.add(self)

    def resident_bytes(self) -> int:
        """Takes a reading."""
        with _lock:
            before, self._latest = self._latest, _read()
            rss_bytes, mark_bytes, page_faults = self._latest
            self._recent_peak = max(self._recent_peak, self._high_water.observe(rss_bytes, mark_bytes))
            peak_bytes = self._high_water.peak_bytes
            if rss_bytes - before.rss_bytes > _NOISE_BYTES / 4 and rss_bytes > peak_bytes - _SPIKE_BYTES:
                self._is_rising = True
            touched_bytes = (page_faults - before.page_faults) * mmap.PAGESIZE
            possible_bytes = min(before.rss_bytes + touched_bytes, peak_bytes + self._high_water.doubt_bytes)
            if possible_bytes > peak_bytes + _SPIKE_BYTES:
                self._has_just_missed, self._possible_bytes = True, max(self._possible_bytes, possible_bytes)
            return rss_bytes

    def interval_s(self, elapsed_s: float) -> float:
        """The time to the next reading: as long as a new peak would take to build up, and short while one does."""
        is_rising, self._is_rising = self._is_rising, False
        if self._has_just_missed:
            self._has_just_missed, self._missed_at_s = False, elapsed_s
        to_new_peak_s = (self._high_water.peak_bytes - self._latest.rss_bytes + _SPIKE_BYTES) / _FASTEST_BYTES_PER_S
        if self._high_water.doubt_bytes < _SPIKE_BYTES / 2:  # the mark will catch any spike
            return _IDLE_INTERVAL_S
        return (
            _RISING_INTERVAL_S if is_rising else max(to_new_peak_s, (elapsed_s - self._missed_at_s) / _WANTED_SAMPLES)
        )

    def sample(self) -> int:
        """The highest level since the last sample."""
        with _lock:
            self.resident_bytes()
            recent, self._recent_peak = self._recent_peak, 0
        return recent

    def close(self) -> None:
        with _lock:
            _open.discard(self)

    def use(self) -> MemoryUse:
        is_exact = self._high_water.doubt_bytes < _NOISE_BYTES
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


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()
    _open.clear()


_lock = threading.RLock()
_open: set[PeakMemory] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)


# The peak of some memory over a window, from a high-water mark that belongs to the whole process.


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
    def doubt_bytes(self) -> int:
        """By how much the true peak could be higher."""
        return max(0, self._ceiling_bytes - self.peak_bytes)
