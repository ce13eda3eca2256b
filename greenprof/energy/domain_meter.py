"""Reads one domain over a window, and turns the readings into joules, or into the reason why there are none.

A counter that ticks has seen all of the time, and samples of power have seen only moments of it. So power takes the
counter's place only where the counter is missing, stuck or has a gap.
"""

import dataclasses
import math
from collections.abc import Callable

from greenprof._util.clocks import Clock
from greenprof.energy.counters import MIN_UPDATES, STUCK_AFTER_S, EnergyCounter, PowerSamples, Series, Shortfall
from greenprof.energy.sensors.protocol import Domain, DomainKey, ReadError, checked_reading
from greenprof.energy.tick_to_tick import AlignedReadings, SteadyPower, TickSchedule
from greenprof.results.records.energy import COUNTER, INTEGRATED_POWER, TICK_TO_TICK, EnergyRow
from greenprof.results.units import quantity
from greenprof.system.device_thread import HANG_S, HUNG

_DEAD = 0.02  # of the lowest power reading. No GPU idles so far below its load, but an MI100's counter can creep so.
_TOLERANCE = 0.15  # between a counter and its power readings, beyond what their timing explains
_NEGLIGIBLE = 0.02  # as a share of the energy
_ENOUGH_SAMPLES = 12

known_periods_s: dict[DomainKey, float] = {}  # from earlier windows, for those that are too short to show them


