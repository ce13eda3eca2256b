"""Learns how often the sensors update, which sets how long work must be repeated for them to see it.

Counters are watched closely only here, while no work is being timed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from greenprof._util.clocks import Clock
from greenprof.energy.counters import MIN_UPDATES, EnergyCounter
from greenprof.energy.domain_meter import DomainMeter, known_periods_s
from greenprof.energy.meter import EnergyMeter, Steady
from greenprof.energy.sensors.protocol import DomainKey
from greenprof.energy.tick_to_tick import TickSchedule, fit_schedule

WATCH_S = 0.005
_SLOW_PERIOD_S = 0.015  # from here up, it matters where in a window the ticks fall
_WANTED_ERROR, _FEWEST_TICKS = 0.002, 8
_MOST_DRIFT = 0.08  # of a period, by which the error of a schedule may add up before its phase is taken again
_LONGEST_FIT_S, _LONGEST_PERIOD_S, _BRIEF_S = 2.5, 5.0, 0.35
_EDGE_PERIODS = 2.3  # that a window can lose before its first reading between ticks, and after its last
_ROOM_FOR_OTHERS = 1.5  # a window also reads memory and utilisation
_STEADY_UPDATES, _LONGEST_STEADY_S = 11, 3.0

fitted_schedules: dict[DomainKey, TickSchedule | None] = {}  # None for a counter that was waited for in vain


@dataclass(frozen=True)
class UpdatePeriods:
    """The update periods of this machine's sensors, and the length of window that they need."""

    slowest_s: float | None = None  # None where no sensor can be read
    slow_counters: Sequence[DomainKey] = ()
    gap_s: float = 0.0  # between two readings of those, given what a reading costs

    @property
    def shortest_window_s(self) -> float:
        if self.slowest_s is None:
            return 0.0
        return max(0.1, max(MIN_UPDATES * self.slowest_s, 2 * self.gap_s) + _EDGE_PERIODS * self.slowest_s)

    @property
    def ample_window_s(self) -> float:
        """A window that is long enough for the counter's own noise to average out."""
        return max(self.shortest_window_s, min(_STEADY_UPDATES * (self.slowest_s or 0.0), _LONGEST_STEADY_S))

    def window_s(self, call_s: float) -> float:
        """Gives the window for calls of this length. Those that outlast a period may be uneven, and need longer."""
        if not self.slow_counters or call_s <= (slowest_s := self.slowest_s or 0.0):
            return self.shortest_window_s
        return max(self.shortest_window_s, min(2 * _STEADY_UPDATES * slowest_s, _LONGEST_STEADY_S))

    def for_next_window(self, clock: Clock, call_s: float = 0.0) -> Steady:
        """Gives the schedules for a window that starts now. It first waits for a tick if they have drifted."""
        soon = clock.now() + self.shortest_window_s / 2
        if any(abs(one.periods_at(soon)) * one.error > _MOST_DRIFT for one in self._schedules().values()):
            _watch(clock)
        longest_gap_s = (self.shortest_window_s - _EDGE_PERIODS * (self.slowest_s or 0.0)) / 2
        return Steady(self._schedules(), longest_gap_s, call_s)

    def _schedules(self) -> dict[DomainKey, TickSchedule]:
        return {key: schedule for key in self.slow_counters if (schedule := fitted_schedules.get(key))}


def probe(clock: Clock) -> UpdatePeriods:
    """Finds the sensors' update periods. In a process's first call, that takes up to a few seconds."""
    meter = _watch(clock)
    periods_s, slow = [], {}
    for one in meter.meters:
        domain, schedule = one.domain, fitted_schedules.get(one.domain.key)
        if not one.is_readable or domain.overlap or domain.may_rest:
            continue
        period_s = domain.period_s
        if schedule and schedule.period_s >= _SLOW_PERIOD_S:
            slow[domain.key] = schedule
            period_s = known_periods_s[domain.key] = schedule.period_s
        elif schedule:  # it is at least as fast as the readings that saw it
            period_s = known_periods_s[domain.key] = min(schedule.period_s, period_s)
        periods_s.append(period_s)
    gaps_s = [math.ceil(_ROOM_FOR_OTHERS * meter.gaps_s[key] / s.period_s) * s.period_s for key, s in slow.items()]
    return UpdatePeriods(max(periods_s, default=None), list(slow), max(gaps_s, default=0.0))


def _learn(counter: EnergyCounter, elapsed_s: float) -> bool:
    """Fits a schedule to the ticks so far, and says whether the counter has been watched for long enough."""
    domain, ticks = counter.domain, list(counter.ticks.copy())
    if domain.key in fitted_schedules:
        if (known := fitted_schedules[domain.key]) is None or known.period_s < _SLOW_PERIOD_S:
            return True
        if ticks:  # the period stays, and one tick gives its phase
            fitted_schedules[domain.key] = known._replace(tick_at=ticks[0].at)
        return bool(ticks) or elapsed_s > MIN_UPDATES * known.period_s
    if schedule := fit_schedule(ticks):
        is_tight = len(ticks) >= _FEWEST_TICKS and schedule.error <= _WANTED_ERROR
        is_done = is_tight or schedule.period_s < _SLOW_PERIOD_S or elapsed_s > _LONGEST_FIT_S
    else:
        patience_s = _BRIEF_S if domain.is_period_certain and not ticks else _LONGEST_PERIOD_S
        is_done = elapsed_s - (counter.changed_at - counter.began_at) > max(patience_s, 1.5 * domain.period_s)
    if is_done:
        fitted_schedules[domain.key] = schedule
    return is_done


def _watch(clock: Clock) -> EnergyMeter:
    """Reads each device's counters often, until the schedules of all that go into the total are known."""

    def is_waiting(one: DomainMeter) -> bool:
        counter = one.counter
        if counter is None or not counter.readings or counter.fault or one.domain.overlap or one.domain.may_rest:
            return False
        return not _learn(counter, clock.now() - began)

    meter = EnergyMeter(clock)
    try:
        meter.start()
        began, readers = clock.now(), meter.readers
        while readers := [reader for reader in readers if list(filter(is_waiting, reader.meters))]:
            clock.sleep(max(WATCH_S, (clock.now() - began) / 400))
            for reader in readers:
                reader.poll_counters_now()
    finally:
        meter.close()
    return meter
