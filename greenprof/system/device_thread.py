"""A thread for one device, so that a reading that hangs holds up neither the user's work nor other devices."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from greenprof.clocks import Clock

HANG_S = 2.0
HUNG = f"The sensor hung: a reading did not return within {HANG_S:g} s."

_abandoned: list[tuple[str, threading.Thread]] = []


def is_hanging(sensor: str) -> bool:
    """Whether a reading from an earlier measurement has still not returned."""
    _abandoned[:] = [(name, thread) for name, thread in _abandoned if thread.is_alive()]
    return any(name == sensor for name, _ in _abandoned)


@dataclass(frozen=True)
class _Request:
    job: Callable[[], None] | None  # None ends the thread
    done: threading.Event = field(default_factory=threading.Event)


class DeviceThread:
    """`idle_job` runs whenever nothing has been asked for as long as `idle_s` says. Jobs record their own faults."""

    def __init__(
        self,
        sensor: str,
        clock: Clock,
        idle_job: Callable[[], None] | None = None,
        idle_s: Callable[[], float | None] = lambda: None,
    ) -> None:
        self.cpu_s = 0.0
        self._sensor, self._clock = sensor, clock
        self._idle_job, self._idle_s = idle_job, idle_s
        self._requests: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        self._busy_since: float | None = None  # in real time, since a hang is real whatever the clock
        self._done = threading.Event()
        self._done.set()
        self._thread = threading.Thread(target=self._serve, name=f"greenprof-{sensor}", daemon=True)
        with contextlib.suppress(RuntimeError):  # with no thread to be had, `ask` does the work
            self._thread.start()

    @property
    def is_free(self) -> bool:
        return self._done.is_set()

    def ask(self, job: Callable[[], None]) -> None:
        if not self._thread.is_alive():
            job()
            return
        request = _Request(job)
        self._done = request.done
        self._requests.put(request)

    def wait(self) -> bool:
        """For what was asked last. False if the device hangs."""
        while not self._done.wait(0.05):
            if (since := self._busy_since) is not None and time.perf_counter() - since > HANG_S:
                return False
        return True

    def close(self) -> None:
        self._requests.put(_Request(None))
        if self._thread.is_alive():
            self._thread.join(HANG_S if self.is_free else 0)
        if self._thread.is_alive():
            _abandoned.append((self._sensor, self._thread))

    def _serve(self) -> None:
        while True:
            request = self._clock.receive(self._requests, self._idle_s())
            job = request.job if request else self._idle_job
            if job is None:
                self._idle_job, self._idle_s = None, lambda: None  # they refer back to this thread's owner
                return
            self._busy_since = time.perf_counter()
            try:
                job()
            finally:
                self._busy_since, self.cpu_s = None, time.thread_time()
                if request:
                    request.done.set()
