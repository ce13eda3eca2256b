"""Splits time by layer, by line and by function. breakdown.py splits it by the part of the loop."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from greenprof.analysis.blocks import BlockParts
from greenprof.results.records.layers import CallPath, FunctionRow, LayerRow, LineRow
from greenprof.results.run import Run

PHASES = ("forward_s", "backward_s", "optimizer_s", "data_s", "other_s")
MOST_PARTS = 5

_MOST_LINES = 4
_LEAST_SHARE = 0.01  # a smaller part joins the rest
_FEWEST_SAMPLES = 10  # with fewer, no function is named


Key = TypeVar("Key")


class ModelTime(NamedTuple):
    """Splits the time of a run or a call into a model's largest parts, its other layers, and the time outside it."""

    parts_s: dict[str, float]
    model_s: float
    whole_s: float  # the wall time, or more if layers ran on several threads

    @property
    def other_layers_s(self) -> float:
        return self.model_s - sum(self.parts_s.values())

    @property
    def outside_s(self) -> float:
        return self.whole_s - self.model_s


def split_by_type(layers: Sequence[LayerRow], wall_s: float) -> ModelTime:
    """Splits the time by the types of the layers, costliest first."""
    times_s = time_by_type(layers)
    model_s = sum(times_s.values())
    whole_s = max(wall_s, model_s)
    ranked = list(times_s.items())[:MOST_PARTS]
    large = ranked[:1] + [(kind, time_s) for kind, time_s in ranked[1:] if time_s >= _LEAST_SHARE * whole_s]
    return ModelTime(dict(large), model_s, whole_s)


def split_by_block_part(blocks: BlockParts, layers: Sequence[LayerRow], wall_s: float) -> ModelTime:
    """Splits the time by the parts of the repeated blocks. A large layer outside them, such as a head, is one too."""
    model_s = sum(row.time_s for row in layers)
    whole_s = max(wall_s, model_s)
    parts_s = dict(list(blocks.times_s.items())[:MOST_PARTS])
    for row in sorted(blocks.rest, key=lambda row: -row.time_s)[:2]:
        if row.time_s >= 0.05 * whole_s:
            parts_s.setdefault(row.layer or row.model, row.time_s)
    return ModelTime(parts_s, model_s, whole_s)


def time_by_type(layers: Sequence[LayerRow]) -> dict[str, float]:
    """Sums the layers' own time by their type, costliest first."""
    return _ranked_sums((row.type, row.time_s) for row in layers)


def time_by_bound(layers: Sequence[LayerRow]) -> dict[str | None, float]:
    """Sums the layers' own time by what bounds them on the roofline, costliest first. None has the unclassified."""
    return _ranked_sums((row.bound or None, row.time_s) for row in layers)


def _ranked_sums(times_s: Iterable[tuple[Key, float]]) -> dict[Key, float]:
    sums_s: dict[Key, float] = defaultdict(float)
    for key, time_s in times_s:
        sums_s[key] += time_s
    return dict(sorted(sums_s.items(), key=lambda pair: -pair[1]))


def time_by_line(run: Run) -> tuple[list[tuple[LineRow, float]], float]:
    """Gives the costliest few lines with their times, and the whole time that they are parts of."""
    ranked = sorted(((row, row.wall_s) for row in run.records.lines if row.wall_s), key=lambda pair: -pair[1])
    whole_s = max(run.wall_s, sum(time_s for _, time_s in ranked))
    return ranked[:1] + [pair for pair in ranked[1:_MOST_LINES] if pair[1] >= _LEAST_SHARE * whole_s], whole_s


def was_mostly_idle(run: Run) -> bool:
    """Says whether the CPU waited for most of a run that was long enough to tell."""
    return run.wall_s >= 0.02 and run.cpu_s + (run.children_cpu_s or 0) < 0.3 * run.wall_s


def slowest_rank_layers(run: Run) -> Sequence[LayerRow]:
    """Gives the layers that a run's times belong to: in a merged run the slowest rank's, and otherwise all."""
    if not run.records.ranks:
        return run.records.layers
    slowest = max(run.records.ranks, key=lambda rank: rank.wall_s)
    return [row for row in run.records.layers if row.rank == slowest.rank]


class Hotspot(NamedTuple):
    """Holds the time outside any model that is put down to one function."""

    function: FunctionRow
    time_s: float


def hotspots_outside_models(run: Run) -> list[Hotspot]:
    """Puts the time that is in no phase down to the functions that say most about it. The largest is first."""
    functions, paths = run.records.functions, run.records.call_paths
    if (run.records.stack_samples or 0) < _FEWEST_SAMPLES:
        return []
    children: dict[int | None, list[int]] = defaultdict(list)
    for number, path in enumerate(paths):
        children[path.parent].append(number)
    times_s: dict[int, float] = defaultdict(float)
    labels: dict[int | None, int | None] = {None: None}
    for number, path in enumerate(paths):
        label = labels[path.parent]
        if path.parent is not None and functions[path.function].package is None and path.other_s > path.total_s / 2:
            label = path.function  # the user's own innermost function
        elif path.parent is not None and label is None and path.other_s >= 0.9 * path.total_s:
            label = paths[_past_thin_callers(number, paths, functions, children)].function
        labels[number] = label
        own_s = path.other_s - sum(paths[child].other_s for child in children[number])
        times_s[path.function if label is None else label] += own_s
    roots = {paths[number].function for number in children[None]}
    hotspots = [Hotspot(functions[number], time_s) for number, time_s in times_s.items() if number not in roots]
    return sorted(
        (hotspot for hotspot in hotspots if hotspot.time_s >= 0.002 * run.wall_s), key=lambda hotspot: -hotspot.time_s
    )


def _past_thin_callers(
    number: int, paths: Sequence[CallPath], functions: Sequence[FunctionRow], children: dict[int | None, list[int]]
) -> int:
    """Skips a library function that only passes its time on: `_save_checkpoint` says more than its caller."""
    parent = paths[number].parent
    package = functions[paths[number].function].package
    if parent is None or functions[paths[parent].function].package != package:
        return number
    callee = max(children[number], key=lambda child: paths[child].other_s, default=None)
    if callee is None or paths[callee].other_s < 0.8 * paths[number].other_s:
        return number
    return callee if functions[paths[callee].function].package == package else number
