"""The background thread that takes a window's samples."""

import contextlib
import queue
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from greenprof._util.clocks import Clock
from greenprof._util.threads import BackgroundThread, stay_unlisted
from greenprof.results.records.notes import Failures

_SHORTEST_WAIT_S = 5e-4


@dataclass(frozen=True)
class SamplingJob:
    """Something that is sampled. Both functions are given the seconds since the window began."""

    action: str  # as a note on its failure names it
    sample: Callable[[float], object]
    interval_s: Callable[[float], float]
    is_punctual: bool = False  # the thread wakes for it; another job waits for the next waking


class SamplingThread:
    """Runs the first job each time that it wakes, and then the other jobs that are due.

    Each waking takes the GIL and a core from the work, so the jobs share them.
    """

    def __init__(self, clock: Clock, failures: Failures) -> None:
        self.cpu_s = 0.0
        self._clock, self._failures = clock, failures
        self._inbox: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._jobs: Sequence[SamplingJob] = ()
        self._thread = BackgroundThread("greenprof-sampler", self._run)
        with failures.contained("Starting the sampling thread"):
            self._thread.start()

    def begin(self, jobs: Sequence[SamplingJob], started_at: float) -> None:
        self._jobs, self._started_at = jobs, started_at
        self._inbox.put("begin")

    def stop(self) -> None:
        """Returns once no sample is under way."""
        self._inbox.put("stop")
        self._thread.join()
        self._jobs = ()

    def _run(self) -> None:
        with contextlib.suppress(MemoryError), self._failures.contained("Sampling"):
            self._sample_until_stopped()

    def _sample_until_stopped(self) -> None:
        if self._clock.receive(self._inbox, None) != "begin":
            return
        start_cpu_s, elapsed_s = time.thread_time(), 0.0
        first, *others = self._jobs
        due_at_s = [job.interval_s(0.0) for job in others]
        punctual = [number for number, job in enumerate(others) if job.is_punctual]
        while True:
            wait_s = min([first.interval_s(elapsed_s), *(due_at_s[number] - elapsed_s for number in punctual)])
            if self._clock.receive(self._inbox, max(wait_s, _SHORTEST_WAIT_S)) is not None:
                return
            elapsed_s = self._take(first)
            for number, job in enumerate(others):
                if elapsed_s >= due_at_s[number] - _SHORTEST_WAIT_S:
                    due_at_s[number] = self._take(job) + job.interval_s(elapsed_s)
            stay_unlisted()
            self.cpu_s = time.thread_time() - start_cpu_s

    def _take(self, job: SamplingJob) -> float:
        elapsed_s = self._clock.now() - self._started_at
        try:  # cheaper than a context manager, which matters with cold caches
            job.sample(elapsed_s)
        except Exception as error:
            with contextlib.suppress(MemoryError):  # there may be no room even for the note
                self._failures.add(job.action, error)
        return elapsed_s
