"""Adds up work, so that what is nested or overlaps counts once."""

import bisect
import dataclasses
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from greenprof.results.records.energy import EnergyStatus, Range
from greenprof.results.records.spending import Spending, Stretch

_PRECISION_S = 2e-6  # of two dates as floats
Number = TypeVar("Number", int, float)
_MOST_STRETCHES = 8  # of folded work. Another process may have worked in the gaps between them.
_SLIGHT = 0.01  # of a piece of work's time. Ranks never start at quite the same moment.


class Contribution(NamedTuple):
    """Holds one piece of work, and what it adds to a total."""

    whole: Spending
    added: Spending  # without what a longer piece of work already holds
    is_split: bool  # it overlaps other work in part, so some of its figures were shared out by time


def contributions_of(spendings: Iterable[Spending]) -> list[Contribution]:
    """Gives what each piece of work adds, if anything. The longest counts whole, and the others fill the gaps."""
    distinct = _distinct(list(spendings))
    coverage = Coverage()
    for one in distinct:
        if one.energy_status == "measured":
            for gpu in (None, *one.gpus):
                coverage.claim(("measured", one.host, gpu), one.times)
    lengths = [(min(one.span_s, one.wall_s), one.energy_status == "measured") for one in distinct]
    longest_first = sorted(range(len(distinct)), key=lengths.__getitem__, reverse=True)
    parts = {number: _contribution(distinct[number], coverage) for number in longest_first}
    return [part for number in range(len(distinct)) if (part := parts[number])]


def known_sum(values: Iterable[Number | None]) -> Number | None:
    """Adds up the values that are known, and gives None if none is."""
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def sum_of_ranges(ranges: Iterable[Range | None]) -> Range | None:
    """Adds up estimates. The errors of one machine's all lean one way, so the ends add up too."""
    known = list(filter(None, ranges))
    return functools.reduce(Range.plus, known) if known else None


def is_split(share: float) -> bool:
    """Says whether taking this share of a figure, by time, assumes enough about its rate to be marked."""
    return _SLIGHT < share < 1 - _SLIGHT


def status_of(spendings: Sequence[Spending]) -> EnergyStatus:
    """Says how fully the energy of all this work was measured."""
    statuses = {one.energy_status for one in spendings}
    if not any(one.devices_j for one in spendings):
        return "off" if statuses == {"off"} else "unavailable"
    return "measured" if statuses == {"measured"} else "partial"


def folded(spendings: Sequence[Spending]) -> Spending:
    """Joins several pieces of work of one process and grid into one, for when there are too many to keep."""
    parts = contributions_of(spendings)
    added, names = [part.added for part in parts], {part.whole.name for part in parts}
    count, devices_j = sum(one.count for one in added), Counter[str]()
    for one in added:
        devices_j.update(one.devices_j)
    coverage = Coverage()
    for one in added:
        coverage.claim(None, one.times)
    outline = coverage.outline(None, _MOST_STRETCHES)
    return dataclasses.replace(
        added[-1],
        name=names.pop() if len(names) == 1 else "several profiles",
        count=count,
        started_at=outline[0].start if outline else None,
        span_s=outline[-1].start + outline[-1].seconds - outline[0].start if outline else 0.0,
        stretches=outline,
        wall_s=sum(one.wall_s for one in added),
        cpu_s=known_sum(one.cpu_s for one in added),
        energy_status=status_of(added),
        devices_j=dict(devices_j),
        sensors=sorted({sensor for one in added for sensor in one.sensors}),
        estimate_idle_j=sum_of_ranges(one.estimate_idle_j for one in added),
        estimate_busy_j=sum_of_ranges(one.estimate_busy_j for one in added),
        estimate_method=next(filter(None, (one.estimate_method for one in added)), None),
        is_lower_bound=any(one.is_lower_bound for one in added),
    )


def _distinct(spendings: list[Spending]) -> list[Spending]:
    """Leaves out copies, and the ranks of a merged run."""
    merged = {cpu_s for one in spendings for cpu_s in one.ranks_cpu_s if cpu_s}
    kept: dict[object, Spending] = {}
    for one in spendings:
        if one.ranks_cpu_s or one.cpu_s not in merged:
            kept.setdefault((one.host, tuple(one.process_ids), one.started_at, one.wall_s, one.cpu_s), one)
    return list(kept.values())


