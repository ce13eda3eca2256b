"""Adds up work, so that what is nested or overlaps counts once."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from greenprof.results.coverage import Coverage
from greenprof.results.records.energy import EnergyStatus, Range
from greenprof.results.records.spending import Spending

Number = TypeVar("Number", int, float)


class Part(NamedTuple):
    whole: Spending
    added: Spending  # without what a longer piece of work already holds
    is_split: bool  # it overlaps other work in part, so some of its figures were shared out by time


def known_sum(values: Iterable[Number | None]) -> Number | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def sum_of_ranges(ranges: Iterable[Range | None]) -> Range | None:
    """The errors of one machine's estimates all lean one way, so the ends add up too."""
    known = list(filter(None, ranges))
    return functools.reduce(Range.plus, known) if known else None


def status_of(spendings: Sequence[Spending]) -> EnergyStatus:
    statuses = {one.energy_status for one in spendings}
    if not any(one.devices_j for one in spendings):
        return "off" if statuses == {"off"} else "unavailable"
    return "measured" if statuses == {"measured"} else "partial"


def parts_of(spendings: Iterable[Spending]) -> list[Part]:
    """In the order given, without those that add nothing. The longest counts whole, and the others fill the gaps."""
    distinct = _distinct(list(spendings))
    coverage = Coverage()
    longest_first = sorted(range(len(distinct)), key=lambda number: -distinct[number].span_s)
    parts = {number: _part(distinct[number], coverage) for number in longest_first}
    return [part for number in range(len(distinct)) if (part := parts[number])]


def folded(spendings: Sequence[Spending]) -> Spending:
    """Several of one process and grid as one, for when there are too many to keep."""
    parts = parts_of(spendings)
    added, names = [part.added for part in parts], {part.whole.name for part in parts}
    count, devices_j = sum(one.count for one in added), Counter[str]()
    for one in added:
        devices_j.update(one.devices_j)
    dated = [(one.started_at, one.started_at + one.span_s) for one in added if one.started_at is not None]
    start = min((since for since, _ in dated), default=None)
    return dataclasses.replace(
        added[-1],
        name=names.pop() if len(names) == 1 else "several profiles",
        count=count,
        started_at=start,
        span_s=0.0 if start is None else max(until for _, until in dated) - start,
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
    """Without copies, and without the ranks of a merged run."""
    merged = {cpu_s for one in spendings for cpu_s in one.ranks_cpu_s if cpu_s}
    kept: dict[object, Spending] = {}
    for one in spendings:
        if one.ranks_cpu_s or one.cpu_s not in merged:
            kept.setdefault((one.host, tuple(one.process_ids), one.started_at, one.wall_s, one.cpu_s), one)
    return list(kept.values())


def _part(one: Spending, coverage: Coverage) -> Part | None:
    """A sensor and idle power belong to a machine, and CPU time to a process and those above it."""
    shares = []

    def claim(*subject: object) -> float:
        shares.append(coverage.claim(subject, one.started_at, one.span_s))
        return shares[-1]

    def claim_for_process(figure: str) -> float:
        own, *parents = [(figure, one.host, process) for process in one.process_ids or [0]]
        in_parents = [coverage.new_share(parent, one.started_at, one.span_s) for parent in parents]
        shares.append(min([coverage.claim(own, one.started_at, one.span_s), *in_parents]))
        return shares[-1]

    devices_j = {device: share * j for device, j in one.devices_j.items() if (share := claim(one.host, device))}
    idle_j = one.estimate_idle_j and one.estimate_idle_j.times(claim("idle", one.host))
    busy_j = one.estimate_busy_j and one.estimate_busy_j.times(claim_for_process("busy"))
    cpu_s = one.cpu_s and one.cpu_s * claim_for_process("cpu")
    is_split = any(0 < share < 1 for share in shares)
    wall_s = one.wall_s * claim("wall")
    if one.energy_status == "measured":
        coverage.claim(("measured", one.host), one.started_at, one.span_s)
    if not any(shares):
        return None
    is_measured_by_another = not coverage.new_share(("measured", one.host), one.started_at, one.span_s)
    added = dataclasses.replace(
        one,
        wall_s=wall_s,
        cpu_s=cpu_s,
        energy_status="measured" if is_measured_by_another else one.energy_status,
        devices_j=devices_j,
        estimate_idle_j=idle_j,
        estimate_busy_j=busy_j,
    )
    return Part(one, added, is_split)
