"""Each layer's energy, measured by repeating it for long enough that a slow counter can see it."""

import contextlib
import dataclasses
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from greenprof._util.clocks import Clock
from greenprof.benchmarking.layer_energy_leaf_calls import LeafCall, LeafRecorder
from greenprof.benchmarking.progress_bar import Report
from greenprof.benchmarking.workload import Workload
from greenprof.energy.update_periods import UpdatePeriods
from greenprof.errors import describe
from greenprof.profiling.window import EnergyOptions, open_window
from greenprof.results.records.energy import EnergyUse
from greenprof.results.records.layers import LayerRow
from greenprof.results.records.notes import warning
from greenprof.runtimes.protocol import RuntimeLayers
from greenprof.torch_utils.devices import synchronize

DEFAULT_BUDGET_S = 60.0
_BURST_S = 0.02  # of queued work, between waits for a GPU
_MISSING = "layer_energy_missing"


class _Cost(NamedTuple):
    """Of one call."""

    energy_j: float
    uncertainty_j: float
    time_s: float


def measure(
    workload: Workload, table: RuntimeLayers, whole: EnergyUse, periods: UpdatePeriods, budget_s: float, report: Report
) -> tuple[Sequence[LayerRow], float | None]:
    """The table's rows with their energies, and the sum of those. The slowest layers are measured first."""
    notes, now = workload.runtime.notes, workload.clock.now
    if table.trace is None or not whole.energy_j or periods.slowest_s is None:
        cause = "no sensor gave a reading" if table.trace else "only torch modules can be repeated on their own"
        notes.append(warning(_MISSING, f"Energy by layer was not measured, because {cause}."))
        return table.rows, None
    give_up_at = now() + budget_s
    recorder = LeafRecorder(table.trace.row_of)
    with contextlib.closing(recorder), workload.calling():
        workload.renew_inputs()
        workload.call()
    calls = sorted(recorder.calls.values(), key=lambda call: -sum(table.rows[row].self_s for row in call.uses))
    affordable_s = 0.8 * budget_s / max(1, len(calls)) - periods.slowest_s
    window_s = max(periods.shortest_window_s, min(periods.ample_window_s, affordable_s), 0.25)
    costs: dict[LeafCall, _Cost] = {}
    problems: Counter[str] = Counter()
    for number, call in enumerate(calls):
        report(number / len(calls), "energy by layer")
        if now() + window_s > give_up_at:
            problems[f"the budget of {budget_s:g} s ran out; set layer_energy to a larger number of seconds"] += 1
            continue
        try:
            costs[call] = _replayed(call, workload, window_s, periods, whole)
        except Exception as error:  # the user's layer may not bear being called on its own
            problems[f"{type(call.module).__name__}: {describe(error)}"] += 1
    for problem, count in problems.most_common(3):
        notes.append(warning(_MISSING, f"The energy of {count} distinct layers is unknown ({problem})."))
    notes += recorder.notes
    return _with_energies(table.rows, calls, costs)


def _replayed(call: LeafCall, workload: Workload, window_s: float, periods: UpdatePeriods, whole: EnergyUse) -> _Cost:
    clock = workload.clock
    steady = periods.for_next_window(clock)
    with sys.modules["torch"].no_grad(), workload.calling(), call.replaying() as replay:
        settling_s = max(periods.slowest_s or 0.0, _BURST_S)  # power takes a moment to follow the work
        count, elapsed_s = _repeated(replay, 1, settling_s, clock)
        with open_window(clock, EnergyOptions(estimate=False, steady=steady)) as window:
            count, _ = _repeated(replay, max(1, int(_BURST_S * count / elapsed_s)), window_s, clock)
    usage = window.usage()
    if usage.energy.energy_j is None or not _covers_as_much(usage.energy, whole):
        raise RuntimeError("not every sensor gave a reading")
    uncertainty_j = sum(row.uncertainty_j or 0.0 for row in usage.energy.domains if row.counted)
    return _Cost(usage.energy.energy_j / count, uncertainty_j / count, usage.wall_s / count)


def _covers_as_much(layer: EnergyUse, whole: EnergyUse) -> bool:
    """Says whether a layer has a complete figure from each of the sensors that are in the whole model's total."""
    complete = {(row.sensor, row.domain) for row in layer.domains if row.counted and row.status == "measured"}
    return complete == {(row.sensor, row.domain) for row in whole.domains if row.counted}


def _repeated(replay: Callable[[], object], burst: int, least_s: float, clock: Clock) -> tuple[int, float]:
    began, count = clock.now(), 0
    while (elapsed_s := clock.now() - began) < least_s or not count:
        for _ in range(burst):
            replay()
        synchronize()
        count += burst
    return count, elapsed_s


def _with_energies(
    rows: Sequence[LayerRow], calls: Sequence[LeafCall], costs: Mapping[LeafCall, _Cost]
) -> tuple[Sequence[LayerRow], float | None]:
    """A layer gets a figure only if every one of its distinct calls was measured."""
    calls_by_row: dict[int, list[LeafCall]] = defaultdict(list)
    for call in calls:
        for number in call.uses:
            calls_by_row[number].append(call)
    filled, energies_j = list(rows), []
    for number, own in calls_by_row.items():
        if all(call in costs for call in own):
            energy_j = sum(costs[call].energy_j * call.uses[number] for call in own)
            filled[number] = dataclasses.replace(
                rows[number],
                energy_per_call_j=energy_j,
                uncertainty_j=sum(costs[call].uncertainty_j * call.uses[number] for call in own),
                power_w=energy_j / sum(costs[call].time_s * call.uses[number] for call in own),
            )
            energies_j.append(energy_j)
    return filled, sum(energies_j) if energies_j else None
