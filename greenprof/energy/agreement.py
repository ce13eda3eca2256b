"""Holds a counter against its device's power readings, stretch by stretch."""

from greenprof.energy.channels import CounterChannel, PowerChannel

_TOLERANCE = 0.15  # beyond what the timing of the two explains
_SHORTEST_STRETCH_S, _FEWEST_STRETCHES, _MOST = 0.3, 3, 0.75
_ENOUGH_READINGS = 12
_NOTABLE = 0.05  # as a share of the energy
_STALL_PERIODS = 2.5  # a late or batched update explains less


class Agreement:
    """A counter that is wrong is so throughout. A burst that the power readings missed shows in few stretches."""

    def __init__(self, counter: CounterChannel, power: PowerChannel) -> None:
        self._counter, self._power = counter, power
        self._shortfall_j = 0.0  # of the counter, where the power was the same before and after
        self._since = (counter.began_at, 0.0, 0.0)
        self._power_before_w = 0.0
        self._stretches = self._counter_higher = self._counter_lower = 0

    def note(self, period_s: float) -> None:
        """Both have just been read."""
        since, counted_j, read_j = self._since
        if self._counter.read_at - since >= max(_SHORTEST_STRETCH_S, 3 * period_s) - 1e-6:
            self._since = (self._counter.read_at, self._counter.energy_j, self._power.energy_j)
            counted_j, read_j = self._counter.energy_j - counted_j, self._power.energy_j - read_j
            self._stretches += 1
            self._counter_higher += counted_j > 1.1 * read_j
            self._counter_lower += counted_j < read_j / 1.1
            power_w = self._power.value or 0.0
            is_level = abs(power_w - self._power_before_w) <= 0.1 * power_w
            if is_level and read_j - counted_j > _STALL_PERIODS * period_s * power_w:
                self._shortfall_j += read_j - counted_j
            self._power_before_w = power_w

    def is_broken(self, wall_s: float, period_s: float) -> bool:
        counter, power = self._counter, self._power
        if self._stretches < _FEWEST_STRETCHES or counter.missing_s or power.missing_s or not power.energy_j:
            return False
        leaning = self._counter_higher if counter.energy_j > power.energy_j else self._counter_lower
        larger_j = max(counter.energy_j, power.energy_j)
        explained_j = larger_j * (_TOLERANCE + 1.5 * period_s / wall_s) + 2 * power.doubt_j(wall_s)
        return leaning >= _MOST * self._stretches and self.apart_j() > explained_j

    def apart_j(self) -> float:
        return abs(self._counter.energy_j - self._power.energy_j)

    def shortfall_j(self) -> float:
        """A stall can hide between sparse readings. So can a dip in the power, so this is only a doubt."""
        short_j = min(self._shortfall_j, self._power.energy_j - self._counter.energy_j)
        return short_j if short_j > _NOTABLE * self._counter.energy_j and not self._power.missing_s else 0.0

    def favours_power(self, wall_s: float, period_s: float) -> bool:
        """Only if the power was read often enough to stand for the whole window."""
        return self._power.readings >= min(_ENOUGH_READINGS, wall_s / (2.5 * period_s))
