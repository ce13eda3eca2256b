"""Reads one device in a thread of its own, as often as is useful and as its cost allows."""

import functools
from collections.abc import Callable, Sequence

from greenprof.clocks import Clock
from greenprof.energy.domain_meter import DomainMeter
from greenprof.system.device_thread import DeviceThread
from greenprof.system.pace import Pace

_POWER_GAPS_S = (0.1, 1.0)  # power keeps no record, so it is read in good time whatever that costs
_LONGEST_GAP_S = 30.0  # well before a counter can wrap
_UNATTENDED_GAP_S = 1.0
_WEIGHT, _STEADY_WEIGHT = 3, 5  # against readings of memory and utilisation, on which no figure of energy rests


class Reader:
    """`meters` are domains that one reading of the device serves. `longest_gap_s` is set in a steady window."""

    def __init__(self, meters: Sequence[DomainMeter], clock: Clock, longest_gap_s: float, *, is_attended: bool) -> None:
        weight = _WEIGHT if is_attended else 1
        if any(meter.between_ticks for meter in meters):
            weight = _STEADY_WEIGHT
        self.meters, self.pace = meters, Pace(clock, weight)
        self._clock, self._longest_gap_s, self._is_attended = clock, longest_gap_s, is_attended
        self._is_started, self._phase = False, 0.0
        self.thread = DeviceThread(meters[0].domain.sensor, clock, self._poll_if_due, self._wait_s)

    def start(self) -> None:
        self._ask(DomainMeter.start)
        self._is_started = True

    def poll(self) -> None:
        if self.thread.is_free and not self._follower() and self.pace.has_waited(self._gap_s()):
            self._ask(DomainMeter.poll)

    def poll_counters_now(self) -> None:
        """For learning when they tick, while no work is being timed."""
        if self.thread.is_free:
            self.thread.ask(functools.partial(self._on_each, DomainMeter.poll_counter))

    def look_again(self) -> None:
        self.thread.ask(functools.partial(self._on_each, lambda meter: meter.period.look_again()))

    def finish(self) -> None:
        self._is_started = False
        self._ask(DomainMeter.close)

    def close(self) -> None:
        self.pace.close()
        self.thread.close()

    def _ask(self, job: Callable[[DomainMeter], None]) -> None:
        self.thread.ask(functools.partial(self._timed, job))

    def _timed(self, job: Callable[[DomainMeter], None]) -> None:
        self.pace.timed(functools.partial(self._on_each, job))

    def _on_each(self, job: Callable[[DomainMeter], None]) -> None:
        for meter in self.meters:
            job(meter)

    def _poll_if_due(self) -> None:
        if self._follower() or self.pace.has_waited(self._gap_s()):
            self._timed(DomainMeter.poll)

    def _follower(self) -> DomainMeter | None:
        """The meter whose counter is read between its ticks."""
        return next((meter for meter in self.meters if meter.follows_ticks), None)

    def _wait_s(self) -> float | None:
        """Until the thread reads without being asked."""
        if not self._is_started:
            return None
        now, gap_s = self._clock.now(), self._gap_s()
        if (meter := self._follower()) and meter.between_ticks:
            return meter.between_ticks.next_time(now, min(gap_s, self._longest_gap_s)) - now
        if self._is_attended and not any(meter.domain.watts for meter in self.meters):
            return None  # each waking takes the GIL, so the sampling thread's are enough
        self._phase = (self._phase + 0.618) % 1  # the gap varies, or it could fall into step with a loop
        return max(self.pace.read_at + max(gap_s, _POWER_GAPS_S[0] * 0.7) * (1 + 0.6 * self._phase) - now, 0.001)

    def _gap_s(self) -> float:
        period_s = min(meter.domain.period_s for meter in self.meters)
        gap_s = max(self.pace.gap_s(), period_s / 2)
        if any(meter.period.needs_a_look() for meter in self.meters):
            return min(gap_s, max(period_s, _POWER_GAPS_S[0]))
        if any(meter.depends_on_power for meter in self.meters):
            return min(gap_s, _POWER_GAPS_S[1])
        return min(gap_s if self._is_attended else max(gap_s, _UNATTENDED_GAP_S), _LONGEST_GAP_S)
