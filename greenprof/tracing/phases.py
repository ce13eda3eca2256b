"""Splits a run's time into forward, backward, optimizer step, waiting for data, and the rest."""

import functools
from collections import defaultdict

from greenprof.results.records.memory import PhaseName

# Each phase has 16 bits of one integer, which count the threads that are in it. One addition then changes the
# state, so the threads need no lock.
FORWARD, BACKWARD, OPTIMIZER, DATA = (1 << 16 * place for place in range(4))
_COUNT = 0xFFFF

# When several are under way, the first gets the time. A forward pass redone for a checkpoint is backward time.
_BY_PRIORITY: dict[PhaseName, int] = {"backward": BACKWARD, "data": DATA, "forward": FORWARD, "optimizer": OPTIMIZER}


@functools.lru_cache(maxsize=256)
def leading_phase(state: int) -> PhaseName:
    """Gives the phase that gets the time, of those that are under way in this state."""
    return next((name for name, phase in _BY_PRIORITY.items() if state & phase * _COUNT), "other")


class PhaseClock:
    """Adds up the time that the process spends in each combination of phases, over all its threads."""

    def __init__(self, now: float) -> None:
        self._state, self._since = 0, now
        self._seconds: dict[int, float] = defaultdict(float)

    def change(self, step: int, now: float) -> None:
        """Moves to a new state. `step` is the sum of the phases that a thread enters, less those that it leaves."""
        if now > self._since:
            self._seconds[self._state] += now - self._since
            self._since = now
        self._state += step

    def stopped(self, now: float) -> "PhaseClock":
        """Gives a copy whose time ends now, so that this one may go on."""
        copy = PhaseClock(self._since)
        copy._state, copy._seconds = self._state, defaultdict(float, self._seconds)
        copy.change(0, now)
        return copy

    def in_models_s(self) -> float:
        """Gives the time with any thread inside a model, so that overlapping calls count once."""
        return sum(seconds for state, seconds in list(self._seconds.items()) if state & FORWARD * _COUNT)

    def totals(self, wall_s: float) -> dict[str, float]:
        """Gives the seconds of each phase and of "other", which add up to `wall_s`."""
        totals: dict[str, float] = dict.fromkeys(_BY_PRIORITY, 0.0)
        for state, seconds in list(self._seconds.items()):
            if (leading := leading_phase(state)) != "other":
                totals[leading] += seconds
        excess = max(1.0, sum(totals.values()) / wall_s)  # another thread may work just outside the block's edges
        totals = {name: seconds / excess for name, seconds in totals.items()}
        return totals | {"other": max(0.0, wall_s - sum(totals.values()))}
