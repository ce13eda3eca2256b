"""Finds the largest batch under a limit from a few rehearsals.

What each operator needs is usually a straight line in the batch size. So two rehearsals give a guess, and a third
checks it. Where that fails, as with a loss over all pairs in a batch, the search goes on from the nearest two.
"""

import math
from collections.abc import Callable

Needs = list[int]

LARGEST = 1 << 40
_MOST_TRIES = 40
_GUESSES_BEFORE_HALVING = 6
_CLOSE = 1e-5


def largest_batch(needs_at: Callable[[int], Needs], known: dict[int, Needs], limit: int) -> int | None:
    """0 if not even one row fits, and None if the batch size makes no difference."""
    for tries in range(_MOST_TRIES):
        fits = max((size for size, needs in known.items() if max(needs) <= limit), default=0)
        too_large = min((size for size, needs in known.items() if max(needs) > limit), default=LARGEST + 1)
        if too_large - fits <= 1:
            return None if fits == LARGEST else fits
        if len(known) == 1:
            size, expected = 2 * fits or too_large // 2, None
        else:
            size, expected = _guess(known, fits or too_large, limit)
        if tries >= _GUESSES_BEFORE_HALVING:
            size, expected = math.isqrt(max(1, fits) * too_large), None
        if not fits < size < too_large:
            size, expected = min(max(size, fits + 1), too_large - 1), None
        needs = known[size] = needs_at(size)
        if expected is not None and max(needs) <= limit and abs(max(needs) - expected) <= _CLOSE * expected:
            return None if size == LARGEST else size
    return fits


def _guess(known: dict[int, Needs], near: int, limit: int) -> tuple[int, float | None]:
    """The size, and what it should need if every operator's line is known."""
    small, large = sorted(sorted(known, key=lambda size: abs(math.log(size / near)))[:2])
    are_alike = len(known[small]) == len(known[large])  # a batch of one takes short cuts
    pairs = zip(known[small], known[large], strict=True) if are_alike else [(max(known[small]), max(known[large]))]
    lines = [(low, (high - low) / (large - small)) for low, high in pairs]
    sizes = (small + (limit - low) / slope if slope > 0 else LARGEST * (low <= limit) for low, slope in lines)
    size = min(LARGEST, math.floor(min(sizes)))
    return size, max(low + slope * (size - small) for low, slope in lines) if are_alike else None
