"""Splits time by layer, by line and by function. breakdown.py splits it by the part of the loop."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypeVar

from greenprof._util.origins import is_pythons_wait
from greenprof.analysis.blocks import BlockParts
from greenprof.results.records.layers import CallPath, FunctionRow, LayerRow, LineRow
from greenprof.results.result import Result, notes_of
from greenprof.results.run import Run, critical_rank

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
    whole_s: float  # what `layers_whole_s` gives

    @property
    def other_layers_s(self) -> float:
        return self.model_s - sum(self.parts_s.values())

    @property
    def outside_s(self) -> float:
        return self.whole_s - self.model_s


def layers_whole_s(run: Run) -> float:
    """Gives the time that a layer's time is a share of: the wall time, or more if threads ran layers at once.

    The shares of all layers then add up to the share of the wall time in which any model ran.
    """
    layers_s = sum(row.time_s for row in slowest_rank_layers(run))
    in_models_s = max(run.wall_s - (run.outside_s or 0.0), run.forward_s or 0.0) + (run.backward_s or 0.0)
    return run.wall_s * max(1.0, layers_s / min(in_models_s or math.inf, run.wall_s)) if layers_s else run.wall_s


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
    ranked = sorted(
        ((row, row.wall_s) for row in run.records.lines if row.wall_s and not row.function), key=lambda pair: -pair[1]
    )
    whole_s = max(run.wall_s, sum(time_s for _, time_s in ranked))
    return ranked[:1] + [pair for pair in ranked[1:_MOST_LINES] if pair[1] >= _LEAST_SHARE * whole_s], whole_s


def costliest_called_line(run: Run) -> LineRow | None:
    """Gives the line, in a function of the user's, that takes the most time without calling another such function."""
    called = [row for row in run.records.lines if row.function and row.wall_s]
    calls_another = [f"{row.function}(".rpartition(".")[2] for row in called]
    innermost = [row for row in called if not any(call in row.source for call in calls_another)]
    return max(innermost, key=lambda row: row.wall_s or 0.0, default=None)


def was_mostly_idle(run: Run) -> bool:
    """Says whether the CPU waited for most of a run that was long enough to tell."""
    if has_busy_neighbours(run):  # it was ready to run, and other processes had the cores
        return False
    if run.records.servers or any(note.code == "server_hidden" for note in notes_of(run)):  # it may use a GPU
        return False
    return run.wall_s >= 0.02 and run.cpu_s < 0.3 * run.wall_s


def has_busy_neighbours(result: Result) -> bool:
    """Says whether other processes, or throttling, were found to slow the work."""
    return any(note.code in BUSY_MACHINE for note in notes_of(result))


def has_queue_times(result: Result) -> bool:
    """Says whether the layers' times are only those of queueing their work, as on an Apple GPU."""
    return any(note.code == "queue_times" for note in notes_of(result))


def slowest_rank_layers(run: Run) -> Sequence[LayerRow]:
    """Gives the layers that a run's times belong to. In a merged run, they are those of the rank that set the pace."""
    if not run.records.ranks:
        return run.records.layers
    slowest = critical_rank(run.records.ranks)
    return [row for row in run.records.layers if row.rank == slowest.rank]


class Hotspot(NamedTuple):
    """Holds the time that is put down to one function, or to one line of the profiled block."""

    function: FunctionRow
    time_s: float
    line: LineRow | None = None

    @property
    def name(self) -> str:
        return self.line.source.strip() if self.line else self.function.name


