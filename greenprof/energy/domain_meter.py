"""Turns one domain's readings into joules, or into the reason why there are none."""

import dataclasses
import math

from greenprof.clocks import Clock
from greenprof.energy.channels import Channel, CounterChannel, PowerChannel
from greenprof.energy.sensors.protocol import Domain, ReadError
from greenprof.results.records.energy import COUNTER, INTEGRATED_POWER, TICK_TO_TICK, EnergyRow
from greenprof.system.device_thread import HUNG

MIN_UPDATES = 3  # with fewer, the figure would depend mostly on where the ticks happened to fall
STUCK_AFTER_S = 1.5
SLOW_PERIOD_S = 0.01  # from here up, it matters where in a window the ticks fall


class DomainMeter:
    """Prefers the domain's counter, and integrates its power where the counter does worse.

    `is_steady` says that the same work is repeated throughout, so a slow counter can be read from tick to tick.
    """

    def __init__(self, domain: Domain, clock: Clock, *, is_steady: bool = False) -> None:
        self.domain = domain
        self.follows_ticks = is_steady and domain.joules is not None and domain.period_s >= SLOW_PERIOD_S
        self.answered_at = math.inf
        self._clock, self._is_steady = clock, is_steady
        self._shown = (0.0, 0.0)  # the energy and the time at which the power was last given
        self._reset()

    def start(self) -> None:
        self._reset()
        self.poll()
        self.answered_at = self._clock.now()

    def poll(self) -> None:
        for channel in self._channels:
            channel.poll()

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

    def give_up(self) -> None:
        for channel in self._channels:
            if not channel.is_closed:
                channel.fail(HUNG, "Check the device's driver.")
                channel.close()

    def observed_period_s(self) -> float | None:
        counter = self.counter
        if not counter or not counter.first_tick or not counter.last_tick:
            return None
        if not 2 <= counter.changes < counter.readings / 3:
            return None
        return (counter.last_tick.at - counter.first_tick.at) / (counter.changes - 1)

    def power_w(self) -> float | None:
        """The power now, or else the mean since the last time that it was known."""
        if self._power and not self._power.is_failing:
            return self._power.value if (self._power.value or 0) <= self.domain.max_w else None
        if self.counter is None:
            return None
        shown_j, shown_at = self._shown
        elapsed_s = self.counter.changed_at - shown_at
        if elapsed_s < MIN_UPDATES * self.domain.period_s:
            return None
        self._shown = (self.counter.energy_j, self.counter.changed_at)
        return (self.counter.energy_j - shown_j) / elapsed_s or None

    @property
    def is_readable(self) -> bool:
        return any(channel.readings for channel in self._channels)

    def is_too_short(self, wall_s: float) -> bool:
        return self.is_readable and wall_s < MIN_UPDATES * self.domain.period_s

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
        power_w = channel.energy_j / max(wall_s - channel.missing_s, domain.period_s)
        row = dataclasses.replace(
            unread,
            energy_j=channel.energy_j,
            uncertainty_j=power_w * self._period_s(channel, wall_s),
            power_w=power_w,
            counted=domain.overlap is None,
            status="partial" if gap else "measured",
            method=COUNTER if channel is self.counter else INTEGRATED_POWER,
            reason=" ".join(filter(None, [gap, remark, domain.overlap, domain.remark])) or None,
            fix="Measure again to get a complete figure." if gap else None,
        )
        if self.follows_ticks and isinstance(channel, CounterChannel) and not gap:
            return _from_tick_to_tick(row, channel, wall_s)
        return row

    def _reset(self) -> None:
        domain, clock = self.domain, self._clock
        self.counter = CounterChannel(domain.joules, domain, clock) if domain.joules else None
        self._power = PowerChannel(domain.watts, domain, clock) if domain.watts else None
        self._channels = [channel for channel in (self.counter, self._power) if channel]
        self._shown = (0.0, clock.now())

    def _best_channel(self, wall_s: float) -> tuple[Channel, str | None]:
        """The channel to report, and why it is not the counter. Raises a ReadError if neither has a figure."""
        counter, power = self.counter, self._power
        if self.domain.problem:
            raise ReadError(self.domain.problem.reason, self.domain.problem.fix)
        if self.is_too_short(wall_s):
            raise self._too_short()
        if power and power.energy_j > 0 and (fault := self._counter_fault(power, wall_s)):
            return power, f"This is integrated from power readings, because {fault}."
        if counter and (counter.energy_j > 0 or (self.domain.may_rest and not counter.fault)):
            return counter, None
        for channel in self._channels:
            if channel.fault and (channel.readings or not self.is_readable):
                raise ReadError(channel.fault.reason, channel.fault.fix or "Measure again.")
        if wall_s < STUCK_AFTER_S:
            raise self._too_short()
        raise ReadError(
            f"The sensor is stuck: its reading did not change for {wall_s:.1f} s.", "Check the device's driver."
        )

    def _counter_fault(self, power: PowerChannel, wall_s: float) -> str | None:
        counter = self.counter
        if counter is None or counter.readings < 2:
            return "the device has no energy counter"
        if self._is_stuck(counter) or not counter.energy_j:
            return "the energy counter is stuck"
        if self.domain.counter_may_be_wrong and wall_s > 1 and not 0.7 < counter.energy_j / power.energy_j < 1.4:
            return "the energy counter disagrees with them"
        if counter.missing_s and not power.missing_s:
            return "the energy counter has a gap"
        return None

    def _too_short(self) -> ReadError:
        reason = f"The work was too short for a sensor that updates about every {self.domain.period_s * 1e3:g} ms."
        if self._is_steady:
            return ReadError(reason, "Give more iterations or seconds, or leave both out.")
        return ReadError(reason, "Use gp.benchmark, which repeats the work for long enough.")

    def _is_stuck(self, counter: CounterChannel) -> bool:
        limit_s = max(STUCK_AFTER_S, MIN_UPDATES * self.domain.period_s)
        return counter.longest_still_s > limit_s and not self.domain.may_rest

    def _gap(self, channel: Channel) -> str | None:
        if channel.missing_s and channel.fault:
            return (
                f"{channel.fault.reason} Readings for {channel.missing_s:.2g} s are missing, so this is a lower bound."
            )
        if isinstance(channel, CounterChannel) and self._is_stuck(channel):
            return f"The counter was stuck for {channel.longest_still_s:.1f} s, so this is a lower bound."
        return None

    def _period_s(self, channel: Channel, wall_s: float) -> float:
        """The stated update period, or the observed one where the counter is slower than that."""
        if isinstance(channel, CounterChannel) and 0 < channel.changes < channel.readings - 2:
            return max(self.domain.period_s, wall_s / channel.changes)
        return self.domain.period_s


def _from_tick_to_tick(row: EnergyRow, counter: CounterChannel, wall_s: float) -> EnergyRow:
    """The first tick holds energy from before the window, and the end has not ticked yet, so both are left out."""
    first, last = counter.first_tick, counter.last_tick
    if not first or not last or (span_s := last.at - first.at) < 0.4 * wall_s:
        return row
    power_w = (last.energy_j - first.energy_j) / span_s
    timing_doubt_j = power_w * wall_s * (first.doubt_s + last.doubt_s) / span_s
    uncertainty_j = math.hypot(timing_doubt_j, counter.scatter_w() * wall_s)
    return dataclasses.replace(
        row, energy_j=power_w * wall_s, power_w=power_w, uncertainty_j=uncertainty_j, method=TICK_TO_TICK
    )
