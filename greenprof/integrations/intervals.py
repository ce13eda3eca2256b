"""Means over the time since the last log."""

import contextlib
import statistics
import threading
from collections import deque
from collections.abc import Iterator

from greenprof._util.clocks import Clock
from greenprof.profiling.window import Progress


class StepTimer:
    """It reads only the host's clock, so it never waits for a GPU."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._counted_until = clock.now()
        self._seconds, self._steps = 0.0, 0
        self._this_step_s, self._latest_steps_s = 0.0, deque[float](maxlen=1000)
        self._has_just_paused = False
        self.was_paused_between_steps = False

    def count_time(self) -> None:
        """The time since the last call went into training."""
        now = self._clock.now()
        self._seconds += now - self._counted_until
        self._this_step_s += now - self._counted_until
        self._counted_until = now

    def skip_time(self) -> None:
        """The time since the last call went into something else, such as evaluation."""
        self._counted_until, self._has_just_paused = self._clock.now(), False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The time in this block goes into something else, and that before it may still be counted."""
        uncounted_s = self._clock.now() - self._counted_until
        try:
            yield
        finally:
            self._counted_until, self._has_just_paused = self._clock.now() - uncounted_s, True

    def end_step(self) -> None:
        self.count_time()
        self._steps += 1
        self._latest_steps_s.append(self._this_step_s)
        self._this_step_s = 0.0
        self.was_paused_between_steps |= self._has_just_paused

    def median_s(self) -> float:
        return statistics.median(self._latest_steps_s)

    def take_mean_s(self) -> float | None:
        """Gives the mean time of a step, and begins a new interval."""
        if not self._steps:
            return None
        mean_s = self._seconds / self._steps
        self._seconds, self._steps = 0.0, 0
        return mean_s


class Samples:
    """The sampling thread adds to these, and the training thread reads them."""

    def __init__(self) -> None:
        self.count = 0
        self.latest: Progress | None = None
        self._lock = threading.Lock()
        self._joules = self._seconds = self._power_known_until_s = 0.0
        self._power_w: float | None = None
        self._count_when_taken = 0

    def add(self, sample: Progress) -> None:
        with self._lock:
            self.latest = sample
            self.count += 1
            if sample.power_w is not None:  # a slow sensor skips samples, and then gives the mean over them
                seconds = sample.elapsed_s - self._power_known_until_s
                self._joules += sample.power_w * seconds
                self._seconds += seconds
                self._power_known_until_s = sample.elapsed_s

    def take_power_w(self) -> float | None:
        """Gives the mean power, and begins a new interval. Logs between two samples get the same figure."""
        with self._lock:
            if self.count > self._count_when_taken:
                self._power_w = self._joules / self._seconds if self._joules else None
                self._joules = self._seconds = 0.0
                self._count_when_taken = self.count
            return self._power_w
