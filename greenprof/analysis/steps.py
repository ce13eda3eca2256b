"""Works out what a run's steps add up to: their main kind, their steady time, and whether that has settled."""

import bisect
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

from greenprof.analysis.statistics import mean_margin
from greenprof.results.records.steps import StepKind, StepRow
from greenprof.results.records.usage import TimelinePoint

_GROUPS = 5
_DRIFT = 0.15
_FEWEST_FOR_DRIFT = 9


def main_kind(steps: Sequence[StepRow]) -> StepKind | None:
    """Picks the user's own steps, or else training, or else whichever of generation and evaluation took longer."""
    walls_s: dict[StepKind, float] = defaultdict(float)
    for row in steps:
        walls_s[row.kind] += row.wall_s
    generated_s = walls_s.get("prefill", 0.0) + walls_s.get("decode", 0.0)
    order: list[StepKind] = ["marked", "train", "decode", "prefill", "eval"]
    if walls_s.get("eval", 0.0) > generated_s:
        order.insert(2, "eval")
    return next((kind for kind in order if kind in walls_s), None)


def main_steps(steps: Sequence[StepRow]) -> list[StepRow]:
    kind = main_kind(steps)
    return [row for row in steps if row.kind == kind]


def steady_steps(steps: Sequence[StepRow]) -> list[StepRow]:
    """Gives the steady steps of the main kind."""
    return [row for row in main_steps(steps) if row.steady]


def usual_steps(main: Sequence[StepRow]) -> list[StepRow]:
    """Gives the steps that later ones will be like: the steady ones, or else the last without its compile time."""
    last = [dataclasses.replace(row, wall_s=row.wall_s - (row.compile_s or 0.0), compile_s=0.0) for row in main[-1:]]
    return [row for row in main if row.steady] or last


def steady_moments(steps: Sequence[StepRow], started_at: float) -> Callable[[float], bool]:
    """Gives a function that says whether a time on the clock is in a steady step of the main kind."""
    kind, starts = main_kind(steps), [started_at + row.start_s for row in steps]

    def is_steady(moment: float) -> bool:
        if (place := bisect.bisect(starts, moment) - 1) < 0:
            return False
        row = steps[place]
        is_inside = row.count > 1 or moment <= starts[place] + row.wall_s  # many steps in a row may have gaps
        return row.steady and row.kind == kind and is_inside

    return is_steady


def count_of(steps: Sequence[StepRow]) -> int:
    """Counts the steps in these rows, each of which may hold several."""
    return sum(row.count for row in steps)


def mean_s(steps: Sequence[StepRow]) -> float | None:
    """Gives the mean time of a step."""
    return sum(row.wall_s for row in steps) / count_of(steps) if steps else None


def in_parts(steps: Sequence[StepRow], parts: int) -> list[list[StepRow]]:
    """Splits steps, in order, into groups of about equal size."""
    whole, groups = count_of(steps), defaultdict(list)
    for row, before in zip(steps, itertools.accumulate((row.count for row in steps), initial=0), strict=False):
        groups[before * parts // whole].append(row)
    return list(groups.values())


def step_error_s(steady: Sequence[StepRow]) -> float | None:
    """Gives the 95% error of the mean step time. Neighbouring steps are alike, so it comes from the means of groups."""
    means_s = [mean_s(group) or 0.0 for group in in_parts(steady, _GROUPS)]
    return mean_margin(means_s) if len(means_s) > 1 else None


def drift(steady: Sequence[StepRow]) -> tuple[float, float] | None:
    """Gives the step time in the first third and in the last, if it differs between them by more than their scatter."""
    if len(steady) < _FEWEST_FOR_DRIFT or len(thirds := in_parts(steady, 3)) < 3:
        return None
    early, late = (sorted(row.wall_s / row.count for row in third) for third in (thirds[0], thirds[-1]))
    low, high = sorted([early, late], key=lambda times: times[len(times) // 2])
    are_apart = high[len(high) // 4] > low[3 * len(low) // 4]
    is_large = high[len(high) // 2] > (1 + _DRIFT) * low[len(low) // 2]
    return (early[len(early) // 2], late[len(late) // 2]) if are_apart and is_large else None


def mean_during(timeline: Sequence[TimelinePoint], column: str, steps: Sequence[StepRow]) -> float | None:
    """Gives the mean of a timeline's column from the first of these steps to the last, if enough is covered."""
    start_s, end_s = steps[0].start_s, max(row.start_s + row.wall_s for row in steps)
    inside = [
        (point.time_s - before.time_s, value)
        for before, point in itertools.pairwise(timeline)
        if start_s <= before.time_s < point.time_s <= end_s and (value := point.metrics.get(column)) is not None
    ]
    if not inside or sum(length_s for length_s, _ in inside) < (end_s - start_s) / 4:
        return None
    inside = inside[1:] or inside  # a sensor answers in its own thread, so the first value may be of earlier work
    return sum(length_s * value for length_s, value in inside) / sum(length_s for length_s, _ in inside)
