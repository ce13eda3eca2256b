"""Reads each device in a thread of its own, and no more often than its cost allows.

A reading that hangs then holds up neither the user's work nor other devices.
"""

import contextlib
import math
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from greenprof._util.clocks import Clock
from greenprof._util.threads import BackgroundThread, stay_unlisted
from greenprof.errors import describe

HANG_S = 2.0
HUNG = f"The sensor hung: a reading did not return within {HANG_S:g} s."
_SHARE_OF_TIME = 0.007
_COSTLIEST_S = 0.02  # a meter that takes longer is waiting for a port or a network, and must not hold the others back

_abandoned: list[tuple[str, BackgroundThread]] = []  # the threads of sensors that hung
_paces: list["Pace"] = []
if hasattr(os, "register_at_fork"):  # a child has none of the threads that read
    os.register_at_fork(after_in_child=_paces.clear)


@dataclass(frozen=True)
class _Request:
    """A job for a device's thread, with the event that is set once it is done."""

    job: Callable[[], None] | None  # None ends the thread
    done: threading.Event = field(default_factory=threading.Event)


class DeviceThread:
    """Runs one device's jobs in turn, and `idle_job` whenever nothing has been asked for as long as `idle_s` says.

    Jobs record their device's faults themselves. Whatever else they raise is described in `failure`.
    """

    def __init__(
        self,
        sensor: str,
        clock: Clock,
        idle_job: Callable[[], None] | None = None,
        idle_s: Callable[[], float | None] = lambda: None,
    ) -> None:
        self.cpu_s = 0.0
        self.failure: str | None = None
        self._sensor, self._clock = sensor, clock
        self._idle_job, self._idle_s = idle_job, idle_s
        self._requests: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        self._busy_since: float | None = None  # in real time, since a hang is real whatever the clock
        self._done = threading.Event()
        self._done.set()
        self._thread = BackgroundThread(f"greenprof-{sensor}", self._serve)
        with contextlib.suppress(Exception):  # with no thread to be had, `ask` does the work
            self._thread.start()

    @property
    def is_free(self) -> bool:
        return self._done.is_set() or not self._thread.is_alive()

    def ask(self, job: Callable[[], None]) -> None:
        """Queues a job, and returns without waiting for it."""
        if self._thread.is_alive():
            request = _Request(job)
            self._done = request.done
            self._requests.put(request)
        else:
            with self._contained(Exception):  # an interrupt in the user's thread is theirs
                job()

    def wait(self) -> bool:
        """Waits for what was asked last. Gives False if the device hangs."""
        while not self.is_free:
            if (since := self._busy_since) is not None and time.perf_counter() - since > HANG_S:
                return False
            self._done.wait(0.05)
        return True

    def close(self) -> None:
        self._requests.put(_Request(None))
        self._thread.join(HANG_S if self.is_free else 0)
        if self._thread.is_alive():
            _abandoned.append((self._sensor, self._thread))

    def _serve(self) -> None:
        while True:
            timeout_s = None
            with self._contained(BaseException):
                timeout_s = self._idle_s()
            request = self._clock.receive(self._requests, timeout_s)
            job = request.job if request else self._idle_job
            if job is None:
                self._idle_job, self._idle_s = None, lambda: None  # they refer back to this thread's owner
                return
            with self._contained(BaseException):
                self._busy_since = time.perf_counter()
                job()
                self.cpu_s = time.thread_time()
            self._busy_since = None
            stay_unlisted()
            if request:
                request.done.set()

    @contextlib.contextmanager
    def _contained(self, kind: type[BaseException]) -> Iterator[None]:
        try:
            yield
        except kind as error:
            self.failure = describe(error)


def is_hanging(sensor: str) -> bool:
    """Says whether a reading from an earlier measurement has still not returned."""
    _abandoned[:] = [(name, thread) for name, thread in _abandoned if thread.is_alive()]
    return any(name == sensor for name, _ in _abandoned)


class Pace:
    """Spaces out one kind of reading by its cost, so that all kinds together take under 1% of the time.

    One with more `weight` gets that many times as much of the time.
    """

    def __init__(self, clock: Clock, weight: float = 1.0) -> None:
        self.cost_s = 0.0
        self.read_at = -math.inf
        self._clock, self._weight = clock, weight
        self._quickest_s = math.inf
        self._cpu_s: deque[float] = deque(maxlen=16)
        _paces.append(self)

    def timed(self, read: Callable[[], None]) -> None:
        """Takes a reading, and updates its cost.

        That is the quickest reading's time, since others may have waited for the GIL, or the mean CPU time if that is
        more.
        """
        self.read_at, cpu_before_s = self._clock.now(), time.thread_time()
        read()
        took_s = self._clock.now() - self.read_at
        self._quickest_s = min(self._quickest_s, took_s)
        self._cpu_s.append(min(took_s, time.thread_time() - cpu_before_s))
        self.cost_s = max(self._quickest_s, sum(self._cpu_s) / len(self._cpu_s))

    def gap_s(self) -> float:
        """Gives the time to leave between readings. Sharing by the root of each cost keeps cheap ones frequent."""
        roots = sum(pace._weight * pace._root_of_cost() for pace in _paces[:])
        return max(self._root_of_cost() * roots / self._weight, self.cost_s) / _SHARE_OF_TIME

    def has_waited(self, gap_s: float) -> bool:
        return self._clock.now() - self.read_at >= gap_s - 1e-9

    def close(self) -> None:
        if self in _paces:
            _paces.remove(self)

    def _root_of_cost(self) -> float:
        return math.sqrt(min(self.cost_s, _COSTLIEST_S))
