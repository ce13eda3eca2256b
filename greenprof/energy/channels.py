"""The arithmetic on one stream of readings: a counter's steps and wraps, or the integral of power."""

import math
from collections.abc import Callable

from greenprof.clocks import Clock
from greenprof.energy.counter_history import CounterHistory
from greenprof.energy.sensors.protocol import Domain, ReadError
from greenprof.errors import describe
from greenprof.system.device_thread import HANG_S, HUNG

_SLACK_S = 1.0  # a counter may report this much of the past in one step
_AVERAGED_OVER_S = 1.0


def checked_reading(read: Callable[[], float]) -> float | ReadError:
    """The value, or why there is none. The error is a new one that was never raised, so it holds no frames alive."""
    try:
        value = float(read())
    except ReadError as error:
        return ReadError(error.reason, error.fix)
    except (Exception, SystemExit) as error:  # a driver or a user's meter may raise anything
        return ReadError(f"A reading failed ({describe(error)}).")
    return value if math.isfinite(value) and value >= 0 else ReadError(f"The sensor returned nonsense ({value}).")


class Channel:
    """One way of reading a domain: its counter or its power."""

    def __init__(self, read: Callable[[], float], domain: Domain, clock: Clock) -> None:
        self._read, self._domain, self._clock = read, domain, clock
        self.energy_j = 0.0
        self.missing_s = 0.0
        self.fault: ReadError | None = None
        self.value: float | None = None
        self.asked_at = self.read_at = self.began_at = clock.now()
        self.is_failing = False
        self.readings = 0
        self.is_closed = False

    def poll(self) -> None:
        asked_at = self._clock.now()
        value = checked_reading(self._read)
        if isinstance(value, ReadError):
            self.fail(value.reason, value.fix)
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
        self.value, self.is_failing = value, False
        self.asked_at, self.read_at = asked_at, now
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
        self.history = CounterHistory(self.began_at)

    def _advance(self, before: float, value: float, now: float) -> None:
        step, wrap_j = value - before, self._domain.wrap_j
        if step == 0:
            self.history.stood_still(now)
            return
        limit_j = self._domain.max_w * (now - self.history.changed_at + _SLACK_S)
        if step < 0 and not wrap_j:
            self._lose_interval(now, "The counter stepped back, and its range is unknown.")
        elif step < 0 and wrap_j and not 0 <= step + wrap_j <= limit_j:
            self._lose_interval(now, "The counter was reset, which happens when a machine is suspended.")
        elif step > limit_j:
            self._lose_interval(now, f"The counter jumped by {step:.3g} J, which is more than the device can draw.")
        elif wrap_j and self._likely_j(now) > wrap_j:
            self._lose_interval(now, "The counter went unread for so long that it may have wrapped twice.")
        else:
            step = step if step > 0 else step + (wrap_j or 0)
            self.energy_j += step
            self.history.changed(self.read_at, now, step)
        self.history.restart(now)

    def _likely_j(self, now: float) -> float:
        """What the interval up to `now` would hold at the mean power so far."""
        seen_s = self.read_at - self.began_at
        return self.energy_j / seen_s * (now - self.read_at) if seen_s > _SLACK_S else 0.0


class PowerChannel(Channel):
    def __init__(self, read: Callable[[], float], domain: Domain, clock: Clock) -> None:
        super().__init__(read, domain, clock)
        self._lowest_w, self._highest_w = math.inf, 0.0

    def doubt_j(self, wall_s: float) -> float:
        """Power may be a mean over the last second, and few readings may miss what it does between them."""
        swing_w = max(0.0, self._highest_w - self._lowest_w)
        return swing_w * (_AVERAGED_OVER_S + wall_s / math.sqrt(self.readings or 1)) / 2

    def _advance(self, before: float, value: float, now: float) -> None:
        if (highest_w := max(before, value)) > self._domain.max_w:
            self._lose_interval(now, f"The sensor read {highest_w:.3g} W, which is more than the device can draw.")
        elif self.is_failing:  # unlike a counter, power keeps no record of what was missed
            self.missing_s += now - self.read_at
        else:
            self.energy_j += (before + value) / 2 * (now - self.read_at)
            self._lowest_w, self._highest_w = min(self._lowest_w, before, value), max(self._highest_w, highest_w)
