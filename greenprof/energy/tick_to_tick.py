"""Measures steady power with a slow counter, by reading it halfway between two ticks.

The energy between two such readings belongs to a whole number of periods, so its time is known exactly.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from greenprof.energy.counters import Tick

# As shares of the period after a tick. A reading there is safe from a tick that comes a little late or early.
_SAFE_FROM, _BEST, _SAFE_UNTIL = 0.3, 0.45, 0.85
_MOST_READINGS = 200
_EVEN = 0.12  # of a step: the most that a steady counter strays from a straight line


class TickSchedule(NamedTuple):
    """The times at which a counter updates."""

    period_s: float
    error: float  # the standard error of the period, as a share of it
    tick_at: float  # the time of any one tick

    def periods_at(self, time: float) -> float:
        return (time - self.tick_at) / self.period_s


def fit_schedule(ticks: Sequence[Tick]) -> TickSchedule | None:
    """Fits a straight line through the ticks' times. A tick can go unseen, so each gap is counted in periods."""
    times = [tick.at for tick in ticks]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    if len(gaps) < 2 or (usual_s := statistics.median_low(gaps)) <= 0:
        return None
    numbers = [0, *itertools.accumulate(max(1, round(gap / usual_s)) for gap in gaps)]
    period_s, first_at = statistics.linear_regression(numbers, times)
    residuals = [time - first_at - number * period_s for number, time in zip(numbers, times, strict=True)]
    unseen_s = statistics.fmean(tick.error_s for tick in ticks) / math.sqrt(3)  # of an even spread between readings
    jitter_s = max(math.sqrt(sum(residual**2 for residual in residuals) / (len(ticks) - 2)), unseen_s)
    error_s = jitter_s / (statistics.pstdev(numbers) * math.sqrt(len(ticks)))
    return TickSchedule(period_s, error_s / period_s, first_at + numbers[-1] * period_s)


class SteadyPower(NamedTuple):
    """The mean power of repeated work, measured from tick to tick."""

    power_w: float
    uncertainty_w: float
    is_even: bool  # several readings show that the power did not change


class _TickReading(NamedTuple):
    """A reading of an energy counter, with how many times the counter had updated by then."""

    tick: int
    energy_j: float


class AlignedReadings:
    """The readings of one window that fell safely between two ticks."""

    def __init__(self, schedule: TickSchedule, began_at: float) -> None:
        self._schedule = schedule
        # Earlier ticks hold energy from before the window, even if they come after its start.
        self._first_tick = math.ceil(schedule.periods_at(began_at) + 0.25)
        self._readings: list[_TickReading] = []
        self._unaligned: _TickReading | None = None  # the latest reading, if it may show the tick before its own

    def next_time(self, now: float, gap_s: float) -> float:
        """Gives the best time for the next reading, at least `gap_s` after the last."""
        schedule = self._schedule
        tick = self._first_tick
        if self._readings:
            tick = self._readings[-1].tick + math.ceil(gap_s / schedule.period_s - 0.01)
        tick = max(tick, math.ceil(schedule.periods_at(now) + 0.1 - _BEST))
        return schedule.tick_at + (tick + _BEST) * schedule.period_s

    def add(self, asked_at: float, answered_at: float, energy_j: float) -> None:
        tick, phase = divmod(self._schedule.periods_at(asked_at), 1)
        is_safe = phase >= _SAFE_FROM and self._schedule.periods_at(answered_at) - tick <= _SAFE_UNTIL
        is_new = not self._readings or (tick > self._readings[-1].tick and energy_j > self._readings[-1].energy_j)
        if is_safe and is_new and tick >= self._first_tick:
            self._readings[_MOST_READINGS:] = [_TickReading(int(tick), energy_j)]
            self._unaligned = None
        elif self._readings and energy_j > self._readings[-1].energy_j:
            latest_tick = math.floor(self._schedule.periods_at(answered_at) + 1 - _SAFE_UNTIL)
            self._unaligned = _TickReading(latest_tick, energy_j)

    def power(self, least_s: float) -> SteadyPower | None:
        """Gives the power between the first reading and the last, or None if they span less than `least_s`."""
        period_s, readings = self._schedule.period_s, self._readings[:]
        if len(readings) < 2 or (readings[-1].tick - readings[0].tick) * period_s < least_s:
            return None
        # The reading at the end of the window costs the work nothing, and can show which of two others was stale.
        even = (self._unaligned and _renumbered([*readings, self._unaligned])) or _renumbered(readings)
        readings = even or readings
        ticks = readings[-1].tick - readings[0].tick
        per_tick_j = (readings[-1].energy_j - readings[0].energy_j) / ticks
        steps_j = [(b.energy_j - a.energy_j) / (b.tick - a.tick) for a, b in itertools.pairwise(readings)]
        error = 0.5 / ticks  # with two readings, nothing would show that one was stale
        if len(steps_j) > 1:
            error = statistics.stdev(steps_j) / per_tick_j / math.sqrt(len(steps_j))
        power_w = per_tick_j / period_s
        uncertainty_w = 2 * power_w * math.hypot(error, self._schedule.error)
        return SteadyPower(power_w, uncertainty_w, is_even=bool(even) and len(steps_j) >= 3)


def _renumbered(readings: list[_TickReading]) -> list[_TickReading] | None:
    """Corrects readings that a late update left one tick stale. Under steady power, the energies tell which those are.

    Gives None if the readings do not all lie a whole number of equal steps apart.
    """
    first, last = readings[0], readings[-1]
    due = last.tick - first.tick
    for ticks in filter(None, (due, due - 1, due + 1)):
        per_tick_j = (last.energy_j - first.energy_j) / ticks
        places = [first.tick + (reading.energy_j - first.energy_j) / per_tick_j for reading in readings]
        numbers = [round(place) for place in places]
        staleness = [reading.tick - number for reading, number in zip(readings, numbers, strict=True)]
        is_whole = all(abs(place - round(place)) < _EVEN for place in places)
        if is_whole and max(staleness) - min(staleness) <= 1 and len(set(numbers)) == len(numbers):
            return [reading._replace(tick=number) for reading, number in zip(readings, numbers, strict=True)]
    return None
