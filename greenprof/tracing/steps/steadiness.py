"""Tells warm-up and outliers from steady steps."""

import itertools
from collections.abc import Sequence

from greenprof.results.records.steps import Reason

_WARM_UP_RATIO, _MILD_WARM_UP_RATIO = 1.25, 1.1  # to the median
_ENOUGH_TO_KNOW_THE_SLOWEST = 8
_SLOW_RATIO, _FAST_RATIO = 1.5, 0.5
_FEWEST_FOR_OUTLIERS = 4
_LEVEL_SHIFT = 5  # so many unusual steps in a row are a new level, and no outliers


def unsteady(walls_s: Sequence[float], *, is_start: bool) -> dict[int, Reason]:
    """Why each step that is not steady is not, by its place. Only the start of a run has a warm-up."""
    warm_up = _warm_up_length(walls_s) if is_start else 0
    reasons: dict[int, Reason] = dict.fromkeys(range(warm_up), "warm-up")
    return reasons | dict.fromkeys((warm_up + place for place in _outliers(walls_s[warm_up:])), "outlier")


def _warm_up_length(walls_s: Sequence[float]) -> int:
    """The leading steps that are slower than those of the second half."""
    half = len(walls_s) // 2
    if not half:
        return 0
    low, median, high = _quartiles(walls_s[half:])
    fence_s = max(_WARM_UP_RATIO * median, high + 1.5 * (high - low))
    if half >= _ENOUGH_TO_KNOW_THE_SLOWEST:  # the allocator goes on growing for a few steps, which slows them a little
        fence_s = min(fence_s, max(_MILD_WARM_UP_RATIO * median, *walls_s[half:]))
    if walls_s[0] < min(median / _WARM_UP_RATIO, low - 1.5 * (high - low)) and walls_s[0] < walls_s[1] / _WARM_UP_RATIO:
        return 1  # the first step begins at its first call, so it lacks the code that runs between two steps
    return next((place for place in range(half) if walls_s[place] <= fence_s), half)


def _outliers(walls_s: Sequence[float]) -> list[int]:
    """Beyond Tukey's outer fences, which widen where the steps differ anyway, as with batches of uneven length."""
    if len(walls_s) < _FEWEST_FOR_OUTLIERS:
        return []
    low, median, high = _quartiles(walls_s)
    slowest_s = max(_SLOW_RATIO * median, high + 3 * (high - low))
    fastest_s = min(_FAST_RATIO * median, low - 3 * (high - low))
    unusual = [place for place, wall_s in enumerate(walls_s) if wall_s > slowest_s or wall_s < fastest_s]
    outliers = []
    for _, pairs in itertools.groupby(enumerate(unusual), lambda pair: pair[1] - pair[0]):
        neighbours = [place for _, place in pairs]
        if len(neighbours) < _LEVEL_SHIFT:
            outliers += neighbours
    return outliers


def _quartiles(values: Sequence[float]) -> tuple[float, float, float]:
    """Each rounds down, so that among few values a slow one cannot set the fence that it is judged by."""
    ordered, last = sorted(values), len(values) - 1
    return ordered[last // 4], ordered[last // 2], ordered[3 * last // 4]
