"""Keeps the storages that are alive on each device, and the history of the step in which they took most.

What a storage is for is often learned late: a gradient is only some operator's output until the backward pass ends. So
the history holds the blocks themselves, whose labels may still change, and sums are made at the end.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from greenprof.memory.locations import Location, Namer
from greenprof.memory.model_state import Sizes
from greenprof.results.records.memory import KINDS, MemoryKind, MemoryPoint, MemoryRow, Peak, PhaseName, main_device
from greenprof.tracing.modules.call_tree import CallSite
from greenprof.tracing.modules.module_tree import ModuleInfo

Owner = CallSite | ModuleInfo | None
Item = tuple[str, MemoryKind, Owner, str | None, int]  # the device, kind, owner, detail and bytes

_MOST_EVENTS = 200_000  # of one step
_INTERVALS = 40  # of the timeline. Each keeps its highest and its lowest point.


class Block(weakref.ref[Any]):
    """A weak reference to a storage, with its size and the labels that say what it is for."""

    __slots__ = ("detail", "device", "key", "kind", "owner", "size", "stored_bytes")

    key: int  # the `id` of the storage
    device: DeviceAllocations | None  # None if it takes no memory, or is no longer counted
    stored_bytes: int
    size: int  # as the allocator rounds it
    kind: MemoryKind
    owner: Owner
    detail: str | None


Event = tuple[Block, PhaseName | None]  # an allocation has its phase, and a release has None


class StepHistory(NamedTuple):
    """The allocations and releases of one step, and how many of them came before its peak."""

    events: list[Event]
    alive_at_end: list[Block]
    events_to_peak: int
    peak_location: Location | None

    def alive_at_peak(self) -> list[Block]:
        """Lists the blocks that were alive at the peak, by undoing the events after it."""
        alive = {id(block): block for block in self.alive_at_end}
        for block, phase in reversed(self.events[self.events_to_peak :]):
            if phase:
                del alive[id(block)]
            else:
                alive[id(block)] = block
        return list(alive.values())


class DeviceAllocations:
    """Follows the blocks on one device, and keeps the history of the step that set the peak."""

    def __init__(self, current_location: Callable[[], Location]) -> None:
        self.bytes = self.peak_bytes = 0
        self._current_location = current_location
        self._alive: dict[int, Block] = {}
        self._events: list[Event] = []
        self._peak_in_this_step: tuple[int, Location | None] | None = (0, None)
        self._peak_step: StepHistory | None = None
        self.log: list[tuple[Block | int, bool | None]] | None = None  # see `trace_of`

    def add(self, block: Block, phase: PhaseName) -> None:
        self._alive[id(block)] = block
        self._events.append((block, phase))
        if self.log is not None:
            self.log.append((block, True))
        self.bytes += block.size
        if self.bytes > self.peak_bytes:
            self.peak_bytes = self.bytes
            self._peak_in_this_step = len(self._events), self._current_location()
        if len(self._events) > _MOST_EVENTS:
            self.end_step()

    def add_earlier(self, block: Block) -> None:
        """Adds a block from before the profile, which has been alive at every moment so far, the peak included."""
        self._alive[id(block)] = block
        self.bytes += block.size
        self.peak_bytes += block.size
        if self.log is not None:
            self.log.append((block, None))
        if self._peak_step:
            self._peak_step.alive_at_end.append(block)

    def remove(self, block: Block) -> None:
        if self._alive.pop(id(block), None) is not None:
            self._events.append((block, None))
            self.bytes -= block.size
            if self.log is not None:
                self.log.append((block, False))

    def end_step(self) -> None:
        if self._peak_in_this_step:
            self._peak_step = self.peak_step()
        self._events, self._peak_in_this_step = [], None

    def forget_peak(self) -> None:
        self.peak_bytes, self._peak_in_this_step = self.bytes, (len(self._events), None)

    def peak_step(self) -> StepHistory:
        if self._peak_in_this_step:
            return StepHistory(self._events.copy(), list(self._alive.values()), *self._peak_in_this_step)
        assert self._peak_step
        return self._peak_step._replace(alive_at_end=self._peak_step.alive_at_end.copy())


def trace_of(log: Sequence[tuple[Block | int, bool | None]]) -> list[int]:
    """Turns a device's log into the trace that the model of the allocator replays.

    In the log, True is an allocation, False a release, and None a block from before the start. A number is the bytes of
    a kernel's workspace, which is released at once.
    """
    numbers: dict[int, int] = {}
    trace, count = [], 0
    for block, is_made in sorted(log, key=lambda entry: entry[1] is not None):
        if isinstance(block, int):
            trace += [block, ~count]
        elif is_made is False:
            trace.append(~numbers[id(block)])
            continue
        else:
            numbers[id(block)] = count
            trace.append(block.stored_bytes)
        count += 1
    return trace


def memory_rows(items: Iterable[Item], name_of: Namer) -> list[MemoryRow]:
    """Sums the items into table rows, ordered by device and kind, and then largest first."""
    sizes: Counter[tuple[str, MemoryKind, str | None, str | None, str | None]] = Counter()
    for device, kind, owner, detail, size in items:
        sizes[device, kind, *name_of(owner), detail] += size
    rows = [
        MemoryRow(device=device, kind=kind, model=model, layer=layer, detail=detail, bytes=size)
        for (device, kind, model, layer, detail), size in sizes.most_common()
        if size
    ]
    return sorted(rows, key=lambda row: (row.device == "cpu", row.device, KINDS.index(row.kind)))


def rows_of_model_state(sizes: Sizes, name_of: Namer) -> list[MemoryRow]:
    return memory_rows(((device, kind, owner, None, size) for (device, kind, owner), size in sizes.items()), name_of)


def at_peak(steps: Mapping[str, StepHistory], name_of: Namer) -> list[MemoryRow]:
    """Makes the table of what was alive on each device at its own peak."""
    blocks = ((device, block) for device, step in steps.items() for block in step.alive_at_peak())
    return memory_rows(((device, one.kind, one.owner, one.detail, one.size) for device, one in blocks), name_of)


def peak_of(steps: Mapping[str, StepHistory], name_of: Namer) -> tuple[Peak, int] | None:
    """Describes the main device's peak, and gives its bytes too."""
    sizes = {device: sum(block.size for block in step.alive_at_peak()) for device, step in steps.items()}
    if (device := main_device(sizes)) is None:
        return None
    location = steps[device].peak_location
    return Peak(device=device, place=location and location.as_place(name_of), step=_timeline(steps[device])), sizes[
        device
    ]


def _timeline(step: StepHistory) -> list[MemoryPoint]:
    """Gives the bytes of each kind through a step, thinned to its highs, its lows and its changes of phase."""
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
    edges = [index for index in range(1, len(levels)) if levels[index][0] != levels[index - 1][0]]
    kept.update(edges[:_INTERVALS])
    return [
        MemoryPoint(position=round(index / (len(levels) - 1), 4), phase=levels[index][0], bytes=levels[index][1])
        for index in sorted(kept)
    ]
