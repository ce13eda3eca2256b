"""A thread for one device, so that a reading that hangs holds up neither the user's work nor other devices."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from greenprof._util.clocks import Clock
from greenprof._util.threads import BackgroundThread, stay_unlisted
from greenprof.errors import describe

HANG_S = 2.0
HUNG = f"The sensor hung: a reading did not return within {HANG_S:g} s."

_abandoned: list[tuple[str, BackgroundThread]] = []


def is_hanging(sensor: str) -> bool:
    """Says whether a reading from an earlier measurement has still not returned."""
    _abandoned[:] = [(name, thread) for name, thread in _abandoned if thread.is_alive()]
    return any(name == sensor for name, _ in _abandoned)


@dataclass(frozen=True)
class _Request:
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
