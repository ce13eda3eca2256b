"""Chooses what compared results are timed per, and gives each one's time on that basis, with where it went."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from greenprof.analysis import breakdown, steps
from greenprof.analysis.blocks import blocks_of
from greenprof.analysis.forecast import power_during
from greenprof.analysis.recurring import ending_of, recurring_work
from greenprof.analysis.time_split import hotspots, slowest_rank_layers
from greenprof.results.benchmark import Benchmark
from greenprof.results.comparison import Basis, Change, ChangeKind, Comparable
from greenprof.results.metered import measured_energy_j
from greenprof.results.records.steps import StepRow
from greenprof.results.run import Run

# The steady steps of one program, run twice on a shared machine, differ by up to about this share.
DRIFT_BETWEEN_RUNS = 0.09

_FEWEST_FOR_A_LOOP = 4  # calls of a model without training. Fewer are only a part of some other work.


class UnitCost(NamedTuple):
    """Holds what one item, sample, step, call or run costs."""

    parts_s: dict[str, float]
    error: float | None = None  # of the time, as a share at 95%. Only steady steps give one.
    energy_j: float | None = None
    steady_units: float | None = None  # how many units the steady steps held, where the time comes from those

    @property
    def time_s(self) -> float:
        return sum(self.parts_s.values())


def basis_of(results: Sequence[Comparable]) -> Basis | None:
    """Picks the unit of work that these results have in common. Analyses have no times, and so no basis."""
    runs = [result for result in results if isinstance(result, Run)]
    if benchmarks := [result for result in results if isinstance(result, Benchmark)]:
        return "item" if not runs and len({one.items for one in benchmarks}) > 1 else "call"
    if not runs:
        return None
    runs = _finished(runs)
    if all(run.items for run in runs):
        return "item"
    if not _have_like_loops(runs):
        return "run"
    batches = [_full_batch(run) for run in runs]
    return "sample" if all(batches) and len(set(batches)) > 1 else "step"


def unit_costs(results: Sequence[Comparable], basis: Basis | None) -> list[UnitCost | None]:
    """Gives each result's cost on the basis. It is None for an analysis, and for a run that did not finish."""
    runs = _finished([one for one in results if isinstance(one, Run)])
    by_steps = _have_like_loops(runs)
    costs: list[UnitCost | None] = []
    for result in results:
        if isinstance(result, Benchmark):
            costs.append(_of_call(result, result.items if basis == "item" else 1))
        elif isinstance(result, Run) and result.status == "ok":
            costs.append(_of_steps(result, basis, runs) if by_steps else _of_whole(result, basis))
        else:
            costs.append(None)
    return costs


def speedup_interval(baseline: UnitCost, cost: UnitCost) -> tuple[float, float] | None:
    """Gives the 95% interval of the speed-up between two runs, with an allowance for the machine's drift."""
    if baseline.error is None or cost.error is None:
        return None
    speedup, margin = baseline.time_s / cost.time_s, math.hypot(baseline.error, cost.error, DRIFT_BETWEEN_RUNS)
    return speedup / (1 + margin), speedup * (1 + margin)


def _finished(runs: list[Run]) -> list[Run]:
    return [run for run in runs if run.status == "ok"] or runs


def _have_like_loops(runs: Sequence[Run]) -> bool:
    loops = [steps.steady_steps(run.records.steps) for run in runs]
    if not all(loops):
        return False
    are_loops = all(one[0].kind in ("train", "marked") or steps.count_of(one) >= _FEWEST_FOR_A_LOOP for one in loops)
    return are_loops and len({loop[0].kind for loop in loops} - {"marked"}) <= 1


def _full_batch(run: Run) -> int | None:
    """Gives the samples of a usual step. The last batch of an epoch may have fewer."""
    steady = steps.steady_steps(run.records.steps)
    sizes = Counter(round(samples / row.count) for row in steady if (samples := _samples_in(run, row)))
    return max(sizes, key=lambda size: (sizes[size], size), default=None)


def _samples_in(run: Run, row: StepRow) -> float | None:
    if row.kind == "decode" and run.tokens:  # each step adds a token to every sequence
        generated = [one for one in run.records.steps if one.kind in ("prefill", "decode")]
        return row.count * run.tokens / steps.count_of(generated)
    return row.samples


def _of_call(benchmark: Benchmark, items: float) -> UnitCost:
    """Splits the median call as the traced call was split."""
    layers, time_s = benchmark.records.layers, benchmark.median_s / items
    forward_s, backward_s = sum(row.self_s for row in layers), benchmark.backward_s or 0.0
    traced_s = max(benchmark.traced_call_s or benchmark.median_s, forward_s + backward_s)
    parts_s = {"forward": time_s * forward_s / traced_s, "backward": time_s * backward_s / traced_s} if traced_s else {}
    energy_j = measured_energy_j(benchmark)
    return UnitCost(parts_s | {"other": time_s - sum(parts_s.values())}, energy_j=energy_j and energy_j / items)


def _of_whole(run: Run, basis: Basis | None) -> UnitCost:
    units = run.items if basis == "item" and run.items else 1
    parts_s = {part: time_s / units for part, time_s in breakdown.seconds_by_part(run).items()}
    return UnitCost(parts_s, energy_j=run.energy_j and run.energy_j / units)


