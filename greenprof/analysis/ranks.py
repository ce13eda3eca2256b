"""Finds the rank that the others wait for, and what it does meanwhile."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from greenprof.analysis.breakdown import PHASES, seconds_by_part
from greenprof.analysis.time_split import Hotspot, hotspots
from greenprof.results.run import RankRow, Run, critical_rank

_NOTABLE = 0.1  # of the time


class Straggler(NamedTuple):
    """Describes a rank that holds up the others."""

    rank: int
    wait_share: float  # of the time after set-up, beyond this rank's own wait
    part: str  # in which it takes longest beyond them
    excess_s: float
    cause: Hotspot | None


def straggler_of(run: Run) -> Straggler | None:
    ranks = [row for row in run.records.ranks if row.wait_s is not None]
    if len(ranks) < 2:
        return None
    slow = critical_rank(ranks)
    others = [row for row in ranks if row is not slow]
    waited_s = -_excess_s("wait_s", slow, others)
    after_setup_s = max(run.wall_s - seconds_by_part(run)["setup"], waited_s)
    if waited_s <= _NOTABLE * after_setup_s:
        return None
    excess_s = {phase: _excess_s(f"{phase}_s", slow, others) for phase in PHASES}
    # The ranks keep in step, so the rest of the wait is for work outside the phases. Their own `other_s` cannot say
    # how much, since it also holds each rank's start and end, during which nobody waits.
    excess_s["other"] = waited_s - sum(excess_s.values())
    part = max(excess_s, key=excess_s.__getitem__)
    cause = _cause(run, part, excess_s[part], slow, others[0]) if part in ("data", "other") else None
    return Straggler(slow.rank, waited_s / after_setup_s, part, excess_s[part], cause)


def _excess_s(column: str, slow: RankRow, others: Sequence[RankRow]) -> float:
    """Gives one rank's time beyond the mean of the others'."""
    return (getattr(slow, column) or 0.0) - statistics.fmean(getattr(row, column) or 0.0 for row in others)


def _cause(run: Run, part: str, excess_s: float, slow: RankRow, other: RankRow) -> Hotspot | None:
    """Gives the function that explains a rank's excess. One that ran in the steady steps goes before its set-up."""
    own, theirs = (
        hotspots(run, "data_s" if part == "data" else "other_s", f"rank {row.rank}") for row in (slow, other)
    )
    theirs_s = {one.name: one.time_s for one in theirs}
    extra = [one._replace(time_s=one.time_s - theirs_s.get(one.name, 0.0)) for one in own]
    in_steps = {one.name for one in hotspots(run, "steady_s", f"rank {slow.rank}")}
    return min(
        (one for one in extra if one.time_s > excess_s / 2),
        key=lambda one: (one.name not in in_steps, abs(one.time_s - excess_s)),
        default=None,
    )
