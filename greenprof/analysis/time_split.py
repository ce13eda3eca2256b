"""Splits time by layer, by line and by function. breakdown.py splits it by the part of the loop."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypeVar

from greenprof.analysis.blocks import BlockParts
from greenprof.results.records.layers import FunctionRow, LayerRow, LineRow
from greenprof.results.result import Result, notes_of
from greenprof.results.run import Run

PHASES = ("forward_s", "backward_s", "optimizer_s", "data_s", "other_s")
MOST_PARTS = 5
BUSY_MACHINE = ("cpu_starved", "gpu_shared", "gpu_throttled")  # the codes of the notes that say so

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
    if has_busy_neighbours(run):  # it was ready to run, and other processes had the cores
        return False
    return run.wall_s >= 0.02 and run.cpu_s + (run.children_cpu_s or 0) < 0.3 * run.wall_s


def has_busy_neighbours(result: Result) -> bool:
    """Says whether other processes, or throttling, were found to slow the work."""
    return any(note.code in BUSY_MACHINE for note in notes_of(result))


def slowest_rank_layers(run: Run) -> Sequence[LayerRow]:
    """Gives the layers that a run's times belong to: in a merged run the slowest rank's, and otherwise all."""
    if not run.records.ranks:
        return run.records.layers
    slowest = max(run.records.ranks, key=lambda rank: rank.wall_s)
    return [row for row in run.records.layers if row.rank == slowest.rank]


class Hotspot(NamedTuple):
    """Holds the time that is put down to one function."""

    function: FunctionRow
    time_s: float


def hotspots(run: Run, time: Literal["total_s", "steady_s", "other_s", "data_s"]) -> list[Hotspot]:
    """Puts one kind of time down to the functions that say most about it. The largest is first.

    That is the user's innermost function, or else the library's function that the block called.
    """
    functions, paths = run.records.functions, run.records.call_paths
    if (run.records.stack_samples or 0) < _FEWEST_SAMPLES:
        return []
    times_s = [getattr(path, time) for path in paths]
    children: dict[int | None, list[int]] = defaultdict(list)
    for number, path in enumerate(paths):
        children[path.parent].append(number)
    owned_s: dict[int, float] = defaultdict(float)
    owners: dict[int | None, int | None] = {None: None}
    for number, path in enumerate(paths):
        # A function says something about a phase only if most of its own time is in that phase.
        share = times_s[number] / path.total_s if time in ("other_s", "data_s") and path.total_s else 1.0
        owner = owners[path.parent]
        if path.parent is not None and functions[path.function].package is None and share > 0.5:
            owner = path.function
        elif path.parent is not None and owner is None and share >= 0.9:
            owner = paths[_past_thin_callers(number, run, times_s, children)].function
        owners[number] = owner
        own_s = times_s[number] - sum(times_s[child] for child in children[number])
        owned_s[path.function if owner is None else owner] += own_s
    roots = {paths[number].function for number in children[None]}
    found = [Hotspot(functions[number], time_s) for number, time_s in owned_s.items() if number not in roots]
    return sorted((one for one in found if one.time_s >= 0.002 * run.wall_s), key=lambda one: -one.time_s)


def _past_thin_callers(number: int, run: Run, times_s: list[float], children: dict[int | None, list[int]]) -> int:
    """Skips a library function that only passes its time on: `_save_checkpoint` says more than its caller."""
    functions, paths = run.records.functions, run.records.call_paths
    parent = paths[number].parent
    package = functions[paths[number].function].package
    if parent is None or functions[paths[parent].function].package != package:
        return number
    callee = max(children[number], key=times_s.__getitem__, default=None)
    if callee is None or times_s[callee] < 0.8 * times_s[number]:
        return number
    return callee if functions[paths[callee].function].package == package else number