def hotspots(
    run: Run, time: Literal["total_s", "steady_s", "other_s", "data_s"], worker: str | None = None
) -> list[Hotspot]:
    """Puts one kind of a thread's or a worker's time down to what says most about it. The largest is first.

    That is the user's innermost function or the block's own line, or else the library's function that they called.
    """
    functions, paths = run.records.functions, run.records.call_paths
    if (run.records.stack_samples or 0) < _FEWEST_SAMPLES:
        return []
    worker = worker or own_worker(run)
    times_s = [getattr(path, time) for path in paths]
    lines = {row.line: row for row in run.records.lines if row.function is None and row.source.strip()}
    children: dict[int | None, list[int]] = defaultdict(list)
    for number, path in enumerate(paths):
        children[path.parent].append(number)
    owned_s: dict[tuple[int, int | None], float] = defaultdict(float)  # by function and line
    owners: dict[int | None, CallPath | None] = {None: None}
    for number, path in enumerate(paths):
        if (function := functions[path.function]).worker != worker:
            continue
        owner, is_block = (
            owners[path.parent],
            path.parent is None and (worker is None or function.function == "<module>"),
        )
        # Code says something about a phase only if most of its own time is in that phase.
        share = times_s[number] / path.total_s if time in ("other_s", "data_s") and path.total_s else 1.0
        is_around_a_model = time in ("total_s", "steady_s") and path.other_s + path.data_s < path.total_s / 2
        if function.package is None and not is_block and (path.line is None or path.line in lines):
            owner = None if is_around_a_model else path if share > 0.5 else owner
        elif function.package and owner is None and path.parent is not None and share >= 0.9:
            owner = paths[_past_thin_callers(number, run, times_s, children)]
        owners[number] = owner
        if owner or not (is_block or (path.line and path.line not in lines)):
            own_s = times_s[number] - sum(times_s[child] for child in children[number])
            owned_s[(owner or path).function, (owner or path).line] += own_s
    found = [Hotspot(functions[number], time_s, lines.get(line or 0)) for (number, line), time_s in owned_s.items()]
    return sorted((one for one in found if one.time_s >= 0.002 * run.wall_s), key=lambda one: -one.time_s)


def awaited_work(run: Run) -> Hotspot | None:
    """Gives the costliest function of the threads or processes that the run mostly waits for, outside its model.

    Its time is its part of that wait. Nothing records who is waited for, so it gives None unless only one kind of
    worker was busy for long enough, and that function explains more than the run's own code does.
    """
    wait_s, outside_s = _time_waiting(run)
    busy_s = {name: time_s for name, time_s in time_by_worker(run).items() if "rank " not in name}
    candidates = [name for name in busy_s if busy_s[name] >= wait_s / 2]
    if len(candidates) != 1 or not (found := hotspots(run, "total_s", candidates[0])):
        return None
    time_s = found[0].time_s * min(1.0, wait_s / busy_s[candidates[0]])
    if found[0].function.package == "python" or time_s <= max(0.3 * outside_s, outside_s - wait_s):
        return None
    return found[0]._replace(time_s=time_s)


def _time_waiting(run: Run) -> tuple[float, float]:
    """Gives the time outside the model that went in waiting for Python's threads or processes, and all of that time."""
    functions, paths, own = run.records.functions, run.records.call_paths, own_worker(run)
    accounted = set[int | None]()  # the paths in a wait that is counted, or that is for another program
    wait_s = outside_s = 0.0
    for number, path in enumerate(paths):
        if (function := functions[path.function]).worker != own:
            continue
        if path.parent is None:
            outside_s += path.other_s
        is_pythons = function.package == "python"
        if path.parent in accounted or (is_pythons and function.file.endswith("subprocess.py")):
            accounted.add(number)
        elif is_pythons and is_pythons_wait(function.function, function.file):
            accounted.add(number)
            wait_s += path.other_s
    return wait_s, outside_s


def sampled_data_s(run: Run) -> float:
    """Gives the time that the samples put down to waiting for data."""
    roots, own = (path for path in run.records.call_paths if path.parent is None), own_worker(run)
    return sum(path.data_s for path in roots if run.records.functions[path.function].worker == own)


def own_worker(run: Run) -> str | None:
    """Gives the name under which the functions are that a run's times belong to. It is a rank's, in a merged run."""
    name = f"rank {critical_rank(run.records.ranks).rank}" if run.records.ranks else None
    return name if any(row.worker == name for row in run.records.functions) else None


def time_by_worker(run: Run) -> dict[str, float]:
    """Gives the busy time of each kind of thread or child process, the largest first."""
    roots = (
        (run.records.functions[path.function].worker, path) for path in run.records.call_paths if path.parent is None
    )
    return _ranked_sums((worker, path.total_s) for worker, path in roots if worker)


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
