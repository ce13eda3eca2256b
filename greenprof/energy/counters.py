"""The arithmetic on a sensor's readings: a counter's wraps, period and stalls, and the integral of power.

Nothing here reads a device or a clock, so a saved trace can be put through it too.
"""

import math
import statistics
from collections import deque
from typing import NamedTuple

from greenprof.energy.sensors.protocol import Domain, ReadError

MIN_UPDATES = 3  # with fewer, the figure would depend mostly on where the ticks happened to fall
STUCK_AFTER_S = 1.5
_STALL_PERIODS, _SHORTEST_STALL_S = 2.5, 0.15  # an update that comes late explains a shorter pause
_LAG_PERIODS = 2  # by which a reading can be behind: the update that is under way, and one that is late
_AVERAGED_OVER_S = 1.0  # by NVML's power on newer cards. A counter, too, may report this much of the past in one step.
_LEVEL = 0.1  # powers that are within this share of each other count as the same
_KEPT = 64  # of the ticks, steps and pauses, so that a long run takes no more memory


class Series:
    """The readings of one quantity over a window, and the time for which they are missing."""

    def __init__(self, domain: Domain, began_at: float) -> None:
        self.domain = domain
        self.energy_j = 0.0
        self.missing_s = 0.0
        self.fault: ReadError | None = None  # the latest
        self.is_failing = self.is_closed = False
        self.value: float | None = None
        self.readings = 0
        self.read_at = self.began_at = began_at

    def add(self, now: float, value: float | ReadError) -> None:
        if self.is_closed:  # a reading that hung has come back
            return
        if isinstance(value, ReadError):
            self.fault, self.is_failing = value, True
            return
        if self.value is not None:
            self._advance(self.value, value, now)
        elif self.is_failing:
            self.missing_s += now - self.began_at
        self.value, self.read_at, self.is_failing = value, now, False
        self.readings += 1

    def close(self, now: float) -> None:
        if self.is_failing and not self.is_closed:
            self.missing_s += now - self.read_at
        self.is_closed = True

    def _advance(self, before: float, value: float, now: float) -> None:
        raise NotImplementedError

    def _lose_interval(self, now: float, reason: str) -> None:
        self.missing_s += now - self.read_at
        self.fault = ReadError(reason)


class PowerSamples(Series):
    """Readings in watts, integrated by the trapezoidal rule."""

    def __init__(self, domain: Domain, began_at: float) -> None:
        super().__init__(domain, began_at)
        self.lowest_w, self._highest_w = math.inf, 0.0

    def uncertainty_j(self, wall_s: float) -> float:
        """Gives what the samples can be off by, since they may be means that lag, and miss what lies between them."""
        swing_w = max(0.0, self._highest_w - self.lowest_w)
        return swing_w * (_AVERAGED_OVER_S + wall_s / math.sqrt(self.readings or 1)) / 2

    def _advance(self, before: float, value: float, now: float) -> None:
        if (highest_w := max(before, value)) > self.domain.max_w:
            self._lose_interval(now, f"The sensor read {highest_w:.3g} W, which is more than the device can draw.")
        elif self.is_failing:  # unlike a counter, power keeps no record of what was missed
            self.missing_s += now - self.read_at
        else:
            self.energy_j += (before + value) / 2 * (now - self.read_at)
            self.lowest_w, self._highest_w = min(self.lowest_w, before, value), max(self._highest_w, highest_w)


class Tick(NamedTuple):
    """An update of a counter, which happened between two readings."""

    at: float
    error_s: float  # half the time between those readings


class _Increment(NamedTuple):
    """The time from one change of a counter to the next."""

    elapsed_s: float
    still_s: float  # for how much of that it was seen to stand still
    energy_j: float
    power_before_w: float | None


