"""The true peak of this process's resident memory over a window."""

import contextlib
import mmap
import os
import re
import sys
import threading

import psutil

from greenprof.results.records.usage import MemoryUse

_EXACT = "This is exact: it is the operating system's own high-water mark."
_SAMPLED = "Sampled at intervals, so a short spike may be missed. Only Linux lets a process reset its high-water mark."

_STATUS = re.compile(rb"VmHWM:\s+(\d+) kB.*?VmRSS:\s+(\d+) kB", re.DOTALL)


def _read(status: int | None) -> tuple[int, int]:
    """Resident bytes now, and their high-water mark."""
    if status is not None and (match := _STATUS.search(os.pread(status, 1 << 16, 0))):
        return int(match[2]) * 1024, int(match[1]) * 1024
    info = psutil.Process().memory_info()
    if sys.platform == "win32":
        return info.rss, info.peak_wset
    import resource

    return info.rss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _reset_mark() -> bool:
    try:
        with open("/proc/self/clear_refs", "wb", buffering=0) as control:
            control.write(b"5")
    except OSError:
        return False
    return True


class PeakMemory:
    """The process has one mark, so opening a window first hands that mark to the open ones."""

    def __init__(self) -> None:
        # Kept open: every system call hands the GIL to and fro, which costs the user's thread time.
        self._files: dict[str, int] = {}
        with contextlib.suppress(OSError):
            for name in ("status", "statm") if sys.platform == "linux" else ():
                self._files[name] = os.open(f"/proc/self/{name}", os.O_RDONLY)
        with _lock:
            for window in _open:
                window._observe()
            was_reset = _reset_mark()
            self.rss_bytes, self._mark = _read(self._files.get("status"))
            self.start_bytes = self.peak_bytes = self._recent_peak = self.rss_bytes
            # Some sandboxes accept the reset and ignore it.
            self._exact = was_reset and self._mark - self.rss_bytes < 4 << 20
            for window in _open:
                window._mark = self._mark
            _open.add(self)

    def sample(self) -> int:
        """The highest level seen since the last sample."""
        with _lock:
            self._observe()
            recent, self._recent_peak = self._recent_peak, 0
        return recent

    def resident_bytes(self) -> int:
        """The quickest reading that there is."""
        if (statm := self._files.get("statm")) is None:
            return psutil.Process().memory_info().rss
        return int(os.pread(statm, 128, 0).split()[1]) * mmap.PAGESIZE

    def close(self) -> None:
        with _lock:
            _open.discard(self)
            while self._files:
                os.close(self._files.popitem()[1])

    def use(self) -> MemoryUse:
        return MemoryUse(
            peak_bytes=self.peak_bytes,
            peak_delta_bytes=self.peak_bytes - self.start_bytes,
            growth_bytes=self.rss_bytes - self.start_bytes,
            is_sampled=not self._exact,
            method=_EXACT if self._exact else _SAMPLED,
        )

    def _observe(self) -> None:
        self.rss_bytes, mark = _read(self._files.get("status"))
        if mark > self._mark:  # a new record was set inside this window, reset or not
            self._mark, self._exact = mark, True
            self._recent_peak = max(self._recent_peak, mark)
        self._recent_peak = max(self._recent_peak, self.rss_bytes)
        self.peak_bytes = max(self.peak_bytes, self._recent_peak)


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()
    _open.clear()


_lock = threading.RLock()
_open: set[PeakMemory] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
