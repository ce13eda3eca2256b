"""How often a domain's reading changes, as far as one window and the earlier ones have shown."""

import contextlib

from greenprof.energy.channels import CounterChannel
from greenprof.energy.rhythm import Rhythm
from greenprof.energy.sensors.protocol import Domain, DomainKey

MIN_UPDATES = 3  # with fewer, the figure would depend mostly on where the ticks happened to fall
STUCK_AFTER_S = 1.5

learned_periods_s: dict[DomainKey, float] = {}  # for later windows that are too short to show them


class CounterPeriod:
    """Without a counter, it is the period that the domain states."""

    def __init__(self, domain: Domain, counter: CounterChannel | None, rhythm: Rhythm | None) -> None:
        self._domain, self._counter, self._rhythm = domain, counter, rhythm
        self._learned_s = learned_periods_s.get(domain.key)
        self._looks: list[float] = []  # the counter, at the end of the window and just after

    @property
    def changes(self) -> int:
        return self._counter.history.changes if self._counter else 0

    @property
    def is_unproven(self) -> bool:
        return not (self._domain.is_period_certain or self._learned_s or self._seen_s())

    def seconds(self) -> float:
        """As this window shows it, or else as it was learned before, or else as it is expected."""
        if self._rhythm:
            return self._rhythm.period_s
        if seen_s := self._seen_s():
            return seen_s
        period_s = self._learned_s or self._domain.period_s
        if self._counter is None or self._domain.is_period_certain or not self.changes:
            return period_s
        return max(period_s, self._counter.history.longest_still_s)

    def remember(self) -> None:
        if (seen_s := self._seen_s()) and not self._rhythm:
            learned_periods_s[self._domain.key] = seen_s

    def is_too_long_for(self, wall_s: float) -> bool:
        # The time of a tick is known only to within a reading, so the period can seem a little longer than it is.
        least_updates = MIN_UPDATES - 0.5 if self.changes >= MIN_UPDATES else MIN_UPDATES
        return wall_s < least_updates * self.seconds() or (self.changes == 1 and self.is_unproven)

    def is_stuck(self) -> bool:
        """For a counter that has ticked too seldom to show its period."""
        if self._counter is None or self._domain.may_rest or self.changes >= MIN_UPDATES:
            return False
        return self._counter.history.longest_still_s > max(STUCK_AFTER_S, MIN_UPDATES * self.seconds())

    def stalled_s(self) -> float:
        if self._counter is None or self._domain.may_rest:
            return 0.0
        history = self._counter.history
        return history.longest_still_s if self.is_stuck() else history.stalled_s(self.seconds())

    def needs_a_look(self) -> bool:
        """Whether it must be read soon, whatever that costs: to show that it ticks as expected, or that it stalls."""
        if (counter := self._counter) is None or self._domain.may_rest:
            return False
        if self.is_unproven:
            return 0 < counter.readings <= MIN_UPDATES
        return bool(counter.history.still_s) and 1.5 < counter.history.still_s / self.seconds() < 4

    def was_read_too_seldom(self) -> bool:
        """It changed once, was never seen to stand still, and has not been seen to since."""
        if (counter := self._counter) is None or counter.is_failing or not self.is_unproven:
            return False
        expected_s = self._domain.period_s
        had_time = counter.read_at - counter.began_at >= MIN_UPDATES * max(expected_s, 0.1)
        is_unsure = self.changes == 1 and counter.history.longest_still_s <= expected_s
        return had_time and is_unsure and len(set(self._looks)) == len(self._looks)

    def look_again(self) -> None:
        """About a period after the last reading. Two changes in a row show that the counter is as quick as expected."""
        if self._counter and self._counter.value is not None and self._domain.joules:
            self._looks = self._looks or [self._counter.value]
            with contextlib.suppress(Exception):  # its figure is then unknown
                self._looks.append(self._domain.joules())
            if len(set(self._looks)) > 2:
                self._learned_s = learned_periods_s[self._domain.key] = self._domain.period_s

    def _seen_s(self) -> float | None:
        if self._counter is None or self._domain.may_rest or (gap_s := self._counter.history.usual_gap_s()) is None:
            return None
        if self._counter.history.is_slower_than_the_readings():
            return gap_s if self.changes >= MIN_UPDATES else None
        # It changed at every reading, which tells something only if those were close together.
        expected_s = self._domain.period_s
        return min(gap_s, expected_s, self._learned_s or expected_s) if gap_s <= max(2 * expected_s, 0.25) else None
