"""Measures the CPU time of this process and its children over a window, and their share of the machine's."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from greenprof._util.kernel_files import read_attribute
from greenprof.results.records.notes import Failures, Note, warning
from greenprof.system.servers import Servers

_OF_CHILDREN, _OF_MACHINE = "Reading child processes", "Reading the machine's CPU time"
_SHARE_NEEDS_S = 0.2  # of busy time, because the kernel counts it in steps of 10 ms
_SCAN_DUTY = 0.005  # looking for new children reads every process on the machine
STARVED_SHARE = 1 / 3  # of the wall time
_SHORTEST_STARVED_S = 0.25
_BUSY_CORES = 0.25


class CpuTime:
    """Measures CPU time from `start` to `stop`. `profiler_cpu_s` gives that of greenprof's threads, to leave out.

    Local servers that the work sends to, or the one whose process id is `server`, are counted apart.
    """

    def __init__(self, profiler_cpu_s: Callable[[], float], failures: Failures, server: int | None = None) -> None:
        self.servers = Servers(failures, server)
        self.children = failures.attempt(_OF_CHILDREN, ChildProcesses)
        self.machine_busy_s: float | None = None
        self.queued_s: float | None = None  # of the thread that does the work
        self._profiler_cpu_s, self._failures = profiler_cpu_s, failures
        self._own_s: float | None = None
        self._busy_at_start_s: float | None = None
        self._queued_at_start_s: float | None = None

    def start(self) -> None:
        with self._failures.contained(_OF_MACHINE):
            self._thread_id = threading.get_native_id()
            self._busy_at_start_s, self._queued_at_start_s = _machine_busy_s(), queued_s_of(self._thread_id)
        self.servers.start()
        self._start_s = time.process_time() - self._profiler_cpu_s()

    def stop(self) -> None:
        self._own_s = self._own_so_far_s()
        self.servers.stop()

    def read_children(self, *, final: bool = False) -> None:
        if not final:
            self.servers.sample()
        try:
            if self.children:
                self.children.sample(final=final)
        except Exception as error:
            self._failures.add(_OF_CHILDREN, error)
            self.children = None if final else self.children  # what was read before is no total

    def read_machine(self, wall_s: float) -> None:
        """Reads how busy the whole machine was, and how long the work waited for a core. Call it at the end."""
        with self._failures.contained(_OF_MACHINE):
            if wall_s > _SHARE_NEEDS_S / 10 and self._busy_at_start_s is not None and (busy_s := _machine_busy_s()):
                self.machine_busy_s = busy_s - self._busy_at_start_s
                if self._queued_at_start_s is not None and (queued_s := queued_s_of(self._thread_id)) is not None:
                    self.queued_s = queued_s - self._queued_at_start_s

    @property
    def seconds(self) -> float:
        own_s = self._own_so_far_s() if self._own_s is None else self._own_s
        return own_s + (self.children_s or 0.0)

    @property
    def children_s(self) -> float | None:
        return max(0.0, self.children.cpu_s - self.servers.cpu_s(only_children=True)) if self.children else None

    @property
    def servers_s(self) -> float | None:
        return self.servers.cpu_s() if self.servers.local else None

    @property
    def with_servers_s(self) -> float:
        return self.seconds + self.servers.cpu_s()

    def share(self) -> float | None:
        """Gives this process's part of the machine's busy time, or None if there was too little to tell."""
        return self.share_of(self.seconds + self._profiler_cpu_s())

    def share_of(self, cpu_s: float) -> float | None:
        if self.machine_busy_s is None or self.machine_busy_s < _SHARE_NEEDS_S:
            return None
        return min(1.0, cpu_s / self.machine_busy_s)

    def notes(self, wall_s: float, *, is_cpu_measured: bool) -> list[Note]:
        """Warns when other processes changed the work's time or its energy."""
        share, busy_s = self.share_of(self.with_servers_s + self._profiler_cpu_s()), self.machine_busy_s
        if share is None or busy_s is None or share >= 0.9 or not wall_s:
            return []
        if (cores := (1 - share) * busy_s / wall_s) <= _BUSY_CORES:
            return []
        notes = []
        if is_cpu_measured:
            text = (
                f"Other processes kept {cores:.1f} cores busy, and this one had {share:.0%} of the CPU's busy time. "
                "The measured energy includes their work."
            )
            notes.append(warning("cpu_shared", text))
        if self.queued_s and self.queued_s >= max(STARVED_SHARE * wall_s, _SHORTEST_STARVED_S):
            text = (
                f"Other processes kept {cores:.1f} cores busy, and the work waited for a free core for "
                f"{min(1, self.queued_s / wall_s):.0%} of its time. It would be faster on a quiet machine."
            )
            notes.append(warning("cpu_starved", text))
        return notes

    def _own_so_far_s(self) -> float:
        return max(0.0, time.process_time() - self._profiler_cpu_s() - self._start_s)


class ChildProcesses:
    """Follows the CPU time and the memory of this process's descendants, such as DataLoader workers.

    Those that have ended count through the kernel's totals, or on Windows as they were last seen.
    """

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
            self._alive = psutil.Process().children(recursive=True)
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


def _machine_busy_s() -> float | None:
    """Gives the CPU time of every process on the machine since it started."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux":  # quicker than through psutil
            return sum(map(int, read_attribute(Path("/proc/stat")).split()[1:4])) / os.sysconf("SC_CLK_TCK")
        times = psutil.cpu_times()
        return float(times.user + times.system + getattr(times, "nice", 0.0))
    return None


def queued_s_of(thread_id: int) -> float | None:
    """Gives how long a thread has been ready to run with no core free for it. Only Linux tells."""
    path = Path(f"/proc/self/task/{thread_id}/schedstat")
    with contextlib.suppress(OSError, ValueError, IndexError):
        return int(read_attribute(path).split()[1]) / 1e9
    return None


def _may_have_children() -> bool:
    """Rules out children cheaply where the system can, which saves a scan of all processes."""
    if sys.platform == "linux":
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # asks, and reaps nothing
        except ChildProcessError:
            return False
    return True


def _reaped_cpu_s() -> float:
    """Gives the CPU time of the children that have ended and been waited for."""
    if sys.platform == "win32":
        return 0.0
    import resource

    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
