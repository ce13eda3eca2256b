"""Takes a window's samples in a background thread, and keeps them as a timeline."""

import contextlib
import functools
import operator
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from greenprof._util.clocks import Clock
from greenprof._util.threads import BackgroundThread, stay_unlisted
from greenprof.results.metrics import METRICS
from greenprof.results.records.notes import Failures
from greenprof.results.records.usage import TimelinePoint, peak_column

MAX_POINTS = 256  # of a timeline
_SHORTEST_WAIT_S = 5e-4


@dataclass(frozen=True)
class SamplingJob:
    """A reading that the sampling thread repeats. Both functions are given the seconds since the window began."""

    action: str  # as a note on its failure names it
    sample: Callable[[float], object]
    interval_s: Callable[[float], float]
    is_punctual: bool = False  # the thread wakes for it; another job waits for the next waking
    after_wait: Callable[[Callable[[], object]], object] = operator.call  # the first job may make the wait itself


class SamplingThread:
    """Runs the first job each time that it wakes, and then the other jobs that are due.

    Each waking takes the GIL and a core from the work, so the jobs share them.
    """

    def __init__(self, clock: Clock, failures: Failures) -> None:
        self.cpu_s = 0.0
        self._clock, self._failures = clock, failures
        self._inbox: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._running = threading.Lock()
        self._running.acquire()
        self._jobs: Sequence[SamplingJob] = ()
        self._thread = BackgroundThread("greenprof-sampler", self._run)
        with failures.contained("Starting the sampling thread"):
            self._thread.start()

    def begin(self, jobs: Sequence[SamplingJob], started_at: float) -> None:
        self._jobs, self._started_at = jobs, started_at
        self._inbox.put("begin")

    def stop(self) -> None:
        """Ends the thread, and returns once no sample is under way."""
        self._inbox.put("stop")
        with contextlib.suppress(RuntimeError):  # it was stopped before
            self._running.release()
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
            if first.after_wait(self._wait(max(wait_s, _SHORTEST_WAIT_S))):
                return
            elapsed_s = self._take(first)
            for number, job in enumerate(others):
                if elapsed_s >= due_at_s[number] - _SHORTEST_WAIT_S:
                    due_at_s[number] = self._take(job) + job.interval_s(elapsed_s)
            stay_unlisted()
            self.cpu_s = time.thread_time() - start_cpu_s

    def _wait(self, timeout_s: float) -> Callable[[], object]:
        """Gives a function that waits, and is true if the thread must stop. On the real clock it runs no bytecode."""
        if type(self._clock).receive is Clock.receive:
            return functools.partial(self._running.acquire, True, timeout_s)
        return functools.partial(self._clock.receive, self._inbox, timeout_s)

    def _take(self, job: SamplingJob) -> float:
        elapsed_s = self._clock.now() - self._started_at
        try:  # cheaper than a context manager, which matters with cold caches
            job.sample(elapsed_s)
        except Exception as error:
            with contextlib.suppress(MemoryError):  # there may be no room even for the note
                self._failures.add(job.action, error)
        return elapsed_s


class _Bucket:
    """The samples of one stretch of time, which become one point of the timeline."""

    def __init__(self, start_s: float, end_s: float, values: dict[str, float]) -> None:
        self.start_s, self.end_s = start_s, end_s
        self.peaks = dict(values)
        weight = max(end_s - start_s, 1e-9)
        self.sums = {column: (value * weight, weight) for column, value in values.items() if _is_rate(column)}

    def absorb(self, later: "_Bucket") -> None:
        self.end_s = later.end_s
        for column, value in later.peaks.items():
            self.peaks[column] = max(self.peaks.get(column, value), value)
        for column, (total, weight) in later.sums.items():
            own_total, own_weight = self.sums.get(column, (0.0, 0.0))
            self.sums[column] = (own_total + total, own_weight + weight)

    def point(self) -> TimelinePoint:
        metrics: dict[str, float | None] = {}
        for column, peak in self.peaks.items():
            if column in self.sums:
                total, weight = self.sums[column]
                metrics[column] = round(total / weight, 3)
                metrics[peak_column(column)] = round(float(peak), 3)
            else:
                metrics[column] = float(peak)
        rss_bytes = metrics.pop("rss_bytes", None)
        return TimelinePoint(
            time_s=round(self.end_s, 6), rss_bytes=None if rss_bytes is None else int(rss_bytes), metrics=metrics
        )


def _is_rate(column: str) -> bool:
    """Says whether a column, named `metric` or `device:metric`, is averaged over time."""
    return METRICS[column.rpartition(":")[2]].aggregation == "mean"


class Timeline:
    """Keeps samples over time, and merges neighbours as they grow, so that any run stays small and keeps its peaks.

    A point covers the time since the one before: levels keep their maximum, and rates their mean and their peak.
    """

    def __init__(self) -> None:
        self._buckets: list[_Bucket] = []
        self._width_s = 0.0

    def add(self, time_s: float, values: dict[str, float]) -> None:
        self._append(_Bucket(self._buckets[-1].end_s if self._buckets else 0.0, time_s, values))
        if len(self._buckets) > MAX_POINTS:
            self._width_s = time_s / (MAX_POINTS / 2)
            crowded, self._buckets = self._buckets, []
            for bucket in crowded:
                self._append(bucket)

    def points(self) -> list[TimelinePoint]:
        return [bucket.point() for bucket in self._buckets]

    def _append(self, bucket: _Bucket) -> None:
        is_past_start = len(self._buckets) > 1  # the first point stays the level at the start
        if is_past_start and self._buckets[-1].end_s - self._buckets[-1].start_s < self._width_s:
            self._buckets[-1].absorb(bucket)
        else:
            self._buckets.append(bucket)