def _of_steps(run: Run, basis: Basis | None, runs: Sequence[Run]) -> UnitCost:
    """Gives the cost of the steady steps and of the work that comes with them, such as rollouts and logging.

    Work that one of the `runs` may have been too short to show is left out, as set-up and evaluation are.
    """
    main, steady = steps.main_steps(run.records.steps), steps.steady_steps(run.records.steps)
    parts_s, errors_s = defaultdict(float, breakdown.step_by_part(steady)), []
    longest_period = min(steps.count_of(steps.main_steps(one.records.steps)) for one in runs) / 2
    for work in recurring_work(run):
        if work.kind == "rollout":
            parts_s["rollout"] += work.per_step_s
        elif work.kind == "interruption" and (work.period or math.inf) < longest_period and work.cost_s > 0:
            parts_s[work.part] += work.per_step_s
            errors_s += [] if work.is_regular else [2 * work.per_step_s / math.sqrt(work.seen)]
    if main[0].kind == "decode" and all(steps.count_of(_later_prefills(one)) for one in runs):
        prefills = _later_prefills(run)
        parts_s["prefill"] = (steps.mean_s(prefills) or 0.0) * (steps.count_of(prefills) + 1) / steps.count_of(main)
    if basis == "item" and main[0].kind != "train":  # what follows the loop works on its items too
        parts_s["other"] += ending_of(run, steady) / steps.count_of(main)
    units_per_step = 1.0
    if basis == "item" and run.items:
        units_per_step = run.items / steps.count_of(main)
    elif basis == "sample":
        units_per_step = sum(_samples_in(run, row) or 0 for row in steady) / steps.count_of(steady)
    step_s = sum(parts_s.values())
    error_s = steps.step_error_s(steady) if steps.count_of(steady) >= _FEWEST_FOR_A_LOOP else None
    power_w = power_during(run, steady)[0]
    return UnitCost(
        {part: part_s / units_per_step for part, part_s in parts_s.items()},
        error=None if error_s is None else math.hypot(error_s, *errors_s) / (step_s or math.inf),
        energy_j=power_w and power_w * step_s / units_per_step,
        steady_units=units_per_step * steps.count_of(steady),
    )


def _later_prefills(run: Run) -> list[StepRow]:
    """Gives the prefills but the first, which ran everything for the first time."""
    return [row for row in run.records.steps if row.kind == "prefill"][1:]


def changes(name: str, baseline: tuple[Comparable, UnitCost], candidate: tuple[Comparable, UnitCost]) -> list[Change]:
    """Says where a candidate's time differs from the baseline's. Within each kind, the largest change is first."""
    found = []
    for kind in ("part", "function", "block"):
        (before, source), (after, _) = _times_by(kind, *baseline), _times_by(kind, *candidate)
        rows = [
            Change(
                name=name,
                kind=kind,
                subject=subject,
                baseline_s=before.get(subject, 0.0),
                value_s=after.get(subject, 0.0),
                change_s=after.get(subject, 0.0) - before.get(subject, 0.0),
                source=source,
            )
            for subject in (before | after if before and after else ())  # what one did not measure is not 0
            if before.get(subject) or after.get(subject)
        ]
        found += sorted(rows, key=lambda row: -abs(row.change_s))
    return found


def _times_by(kind: ChangeKind, result: Comparable, cost: UnitCost) -> tuple[dict[str, float], str]:
    """Gives the time of one unit by part, function or block, and where those figures come from."""
    if kind == "part":
        return cost.parts_s, "measured"
    if kind == "function":
        return _by_function(result, cost) if isinstance(result, Run) else {}, "sampled"
    return _by_block(result, cost) if isinstance(result, Run | Benchmark) else {}, "attributed"


def _by_function(run: Run, cost: UnitCost) -> dict[str, float]:
    """Sums by name, since the same function has another file and line in another cell."""
    units = cost.steady_units or run.wall_s / cost.time_s
    times_s: dict[str, float] = defaultdict(float)
    for hotspot in hotspots(run, "steady_s" if cost.steady_units else "total_s"):
        times_s[hotspot.name] += hotspot.time_s / units
    return times_s


def _by_block(result: Run | Benchmark, cost: UnitCost) -> dict[str, float]:
    """Gives the repeated blocks, and the models' other parts, each with its children."""
    layers = slowest_rank_layers(result) if isinstance(result, Run) else result.records.layers
    forward, backward = layer_scales(result, cost)
    times_s: dict[str, float] = defaultdict(float)
    for block in blocks_of(layers):
        times_s[block.block] += forward * block.total_s + backward * (block.backward_s or 0.0)
    for row in layers:
        if row.layer and not (top := row.layer.partition(".")[0]).isdecimal():
            times_s[top] += forward * row.self_s + backward * (row.backward_s or 0.0)
    return times_s


def layer_scales(result: Run | Benchmark, cost: UnitCost) -> tuple[float, float]:
    """Gives the factors that turn a layer's forward and backward time in the whole result into its time per unit."""
    if isinstance(result, Benchmark):  # its layers are from calls of their own, and are per call already
        return (scale := round(cost.time_s / result.median_s, 9) if result.median_s else 1.0), scale
    if not cost.steady_units:
        return (scale := round(cost.time_s / result.wall_s, 9)), scale
    forward_s, backward_s = sum(row.self_s for row in slowest_rank_layers(result)), result.backward_s
    forward = cost.parts_s.get("forward", 0.0) / forward_s if forward_s else 0.0
    return forward, cost.parts_s.get("backward", 0.0) / backward_s if backward_s else 0.0
