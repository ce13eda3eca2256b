"""Spaces out readings of devices by what they cost, so that all of them together take under 1% of the time."""

import math
from collections.abc import Callable

from greenprof.clocks import Clock

_SHARE_OF_TIME = 0.007
_DEAREST_S = 0.02  # a meter that takes longer is waiting for a port or a network, and must not hold the others back

_open: list["Pace"] = []


class Pace:
    """Of one kind of reading. One with more `weight` gets that many times as much of the time."""

    def __init__(self, clock: Clock, weight: float = 1.0) -> None:
        self.cost_s: float | None = None
        self.read_at = -math.inf
        self._clock, self._weight = clock, weight
        _open.append(self)

    def timed(self, read: Callable[[], None]) -> None:
        """The cost is that of the quickest reading, since the others may have waited for the GIL."""
        self.read_at = self._clock.now()
        read()
        took_s = self._clock.now() - self.read_at
        self.cost_s = took_s if self.cost_s is None else min(self.cost_s, took_s)

    def gap_s(self) -> float:
        """Sharing the time by the root of each cost keeps cheap readings frequent beside dear ones."""
        roots = sum(pace._weight * pace._root_of_cost() for pace in _open[:])
        return self._root_of_cost() * roots / self._weight / _SHARE_OF_TIME

    def has_waited(self, gap_s: float) -> bool:
        return self._clock.now() - self.read_at >= gap_s - 1e-9

    def close(self) -> None:
        if self in _open:
            _open.remove(self)

    def _root_of_cost(self) -> float:
        return math.sqrt(min(self.cost_s or 0.0, _DEAREST_S))