class EnergyCounter(Series):
    """Readings of a running total in joules. `known_period_s` is its update period, if that is known beforehand."""

    def __init__(self, domain: Domain, began_at: float, known_period_s: float | None) -> None:
        super().__init__(domain, began_at)
        self.known_period_s = known_period_s
        self.changes = 0
        self.changed_at = began_at
        self.at_last_change = (0.0, began_at)  # the energy and the time in one value, since another thread reads it
        self.ticks: deque[Tick] = deque(maxlen=_KEPT)
        self._first_step: _Increment | None = None  # it began before the window did, so it says nothing of the period
        self._steps: deque[_Increment] = deque(maxlen=_KEPT)
        self._pauses: list[_Increment] = []

    def observed_period_s(self) -> float | None:
        """Gives the update period, if the readings of this window were frequent enough to show it."""
        steps = self._steps.copy()  # the device's thread may be adding to it
        if len(steps) < MIN_UPDATES - 1:
            return None
        gap_s = statistics.median_low(step.elapsed_s for step in steps)
        if 2 * sum(step.still_s > 0 for step in steps) > len(steps):
            return gap_s
        # It changed at most readings, which confirms the period only if those were close together.
        expected_s = self.known_period_s or self.domain.period_s
        return min(gap_s, expected_s) if gap_s <= 2 * expected_s else None

    def period_s(self) -> float:
        """Gives the update period, or else the longest that it can be."""
        if period_s := self.observed_period_s() or self.known_period_s:
            return period_s
        mean_gap_s = (self.read_at - self.began_at) / self.changes if self.changes else 0.0
        return max(mean_gap_s, self.domain.period_s)

    def stalled_s(self) -> float:
        """Gives how long it was seen to stand still for several periods, without making up for that afterwards."""
        if self.domain.may_rest:
            return 0.0
        shortest_s = _SHORTEST_STALL_S if self.changes >= MIN_UPDATES else STUCK_AFTER_S
        pauses_s = [pause.still_s for pause in self._pauses if not self._made_up_for(pause)]
        limit_s = max(shortest_s, _STALL_PERIODS * self.period_s())
        return sum(still_s for still_s in [*pauses_s, self._still_s()] if still_s > limit_s)

    def edge_update_j(self, period_s: float) -> float:
        """Gives the larger of the first update and the last. A step between sparse readings holds several."""
        steps = filter(None, [self._first_step, *list(self._steps)[-1:]])
        return max((step.energy_j / max(1, step.elapsed_s // period_s) for step in steps), default=0.0)

    def _advance(self, before: float, value: float, now: float) -> None:
        step_j, wrap_j = value - before, self.domain.wrap_j
        if step_j == 0:
            return
        limit_j = self.domain.max_w * (now - self.changed_at + _AVERAGED_OVER_S)
        if step_j < 0 and not wrap_j:
            self._lose_interval(now, "The counter stepped back, and its range is unknown.")
        elif step_j < 0 and wrap_j and not 0 <= step_j + wrap_j <= limit_j:
            self._lose_interval(now, "The counter was reset, which happens when a machine is suspended.")
        elif step_j > limit_j:
            self._lose_interval(now, f"The counter jumped by {step_j:.3g} J, which is more than the device can draw.")
        elif wrap_j and self._mean_w() * (now - self.read_at) > wrap_j:
            self._lose_interval(now, "The counter went unread for so long that it may have wrapped twice.")
        else:
            self._count(step_j if step_j > 0 else step_j + (wrap_j or 0), now)
        self.changed_at, self.at_last_change = now, (self.energy_j, now)

    def _count(self, energy_j: float, now: float) -> None:
        step = _Increment(now - self.changed_at, self._still_s(), energy_j, self._recent_w())
        if step.still_s > _SHORTEST_STALL_S:
            self._pauses = sorted([*self._pauses, step], key=lambda pause: pause.still_s)[-_KEPT:]
        if self._first_step is None:
            self._first_step = step
        elif step.elapsed_s:
            self._steps.append(step)
        self.ticks.append(Tick((self.read_at + now) / 2, (now - self.read_at) / 2))
        self.energy_j += energy_j
        self.changes += 1

    def _still_s(self) -> float:
        return max(0.0, self.read_at - self.changed_at) if self.readings > 1 else 0.0

    def _made_up_for(self, pause: _Increment) -> bool:
        power_w = pause.power_before_w or self._recent_w()
        return power_w is not None and pause.energy_j >= power_w * (pause.elapsed_s - pause.still_s / 2)

    def _recent_w(self) -> float | None:
        recent = list(self._steps)[-MIN_UPDATES:]
        return sum(step.energy_j for step in recent) / sum(step.elapsed_s for step in recent) if recent else None

    def _mean_w(self) -> float:
        seen_s = self.read_at - self.began_at
        return self.energy_j / seen_s if seen_s > _AVERAGED_OVER_S else 0.0


class _LevelStretch:
    """Readings during which the power stayed the same, with cumulative sums (CUSUM) of the counter against it."""

    def __init__(self, now: float, watts: float, counted_j: float) -> None:
        self.watts = watts
        self._began_at, self._latest = now, (now, counted_j)
        self._behind_j = self._ahead_j = self._most_behind_j = self._most_ahead_j = 0.0

    def add(self, now: float, watts: float, counted_j: float) -> None:
        expected_j, step_j = watts * (now - self._latest[0]), counted_j - self._latest[1]
        self._behind_j = max(0.0, self._behind_j + (1 - _LEVEL) * expected_j - step_j)
        self._ahead_j = max(0.0, self._ahead_j + step_j - (1 + _LEVEL) * expected_j)
        self._most_behind_j = max(self._most_behind_j, self._behind_j)
        self._most_ahead_j = max(self._most_ahead_j, self._ahead_j)
        self._latest = (now, counted_j)

    def shortfall_j(self, period_s: float) -> float:
        """Gives the energy lost here. Bursts put the counter both behind and ahead, and a stall only behind."""
        net_j = self._most_behind_j - self._most_ahead_j
        is_long = self._latest[0] - self._began_at > _AVERAGED_OVER_S  # a shorter one can be the mean of an old burst
        return net_j if is_long and net_j > _LAG_PERIODS * period_s * self.watts else 0.0


class Shortfall:
    """Finds a counter that falls behind level power readings, as it does if it stalls between two sparse readings."""

    def __init__(self) -> None:
        self._stretch: _LevelStretch | None = None
        self._earlier_j = 0.0
        self._has_fallen = self._has_dipped = False

    def add(self, now: float, watts: float, counted_j: float, period_s: float) -> None:
        if stretch := self._stretch:
            if abs(watts - stretch.watts) <= _LEVEL * stretch.watts:
                stretch.add(now, watts, counted_j)
                return
            self._earlier_j += stretch.shortfall_j(period_s)
            self._has_dipped |= self._has_fallen and watts > stretch.watts
            self._has_fallen |= watts < stretch.watts
        self._stretch = _LevelStretch(now, watts, counted_j)

    def joules(self, period_s: float) -> float:
        """Gives 0 for work whose power was seen to dip, since a dip between two readings looks just like a stall."""
        if self._stretch is None or self._has_dipped:
            return 0.0
        return self._earlier_j + self._stretch.shortfall_j(period_s)
