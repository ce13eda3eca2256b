"""Keeps the steps. A long run's are merged into rows that keep their count, their sums and their extremes."""

import copy
import dataclasses
import itertools
import threading
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from greenprof.results.records.steps import Reason, StepKind, StepRow

MOST_SINGLE_STEPS = 1000
_BATCH = 8192  # steps wait in arrays, so that merging them costs little for each
_ROWS_PER_KIND = 200
_WORST_KEPT = 40


class Amounts(NamedTuple):
    """What a step took. As running totals, it is also a moment in a thread's work, whose time is `wall_s`."""

    wall_s: float = 0.0
    forward_s: float = 0.0
    backward_s: float = 0.0
    optimizer_s: float = 0.0
    data_s: float = 0.0
    flops: float = 0.0
    counted_calls: float = 0.0


@dataclasses.dataclass
class _Row:
    start: float
    count: int
    sums: list[float]
    min_s: float
    max_s: float
    reason: Reason | None

    def absorb(self, other: "_Row") -> None:
        self.start, self.count = min(self.start, other.start), self.count + other.count
        self.sums = [own + added for own, added in zip(self.sums, other.sums, strict=True)]
        self.min_s, self.max_s = min(self.min_s, other.min_s), max(self.max_s, other.max_s)


class _StepSeries:
    """The steps of one kind."""

    def __init__(self) -> None:
        self.rows: list[_Row] = []
        self.starts = array("d")
        self.columns = [array("d") for _ in Amounts._fields]

    def count(self) -> int:
        return len(self.starts) + sum(row.count for row in self.rows)

    def make_rows(self, *, is_thinned: bool) -> None:
        """Of the steps that are waiting."""
        width = -(-self.count() // _ROWS_PER_KIND) if is_thinned else 1
        reasons, size = self._reasons(), len(self.starts)
        edges = sorted({*range(0, size, width), size, *reasons, *(place + 1 for place in reasons)})
        self.rows += (self._row(first, end, reasons.get(first)) for first, end in itertools.pairwise(edges))
        for column in (self.starts, *self.columns):
            del column[:]
        if is_thinned:
            self.rows = _thinned(self.rows, width)

    def _reasons(self) -> dict[int, Reason]:
        walls_s, counted = self.columns[0], self.columns[-1]
        if not any(counted):
            return unsteady(walls_s, is_start=not self.rows)
        others = [place for place, calls in enumerate(counted) if not calls]
        found = unsteady([walls_s[place] for place in others], is_start=not self.rows)
        reasons: dict[int, Reason] = {place: "counted" for place, calls in enumerate(counted) if calls}
        return reasons | {others[place]: reason for place, reason in found.items()}

    def _row(self, first: int, end: int, reason: Reason | None) -> _Row:
        walls_s, sums = self.columns[0][first:end], [sum(column[first:end]) for column in self.columns]
        return _Row(self.starts[first], end - first, sums, min(walls_s), max(walls_s), reason)


def _thinned(rows: list[_Row], width: int) -> list[_Row]:
    """The slowest unsteady steps keep a row each. Other rows join their neighbours that have the same reason."""
    singles = [row for row in rows if row.reason and row.count == 1]
    kept = sorted(singles, key=lambda row: -row.max_s)[:_WORST_KEPT]
    kept_ids = set(map(id, kept))
    growing: dict[Reason | None, _Row] = {}
    for row in rows:
        if id(row) in kept_ids:
            continue
        if (earlier := growing.get(row.reason)) and earlier.count + row.count <= width:
            earlier.absorb(row)
        else:
            kept.append(row)
            growing[row.reason] = row
    return sorted(kept, key=lambda row: row.start)


class StepTable:
    """Any thread may add to it."""

    def __init__(self) -> None:
        self._series: dict[StepKind, _StepSeries] = {}
        self._lock = threading.RLock()

    def add(self, kind: StepKind, start: float, amounts: Sequence[float]) -> None:
        with self._lock:
            series = self._series.get(kind) or self._series.setdefault(kind, _StepSeries())
            series.starts.append(start)
            for column, amount in zip(series.columns, amounts, strict=True):
                column.append(amount)
            if len(series.starts) >= _BATCH:
                series.make_rows(is_thinned=True)

    def add_plain_calls(self, starts: list[float], walls_s: list[float], forwards_s: list[float]) -> None:
        """Evaluation steps in which nothing but one call of a model had a phase."""
        with self._lock:
            series = self._series.setdefault("eval", _StepSeries())
            walls, forwards, *others = series.columns
            series.starts.fromlist(starts)
            walls.fromlist(walls_s)
            forwards.fromlist(forwards_s)
            for column in others:
                column.frombytes(bytes(column.itemsize * len(starts)))
            if len(series.starts) >= _BATCH:
                series.make_rows(is_thinned=True)

    def keep_only_marked(self) -> None:
        with self._lock:
            if len(self._series) > 1:
                self._series = {"marked": self._series["marked"]}

    def rows(self, started_at: float, *, has_phases: bool, has_flops: bool) -> list[StepRow]:
        with self._lock:
            is_long = sum(series.count() for series in self._series.values()) > MOST_SINGLE_STEPS
            rows = []
            for kind, series in copy.deepcopy(self._series).items():  # the run may go on
                series.make_rows(is_thinned=is_long)
                rows += [_as_record(row, kind, started_at, has_phases, has_flops) for row in series.rows]
        return sorted(rows, key=lambda row: row.start_s)


def _as_record(row: _Row, kind: StepKind, started_at: float, has_phases: bool, has_flops: bool) -> StepRow:
    sums = Amounts(*row.sums)

    def phase(time_s: float) -> float | None:
        return _rounded(time_s) if has_phases else None

    return StepRow(
        kind=kind,
        count=row.count,
        start_s=_rounded(row.start - started_at),
        wall_s=_rounded(sums.wall_s),
        forward_s=phase(sums.forward_s),
        backward_s=phase(sums.backward_s),
        optimizer_s=phase(sums.optimizer_s),
        data_s=phase(sums.data_s),
        other_s=phase(sums.wall_s - sums.forward_s - sums.backward_s - sums.optimizer_s - sums.data_s),
        min_s=_rounded(row.min_s),
        max_s=_rounded(row.max_s),
        flops=round(sums.flops) if has_flops else None,
        steady=row.reason is None,
        reason=row.reason,
    )


def _rounded(time_s: float) -> float:
    """To the clock's nanosecond. Further digits would only make a notebook larger."""
    return max(0.0, round(time_s, 9))


# Tells warm-up and outliers from steady steps.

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
