"""Finds the rank that the others wait for, and what it does meanwhile."""

from typing import NamedTuple

from greenprof.analysis.time_split import Hotspot, hotspots
from greenprof.results.run import RankRow, Run, critical_rank

_NOTABLE = 0.1  # of the time


class Straggler(NamedTuple):
    """Describes a rank that holds up the others."""

    rank: int
    wait_share: float  # of the others' time, beyond this rank's own wait
    part: str  # in which it takes longest beyond them
    excess_s: float
    cause: Hotspot | None


def straggler_of(run: Run) -> Straggler | None:
    ranks = [row for row in run.records.ranks if row.wait_s is not None]
    if len(ranks) < 2:
        return None
    slow = critical_rank(ranks)
    others = [row for row in ranks if row is not slow]
    share = sum(((row.wait_s or 0.0) - (slow.wait_s or 0.0)) / row.wall_s for row in others) / len(others)
    if share < _NOTABLE:
        return None
    own_s, theirs_s = _working_s(slow), [_working_s(row) for row in others]
    excess_s = {part: own_s[part] - sum(one[part] for one in theirs_s) / len(others) for part in own_s}
    part = max(excess_s, key=excess_s.__getitem__)
    cause = None
    if part in ("data", "other"):
        theirs = {one.name: one.time_s for one in _hotspots(run, part, others[0])}
        extra = [one._replace(time_s=one.time_s - theirs.get(one.name, 0.0)) for one in _hotspots(run, part, slow)]
        cause = max((one for one in extra if one.time_s > excess_s[part] / 2), key=lambda one: one.time_s, default=None)
    return Straggler(slow.rank, share, part, excess_s[part], cause)


def _working_s(rank: RankRow) -> dict[str, float]:
    """Gives a rank's time in each phase, without its waits for the other ranks."""
    phases = ("data", "forward", "backward", "optimizer", "other")
    return {phase: getattr(rank, f"{phase}_s") or 0.0 for phase in phases}


def _hotspots(run: Run, part: str, rank: RankRow) -> list[Hotspot]:
    return hotspots(run, "data_s" if part == "data" else "other_s", f"rank {rank.rank}")
