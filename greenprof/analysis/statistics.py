"""Computes 95% intervals for medians, means and paired ratios, and judges ratios by them."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import Literal

Interval = tuple[float, float]
Judgement = Literal["above", "below", "same", "unclear"]  # how a ratio stands to 1

# Student's t at 97.5%, for 1 to 9 degrees of freedom. With more, the last errs on the wide side.
_STUDENTS_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)


def quantile(values: Sequence[float], share: float) -> float:
    import numpy

    return float(numpy.quantile(values, share))


def median_interval(values: Sequence[float]) -> Interval | None:
    """Gives the 95% interval of a median, which assumes no distribution. Under six values there is none."""
    skipped, ordered = _values_outside(len(values)), sorted(values)
    return None if skipped < 0 else (ordered[skipped], ordered[-1 - skipped])


@functools.lru_cache(maxsize=512)
def _values_outside(count: int) -> int:
    """Gives the largest k for which k or fewer heads in `count` tosses has a chance of at most 2.5%."""
    if count > 200:
        return math.floor((count - 1 - 1.96 * math.sqrt(count)) / 2)
    ways = 0
    for heads in range(count + 1):
        ways += math.comb(count, heads)
        if ways > 0.025 * 2**count:
            return heads - 1
    return -1


def paired_ratio(first: Sequence[float], second: Sequence[float]) -> tuple[float, Interval | None]:
    """Gives the median of the rounds' ratios, and its interval, which is exact if each round has a random order."""
    ratios = [a / b for a, b in zip(first, second, strict=False)]
    return statistics.median(ratios), median_interval(ratios)


def mean_interval(values: Sequence[float]) -> Interval | None:
    """Gives the 95% interval of a mean, such as that of a few energy readings. One value has none."""
    if len(values) < 2:
        return None
    mean, margin = statistics.fmean(values), mean_margin(values)
    return mean - margin, mean + margin


def mean_margin(values: Sequence[float]) -> float:
    """Gives half the width of the 95% interval of the mean of two or more values, by Student's t."""
    degrees_of_freedom = min(len(values) - 1, len(_STUDENTS_T))
    return _STUDENTS_T[degrees_of_freedom - 1] * statistics.stdev(values) / math.sqrt(len(values))


def judge(ratio: float, interval: Interval | None) -> Judgement:
    """Says how a ratio stands to 1. A difference needs an interval that excludes 1, and a size that matters."""
    if interval is None:
        return "unclear"
    low, high = interval
    if low >= 1 / 1.02 and high <= 1.02:
        return "same"
    if low > 1 and ratio > 1.01:
        return "above"
    return "below" if high < 1 and ratio < 1 / 1.01 else "unclear"
