"""Turns sampled trees into a row per function, and into the boxes of a flame graph with library frames folded."""

import itertools
import linecache
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from greenprof._util.origins import is_in_a_cell, is_ours, is_plumbing, is_waiting, package_of
from greenprof.results.records.layers import CallPath, FunctionRow, FunctionTables, LineRow, joined_tables
from greenprof.results.records.memory import PhaseName
from greenprof.tracing.stacks.sampler import LINE, Function, StackNode, StackSampler

_MOST_FUNCTIONS = 500
_MOST_BOXES = 150
_MOST_CALLED_LINES = 200
_LEAST_SHARE = 0.01  # of the run's time, for a thread or a worker to be listed
_PASSES_ON = 0.97  # a library frame that gives this share of its time to one callee adds nothing to the picture
_Z_95 = 1.96
_AFTER_A_LONG_CALL = 0.04  # of a call that kept the GIL: freeing its result keeps it too, and counts for the next
_EVENT_LOOP = tuple(os.path.join("asyncio", f"{name}.py") for name in ("base_events", "events", "runners"))
_IN_DDP = ("._distributed_broadcast_coalesced", "DistributedDataParallel._pre_forward")
_DATA_LOADER = os.path.join("torch", "utils", "data", "")


class StackTime(NamedTuple):
    """One stack, from the outermost function that says something, with its own time in each phase."""

    path: Sequence[Function]
    phases_s: Mapping[PhaseName, float]
    steady_s: float = 0.0

    @property
    def time_s(self) -> float:
        return sum(self.phases_s.values())


class WorkerStacks(NamedTuple):
    """The stacks of some threads or child processes, and the usual time between their samples."""

    name: str
    stacks: list[StackTime]
    interval_s: float


def function_tables(
    sampler: StackSampler, is_steady: Callable[[float], bool], children: Sequence[WorkerStacks] = ()
) -> FunctionTables:
    """Makes the table of functions and the flame graph's boxes. `is_steady` says if a moment is in a steady step."""
    paths = _own_paths(sampler)
    steady_s: dict[StackNode, float] = defaultdict(float)
    for past in sampler.history:
        steady_s[past.sample.node] += past.elapsed_s * is_steady(past.at)
    own = [StackTime(path, dict(node.phases_s), steady_s[node]) for node, path in paths.items()]
    tables = [_tables(None, own, _own_errors(sampler, paths))]
    for name, stacks, interval_s in joined_by_name([*thread_stacks(sampler), *children]):
        if sum(stack.time_s for stack in stacks) >= _LEAST_SHARE * sum(stack.time_s for stack in own):
            tables.append(_tables(name, stacks, _independent_errors(interval_s)))
    return joined_tables(tables)


def joined_by_name(workers: Iterable[WorkerStacks]) -> list[WorkerStacks]:
    """Adds up the stacks of the threads or processes that have the same name."""
    sums: dict[str, dict[tuple[Function, ...], Counter[PhaseName]]] = defaultdict(lambda: defaultdict(Counter))
    intervals_s: dict[str, float] = {}
    for name, stacks, interval_s in workers:
        intervals_s[name] = max(interval_s, intervals_s.get(name, 0.0))
        for path, phases_s, _ in stacks:
            sums[name][tuple(path)].update(phases_s)
    return [
        WorkerStacks(name, [StackTime(*stack) for stack in stacks.items()], intervals_s[name])
        for name, stacks in sums.items()
    ]


def waits_in_collectives(sampler: StackSampler, since: float) -> dict[str, float]:
    """Gives the sampled time in `torch.distributed`'s collectives after a moment, by phase."""
    is_collective = {
        node: any(one.file.endswith("distributed_c10d.py") or one.name.endswith(_IN_DDP) for one in path)
        for node, path in _paths_under(sampler.root).items()
    }
    waits_s: dict[str, float] = defaultdict(float)
    for past in sampler.history[:]:
        if past.at > since and past.sample.phase != "backward" and is_collective.get(past.sample.node):
            waits_s[past.sample.phase] += past.elapsed_s
    return dict(waits_s)


