"""Works out where the time of a run or a call went."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from greenprof.results.records.layers import CallPath, FunctionRow
from greenprof.results.run import Run

_FEWEST_SAMPLES = 10  # with fewer, the headline names no function


class Hotspot(NamedTuple):
    function: FunctionRow
    time_s: float


def spots_outside_models(run: Run) -> list[Hotspot]:
    """The time that is in no phase, with each part under the function that says most about it. The largest is first."""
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
    spots = [Hotspot(functions[number], time_s) for number, time_s in times_s.items() if number not in roots]
    return sorted((spot for spot in spots if spot.time_s >= 0.002 * run.wall_s), key=lambda spot: -spot.time_s)


def _past_thin_callers(
    number: int, paths: Sequence[CallPath], functions: Sequence[FunctionRow], children: dict[int | None, list[int]]
) -> int:
    """Inside a library's own loop, `_save_checkpoint` says more than the `_maybe_log_save_evaluate` that calls it."""
    parent = paths[number].parent
    package = functions[paths[number].function].package
    if parent is None or functions[paths[parent].function].package != package:
        return number
    callee = max(children[number], key=lambda child: paths[child].other_s, default=None)
    if callee is None or paths[callee].other_s < 0.8 * paths[number].other_s:
        return number
    return callee if functions[paths[callee].function].package == package else number
