"""Replays allocations through the rules of torch's CUDA caching allocator, with its default settings.

The rules and the sizes are those of c10/cuda/CUDACachingAllocator.cpp.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass

_MIB = 1 << 20
_UNIT = 512
_LARGEST_SMALL, _SMALL_SEGMENT = _MIB, 2 * _MIB
_LEAST_WITH_OWN_SEGMENT, _SHARED_SEGMENT, _SEGMENT_UNIT = 10 * _MIB, 20 * _MIB, 2 * _MIB

# An allocation is its size in bytes. A release is `~n`, where n counts the allocations before its own.
Trace = Sequence[int]


def reserved_bytes(trace: Trace, capacity: float = math.inf) -> int:
    """Gives the most that the allocator reserves. Beyond `capacity`, the real one would have run out of memory."""
    allocator, blocks = _Allocator(capacity), list[_Block | None]()
    for event in trace:
        if event >= 0:
            blocks.append(allocator.allocate(event) if event else None)
        elif block := blocks[~event]:
            allocator.release(block)
    return allocator.peak


@dataclass(slots=True, eq=False)
class _Block:
    """A piece of a segment, with its neighbours there."""

    address: int
    size: int
    is_small: bool
    is_free: bool = True
    before: "_Block | None" = None
    after: "_Block | None" = None


def _order(block: _Block) -> tuple[int, int]:
    return block.size, block.address


class _Allocator:
    def __init__(self, capacity: float) -> None:
        self.peak = self._reserved = self._next_address = 0
        self._capacity = capacity
        self._free: dict[bool, list[_Block]] = {True: [], False: []}  # the small and the large pool, each in order

    def allocate(self, size: int) -> _Block:
        """Takes the smallest free block that is large enough, or else a new segment, and splits off what is left."""
        size = _rounded_up(size, _UNIT)
        is_small = size <= _LARGEST_SMALL
        pool = self._free[is_small]
        place = bisect.bisect_left(pool, (size, 0), key=_order)
        block = pool.pop(place) if place < len(pool) else self._new_segment(size, is_small)
        if (left := block.size - size) >= (_UNIT if is_small else _LARGEST_SMALL + 1):
            rest = _Block(block.address + size, left, is_small, before=block, after=block.after)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            bisect.insort(pool, rest, key=_order)
        block.is_free = False
        return block

    def release(self, block: _Block) -> None:
        """Gives a block back to its pool, joined with the free blocks beside it."""
        pool = self._free[block.is_small]
        for neighbour in (block.before, block.after):
            if neighbour and neighbour.is_free:
                del pool[bisect.bisect_left(pool, _order(neighbour), key=_order)]
                first, second = sorted((block, neighbour), key=lambda one: one.address)
                first.size, first.after = first.size + second.size, second.after
                if second.after:
                    second.after.before = first
                block = first
        block.is_free = True
        bisect.insort(pool, block, key=_order)

    def _new_segment(self, size: int, is_small: bool) -> _Block:
        is_shared = size < _LEAST_WITH_OWN_SEGMENT
        size = _SMALL_SEGMENT if is_small else _SHARED_SEGMENT if is_shared else _rounded_up(size, _SEGMENT_UNIT)
        if self._reserved + size > self._capacity:  # only whole segments can go back to the driver
            for pool in self._free.values():
                self._reserved -= sum(block.size for block in pool if not block.before and not block.after)
                pool[:] = [block for block in pool if block.before or block.after]
        self._reserved, self._next_address = self._reserved + size, self._next_address + size
        self.peak = max(self.peak, self._reserved)
        return _Block(self._next_address - size, size, is_small)


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