def thread_stacks(sampler: StackSampler) -> list[WorkerStacks]:
    """Gives the stacks of the other threads, by their name."""
    roots = list(sampler.thread_roots.items())
    return [_as_worker(name, _paths_under(root), sampler) for name, root in roots]


def stacks_as_a_worker(sampler: StackSampler, name: str) -> WorkerStacks:
    """Gives the stacks of a child process's own thread, without its waits for work."""
    return _as_worker(name, _own_paths(sampler), sampler)


def _as_worker(name: str, paths: Mapping[StackNode, list[Function]], sampler: StackSampler) -> WorkerStacks:
    busy = {node: path for node, path in paths.items() if path and not is_waiting(*node.function[:2])}
    stacks = [StackTime(_without_start_up(path), dict(node.phases_s)) for node, path in busy.items()]
    return WorkerStacks(name, stacks, _mean_interval_s(sampler))


def _mean_interval_s(sampler: StackSampler) -> float:
    history = sampler.history[:]
    return sum(past.elapsed_s for past in history) / (len(history) or 1)


def called_lines(sampler: StackSampler, block_file: str, wall_s: float) -> list[LineRow]:
    """Gives the sampled lines of the functions that the notebook, or the block's own file, defines."""
    times_s: dict[tuple[str, int], tuple[str, float]] = {}
    for (function, line), time_s in list(sampler.lines_s.items()):
        if time_s and (function.file == block_file or is_in_a_cell(function.file)):
            # A comprehension is a function of its own on its author's line, which holds its time already.
            times_s[function.file, line] = max(
                times_s.get((function.file, line), ("", 0.0)), (function.name, time_s), key=lambda pair: pair[1]
            )
    costliest = sorted(times_s, key=lambda place: -times_s[place][1])[:_MOST_CALLED_LINES]
    return [
        LineRow(
            line=line,
            source=linecache.getline(file, line).rstrip()[:500],
            wall_s=times_s[file, line][1],
            share=min(1.0, times_s[file, line][1] / wall_s),
            rss_growth_bytes=None,
            function=times_s[file, line][0].rpartition(".<locals>.")[2],
        )
        for file, line in sorted(costliest)
    ]


# Gives the 95% sampling error of a function's time, from that time and the whole.
Errors = Callable[[Function, float, float], float]


def _tables(worker: str | None, stacks: list[StackTime], error_s: Errors) -> FunctionTables:
    whole_s = sum(stack.time_s for stack in stacks)
    if not whole_s:
        return FunctionTables([], [])
    self_s: dict[Function, float] = defaultdict(float)
    total_s: dict[Function, float] = defaultdict(float)
    for stack in stacks:
        functions = [function for function in stack.path if function.name != LINE]
        self_s[functions[-1]] += stack.time_s
        for function in dict.fromkeys(functions):
            total_s[function] += stack.time_s
    boxes = _boxes(_folded_tree(stacks))
    # The user's own functions come before a library's where not all can be kept.
    ranked = sorted(total_s, key=lambda one: -total_s[one] * (1 if package_of(one.file) else 100))
    boxed = (call.function for _, call in boxes if call.function.name != LINE)
    kept = sorted({*ranked[:_MOST_FUNCTIONS], *boxed}, key=lambda one: (-total_s[one], one))
    rows = [
        FunctionRow(
            function=function.name,
            file=function.file,
            line=function.line,
            package=package_of(function.file),
            self_s=round(self_s[function], 6),
            total_s=round(total_s[function], 6),
            error_s=round(min(whole_s, error_s(function, total_s[function], whole_s)), 6),
            worker=worker,
        )
        for function in kept
    ]
    numbers = {function: number for number, function in enumerate(kept)}
    paths: list[CallPath] = []
    for parent, call in boxes:
        is_line = call.function.name == LINE
        times_s = {name: round(getattr(call, name), 6) for name in ("total_s", "other_s", "data_s", "steady_s")}
        number = paths[parent].function if is_line and parent is not None else numbers[call.function]
        line = call.function.line if is_line else None
        paths.append(CallPath(parent=parent, function=number, line=line, folded=call.folded, **times_s))
    return FunctionTables(rows, paths)


