"""Takes one domain's readings over a window: of its counter, its power, or both."""

import math

from greenprof.clocks import Clock
from greenprof.energy.agreement import Agreement
from greenprof.energy.channels import Channel, CounterChannel, PowerChannel
from greenprof.energy.counter_period import MIN_UPDATES, CounterPeriod
from greenprof.energy.rhythm import BetweenTicks, Rhythm
from greenprof.energy.sensors.protocol import Domain
from greenprof.system.device_thread import HUNG


class DomainMeter:
    """`call_s` is set where one call is repeated throughout. Then a counter with a `rhythm` is read between ticks."""

    def __init__(self, domain: Domain, clock: Clock, rhythm: Rhythm | None = None, call_s: float | None = None) -> None:
        self.domain, self.call_s = domain, call_s
        self.answered_at = math.inf
        self._clock, self._rhythm = clock, rhythm
        self._ticks_with: DomainMeter | None = None
        self._reset()

    def _reset(self) -> None:
        domain, clock = self.domain, self._clock
        self.counter = CounterChannel(domain.joules, domain, clock) if domain.joules else None
        self.power = PowerChannel(domain.watts, domain, clock) if domain.watts else None
        self.channels: list[Channel] = [channel for channel in (self.counter, self.power) if channel]
        self.period = CounterPeriod(domain, self.counter, self._rhythm)
        self.agreement = Agreement(self.counter, self.power) if self.counter and self.power else None
        self.between_ticks = BetweenTicks(self._rhythm, clock.now()) if self._rhythm else None
        self._shown = (0.0, clock.now())  # the energy and the time at which the power was last given

    def tick_with(self, other: "DomainMeter") -> None:
        """A part that rests cannot show its period, so it takes that of one on the same chip that never does."""
        self._ticks_with, self._rhythm = other, other._rhythm

    def start(self) -> None:
        self._reset()
        self.poll()
        self.answered_at = self._clock.now()

    def poll(self) -> None:
        for channel in self.channels:
            channel.poll()
        self._note_readings()

    def poll_counter(self) -> None:
        if self.counter and not self.counter.is_failing and not self.counter.is_closed:
            self.counter.poll()

    def close(self) -> None:
        for channel in self.channels:
            for _ in range(3):  # a passing failure of the last reading would cost the end of the block
                channel.poll()
                if not channel.is_failing or not channel.readings:
                    break
            channel.close()
        self._note_readings()
        self.period.remember()

    def give_up(self) -> None:
        for channel in self.channels:
            if not channel.is_closed:
                channel.fail(HUNG, "Check the device's driver.")
                channel.close()

    @property
    def is_readable(self) -> bool:
        return any(channel.readings for channel in self.channels)

    @property
    def follows_ticks(self) -> bool:
        return bool(self.between_ticks and self.counter and not self.counter.is_failing)

    @property
    def depends_on_power(self) -> bool:
        return bool(self.power) and (not self.counter or self.counter.is_failing or self.period.is_stuck())

    def period_s(self) -> float:
        return (self._ticks_with or self).period.seconds()

    def is_too_short(self, wall_s: float) -> bool:
        if other := self._ticks_with:  # standing still is rest only if that one has ticked
            return self.is_readable and (other.is_too_short(wall_s) or not other.period.changes)
        return self.is_readable and self.period.is_too_long_for(wall_s)

    def power_w(self) -> float | None:
        """The power now, or else the mean since the last time that it was known."""
        if self.power and not self.power.is_failing:
            return self.power.value if (self.power.value or 0) <= self.domain.max_w else None
        if self.counter is None:
            return None
        shown_j, shown_at = self._shown
        elapsed_s = self.counter.history.changed_at - shown_at
        if elapsed_s < MIN_UPDATES * self.period_s():
            return None
        self._shown = (self.counter.energy_j, self.counter.history.changed_at)
        return (self.counter.energy_j - shown_j) / elapsed_s or None

    def _note_readings(self) -> None:
        if self.agreement:
            self.agreement.note(self._rhythm.period_s if self._rhythm else self.domain.period_s)
        if self.between_ticks and self.counter and not self.counter.is_failing:
            self.between_ticks.add(self.counter.asked_at, self.counter.read_at, self.counter.energy_j)
