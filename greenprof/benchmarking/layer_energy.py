"""Each layer's energy, measured by repeating it for long enough that a slow counter can see it."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from greenprof.benchmarking.differences import sensors_in
from greenprof.benchmarking.progress_bar import Report
from greenprof.benchmarking.workload import Target
from greenprof.energy.domain_meter import shortest_window_s
from greenprof.errors import describe
from greenprof.profiling.monitor import Monitor
from greenprof.results.schema import Row
from greenprof.system.torch_devices import synchronize
from greenprof.tracing.leaf_calls import LeafCall, LeafRecorder
from greenprof.tracing.module_index import Layer

DEFAULT_BUDGET_S = 60.0
_BURST_S = 0.02  # of queued work, between waits for a GPU


def measure(
    target: Target, find: Callable[[Any], Layer | None], whole: Row, budget_s: float, period_s: float, report: Report
) -> dict[str, Any]:
    """Fills the rows of the layers that `find` knows, the slowest first, and gives the totals."""
    began = time.perf_counter()
    recorder = LeafRecorder(find)
    with contextlib.closing(recorder), target.mode():
        target.renew_inputs()
        target.call()
    calls = sorted(recorder.calls.values(), key=lambda call: -sum(layer.self_s for layer in call.uses))
    shortest_s = shortest_window_s(period_s)
    window_s = max(shortest_s, min(10 * period_s, 0.8 * budget_s / max(1, len(calls)) - period_s), 0.25)
    figures: dict[LeafCall, tuple[float, float, float]] = {}
    problems: Counter[str] = Counter()
    for number, call in enumerate(calls):
        report(number / len(calls), "energy by layer")
        if time.perf_counter() - began + window_s > budget_s:
            problems[f"the budget of {budget_s:g} s ran out; give layer_energy= more seconds"] += 1
            continue
        try:
            figures[call] = _replayed(call, window_s, period_s, whole, target)
        except Exception as error:
            problems[f"{type(call.module).__name__}: {describe(error)}"] += 1
    target.notes += [f"{n} distinct layers have no energy ({problem})." for problem, n in problems.most_common(3)]
    target.notes += recorder.notes
    return _totals(calls, figures, whole["energy_per_call_j"])


def _replayed(
    call: LeafCall, window_s: float, period_s: float, whole: Row, target: Target
) -> tuple[float, float, float]:
    """Joules, their uncertainty, and seconds, for one call."""
    mode = target.mode() if target.module is not None else sys.modules["torch"].no_grad()
    with mode, call.replaying() as replay:
        count, elapsed_s = _repeated(replay, 1, max(period_s, _BURST_S))  # power takes a moment to settle
        monitor = Monitor(energy=True, estimate=False, aligned=True)
        try:
            count, _ = _repeated(replay, max(1, int(_BURST_S * count / elapsed_s)), window_s)
        finally:
            monitor.stop()
    window = monitor.figures()
    if sensors_in(window["energy"]) != sensors_in(whole["energy"]):
        raise RuntimeError("not every sensor gave a reading")
    doubt_j = sum(row["uncertainty_j"] for row in window["energy"] if row["counted"])
    return window["energy_j"] / count, doubt_j / count, window["wall_s"] / count


def _repeated(replay: Callable[[], Any], burst: int, least_s: float) -> tuple[int, float]:
    began, count = time.perf_counter(), 0
    while (elapsed_s := time.perf_counter() - began) < least_s or not count:
        for _ in range(burst):
            replay()
        synchronize()
        count += burst
    return count, elapsed_s


def _totals(calls: list[LeafCall], figures: dict[LeafCall, tuple[float, float, float]], whole_j: float) -> Row:
    unfinished = {layer for call in calls if call not in figures for layer in call.uses}
    sums: dict[Layer, list[float]] = {}
    for call, values in figures.items():
        for layer in call.uses.keys() - unfinished:
            before = sums.get(layer, [0.0] * 3)
            sums[layer] = [total + value * call.uses[layer] for total, value in zip(before, values, strict=True)]
    for layer, (energy_j, doubt_j, time_s) in sums.items():
        if layer.row is not None:
            layer.row |= {"energy_per_call_j": energy_j, "uncertainty_j": doubt_j, "power_w": energy_j / time_s}
    layers_j = sum(energy_j for energy_j, _, _ in sums.values())
    return {"layers_energy_j": layers_j, "unexplained_energy_j": whole_j - layers_j} if sums else {}