def _independent_errors(interval_s: float) -> Errors:
    """Gives the errors of samples that are independent and evenly spaced, by Agresti and Coull's interval."""

    def error_s(_: Function, time_s: float, whole_s: float) -> float:
        share = (time_s + 2 * interval_s) / (whole_s + 4 * interval_s)
        return _Z_95 * math.sqrt(share * (1 - share) * whole_s * interval_s)

    return error_s


def _own_errors(sampler: StackSampler, paths: Mapping[StackNode, list[Function]]) -> Errors:
    """Gives the errors of the profile's own thread.

    A function's time is unsure only where it came or went between two samples, so a long call is known better than
    independent samples would tell. A sample that had to wait for a core is biased towards code that gives one up.
    """
    history = sampler.history[:]
    intervals_s = [
        min(past.elapsed_s, past.planned_s + past.delay_s) if past.planned_s else past.elapsed_s for past in history
    ]
    usual_s = sum(interval_s**2 for interval_s in intervals_s) / (sum(intervals_s) or 1)
    # Without short time slices, a late sample can miss a function altogether, so each wait for a core counts for more.
    # The factors were chosen with benchmarks/answers.py.
    bias_per_wait = 0.5 if sampler.has_short_slices else 2.0
    squares: dict[Function, float] = defaultdict(float)
    late_s: dict[Function, float] = defaultdict(float)
    for (before, past), interval_s in zip(itertools.pairwise(history), intervals_s[1:], strict=True):
        if before.sample.node is not past.sample.node:
            for function in set(paths.get(before.sample.node, ())) ^ set(paths.get(past.sample.node, ())):
                squares[function] += interval_s**2
                late_s[function] += bias_per_wait * past.delay_s
                late_s[function] += _AFTER_A_LONG_CALL * max(0.0, past.elapsed_s - interval_s)
    independent_s = _independent_errors(usual_s)

    def error_s(function: Function, time_s: float, whole_s: float) -> float:
        at_changes_s = _Z_95 * math.sqrt(squares[function] / 2 + usual_s**2)
        return min(independent_s(function, time_s, whole_s), at_changes_s) + late_s[function]

    return error_s


def _own_paths(sampler: StackSampler) -> dict[StackNode, list[Function]]:
    """Gives each sampled stack of the profile's own thread, from the profiled block inward."""
    entry = [function for function in sampler.entry if not _counts_as_its_caller(function, [])]
    return {node: _trimmed_to_block(path, entry) for node, path in _paths_under(sampler.root).items()}


def _paths_under(root: StackNode) -> dict[StackNode, list[Function]]:
    """Gives the path to each node that has time of its own."""
    paths = {}
    queue: list[tuple[list[Function], StackNode]] = [([], root)]
    while queue:
        path, node = queue.pop()
        if node.phases_s and path:
            paths[node] = path
        children = list(node.children.items())
        queue += [(path if _counts_as_its_caller(one, path) else [*path, one], child) for one, child in children]
    return paths


def _counts_as_its_caller(function: Function, path: list[Function]) -> bool:
    """Says whether a frame is one of our wrappers, an event loop or a comprehension, whose time is its caller's."""
    is_comprehension = function.name.endswith(("<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>"))
    if is_comprehension and path and path[-1].file == function.file:
        return True
    return is_ours(function.file) or function.file.endswith(_EVENT_LOOP)


