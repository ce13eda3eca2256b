"""CPU time and memory of this process's descendants, such as DataLoader workers."""

import contextlib
import os
import sys
import time

import psutil

_SCAN_DUTY = 0.005  # looking for new children reads every process on the machine


def _may_have_children() -> bool:
    if sys.platform == "linux":
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # asks, and reaps nothing
        except ChildProcessError:
            return False
    return True


def _descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def _reaped_cpu_s() -> float:
    if sys.platform == "win32":
        return 0.0
    import resource

    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class Children:
    """Ended children count through the kernel's totals; on Windows, as they were last seen."""

    def __init__(self) -> None:
        self.cpu_s = 0.0
        self.rss_bytes: int | None = None
        self._alive: list[psutil.Process] = []
        self._last_seen_cpu_s: dict[psutil.Process, float] = {}
        self._ended_cpu_s = 0.0
        self._next_scan = 0.0
        self._start_cpu_s = self._total_cpu_s(scan=True)
        self.peak_rss_bytes: int | None = self.rss_bytes

    def sample(self, *, final: bool = False) -> None:
        total = self._total_cpu_s(scan=final or time.perf_counter() >= self._next_scan)
        self.cpu_s = max(0.0 if final else self.cpu_s, total - self._start_cpu_s)
        if self.rss_bytes is not None:
            self.peak_rss_bytes = max(self.peak_rss_bytes or 0, self.rss_bytes)

    def _total_cpu_s(self, *, scan: bool) -> float:
        if scan and not _may_have_children():
            self._alive = []
        elif scan:
            began = time.thread_time()
            self._alive = _descendants()
            self._next_scan = time.perf_counter() + (time.thread_time() - began) / _SCAN_DUTY
        # Read first: a child reaped during the loop is then missed once, never counted twice.
        reaped_cpu_s = _reaped_cpu_s()
        cpu_s, rss_bytes = {}, []
        for child in self._alive:
            with contextlib.suppress(psutil.Error):  # it has ended, or is another user's
                cpu_s[child] = sum(child.cpu_times()[:4])  # its own, and the children that it reaped
                rss_bytes.append(child.memory_info().rss)
        if sys.platform == "win32":
            self._ended_cpu_s += sum(s for child, s in self._last_seen_cpu_s.items() if child not in cpu_s)
            self._last_seen_cpu_s = cpu_s
        self.rss_bytes = sum(rss_bytes) or None
        return reaped_cpu_s + self._ended_cpu_s + sum(cpu_s.values())
