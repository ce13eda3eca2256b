"""Turns one domain's raw readings into joules, or into the reason why there are none."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from greenprof.energy.sensors.protocol import Domain, ReadError
from greenprof.errors import describe
from greenprof.results.schema import Row
from greenprof.system.device_thread import HANG_S, HUNG

MIN_UPDATES = 3  # with fewer, the figure would be mostly the luck of where the ticks fell
STUCK_AFTER_S = 1.5
SLOW_PERIOD_S = 0.01  # from here up, it matters where in a window the ticks fall
_SLACK_S = 1.0


def shortest_window_s(period_s: float) -> float:
    return max(0.1, (MIN_UPDATES + 2.2) * period_s)


class _Tick(NamedTuple):
    """A counter changed at some time between two readings."""

    at: float
    doubt_s: float
    energy_j: float


class _Channel:
    """One way of reading a domain: its counter or its power."""

    def __init__(self, read: Callable[[], float]) -> None:
        self._read = read
        self.energy_j = 0.0
        self.missing_s = 0.0
        self.fault: ReadError | None = None
        self.value: float | None = None
        self.read_at = self.began_at = time.perf_counter()
        self.failing = False
        self.readings = 0
        self.is_closed = False

    def poll(self) -> None:
        asked_at = time.perf_counter()
        try:
            value = float(self._read())
            if not math.isfinite(value) or value < 0:
                raise ReadError(f"The sensor returned nonsense ({value}).")
        except Exception as error:
            known = error if isinstance(error, ReadError) else ReadError(f"A reading failed ({describe(error)}).")
            self.fault, self.failing = ReadError(known.reason, known.fix), True  # a copy holds no frames
            return
        now = time.perf_counter()
        if self.is_closed:
            return
        if now - asked_at > HANG_S:
            self.fault, self.failing = ReadError(HUNG), True
        if self.value is not None:
            self._advance(self.value, value, now)
        elif self.failing:
            self.missing_s += now - self.began_at
        self.value, self.read_at, self.failing = value, now, False
        self.readings += 1

    def close(self) -> None:
        if self.failing and not self.is_closed:
            self.missing_s += time.perf_counter() - self.read_at
        self.is_closed = True

    def _advance(self, before: float, value: float, now: float) -> None:
        raise NotImplementedError

    def _lose(self, now: float, reason: str) -> None:
        self.missing_s += now - self.read_at
        self.fault = ReadError(reason)


class _Counter(_Channel):
    def __init__(self, read: Callable[[], float], domain: Domain) -> None:
        super().__init__(read)
        self._domain = domain
        self.changed_at = self.began_at
        self.changes = 0
        self.longest_still_s = 0.0
        self.first_tick: _Tick | None = None
        self.last_tick: _Tick | None = None
        self._sum_w = self._sum_squares = 0.0  # of the power from each tick to the next

    def _advance(self, before: float, value: float, now: float) -> None:
        step, wrap_j = value - before, self._domain.wrap_j
        if step == 0:
            self.longest_still_s = max(self.longest_still_s, now - self.changed_at)
            return
        limit_j = self._domain.max_w * (now - self.changed_at + _SLACK_S)
        if step < 0 and not wrap_j:
            self._lose(now, "The counter stepped back and its range is unknown.")
        elif step < 0 and wrap_j and not 0 <= step + wrap_j <= limit_j:
            self._lose(now, "The counter was reset, as happens on suspend.")
        elif step > limit_j:
            self._lose(now, f"The counter jumped by {step:.3g} J, more than the device can draw.")
        elif wrap_j and self._likely_j(now) > wrap_j:
            self._lose(now, "The counter went unread for so long that it may have wrapped twice.")
        else:
            self.energy_j += step if step > 0 else step + (wrap_j or 0)
            self.changes += 1
            self._note(_Tick((self.read_at + now) / 2, (now - self.read_at) / 2, self.energy_j))
        self.changed_at = now

    def _note(self, tick: _Tick) -> None:
        if self.last_tick and tick.at > self.last_tick.at:
            watts = (tick.energy_j - self.last_tick.energy_j) / (tick.at - self.last_tick.at)
            self._sum_w, self._sum_squares = self._sum_w + watts, self._sum_squares + watts**2
        self.first_tick, self.last_tick = self.first_tick or tick, tick

    def scatter_w(self) -> float:
        """Two standard errors of the mean power."""
        if (count := self.changes - 1) < 2:
            return 0.0
        return 2 * math.sqrt(max(0.0, self._sum_squares - self._sum_w**2 / count) / (count - 1) / count)

    def _likely_j(self, now: float) -> float:
        """What the interval up to `now` would hold at the mean power so far."""
        seen_s = self.read_at - self.began_at
        return self.energy_j / seen_s * (now - self.read_at) if seen_s > _SLACK_S else 0.0


class _Power(_Channel):
    def __init__(self, read: Callable[[], float], domain: Domain) -> None:
        super().__init__(read)
        self._max_w = domain.max_w

    def _advance(self, before: float, value: float, now: float) -> None:
        if max(before, value) > self._max_w:
            self._lose(now, f"The sensor read {max(before, value):.3g} W, more than the device can draw.")
        elif self.failing:  # unlike a counter, power keeps no record of what was missed
            self.missing_s += now - self.read_at
        else:
            self.energy_j += (before + value) / 2 * (now - self.read_at)


class DomainMeter:
    """Prefers the domain's counter, and integrates its power where the counter does worse."""

    def __init__(self, domain: Domain, *, aligned: bool = False) -> None:
        self.domain = domain
        self.is_aligned = aligned and domain.joules is not None and domain.period_s >= SLOW_PERIOD_S
        self.answered_at = math.inf
        self._begin()

    def _begin(self) -> None:
        domain = self.domain
        self.counter = _Counter(domain.joules, domain) if domain.joules else None
        self._power = _Power(domain.watts, domain) if domain.watts else None
        self._channels = [channel for channel in (self.counter, self._power) if channel]
        self._shown = (0.0, time.perf_counter())

    def start(self) -> None:
        self._begin()
        self.poll()
        self.answered_at = time.perf_counter()

    def poll(self) -> None:
        for channel in self._channels:
            channel.poll()

    def poll_counter(self) -> None:
        if self.counter and not self.counter.failing and not self.counter.is_closed:
            self.counter.poll()

    def close(self) -> None:
        for channel in self._channels:
            for _ in range(3):  # a passing failure of the last reading would cost the end of the block
                channel.poll()
                if not channel.failing or not channel.readings:
                    break
            channel.close()

    def give_up(self) -> None:
        for channel in self._channels:
            if not channel.is_closed:
                channel.fault, channel.failing = ReadError(HUNG, "Check its driver."), True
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
        if self._power and not self._power.failing:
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

    def row(self, wall_s: float) -> Row:
        domain = self.domain
        row: Row = {"sensor": domain.sensor, "domain": domain.name, "scope": domain.scope, "counted": False}
        try:
            channel, remark = self._best_channel(wall_s)
        except ReadError as problem:
            return row | {"status": "unavailable", "reason": problem.reason, "fix": problem.fix}
        gap = self._gap(channel)
        power_w = channel.energy_j / max(wall_s - channel.missing_s, domain.period_s)
        row |= {
            "energy_j": channel.energy_j,
            "uncertainty_j": power_w * self._period_s(channel, wall_s),
            "power_w": power_w,
            "counted": domain.overlap is None,
            "status": "partial" if gap else "measured",
            "method": "counter" if channel is self.counter else "integrated power",
            "reason": " ".join(filter(None, [gap, remark, domain.overlap, domain.remark])) or None,
            "fix": "Measure again for a whole figure." if gap else None,
        }
        return row | self._between_ticks(wall_s) if self.is_aligned and channel is self.counter and not gap else row

    def _between_ticks(self, wall_s: float) -> Row:
        """The first tick holds energy from before the window, and the end has not ticked yet: both are left out."""
        first, last = (self.counter.first_tick, self.counter.last_tick) if self.counter else (None, None)
        if not self.counter or not first or not last or last.at - first.at < 0.4 * wall_s:
            return {}
        power_w = (last.energy_j - first.energy_j) / (last.at - first.at)
        uncertainty_j = power_w * wall_s * (first.doubt_s + last.doubt_s) / (last.at - first.at)
        uncertainty_j = math.hypot(uncertainty_j, self.counter.scatter_w() * wall_s)
        method = "counter, from tick to tick"
        return {"energy_j": power_w * wall_s, "power_w": power_w, "uncertainty_j": uncertainty_j, "method": method}

    def _best_channel(self, wall_s: float) -> tuple[_Channel, str | None]:
        """The channel to report and why it is not the counter; a ReadError if neither has a figure."""
        counter, power = self.counter, self._power
        if self.domain.problem:
            raise ReadError(self.domain.problem.reason, self.domain.problem.fix)
        if self.is_too_short(wall_s):
            raise self._too_short()
        if power and power.energy_j > 0:
            if counter is None or counter.readings < 2:
                return power, "From integrated power: the device gave no energy counter."
            if self._is_stuck(counter) or not counter.energy_j:
                return power, "From integrated power: the energy counter is stuck."
            if self.domain.counter_may_be_wrong and wall_s > 1 and not 0.7 < counter.energy_j / power.energy_j < 1.4:
                return power, "From integrated power: the energy counter disagrees with it."
            if counter.missing_s and not power.missing_s:
                return power, "From integrated power: the energy counter has a gap."
        if counter and (counter.energy_j > 0 or (self.domain.may_rest and not counter.fault)):
            return counter, None
        for channel in self._channels:
            if channel.fault and (channel.readings or not self.is_readable):
                raise ReadError(channel.fault.reason, channel.fault.fix or "Measure again.")
        if wall_s < STUCK_AFTER_S:
            raise self._too_short()
        raise ReadError(f"The sensor is stuck: it stood still for {wall_s:.1f} s.", "Check its driver.")

    def _too_short(self) -> ReadError:
        return ReadError(
            f"The block was too short for a sensor that updates about every {self.domain.period_s * 1e3:g} ms.",
            "Use gp.benchmark, which repeats the work for long enough.",
        )

    def _is_stuck(self, counter: _Counter) -> bool:
        limit_s = max(STUCK_AFTER_S, MIN_UPDATES * self.domain.period_s)
        return counter.longest_still_s > limit_s and not self.domain.may_rest

    def _gap(self, channel: _Channel) -> str | None:
        if channel.missing_s and channel.fault:
            return f"{channel.fault.reason} {channel.missing_s:.2g} s are missing, so this is a lower bound."
        if isinstance(channel, _Counter) and self._is_stuck(channel):
            return f"The counter was stuck for {channel.longest_still_s:.1f} s, so this is a lower bound."
        return None

    def _period_s(self, channel: _Channel, wall_s: float) -> float:
        """The stated update period, or the observed one where the counter is slower than that."""
        if isinstance(channel, _Counter) and 0 < channel.changes < channel.readings - 2:
            return max(self.domain.period_s, wall_s / channel.changes)
        return self.domain.period_s
