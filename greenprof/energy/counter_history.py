"""What a counter's readings say of the counter itself: how often it ticks, and whether it stalled."""

import statistics
from collections import deque
from typing import NamedTuple

from greenprof.energy.rhythm import Tick

_SHORTEST_STALL_S = 0.15
_MOST_PAUSES = 16


class _Step(NamedTuple):
    """From one change of the counter to the next."""

    still_s: float  # for how long it was seen to stand still
    elapsed_s: float
    energy_j: float
    power_before_w: float | None


class CounterHistory:
    def __init__(self, began_at: float) -> None:
        self.changes = 0
        self.changed_at = began_at
        self.longest_still_s = 0.0
        self.ticks: deque[Tick] = deque(maxlen=64)
        self.still_s = 0.0  # for how long it has now been seen to stand still
        self._steps: deque[_Step] = deque(maxlen=64)
        self._pauses: list[_Step] = []
        self._first_step: _Step | None = None

    def stood_still(self, now: float) -> None:
        self.still_s = now - self.changed_at
        self.longest_still_s = max(self.longest_still_s, self.still_s)

    def changed(self, read_before_at: float, now: float, energy_j: float) -> None:
        step = _Step(self.still_s, now - self.changed_at, energy_j, self._latest_power_w())
        self._first_step = self._first_step or step
        if step.still_s > _SHORTEST_STALL_S:
            self._pauses = sorted([*self._pauses, step], key=lambda pause: -pause.still_s)[:_MOST_PAUSES]
        if self.changes and step.elapsed_s:  # the first step began before the window did
            self._steps.append(step)
        self.ticks.append(Tick((read_before_at + now) / 2, (now - read_before_at) / 2))
        self.changes += 1
        self.restart(now)

    def restart(self, now: float) -> None:
        self.changed_at, self.still_s = now, 0.0

    def update_at_the_edges_j(self, period_s: float) -> float:
        """The larger of the first update and the last. A step between sparse readings holds several."""
        steps = filter(None, [self._first_step, *list(self._steps)[-1:]])
        return max((step.energy_j / max(1, step.elapsed_s // period_s) for step in steps), default=0.0)

    def usual_gap_s(self) -> float | None:
        """From one change to the next. That is the period only if it `is_slower_than_the_readings`."""
        steps = self._steps.copy()  # another thread may be adding to it
        return statistics.median_low(step.elapsed_s for step in steps) if steps else None

    def is_slower_than_the_readings(self) -> bool:
        steps = self._steps.copy()
        return 2 * sum(step.still_s > 0 for step in steps) > len(steps)

    def stalled_s(self, period_s: float) -> float:
        """How long it stood still for several periods without making up for that. A batched update loses nothing."""
        if self.changes < 3:
            return 0.0
        limit_s = max(_SHORTEST_STALL_S, 2.5 * period_s)
        lost = [pause.still_s for pause in self._pauses if pause.still_s > limit_s and not self._is_made_up(pause)]
        return sum(lost) + (self.still_s if self.still_s > limit_s else 0.0)

    def _is_made_up(self, pause: _Step) -> bool:
        power_w = pause.power_before_w or self._latest_power_w() or 0.0
        return pause.energy_j >= power_w * (pause.elapsed_s - pause.still_s / 2)

    def _latest_power_w(self) -> float | None:
        latest = list(self._steps)[-3:]
        return sum(step.energy_j for step in latest) / sum(step.elapsed_s for step in latest) if latest else None
