"""The CPU time of this process and its children over a window, and their share of the machine's."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from greenprof._util.kernel_files import read_attribute
from greenprof.results.records.notes import Failures
from greenprof.system.child_processes import Children

_OF_CHILDREN, _OF_MACHINE = "Reading child processes", "Reading the machine's CPU time"
_SHARE_NEEDS_S = 0.2  # of busy time, because the kernel counts it in steps of 10 ms


def _machine_busy_s() -> float | None:
    """Of every process on the machine, since it started."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux":  # quicker than through psutil
            return sum(map(int, read_attribute(Path("/proc/stat")).split()[1:4])) / os.sysconf("SC_CLK_TCK")
        times = psutil.cpu_times()
        return float(times.user + times.system + getattr(times, "nice", 0.0))
    return None


def _queued_s(thread_id: int) -> float | None:
    """How long a thread has been ready to run with no core free for it. Only Linux tells."""
    path = Path(f"/proc/self/task/{thread_id}/schedstat")
    with contextlib.suppress(OSError, ValueError, IndexError):
        return int(read_attribute(path).split()[1]) / 1e9
    return None


class CpuTime:
    """The CPU time from `start` to `stop`. `profiler_cpu_s` gives that of greenprof's threads, which is left out."""

    def __init__(self, profiler_cpu_s: Callable[[], float], failures: Failures) -> None:
        self.children = failures.attempt(_OF_CHILDREN, Children)
        self.machine_busy_s: float | None = None
        self.queued_s: float | None = None  # of the thread that does the work
        self._profiler_cpu_s, self._failures = profiler_cpu_s, failures
        self._own_s: float | None = None
        self._busy_at_start_s: float | None = None
        self._queued_at_start_s: float | None = None

    def start(self) -> None:
        with self._failures.contained(_OF_MACHINE):
            self._thread_id = threading.get_native_id()
            self._busy_at_start_s, self._queued_at_start_s = _machine_busy_s(), _queued_s(self._thread_id)
        self._start_s = time.process_time() - self._profiler_cpu_s()

    def stop(self) -> None:
        self._own_s = self._own_so_far_s()

    def read_children(self, *, final: bool = False) -> None:
        try:
            if self.children:
                self.children.sample(final=final)
        except Exception as error:
            self._failures.add(_OF_CHILDREN, error)
            self.children = None if final else self.children  # what was read before is no total

    def read_machine(self, wall_s: float) -> None:
        with self._failures.contained(_OF_MACHINE):
            if wall_s > _SHARE_NEEDS_S / 10 and self._busy_at_start_s is not None and (busy_s := _machine_busy_s()):
                self.machine_busy_s = busy_s - self._busy_at_start_s
                if self._queued_at_start_s is not None and (queued_s := _queued_s(self._thread_id)) is not None:
                    self.queued_s = queued_s - self._queued_at_start_s

    @property
    def seconds(self) -> float:
        own_s = self._own_so_far_s() if self._own_s is None else self._own_s
        return own_s + (self.children.cpu_s if self.children else 0.0)

    def share(self) -> float | None:
        if self.machine_busy_s is None or self.machine_busy_s < _SHARE_NEEDS_S:
            return None
        return min(1.0, (self.seconds + self._profiler_cpu_s()) / self.machine_busy_s)

    def _own_so_far_s(self) -> float:
        return max(0.0, time.process_time() - self._profiler_cpu_s() - self._start_s)
