"""Spaces out readings of devices by what they cost, so that all of them together take under 1% of the time."""

import math
import os
import time
from collections import deque
from collections.abc import Callable

from greenprof._util.clocks import Clock

_SHARE_OF_TIME = 0.007
_DEAREST_S = 0.02  # a meter that takes longer is waiting for a port or a network, and must not hold the others back

_open: list["Pace"] = []
if hasattr(os, "register_at_fork"):  # a child has none of the threads that read
    os.register_at_fork(after_in_child=_open.clear)


class Pace:
    """Of one kind of reading. One with more `weight` gets that many times as much of the time."""

    def __init__(self, clock: Clock, weight: float = 1.0) -> None:
        self.cost_s = 0.0
        self.read_at = -math.inf
        self._clock, self._weight = clock, weight
        self._quickest_s = math.inf
        self._cpu_s: deque[float] = deque(maxlen=16)
        _open.append(self)

    def timed(self, read: Callable[[], None]) -> None:
        """The cost is the quickest reading's time, since others may have waited for the GIL, or the mean CPU time."""
        self.read_at, cpu_before_s = self._clock.now(), time.thread_time()
        read()
        took_s = self._clock.now() - self.read_at
        self._quickest_s = min(self._quickest_s, took_s)
        self._cpu_s.append(min(took_s, time.thread_time() - cpu_before_s))
        self.cost_s = max(self._quickest_s, sum(self._cpu_s) / len(self._cpu_s))

    def gap_s(self) -> float:
        """Sharing the time by the root of each cost keeps cheap readings frequent beside dear ones."""
        roots = sum(pace._weight * pace._root_of_cost() for pace in _open[:])
        return max(self._root_of_cost() * roots / self._weight, self.cost_s) / _SHARE_OF_TIME

    def has_waited(self, gap_s: float) -> bool:
        return self._clock.now() - self.read_at >= gap_s - 1e-9

    def close(self) -> None:
        if self in _open:
            _open.remove(self)

    def _root_of_cost(self) -> float:
        return math.sqrt(min(self.cost_s, _DEAREST_S))
