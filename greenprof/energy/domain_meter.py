"""Turns one domain's readings into joules, or into the reason why there are none."""

import contextlib
import dataclasses
import math

from greenprof.clocks import Clock
from greenprof.energy.agreement import Agreement
from greenprof.energy.channels import Channel, CounterChannel, PowerChannel
from greenprof.energy.rhythm import BetweenTicks, Rhythm, SteadyPower
from greenprof.energy.sensors.protocol import Domain, DomainKey, ReadError
from greenprof.results.records.energy import COUNTER, INTEGRATED_POWER, TICK_TO_TICK, EnergyRow
from greenprof.results.units import quantity
from greenprof.system.device_thread import HUNG

MIN_UPDATES = 3  # with fewer, the figure would depend mostly on where the ticks happened to fall
STUCK_AFTER_S = 1.5
_NOTABLE = 0.05  # as a share of the energy

learned_periods_s: dict[DomainKey, float] = {}  # for later windows that are too short to show them


class DomainMeter:
    """Prefers the domain's counter, and integrates its power where the counter does worse.

    `call_s` is set where one call is repeated throughout. Then a counter with a `rhythm` is read from tick to tick.
    """

    def __init__(self, domain: Domain, clock: Clock, rhythm: Rhythm | None = None, call_s: float | None = None) -> None:
        self.domain = domain
        self.answered_at = math.inf
        self.ticks_with: DomainMeter | None = None
        self._clock, self._rhythm, self._call_s = clock, rhythm, call_s
        self._learned_s = learned_periods_s.get(domain.key)
        self._looks: list[float] = []  # the counter, at the end of the window and just after
        self._shown = (0.0, 0.0)  # the energy and the time at which the power was last given
        self._reset()

    def tick_with(self, other: "DomainMeter") -> None:
        """A part that rests cannot show its period, so it takes that of one on the same chip that never does."""
        self.ticks_with, self._rhythm = other, other._rhythm

    def start(self) -> None:
        self._reset()
        self.poll()
        self.answered_at = self._clock.now()

    def poll(self) -> None:
        for channel in self._channels:
            channel.poll()
        self._note_readings()

    def poll_counter(self) -> None:
        if self.counter and not self.counter.is_failing and not self.counter.is_closed:
            self.counter.poll()

    def close(self) -> None:
        for channel in self._channels:
            for _ in range(3):  # a passing failure of the last reading would cost the end of the block
                channel.poll()
                if not channel.is_failing or not channel.readings:
                    break
            channel.close()
        self._note_readings()
        if (seen_s := self._seen_period_s()) and not self._rhythm:
            learned_periods_s[self.domain.key] = seen_s

    def give_up(self) -> None:
        for channel in self._channels:
            if not channel.is_closed:
                channel.fail(HUNG, "Check the device's driver.")
                channel.close()

    @property
    def follows_ticks(self) -> bool:
        return bool(self.between_ticks and self.counter and not self.counter.is_failing)

    @property
    def needs_a_look(self) -> bool:
        """Whether it must be read soon, whatever that costs: to show that it ticks as expected, or that it stalls."""
        if (counter := self.counter) is None or self.ticks_with:
            return False
        if self._is_unproven():
            return 0 < counter.readings <= MIN_UPDATES
        return bool(counter.history.still_s) and 1.5 < counter.history.still_s / self.period_s() < 4

    @property
    def was_read_too_seldom(self) -> bool:
        """It changed once, was never seen to stand still, and has not been seen to since."""
        if (counter := self.counter) is None or counter.is_failing or not self._is_unproven():
            return False
        has_time = counter.read_at - counter.began_at >= MIN_UPDATES * max(self.domain.period_s, 0.1)
        is_unsure = counter.history.changes == 1 and counter.history.longest_still_s <= self.domain.period_s
        return has_time and is_unsure and len(set(self._looks)) == len(self._looks)

    def look_again(self) -> None:
        """About a period after the last reading. Two changes in a row show that the counter is as quick as expected."""
        if self.counter and self.counter.value is not None and self.domain.joules:
            self._looks = self._looks or [self.counter.value]
            with contextlib.suppress(Exception):  # its figure is then unknown
                self._looks.append(self.domain.joules())
            if len(set(self._looks)) > 2:
                self._learned_s = learned_periods_s[self.domain.key] = self.domain.period_s

    @property
    def depends_on_power(self) -> bool:
        counter = self.counter
        return bool(self._power) and (not counter or counter.is_failing or self._is_stuck(counter))

    def period_s(self) -> float:
        """As this window shows it, or else as it was learned before, or else as it is expected."""
        if self.ticks_with:
            return self.ticks_with.period_s()
        if self._rhythm:
            return self._rhythm.period_s
        if seen_s := self._seen_period_s():
            return seen_s
        period_s = self._learned_s or self.domain.period_s
        if self.counter is None or self.domain.is_period_certain or not self.counter.history.changes:
            return period_s
        return max(period_s, self.counter.history.longest_still_s)

    def power_w(self) -> float | None:
        """The power now, or else the mean since the last time that it was known."""
        if self._power and not self._power.is_failing:
            return self._power.value if (self._power.value or 0) <= self.domain.max_w else None
        if self.counter is None:
            return None
        shown_j, shown_at = self._shown
        elapsed_s = self.counter.history.changed_at - shown_at
        if elapsed_s < MIN_UPDATES * self.period_s():
            return None
        self._shown = (self.counter.energy_j, self.counter.history.changed_at)
        return (self.counter.energy_j - shown_j) / elapsed_s or None

    @property
    def is_readable(self) -> bool:
        return any(channel.readings for channel in self._channels)

    def is_too_short(self, wall_s: float) -> bool:
        if (other := self.ticks_with) and other.counter:  # standing still is rest only if that one has ticked
            return self.is_readable and (other.is_too_short(wall_s) or not other.counter.history.changes)
        changes = self.counter.history.changes if self.counter else 0
        # The time of a tick is known only to within a reading, so the period can seem a little longer than it is.
        least_s = (MIN_UPDATES - 0.5 * (changes >= MIN_UPDATES)) * self.period_s()
        return self.is_readable and (wall_s < least_s or (changes == 1 and self._is_unproven()))

    def row(self, wall_s: float) -> EnergyRow:
        domain = self.domain
        unread = EnergyRow(
            sensor=domain.sensor, domain=domain.name, scope=domain.scope, counted=False, status="unavailable"
        )
        try:
            channel, remark = self._best_channel(wall_s)
        except ReadError as problem:
            return dataclasses.replace(unread, reason=problem.reason, fix=problem.fix)
        gap = self._gap(channel)
        power_w = channel.energy_j / max(wall_s - channel.missing_s, min(domain.period_s, self.period_s()))
        row = dataclasses.replace(
            unread,
            energy_j=channel.energy_j,
            uncertainty_j=self._uncertainty_j(channel, power_w, wall_s),
            power_w=power_w,
            counted=domain.overlap is None,
            status="partial" if gap else "measured",
            method=COUNTER if channel is self.counter else INTEGRATED_POWER,
            reason=" ".join(filter(None, [gap, remark, domain.overlap, domain.remark])) or None,
            fix="Measure again to get a complete figure." if gap else None,
        )
        if channel is self.counter and not gap and (steady := self._steady_power(channel.energy_j, wall_s)):
            energy_j, uncertainty_j = steady.power_w * wall_s, steady.uncertainty_w * wall_s
            row = dataclasses.replace(
                row, energy_j=energy_j, power_w=steady.power_w, uncertainty_j=uncertainty_j, method=TICK_TO_TICK
            )
        if self.counter and self._power and self._disagreement(wall_s):
            apart_j = abs(self.counter.energy_j - self._power.energy_j)
            return dataclasses.replace(row, uncertainty_j=max(row.uncertainty_j or 0.0, apart_j))
        if channel is self.counter and (short_j := self._shortfall_j()):
            text = f"The counter fell {quantity(short_j, 'J')} short of the power readings, so it may have stalled."
            uncertainty_j = (row.uncertainty_j or 0.0) + short_j
            return dataclasses.replace(row, uncertainty_j=uncertainty_j, reason=f"{row.reason or ''} {text}".strip())
        return row

    def _shortfall_j(self) -> float:
        """A stall can hide between sparse readings. So can a dip in the power, so this only widens the uncertainty."""
        if not self.counter or not self._power or not self._agreement or self._power.missing_s:
            return 0.0
        short_j = min(self._agreement.shortfall_j, self._power.energy_j - self.counter.energy_j)
        return short_j if short_j > _NOTABLE * self.counter.energy_j else 0.0

    def _steady_power(self, counted_j: float, wall_s: float) -> SteadyPower | None:
        """The first tick holds energy from before the window, and the end has not ticked yet, so both are left out."""
        steady, period_s = self.between_ticks and self.between_ticks.power(wall_s / 4), self.period_s()
        if not steady or (self._call_s or 0.0) <= period_s:
            return steady or None
        # The middle of a few long calls stands for the whole only if their power is constant.
        is_like_the_whole = abs(steady.power_w * wall_s - counted_j) <= 2.5 * period_s * steady.power_w
        return steady if steady.is_even and is_like_the_whole else None

    def _disagreement(self, wall_s: float) -> str | None:
        if self.counter and self._power and self._agreement and self._agreement.is_broken(wall_s, self.period_s()):
            return f"{quantity(self.counter.energy_j, 'J')} against {quantity(self._power.energy_j, 'J')}"
        return None

    def _reset(self) -> None:
        domain, clock = self.domain, self._clock
        self.counter = CounterChannel(domain.joules, domain, clock) if domain.joules else None
        self._power = PowerChannel(domain.watts, domain, clock) if domain.watts else None
        self._agreement = Agreement(self.counter, self._power) if self.counter and self._power else None
        self._channels = [channel for channel in (self.counter, self._power) if channel]
        self._shown = (0.0, clock.now())
        self.between_ticks = BetweenTicks(self._rhythm, clock.now()) if self._rhythm else None

    def _note_readings(self) -> None:
        if self._agreement:
            self._agreement.note(self._rhythm.period_s if self._rhythm else self.domain.period_s)
        if self.between_ticks and self.counter and not self.counter.is_failing:
            self.between_ticks.add(self.counter.asked_at, self.counter.read_at, self.counter.energy_j)

    def _seen_period_s(self) -> float | None:
        if self.counter is None or self.domain.may_rest or (gap_s := self.counter.history.usual_gap_s()) is None:
            return None
        history, expected_s = self.counter.history, self._learned_s or self.domain.period_s
        if history.is_slower_than_the_readings():
            return gap_s if history.changes >= MIN_UPDATES else None
        # It changed at every reading, which tells something only if those were close together.
        return min(gap_s, self.domain.period_s, expected_s) if gap_s <= max(2 * self.domain.period_s, 0.25) else None

    def _is_unproven(self) -> bool:
        return not (self.domain.is_period_certain or self._learned_s or self._seen_period_s())

    def _best_channel(self, wall_s: float) -> tuple[Channel, str | None]:
        """The channel to report, and why it is not the counter. Raises a ReadError if neither has a figure."""
        counter, power = self.counter, self._power
        if self.domain.problem:
            raise ReadError(self.domain.problem.reason, self.domain.problem.fix)
        if power and power.energy_j > 0 and (fault := self._counter_fault(power, wall_s)):
            if wall_s < MIN_UPDATES * self.domain.period_s:
                raise self._too_short()
            return power, f"This is integrated from power readings, because {fault}."
        if self.is_too_short(wall_s):
            raise self._too_short()
        if counter and (counter.energy_j > 0 or (self.domain.may_rest and not counter.fault)):
            figures = self._disagreement(wall_s)
            return counter, figures and f"The counter disagrees with the few power readings there are ({figures})."
        for channel in self._channels:
            if channel.fault and (channel.readings or not self.is_readable):
                raise ReadError(channel.fault.reason, channel.fault.fix or "Measure again.")
        if wall_s < STUCK_AFTER_S:
            raise self._too_short()
        raise ReadError(
            f"The sensor's reading did not change for {wall_s:.1f} s, so it is stuck or updates less often than that.",
            "Run `greenprof system-info --check` to see which.",
        )

    def _counter_fault(self, power: PowerChannel, wall_s: float) -> str | None:
        counter = self.counter
        if counter is None or counter.readings < 2:
            return "the device has no energy counter"
        if self._is_stuck(counter) or not counter.energy_j:
            return "the energy counter is stuck"
        if (counter.missing_s or self._stalled_s(counter)) and not power.missing_s:
            return "the energy counter has a gap"
        if not self._agreement or not self._agreement.favours_power(wall_s, self.domain.period_s):
            return None
        if self.is_too_short(wall_s):
            return "the energy counter updates too seldom"
        if figures := self._disagreement(wall_s):
            return f"the energy counter disagrees with them ({figures})"
        return None

    def _too_short(self) -> ReadError:
        if self.counter and self._is_unproven() and self.counter.history.longest_still_s > self.domain.period_s:
            reason = f"The work was too short for this sensor, which updated fewer than {MIN_UPDATES} times during it."
        else:
            reason = f"The work was too short for a sensor that updates about every {self.period_s() * 1e3:.0f} ms."
        if self._call_s is not None:
            return ReadError(reason, "Give more iterations or seconds, or leave both out.")
        return ReadError(reason, "Use gp.benchmark, which repeats the work for long enough.")

    def _is_stuck(self, counter: CounterChannel) -> bool:
        """For a counter that has ticked too seldom to show its period."""
        limit_s = max(STUCK_AFTER_S, MIN_UPDATES * self.period_s())
        history = counter.history
        return history.changes < MIN_UPDATES and history.longest_still_s > limit_s and not self.domain.may_rest

    def _stalled_s(self, counter: CounterChannel) -> float:
        if self._is_stuck(counter):
            return counter.history.longest_still_s
        return 0.0 if self.domain.may_rest else counter.history.stalled_s(self.period_s())

    def _gap(self, channel: Channel) -> str | None:
        if channel.missing_s and channel.fault:
            return (
                f"{channel.fault.reason} Readings for {channel.missing_s:.2g} s are missing, so this is a lower bound."
            )
        if isinstance(channel, CounterChannel) and (stalled_s := self._stalled_s(channel)):
            return f"The counter was stuck for at least {stalled_s:.1f} s, so this is a lower bound."
        return None

    def _uncertainty_j(self, channel: Channel, power_w: float, wall_s: float) -> float:
        """One update at the mean power or that at an edge, and for power readings, what they can have missed."""
        if isinstance(channel, PowerChannel):
            return power_w * self.domain.period_s + channel.doubt_j(wall_s)
        assert isinstance(channel, CounterChannel)
        changes, period_s = channel.history.changes, self.period_s()
        is_often_still = 0 < changes < channel.readings - 2
        last_w = self._power.value if self._power and not self._power.fault else None
        edge_j = max(channel.history.update_at_the_edges_j(period_s), (last_w or 0.0) * period_s)
        return max(power_w * max(period_s, wall_s / changes if is_often_still else 0.0), edge_j)
