"""Keeps the steps and the pauses between them. A long run's are merged into rows that keep counts and sums."""

import copy
import dataclasses
import itertools
import math
import operator
import threading
from array import array
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from greenprof.results.records.steps import Pause, PauseKind, Reason, StepKind, StepRow

MOST_SINGLE_STEPS = 1000
_BATCH = 8192  # steps wait in arrays, so that merging them costs little for each
_ROWS_PER_KIND = 200
_WORST_KEPT = 40
_MOST_PAUSES = 400


class Amounts(NamedTuple):
    """What a step took. As running totals, it is also a moment in a thread's work, whose time is `wall_s`."""

    wall_s: float = 0.0
    forward_s: float = 0.0
    backward_s: float = 0.0
    optimizer_s: float = 0.0
    data_s: float = 0.0
    flops: float = 0.0
    counted_calls: float = 0.0
    samples: float = 0.0
    updates: float = 0.0
    compile_s: float = 0.0
    sampled_calls: float = 0.0  # that the GPU events at their layers slowed

    def since(self, earlier: "Amounts") -> "Amounts":
        return Amounts(*map(operator.sub, self, earlier))


Moment = Amounts


class Fetch(NamedTuple):
    """A request for a batch from a DataLoader."""

    loader: Hashable
    length: int | None  # in batches
    position: int  # counting from 1 in each epoch


class _Epochs:
    """Learns how many steps an epoch has, from the batch that each step had reached."""

    def __init__(self) -> None:
        self._steps = 0
        self._first: tuple[int, Fetch] | None = None  # in this epoch, each with its step's number
        self._last: tuple[int, Fetch] | None = None
        self._began_at_step: int | None = None
        self._seen_steps = 0  # of the longest epoch that was seen whole

    def add(self, fetch: Fetch | None, count: int = 1) -> None:
        step, self._steps = self._steps, self._steps + count
        if fetch is None or (self._last and fetch is self._last[1]):
            return
        if self._first and self._last and fetch.loader == self._last[1].loader:
            if fetch.position > self._last[1].position:
                self._last = step, fetch
                return
            # The first epoch was seen whole if its first step was no more than a prefetched batch ahead.
            if self._began_at_step or self._first[1].position <= self._stride() + 1:
                self._seen_steps = max(self._seen_steps, step - self._first[0])
        self._first = self._last = step, fetch
        self._began_at_step = step

    def steps(self) -> int | None:
        if self._seen_steps or not self._last or not (length := self._last[1].length):
            return self._seen_steps or None
        return math.ceil(length / self._stride() - 1e-9)

    def _stride(self) -> float:
        """Gives the batches that a step takes. The last step of an epoch may have fewer."""
        assert self._first and self._last
        (first_step, first), (last_step, last) = self._first, self._last
        if last_step == first_step:
            return first.position
        stride = (last.position - first.position) / (last_step - first_step)
        return math.ceil(stride - 0.05) if stride >= 1 else stride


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
        self.epochs = _Epochs()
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
        """Finds the steps that are not steady. A short last batch, or a second optimizer's turn, is no outlier."""
        columns = dict(zip(Amounts._fields, self.columns, strict=True))
        walls_s, counted = columns["wall_s"], columns["counted_calls"]
        reasons: dict[int, Reason] = dict.fromkeys(itertools.compress(itertools.count(), counted), "counted")
        if not all(sampled := columns["sampled_calls"]):  # with layers="exact", such steps are all that there is
            reasons |= dict.fromkeys(itertools.compress(itertools.count(), sampled), "sampled")
        compiled = zip(itertools.count(), columns["compile_s"], walls_s, strict=False)
        reasons |= {place: "compile" for place, compile_s, wall_s in compiled if compile_s > 0.05 * wall_s}
        others = [place for place in range(len(walls_s)) if place not in reasons]
        found = unsteady([walls_s[place] for place in others], is_start=not self.rows)
        usual = {name: _quartiles(columns[name])[1] for name in ("wall_s", "samples", "updates") if found}
        for place, reason in ((others[number], reason) for number, reason in found.items()):
            is_short = columns["samples"][place] < usual["samples"] and walls_s[place] < usual["wall_s"]
            if reason != "outlier" or not (is_short or columns["updates"][place] > usual["updates"]):
                reasons[place] = reason
        return reasons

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
    """The steps of each kind, and the pauses between training steps. Any thread may add to it."""

    def __init__(self) -> None:
        self.unused_graphs, self.unused_graph_s = 0, 0.0  # evaluation steps that recorded a graph, and their time
        self._series: dict[StepKind, _StepSeries] = {}
        self._pauses: list[Pause] = []
        self._lock = threading.RLock()

    def add(self, kind: StepKind, start: float, amounts: Sequence[float], fetch: Fetch | None = None) -> None:
        with self._lock:
            series = self._series.get(kind) or self._series.setdefault(kind, _StepSeries())
            series.starts.append(start)
            series.epochs.add(fetch)
            for column, amount in zip(series.columns, amounts, strict=True):
                column.append(amount)
            if len(series.starts) >= _BATCH:
                series.make_rows(is_thinned=True)

    def add_plain_calls(self, starts: list[float], walls_s: list[float], forwards_s: list[float], samples: int) -> None:
        """Adds evaluation steps in which nothing but one call of a model had a phase."""
        known = {"wall_s": walls_s, "forward_s": forwards_s, "samples": [float(samples)] * len(starts)}
        with self._lock:
            series = self._series.setdefault("eval", _StepSeries())
            series.starts.fromlist(starts)
            series.epochs.add(None, len(starts))
            for name, column in zip(Amounts._fields, series.columns, strict=True):
                column.extend(array("d", known.get(name) or bytes(column.itemsize * len(starts))))
            if len(series.starts) >= _BATCH:
                series.make_rows(is_thinned=True)

    def add_pause(self, kind: PauseKind, after_step: int, start: float, amounts: Amounts) -> None:
        amounts = amounts._replace(wall_s=amounts.wall_s - amounts.compile_s)
        phases = {name: _rounded(getattr(amounts, name)) for name in ("wall_s", "forward_s", "backward_s", "data_s")}
        with self._lock:
            self._pauses.append(Pause(kind=kind, count=1, after_step=after_step, start_s=start, **phases))
            if len(self._pauses) > _MOST_PAUSES:
                self._pauses = _merged_pauses(self._pauses)

    def note_unused_graph(self, forward_s: float) -> None:
        self.unused_graphs, self.unused_graph_s = self.unused_graphs + 1, self.unused_graph_s + forward_s

    def absorb(self, other: "StepTable") -> None:
        """Takes over the steps of a table that nobody adds to any more."""
        with self._lock:
            self.unused_graphs += other.unused_graphs
            self.unused_graph_s += other.unused_graph_s
            for kind, theirs in other._series.items():
                if (own := self._series.setdefault(kind, theirs)) is theirs:
                    continue
                if theirs.rows or len(own.starts) >= _BATCH:
                    own.make_rows(is_thinned=True)
                own.rows += theirs.rows
                for column, added in zip((own.starts, *own.columns), (theirs.starts, *theirs.columns), strict=True):
                    column.extend(added)

    def copy(self) -> "StepTable":
        twin = StepTable()
        with self._lock:
            vars(twin).update(copy.deepcopy({name: value for name, value in vars(self).items() if name != "_lock"}))
        return twin

    def keep_only_marked(self) -> None:
        with self._lock:
            if "marked" not in self._series:
                self._series, self._pauses = {}, []

    def steps_per_epoch(self, kind: StepKind | None) -> int | None:
        return self._series[kind].epochs.steps() if kind in self._series else None

    def pauses(self, started_at: float) -> list[Pause]:
        with self._lock:
            return [dataclasses.replace(one, start_s=_rounded(one.start_s - started_at)) for one in self._pauses]

    def rows(self, started_at: float, *, has_phases: bool, has_flops: bool) -> list[StepRow]:
        """Gives the rows in the order of their starts. Call it once, after the last step."""
        with self._lock:
            kinds = ["marked"] if "marked" in self._series and not self._pauses else self._series
            kept = {kind: series for kind, series in self._series.items() if kind in kinds}
            is_long = sum(series.count() for series in kept.values()) > MOST_SINGLE_STEPS
            rows = []
            for kind, series in kept.items():
                series.make_rows(is_thinned=is_long)
                rows += [_as_record(row, kind, started_at, has_phases, has_flops) for row in series.rows]
        prefills = [place for place, row in enumerate(rows) if row.kind == "prefill"]
        if (
            len(prefills) == 1 and rows[prefills[0]].count == 1 and "decode" in kept
        ):  # it ran everything for the first time
            rows[prefills[0]] = dataclasses.replace(rows[prefills[0]], steady=False, reason="warm-up")
        return sorted(rows, key=lambda row: row.start_s)