def _trimmed_to_block(path: list[Function], entry: list[Function]) -> list[Function]:
    """Cuts a stack so that it starts at the first of the user's frames, from the one that opened the profile on."""
    shared = next((depth for depth, pair in enumerate(zip(path, entry, strict=False)) if pair[0] != pair[1]), None)
    start = max(0, (min(len(path), len(entry)) if shared is None else shared) - 1)
    first_own = next((depth for depth in range(start, len(path)) if package_of(path[depth].file) is None), start)
    return path[first_own:]


def _without_start_up(path: list[Function]) -> list[Function]:
    """Cuts from a worker's stack the frames that only start it and hand it its tasks."""
    is_machinery = (package_of(one.file) == "python" or _DATA_LOADER in one.file for one in path)
    return path[next((depth for depth, is_so in enumerate(is_machinery) if not is_so), len(path) - 1) :]


@dataclass(eq=False)
class _FlameNode:
    """A box of the flame graph: a function, as called by one chain of others."""

    function: Function
    total_s: float = 0.0
    other_s: float = 0.0
    data_s: float = 0.0
    steady_s: float = 0.0
    folded: int = 0  # how many frames were left out above it
    children: dict[Function, "_FlameNode"] = field(default_factory=dict)


def _folded_tree(stacks: list[StackTime]) -> _FlameNode:
    """Merges the stacks into a tree, without plumbing and without library frames that only pass a call on."""
    root = _FlameNode(Function("", "", 0))
    for path, phases_s, steady_s in stacks:
        call, skipped = root, 0
        for function in path:
            if is_plumbing(function.name, function.file) and call is not root:
                skipped += 1
                continue
            call = call.children.setdefault(function, _FlameNode(function, folded=skipped))
            call.total_s += sum(phases_s.values())
            call.other_s += phases_s.get("other", 0.0)
            call.data_s += phases_s.get("data", 0.0)
            call.steady_s += steady_s
            skipped = 0
    queue = [root]
    for call in queue:
        call.children = {one: _past_library_frames(child, call) for one, child in call.children.items()}
        queue += call.children.values()
    return root


def _past_library_frames(call: _FlameNode, caller: _FlameNode) -> _FlameNode:
    """Skips down a chain of one library's frames. The one where the library is entered stays: its user wrote that."""
    package, folded = package_of(call.function.file), call.folded
    while package is not None and package == package_of(caller.function.file) and call.children:
        callee = max(call.children.values(), key=lambda child: child.total_s)
        if callee.total_s < _PASSES_ON * call.total_s or package_of(callee.function.file) != package:
            break
        if call.other_s == call.total_s and caller.other_s < caller.total_s:  # it names a piece of "everything else"
            break
        if call.function.name.endswith(".forward") and not caller.function.name.endswith((".forward", ".__call__")):
            break  # it names the model
        call, folded = callee, folded + 1 + callee.folded
    call.folded = folded
    return call


def _boxes(root: _FlameNode) -> list[tuple[int | None, _FlameNode]]:
    """Picks the largest calls, each with its parent's number. The user's, and those outside models, weigh more."""
    calls = list(root.children.values())
    for call in calls:
        calls += call.children.values()
    weights: dict[_FlameNode, float] = {}
    for call in reversed(calls):  # a parent weighs at least as much as its children, so it is kept if they are
        own = call.total_s * (1 if package_of(call.function.file) else 10) + 4 * call.other_s
        weights[call] = max([own, *(weights[child] for child in call.children.values())])
    kept = set(sorted(calls, key=lambda call: -weights[call])[:_MOST_BOXES])
    boxes: list[tuple[int | None, _FlameNode]] = [(None, call) for call in _largest_first(root) if call in kept]
    for number, (_, call) in enumerate(boxes):
        boxes += [(number, child) for child in _largest_first(call) if child in kept]
    return boxes


def _largest_first(call: _FlameNode) -> list[_FlameNode]:
    return sorted(call.children.values(), key=lambda child: -child.total_s)