class Coverage:
    """Remembers which stretches of time have been counted for each subject, such as a process or a sensor."""

    def __init__(self) -> None:
        self._stretches: dict[Hashable, list[tuple[float, float]]] = defaultdict(list)  # in order, and apart

    def new_share(self, subject: Hashable, times: Sequence[Stretch]) -> float:
        """Gives the part of these times that has not been counted. A mere moment either has been or has not."""
        if not (known := self._stretches.get(subject)):
            return 1.0
        touching = [(one, known[_touching(known, one.start, one.start + one.seconds)]) for one in times]
        if not (whole_s := sum(one.seconds for one in times)):
            return 0.0 if any(found for _, found in touching) else 1.0
        counted_s = sum(
            min(one.start + one.seconds, until) - max(one.start, since)
            for one, found in touching
            for since, until in found
        )
        precision_s = min(_PRECISION_S * len(times), whole_s / 2)
        return 1.0 if counted_s < precision_s else 0.0 if whole_s - counted_s < precision_s else 1 - counted_s / whole_s

    def claim(self, subject: Hashable, times: Sequence[Stretch]) -> float:
        """Gives the new share, and counts the times from now on."""
        share, known = self.new_share(subject, times), self._stretches[subject]
        for one in times:
            if one.seconds:
                place = _touching(known, one.start, one.start + one.seconds)
                edges = [one.start, one.start + one.seconds, *(edge for stretch in known[place] for edge in stretch)]
                known[place] = [(min(edges), max(edges))]
        return share

    def outline(self, subject: Hashable, most: int) -> list[Stretch]:
        """Gives what has been counted, in at most this many stretches. The shortest gaps are closed."""
        known = self._stretches[subject]
        after_gaps = sorted(range(1, len(known)), key=lambda number: known[number - 1][1] - known[number][0])
        cuts = [0, *sorted(after_gaps[: most - 1]), len(known)] if known else []
        return [
            Stretch(start=known[first][0], seconds=known[after - 1][1] - known[first][0])
            for first, after in itertools.pairwise(cuts)
        ]


def _touching(stretches: list[tuple[float, float]], start: float, end: float) -> slice:
    first = bisect.bisect_left(stretches, start, key=lambda stretch: stretch[1])
    return slice(first, bisect.bisect_right(stretches, end, key=lambda stretch: stretch[0]))


def _contribution(one: Spending, coverage: Coverage) -> Contribution | None:
    """Gives the part of a piece of work that has not been counted yet, and counts it.

    A sensor belongs to a machine, idle power to its cores, and CPU time to a process and those above it.
    """
    shares, times = [], one.times
    own, *parents = one.process_ids or [0]

    def claim(*subject: object) -> float:
        shares.append(coverage.claim(subject, times))
        return shares[-1]

    def claim_for_process(figure: str, *also: float) -> float:
        in_parents = [coverage.new_share((figure, one.host, parent), times) for parent in parents]
        shares.append(min([coverage.claim((figure, one.host, own), times), *in_parents, *also]))
        return shares[-1]

    devices_j = {device: share * j for device, j in one.devices_j.items() if (share := claim(one.host, device))}
    unmeasured = coverage.new_share(("measured", one.host, None), times)
    has_unread_gpu = any(coverage.new_share(("measured", one.host, gpu), times) for gpu in one.gpus)
    idle_j = busy_j = None
    if one.estimate_idle_j and one.estimate_busy_j and unmeasured:
        on_cores = coverage.claim(("idle", one.host, one.cores), times)
        idle_j = one.estimate_idle_j.times(claim_for_process("idle process", on_cores, unmeasured))
        busy_j = one.estimate_busy_j.times(claim_for_process("busy", unmeasured))
    cpu_s = one.cpu_s and one.cpu_s * claim_for_process("cpu")
    is_shared_out = any(map(is_split, shares))
    wall_s = one.wall_s * claim("wall")
    if not any(shares):
        return None
    added = dataclasses.replace(
        one,
        wall_s=wall_s,
        cpu_s=cpu_s,
        energy_status=one.energy_status if unmeasured or has_unread_gpu else "measured",
        devices_j=devices_j,
        estimate_idle_j=idle_j,
        estimate_busy_j=busy_j,
    )
    return Contribution(one, added, is_shared_out)
