"""The arithmetic on one stream of readings: a counter's steps and wraps, or the integral of power."""

import math
from collections.abc import Callable
from typing import NamedTuple

from greenprof.clocks import Clock
from greenprof.energy.sensors.protocol import Domain, ReadError
from greenprof.errors import describe
from greenprof.system.device_thread import HANG_S, HUNG

_SLACK_S = 1.0  # a counter may report this much of the past in one step


class Tick(NamedTuple):
    """A counter changed at some time between two readings."""

    at: float
    doubt_s: float
    energy_j: float


class Channel:
    """One way of reading a domain: its counter or its power."""

    def __init__(self, read: Callable[[], float], domain: Domain, clock: Clock) -> None:
        self._read, self._domain, self._clock = read, domain, clock
        self.energy_j = 0.0
        self.missing_s = 0.0
        self.fault: ReadError | None = None
        self.value: float | None = None
        self.read_at = self.began_at = clock.now()
        self.is_failing = False
        self.readings = 0
        self.is_closed = False

    def poll(self) -> None:
        asked_at = self._clock.now()
        try:
            value = float(self._read())
            if not math.isfinite(value) or value < 0:
                raise ReadError(f"The sensor returned nonsense ({value}).")
        except ReadError as error:
            self.fail(error.reason, error.fix)
            return
        except (Exception, SystemExit) as error:  # a driver or a user's meter may raise anything
            self.fail(f"A reading failed ({describe(error)}).")
            return
        now = self._clock.now()
        if self.is_closed:
            return
        if now - asked_at > HANG_S:
            self.fail(HUNG)
        if self.value is not None:
            self._advance(self.value, value, now)
        elif self.is_failing:
            self.missing_s += now - self.began_at
        self.value, self.read_at, self.is_failing = value, now, False
        self.readings += 1

    def fail(self, reason: str, fix: str | None = None) -> None:
        self.fault = ReadError(reason, fix)  # never raised, so it holds no frames alive
        self.is_failing = True

    def close(self) -> None:
        if self.is_failing and not self.is_closed:
            self.missing_s += self._clock.now() - self.read_at
        self.is_closed = True

    def _advance(self, before: float, value: float, now: float) -> None:
        raise NotImplementedError

    def _lose_interval(self, now: float, reason: str) -> None:
        self.missing_s += now - self.read_at
        self.fault = ReadError(reason)


class CounterChannel(Channel):
    def __init__(self, read: Callable[[], float], domain: Domain, clock: Clock) -> None:
        super().__init__(read, domain, clock)
        self.changed_at = self.began_at
        self.changes = 0
        self.longest_still_s = 0.0
        self.first_tick: Tick | None = None
        self.last_tick: Tick | None = None
        self._sum_w = self._sum_squares = 0.0  # of the power from each tick to the next

    def scatter_w(self) -> float:
        """Two standard errors of the mean power."""
        if (count := self.changes - 1) < 2:
            return 0.0
        variance = max(0.0, self._sum_squares - self._sum_w**2 / count) / (count - 1)
        return 2 * math.sqrt(variance / count)

    def _advance(self, before: float, value: float, now: float) -> None:
        step, wrap_j = value - before, self._domain.wrap_j
        if step == 0:
            self.longest_still_s = max(self.longest_still_s, now - self.changed_at)
            return
        limit_j = self._domain.max_w * (now - self.changed_at + _SLACK_S)
        if step < 0 and not wrap_j:
            self._lose_interval(now, "The counter stepped back, and its range is unknown.")
        elif step < 0 and wrap_j and not 0 <= step + wrap_j <= limit_j:
            self._lose_interval(now, "The counter was reset, which happens when a machine is suspended.")
        elif step > limit_j:
            self._lose_interval(now, f"The counter jumped by {step:.3g} J, which is more than the device can draw.")
        elif wrap_j and self._likely_j(now) > wrap_j:
            self._lose_interval(now, "The counter went unread for so long that it may have wrapped twice.")
        else:
            self.energy_j += step if step > 0 else step + (wrap_j or 0)
            self.changes += 1
            self._note(Tick((self.read_at + now) / 2, (now - self.read_at) / 2, self.energy_j))
        self.changed_at = now

    def _note(self, tick: Tick) -> None:
        if self.last_tick and tick.at > self.last_tick.at:
            watts = (tick.energy_j - self.last_tick.energy_j) / (tick.at - self.last_tick.at)
            self._sum_w += watts
            self._sum_squares += watts**2
        self.first_tick, self.last_tick = self.first_tick or tick, tick

    def _likely_j(self, now: float) -> float:
        """What the interval up to `now` would hold at the mean power so far."""
        seen_s = self.read_at - self.began_at
        return self.energy_j / seen_s * (now - self.read_at) if seen_s > _SLACK_S else 0.0


class PowerChannel(Channel):
    def _advance(self, before: float, value: float, now: float) -> None:
        if (highest_w := max(before, value)) > self._domain.max_w:
            self._lose_interval(now, f"The sensor read {highest_w:.3g} W, which is more than the device can draw.")
        elif self.is_failing:  # unlike a counter, power keeps no record of what was missed
            self.missing_s += now - self.read_at
        else:
            self.energy_j += (before + value) / 2 * (now - self.read_at)
