"""When a slow counter ticks. Knowing that, a few readings between its ticks give steady power exactly."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

# As shares of the period after a tick. A reading there is safe from a tick that comes a little late or early.
_SAFE_FROM, _BEST, _SAFE_UNTIL = 0.3, 0.45, 0.85
_MOST_READINGS = 200
_EVEN = 0.12  # of a step: the most that a steady counter strays from a straight line


class Tick(NamedTuple):
    """A counter changed at some time between two readings."""

    at: float
    doubt_s: float


@dataclass(frozen=True)
class Rhythm:
    period_s: float
    error: float  # the standard error of the period, as a share of it
    jitter_s: float  # the standard deviation of a tick's time
    tick_at: float

    def periods_at(self, time: float) -> float:
        return (time - self.tick_at) / self.period_s

    def in_whole_periods(self, seconds: float) -> float:
        return math.ceil(seconds / self.period_s) * self.period_s

    def best_time_after(self, time: float) -> float:
        return self.tick_at + (math.ceil(self.periods_at(time) - _BEST) + _BEST) * self.period_s

    def is_in_phase_at(self, time: float) -> bool:
        """The error of the period adds up, until the next tick can no longer be foretold."""
        return abs(self.periods_at(time)) * self.error < 0.08

    def confirmed_by(self, earlier: Tick, later: Tick) -> "Rhythm | None":
        tolerance_s = earlier.doubt_s + later.doubt_s + 4 * self.jitter_s
        return self.from_tick(later) if abs(later.at - earlier.at - self.period_s) <= tolerance_s else None

    def from_tick(self, tick: Tick) -> "Rhythm":
        return replace(self, tick_at=tick.at)


def fit(ticks: Sequence[Tick]) -> Rhythm | None:
    """A straight line through the ticks' times. A batched update skips a tick, so each gap is counted in periods."""
    times = [tick.at for tick in ticks]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    if len(gaps) < 2 or (usual_s := statistics.median_low(gaps)) <= 0:
        return None
    numbers = [0, *itertools.accumulate(max(1, round(gap / usual_s)) for gap in gaps)]
    period_s, first_at = statistics.linear_regression(numbers, times)
    misses = [time - first_at - number * period_s for number, time in zip(numbers, times, strict=True)]
    unseen_s = statistics.fmean(tick.doubt_s for tick in ticks) / math.sqrt(3)  # of an even spread between readings
    jitter_s = max(math.sqrt(sum(miss**2 for miss in misses) / (len(ticks) - 2)), unseen_s)
    error_s = jitter_s / (statistics.pstdev(numbers) * math.sqrt(len(ticks)))
    return Rhythm(period_s, error_s / period_s, jitter_s, first_at + numbers[-1] * period_s)


class SteadyPower(NamedTuple):
    power_w: float
    uncertainty_w: float
    is_even: bool  # several readings show that the power did not change


class BetweenTicks:
    """The readings of a window that fell safely between two ticks, each with the number of the tick that it shows."""

    def __init__(self, rhythm: Rhythm, began_at: float) -> None:
        self.rhythm = rhythm
        # Earlier ticks hold energy from before the window, even if they come after its start.
        self._first_number = math.ceil(rhythm.periods_at(began_at) + 0.25)
        self._readings: list[tuple[int, float]] = []
        self._unsafe: tuple[int, float] | None = None  # the latest reading, if it may show the tick before

    def next_time(self, now: float, gap_s: float) -> float:
        rhythm = self.rhythm
        last_number = self._readings[-1][0] if self._readings else None
        number = self._first_number if last_number is None else last_number + math.ceil(gap_s / rhythm.period_s - 0.01)
        return rhythm.best_time_after(max(now + rhythm.period_s / 10, rhythm.tick_at + number * rhythm.period_s))

    def add(self, asked_at: float, answered_at: float, energy_j: float) -> None:
        number, phase = divmod(self.rhythm.periods_at(asked_at), 1)
        is_safe = phase >= _SAFE_FROM and self.rhythm.periods_at(answered_at) - number <= _SAFE_UNTIL
        is_new = not self._readings or (number > self._readings[-1][0] and energy_j > self._readings[-1][1])
        if is_safe and is_new and number >= self._first_number:
            self._readings[_MOST_READINGS:], self._unsafe = [(int(number), energy_j)], None
        elif self._readings and energy_j > self._readings[-1][1]:
            self._unsafe = (math.floor(self.rhythm.periods_at(answered_at) + 1 - _SAFE_UNTIL), energy_j)

    def power(self, least_s: float) -> SteadyPower | None:
        """None if the readings span less than `least_s`."""
        period_s, readings = self.rhythm.period_s, self._readings[:]
        if len(readings) < 2 or (readings[-1][0] - readings[0][0]) * period_s < least_s:
            return None
        # The reading at the end of the window costs the work nothing, and can show which of two others was stale.
        with_last = self._unsafe and _renumbered([*readings, self._unsafe])
        even = with_last or _renumbered(readings)
        readings = even or readings
        ticks, energy_j = readings[-1][0] - readings[0][0], readings[-1][1] - readings[0][1]
        steps_j = [(later[1] - earlier[1]) / (later[0] - earlier[0]) for earlier, later in itertools.pairwise(readings)]
        if len(steps_j) > 1:
            error = statistics.stdev(steps_j) / (energy_j / ticks) / math.sqrt(len(steps_j))
        else:  # nothing would show that one of the two was stale
            error = 0.5 / ticks
        power_w = energy_j / (ticks * period_s)
        return SteadyPower(
            power_w, 2 * power_w * math.hypot(error, self.rhythm.error), bool(even) and len(steps_j) >= 3
        )


def _renumbered(readings: list[tuple[int, float]]) -> list[tuple[int, float]] | None:
    """A batched update leaves a reading one tick stale. Under steady power, the energies tell which ones were.

    None if they do not all lie a whole number of equal steps apart.
    """
    (first_number, first_j), (last_number, last_j) = readings[0], readings[-1]
    due = last_number - first_number
    for ticks in filter(None, (due, due - 1, due + 1)):
        places = [first_number + ticks * (energy_j - first_j) / (last_j - first_j) for _, energy_j in readings]
        numbers = [round(place) for place in places]
        staleness = [reading[0] - number for reading, number in zip(readings, numbers, strict=True)]
        is_whole = all(abs(place - number) < _EVEN for place, number in zip(places, numbers, strict=True))
        if is_whole and max(staleness) - min(staleness) <= 1 and len(set(numbers)) == len(numbers):
            return [(number, energy_j) for number, (_, energy_j) in zip(numbers, readings, strict=True)]
    return None