def _merged_pauses(pauses: list[Pause]) -> list[Pause]:
    """Joins the middle pauses of each kind in one record. The first and the last still tell how often they come."""
    merged = []
    for kind in dict.fromkeys(pause.kind for pause in pauses):
        alike = [pause for pause in pauses if pause.kind == kind]
        if middle := alike[2:-2]:
            fields = ("count", "wall_s", "forward_s", "backward_s", "data_s")
            sums: dict[str, Any] = {name: sum(getattr(pause, name) for pause in middle) for name in fields}
            alike[2:-2] = [dataclasses.replace(middle[0], after_step=middle[-1].after_step, **sums)]
        merged += alike
    return merged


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
        other_s=phase(sums.wall_s - sums.forward_s - sums.backward_s - sums.optimizer_s - sums.data_s - sums.compile_s),
        compile_s=_rounded(sums.compile_s),
        min_s=_rounded(row.min_s),
        max_s=_rounded(row.max_s),
        flops=round(sums.flops) if has_flops else None,
        steady=row.reason is None,
        reason=row.reason,
        samples=round(sums.samples) or None,
    )


def _rounded(time_s: float) -> float:
    """To the clock's nanosecond. Further digits would only make a notebook larger."""
    return max(0.0, round(time_s, 9))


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
    # The first step begins at its first call, so it lacks the code that runs between two steps.
    is_first_short = walls_s[0] < min(median / _WARM_UP_RATIO, low - 1.5 * (high - low), walls_s[1] / _WARM_UP_RATIO)
    first = int(is_first_short or walls_s[0] <= fence_s < min(walls_s[1:3]))
    return next((place for place in range(first, half) if walls_s[place] <= fence_s), half)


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