class DomainMeter:
    """Measures one domain's energy over a window, from its counter, its power or both.

    `call_s` is set where one call is repeated throughout. A counter with a `schedule` is then read from tick to tick.
    """

    def __init__(
        self, domain: Domain, clock: Clock, schedule: TickSchedule | None = None, call_s: float | None = None
    ) -> None:
        self.domain, self.schedule = domain, schedule
        self.answered_at = math.inf
        self._clock, self._call_s = clock, call_s
        self._ticks_with: DomainMeter | None = None
        self._reset()

    def _reset(self) -> None:
        domain, now = self.domain, self._clock.now()
        known_s = known_periods_s.get(domain.key, domain.period_s if domain.is_period_certain else None)
        self.counter = EnergyCounter(domain, now, known_s) if domain.joules else None
        self.power = PowerSamples(domain, now) if domain.watts else None
        self.aligned = AlignedReadings(self.schedule, now) if self.schedule else None
        pairs = ((self.counter, domain.joules), (self.power, domain.watts))
        self._reads: dict[Series, Callable[[], float]] = {series: read for series, read in pairs if series and read}
        self._shortfall = Shortfall()
        self._afterwards: list[float | ReadError] = []
        self._shown = (0.0, now)  # the energy and the time at which the power was last given

    def tick_with(self, other: "DomainMeter") -> None:
        """Borrows the period of a part on the same chip, since a part that powers down cannot show its own."""
        self._ticks_with, self.schedule = other, other.schedule

    # Reading, in the device's thread

    def start(self) -> None:
        self._reset()
        self.poll()
        self.answered_at = self._clock.now()

    def poll(self) -> None:
        for series in self._reads:
            self._read(series)
        counter, power = self.counter, self.power
        if counter and power and power.value is not None and not (counter.is_failing or power.is_failing):
            period_s = counter.known_period_s or self.domain.period_s
            self._shortfall.add(counter.read_at, power.value, counter.energy_j, period_s)

    def poll_counter(self) -> None:
        if self.counter and not self.counter.is_failing:
            self._read(self.counter)

    def close(self) -> None:
        for _ in range(3):  # a passing failure of the last reading would cost the end of the block
            self.poll()
            if not any(series.is_failing and series.readings for series in self._reads):
                break
        for series in self._reads:
            series.close(self._clock.now())
        if self.counter and not self.schedule and (period_s := self.counter.observed_period_s()):
            known_periods_s[self.domain.key] = period_s

    def give_up(self, problem: ReadError) -> None:
        """Ends a window whose last reading did not come."""
        for series in self._reads:
            series.add(self._clock.now(), problem)
            series.close(self._clock.now())

    def is_period_unconfirmed(self) -> bool:
        """Says whether the counter was read too seldom to show its period, and may yet be as quick as expected."""
        counter, expected_s = self.counter, self.domain.period_s
        if counter is None or counter.is_failing or counter.known_period_s or counter.observed_period_s():
            return False
        had_time = counter.read_at - counter.began_at >= MIN_UPDATES * expected_s
        # Standing still inside the window may have been a stall, so only the readings after it can rule the period out.
        # It takes two that stand still, since a card now and then holds an update back.
        readings = [counter.value, *self._afterwards]
        return had_time and counter.changes > 0 and len(readings) - len(set(readings)) < 2

    def confirm_period(self) -> None:
        """Reads the counter about a period after the last reading. Two changes in a row confirm that period."""
        if (counter := self.counter) and self.domain.joules:
            self._afterwards.append(checked_reading(self.domain.joules))
            readings = [counter.value, *self._afterwards]
            # It takes three after one that stood still, or a slower counter would get a second chance.
            needed = 3 if len(set(readings)) == len(readings) else 4
            if len({one for one in readings[-needed:] if isinstance(one, float)}) == needed:
                counter.known_period_s = known_periods_s[self.domain.key] = self.domain.period_s

    def _read(self, series: Series) -> None:
        asked_at = self._clock.now()
        value = checked_reading(self._reads[series])
        now = self._clock.now()
        if now - asked_at > HANG_S:
            series.add(now, ReadError(HUNG))
        series.add(now, value)
        if self.aligned and series is self.counter and not series.is_failing:
            self.aligned.add(asked_at, now, series.energy_j)

    # What the readings show

    @property
    def is_readable(self) -> bool:
        return any(series.readings for series in self._reads)

    @property
    def follows_ticks(self) -> bool:
        return bool(self.aligned and self.counter and not self.counter.is_failing)

    @property
    def depends_on_power(self) -> bool:
        return bool(self.power and (not self.counter or self.counter.is_failing or self.counter.stalled_s()))

    def period_s(self) -> float:
        if self.schedule:
            return self.schedule.period_s
        counter = self._timing_counter()
        return counter.period_s() if counter else self.domain.period_s

    def is_too_short(self, wall_s: float) -> bool:
        """Says whether a window held too few of the sensor's updates to give a figure."""
        counter = self._timing_counter()
        changes = counter.changes if counter else 0
        # The time of a tick is known only to within a reading, so the period can seem a little longer than it is.
        least_updates = MIN_UPDATES - 0.5 if changes >= MIN_UPDATES else MIN_UPDATES
        return self.is_readable and wall_s < least_updates * self.period_s()

    def power_w(self) -> float | None:
        """Gives the power now, or else the mean since the last time that it was known."""
        if self.power and not self.power.is_failing:
            return self.power.value if (self.power.value or 0) <= self.domain.max_w else None
        if (counter := self.counter) is None:
            return None
        (shown_j, shown_at), (energy_j, changed_at) = self._shown, counter.at_last_change
        if (elapsed_s := changed_at - shown_at) < MIN_UPDATES * self.period_s():
            return None
        self._shown = (energy_j, changed_at)
        return (energy_j - shown_j) / elapsed_s or None

    def row(self, wall_s: float) -> EnergyRow:
        """Gives the domain's energy over the window, from the better source, or the reason why there is none."""
        domain = self.domain
        row = EnergyRow(
            sensor=domain.sensor, domain=domain.name, scope=domain.scope, counted=False, status="unavailable"
        )
        if self.power and (why := self._why_power_is_used(self.power, wall_s)):
            row = self._from_power(row, self.power, why, wall_s)
        elif self.counter and self._has_counted(self.counter) and not self.is_too_short(wall_s):
            row = self._from_counter(row, self.counter, wall_s)
        else:
            problem = domain.problem or self._why_unknown(wall_s)
            return dataclasses.replace(row, reason=problem.reason, fix=problem.fix)
        reason = " ".join(filter(None, [row.reason, domain.overlap, domain.remark])) or None
        return dataclasses.replace(row, counted=domain.overlap is None, reason=reason)

    def _timing_counter(self) -> EnergyCounter | None:
        """Gives the counter that shows this domain's period: its own, or that of the part it ticks with."""
        other = self._ticks_with.counter if self._ticks_with else None
        return other if other and other.changes else self.counter

    def _has_counted(self, counter: EnergyCounter) -> bool:
        """Says whether the counter has a figure. Standing still is 0 J only while another part of the chip ticks."""
        is_resting = self._timing_counter() is not counter and counter.readings > 1 and not counter.fault
        return counter.energy_j > 0 or is_resting

    def _why_power_is_used(self, power: PowerSamples, wall_s: float) -> str | None:
        counter, expected_s = self.counter, self.domain.period_s
        if not power.energy_j or wall_s < MIN_UPDATES * expected_s:
            return None
        if counter is None or counter.readings < 2:
            return "the device has no energy counter"
        if counter.energy_j <= _DEAD * power.lowest_w * wall_s:
            return "the energy counter is stuck"
        if self.is_too_short(wall_s):
            is_well_sampled = power.readings >= min(_ENOUGH_SAMPLES, wall_s / (2.5 * expected_s))
            return "the energy counter updates too seldom" if is_well_sampled else None
        # What a counter with a gap has counted is a lower bound, so samples that give less have missed more.
        if (counter.missing_s or counter.stalled_s()) and not power.missing_s and power.energy_j > counter.energy_j:
            return "the energy counter has a gap"
        return None

    def _from_power(self, row: EnergyRow, power: PowerSamples, why: str, wall_s: float) -> EnergyRow:
        row = self._from_series(row, power, wall_s)
        return dataclasses.replace(
            row,
            uncertainty_j=(row.power_w or 0.0) * self.domain.period_s + power.uncertainty_j(wall_s),
            method=INTEGRATED_POWER,
            reason=f"{row.reason or ''} This is integrated from power readings, because {why}.".strip(),
        )

    def _from_counter(self, row: EnergyRow, counter: EnergyCounter, wall_s: float) -> EnergyRow:
        row, period_s = self._from_series(row, counter, wall_s), self.period_s()
        last_w = self.power.value if self.power and not self.power.fault else None
        # Up to one update at each edge belongs to the other side of it.
        update_j = max(counter.edge_update_j(period_s), period_s * max(row.power_w or 0.0, last_w or 0.0))
        row = dataclasses.replace(row, uncertainty_j=update_j, method=COUNTER)
        if row.status == "partial":
            return row
        if stalled_s := counter.stalled_s():
            return _as_lower_bound(row, f"The counter was stuck for at least {stalled_s:.1f} s")
        if self.power and (short_j := self._shortfall_j(counter, self.power, wall_s)):
            figures = f"{quantity(counter.energy_j, 'J')} against {quantity(self.power.energy_j, 'J')}"
            row = dataclasses.replace(row, uncertainty_j=update_j + short_j)
            return _as_lower_bound(row, f"The counter fell behind the power readings ({figures}) and may have stalled")
        if steady := self._steady_power(counter, wall_s):
            energy_j, uncertainty_j = steady.power_w * wall_s, steady.uncertainty_w * wall_s
            return dataclasses.replace(
                row, energy_j=energy_j, power_w=steady.power_w, uncertainty_j=uncertainty_j, method=TICK_TO_TICK
            )
        return row

    def _from_series(self, row: EnergyRow, series: Series, wall_s: float) -> EnergyRow:
        read_s = max(wall_s - series.missing_s, min(self.domain.period_s, self.period_s()))
        row = dataclasses.replace(row, energy_j=series.energy_j, power_w=series.energy_j / read_s, status="measured")
        if series.missing_s and series.fault:
            return _as_lower_bound(row, f"{series.fault.reason} Readings for {series.missing_s:.2g} s are missing")
        return row

    def _shortfall_j(self, counter: EnergyCounter, power: PowerSamples, wall_s: float) -> float:
        """Gives the energy that the counter may have lost, where the power readings are good evidence of a loss."""
        apart_j, level_j = power.energy_j - counter.energy_j, self._shortfall.joules(self.period_s())
        explained_j = (_TOLERANCE + 2 * self.period_s() / wall_s) * power.energy_j + 2 * power.uncertainty_j(wall_s)
        is_low_throughout = wall_s > STUCK_AFTER_S and apart_j > explained_j
        return max(apart_j, level_j) if is_low_throughout or level_j > _NEGLIGIBLE * counter.energy_j else 0.0

    def _steady_power(self, counter: EnergyCounter, wall_s: float) -> SteadyPower | None:
        steady = self.aligned.power(wall_s / 4) if self.aligned else None
        if steady is None or (self._call_s or 0.0) <= self.period_s():
            return steady
        # The middle of a few long calls stands for the whole only if their power is constant.
        is_like_the_whole = abs(steady.power_w * wall_s - counter.energy_j) <= 2.5 * self.period_s() * steady.power_w
        return steady if steady.is_even and is_like_the_whole else None

    def _why_unknown(self, wall_s: float) -> ReadError:
        period_s = known_periods_s.get(self.domain.key, self.domain.period_s)
        faults = [one.fault for one in self._reads if one.fault and (one.readings or not self.is_readable)]
        if self.is_readable and wall_s < MIN_UPDATES * period_s:
            reason = f"The work was too short for a sensor that updates about every {period_s * 1e3:.0f} ms."
        elif faults:
            return ReadError(faults[0].reason, faults[0].fix or "Measure again.")
        elif wall_s < STUCK_AFTER_S or self.is_too_short(wall_s):
            reason = f"The work was too short for this sensor, which updated fewer than {MIN_UPDATES} times during it."
        else:
            reason = f"The sensor's reading did not change for {wall_s:.1f} s, so it is stuck or updates less often."
            return ReadError(reason, "Run `greenprof system-info --check` to see which.")
        if self._call_s is not None:
            return ReadError(reason, "Give more iterations or seconds, or leave both out.")
        return ReadError(reason, "Use gp.benchmark, which repeats the work for long enough.")


def _as_lower_bound(row: EnergyRow, cause: str) -> EnergyRow:
    reason, fix = f"{cause}, so this is a lower bound.", "Measure again to get a complete figure."
    return dataclasses.replace(row, status="partial", reason=reason, fix=fix)
