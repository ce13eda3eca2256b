"""Turns the ledgers into the table of what is alive at the peak, and the timeline of the step that held it."""

from collections import Counter
from collections.abc import Iterable, Mapping

from greenprof.memory.allocations import Owner, StepHistory
from greenprof.memory.locations import Namer
from greenprof.memory.model_state import Sizes
from greenprof.results.records.memory import KINDS, MemoryKind, MemoryPoint, MemoryRow, Peak, PhaseName, main_device

_INTERVALS = 40  # of the timeline. Each keeps its highest and its lowest point.

Item = tuple[str, MemoryKind, Owner, str | None, int]  # the device, kind, owner, detail and bytes


def summed(items: Iterable[Item], name_of: Namer) -> list[MemoryRow]:
    """By device and kind, and then largest first."""
    sizes: Counter[tuple[str, MemoryKind, str | None, str | None, str | None]] = Counter()
    for device, kind, owner, detail, size in items:
        sizes[device, kind, *name_of(owner), detail] += size
    rows = [
        MemoryRow(device=device, kind=kind, model=model, layer=layer, detail=detail, bytes=size)
        for (device, kind, model, layer, detail), size in sizes.most_common()
        if size
    ]
    return sorted(rows, key=lambda row: (row.device == "cpu", row.device, KINDS.index(row.kind)))


def of_model_state(sizes: Sizes, name_of: Namer) -> list[MemoryRow]:
    return summed(((device, kind, owner, None, size) for (device, kind, owner), size in sizes.items()), name_of)


def at_peak(steps: Mapping[str, StepHistory], name_of: Namer) -> list[MemoryRow]:
    """Each device at its own peak."""
    blocks = ((device, block) for device, step in steps.items() for block in step.alive_at_peak())
    return summed(((device, one.kind, one.owner, one.detail, one.size) for device, one in blocks), name_of)


def peak_of(steps: Mapping[str, StepHistory], name_of: Namer) -> tuple[Peak, int] | None:
    """The main device's peak, and its bytes."""
    sizes = {device: sum(block.size for block in step.alive_at_peak()) for device, step in steps.items()}
    if (device := main_device(sizes)) is None:
        return None
    spot = steps[device].peak_spot
    return Peak(device=device, place=spot and spot.as_place(name_of), step=_timeline(steps[device])), sizes[device]


def _timeline(step: StepHistory) -> list[MemoryPoint]:
    columns = {kind: number for number, kind in enumerate(KINDS)}
    level = [0] * len(KINDS)
    for block in step.alive_at_end:
        level[columns[block.kind]] += block.size
    for block, phase in step.events:
        level[columns[block.kind]] -= block.size if phase else -block.size

    levels: list[tuple[PhaseName, list[int]]] = []
    for block, phase in step.events:
        if phase and not levels:
            levels.append((phase, level.copy()))
        level[columns[block.kind]] += block.size if phase else -block.size
        if phase:
            levels.append((phase, level.copy()))
    totals = [sum(sizes) for _, sizes in levels]
    kept = {0, len(levels) - 1} if levels else set()
    width = -(-len(levels) // _INTERVALS) or 1
    for start in range(0, len(levels), width):
        interval = range(start, min(start + width, len(levels)))
        kept |= {max(interval, key=totals.__getitem__), min(interval, key=totals.__getitem__)}
    edges = [place for place in range(1, len(levels)) if levels[place][0] != levels[place - 1][0]]
    kept.update(edges[:_INTERVALS])
    return [
        MemoryPoint(position=round(place / (len(levels) - 1), 4), phase=levels[place][0], bytes=levels[place][1])
        for place in sorted(kept)
    ]
