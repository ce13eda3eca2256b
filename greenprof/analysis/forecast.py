"""Predicts what a job of more steps would cost, from the steps that were seen."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from greenprof.analysis.statistics import mean_margin
from greenprof.analysis.steps import count_of, drift, in_parts, main_steps, mean_during, mean_s
from greenprof.results.metered import estimate_of
from greenprof.results.records.energy import energy_caveat
from greenprof.results.records.steps import Forecast, ForecastRow, StepRow
from greenprof.results.run import Run
from greenprof.results.units import quantity

FEWEST_STEPS = 5
LATER_TOKENS = "It holds for sequences as long as these. In longer ones, each token takes more time."
_GROUPS = 5  # of neighbouring steps, whose means give the error
_WANDER = 0.05  # a machine's speed wanders by about this much over minutes, which a short run cannot show


class _Estimate(NamedTuple):
    """Holds a predicted value, and its interval if that is known."""

    value: float
    low: float | None
    high: float | None


def forecast_of(run: Run, steps: int) -> Forecast:
    """Adds the steps that a run lacks to the run as it was, so that whatever happened once is counted once."""
    main = main_steps(run.records.steps)
    usual = [row for row in main if row.steady] or main[-1:]
    added_s, doubts = _added_time(run, main, usual, steps - count_of(main)), _doubts(main, usual)
    method = (
        f"The run's own {count_of(main):,} {main[0].kind} steps and one-off costs, and each further step at the "
        f"{quantity(mean_s(usual), 's')} of a steady one."
    )
    method += f" {LATER_TOKENS}" if main[0].kind == "decode" else ""
    wall = _row("wall_s", _scaled(run.wall_s, 1.0, added_s), " ".join([*doubts, method]))
    return Forecast([wall, *_energy_rows(run, usual, added_s, doubts)], doubts)


def _added_time(run: Run, main: list[StepRow], usual: list[StepRow], further: int) -> _Estimate:
    step_s = mean_s(usual) or 0.0
    recurring_s, doubtful_s = _interruptions_s(run, main, step_s)
    overlap = _overlap(main, usual)
    each_s = (step_s + recurring_s / count_of(main)) / overlap
    means_s = [mean_s(group) or 0.0 for group in in_parts(usual, _GROUPS)]
    if len(means_s) < 2:
        return _Estimate(further * each_s, None, None)
    # Neighbouring steps are alike, so the error comes from the means of groups. The further steps scatter too.
    error_s = mean_margin(means_s)
    unsure = further if further >= 0 else min(-further, count_of(main) + further)  # a shorter job has only its own
    error_s *= math.sqrt(1 + count_of(usual) / max(1, unsure)) / overlap
    margin_s = math.hypot(error_s, _WANDER * each_s, recurring_s / count_of(main) / 2)
    less_s, more_s = min(margin_s, each_s), margin_s + doubtful_s / count_of(main) * (further > 0)
    return _Estimate(further * each_s, further * each_s - unsure * less_s, further * each_s + unsure * more_s)


def _overlap(main: list[StepRow], usual: list[StepRow]) -> float:
    """Gives how many steps ran at once, in threads."""
    if len(main) == count_of(main):
        rows, span_s = main, max(row.start_s + row.wall_s for row in main) - main[0].start_s
    else:  # a row of many steps does not tell when the last of them ended
        rows, span_s = usual[:-1], usual[-1].start_s - usual[0].start_s
    return max(1.0, sum(row.wall_s for row in rows) / (span_s or math.inf))


def _outlier_after_the_last_step_s(run: Run, main: list[StepRow], step_s: float) -> float:
    """Gives the time of a checkpoint that was due after the last step. Others count in the step that follows."""
    numbers = itertools.accumulate((row.count for row in main), initial=0)
    excesses_s = {n: row.max_s - step_s for n, row in zip(numbers, main, strict=False) if row.reason == "outlier"}
    worst_s = max(excesses_s.values(), default=0.0)
    if worst_s <= 0:
        return 0.0
    *_, before, last = [0, *(number for number, excess_s in excesses_s.items() if excess_s > worst_s / 3)]
    tail_s = run.wall_s - max(row.start_s + row.wall_s for row in run.records.steps)
    is_due = count_of(main) - last == last - before
    return min(tail_s, excesses_s[last]) if is_due and tail_s > excesses_s[last] / 3 else 0.0


def _interruptions_s(run: Run, main: list[StepRow], step_s: float) -> tuple[float, float]:
    """Gives the time of outliers and of other work between the steps: what came again and again, and what came once."""
    outliers = [row for row in main if row.reason == "outlier"]
    unseen_s = _outlier_after_the_last_step_s(run, main, step_s)
    excesses_s = sorted([row.wall_s - row.count * step_s for row in outliers] + [unseen_s] * bool(unseen_s))
    count = count_of(outliers) + bool(unseen_s)
    # The worst outlier is of a recurring sort only if another comes near it.
    is_unique = count == len(excesses_s) > 0 and excesses_s[-1] > 3 * max([0.0, *excesses_s[:-1]])
    once_s = excesses_s.pop() if is_unique else 0.0
    again_s = sum(excesses_s) if count - is_unique > 1 else 0.0

    steps = run.records.steps
    starts_s, others = [row.start_s for row in main], [row for row in steps if row.kind != main[0].kind]
    places = {bisect.bisect(starts_s, row.start_s) for row in others}
    if not places - {0, len(main)}:
        return again_s, once_s
    first_s = min(row.start_s for row in (main if main[0].kind != "decode" else steps))
    end_s = max(max(row.start_s + row.wall_s for row in steps), first_s + sum(row.wall_s for row in steps))
    between_s = max(0.0, end_s - first_s - sum(row.wall_s for row in main))
    if len(main) in places:  # what follows an evaluation, such as a checkpoint, may also follow the last
        pairs = itertools.pairwise(row for row in steps if row.start_s >= first_s)
        gaps_s = (later.start_s - row.start_s - row.wall_s for row, later in pairs if row.kind != main[0].kind)
        between_s += max(0.0, min(run.wall_s - end_s, max(gaps_s, default=0.0)))
    is_recurring = len(places - {0}) > 1 or main[0].kind == "decode"
    return (again_s + between_s, once_s) if is_recurring else (again_s, once_s + between_s)


def _doubts(main: list[StepRow], usual: list[StepRow]) -> list[str]:
    if (steady := count_of([row for row in usual if row.steady])) < FEWEST_STEPS:
        return [
            f"There are too few steps for a sound forecast: {steady} of {count_of(main)} were steady. Profile about 20."
        ]
    if times_s := drift(usual):
        early, late = (quantity(time_s, "s") for time_s in times_s)
        return [f"The steps have not settled: they went from {early} to {late}. Profile more of them."]
    return []


def _power_during(run: Run, steps: Sequence[StepRow]) -> tuple[float | None, float | None]:
    """Gives the measured and the estimated power in these steps, or the run's mean if the timeline cannot tell."""
    timeline, measured_w, estimated_w = run.records.timeline, None, None
    if run.energy_j is not None and run.wall_s:
        powers_w = [mean_during(timeline, f"{row.domain}:power_w", steps) for row in run.records.energy if row.counted]
        is_known = powers_w and None not in powers_w and not run.records.ranks
        measured_w = sum(filter(None, powers_w)) if is_known else run.energy_j / run.wall_s
    if (estimate := estimate_of(run)) and run.wall_s:
        percent = None if run.records.ranks else mean_during(timeline, "cpu_percent", steps)
        cores = run.cpu_s / run.wall_s if percent is None else percent / 100
        busy_core_w = estimate.busy_j(run.wall_s).value / run.cpu_s if run.cpu_s else 0.0
        estimated_w = estimate.idle_w.value + busy_core_w * cores
    return measured_w, estimated_w


def energy_per_token_j(run: Run) -> tuple[float | None, float | None]:
    """Gives the energy of a token from the measured power while generating, and from the estimated power."""
    generation = run.records.generation
    if generation is None or not generation.tokens or not run.records.steps:
        return None, None
    generated = [row for row in run.records.steps if row.kind in ("prefill", "decode")]
    measured_w, estimated_w = _power_during(run, generated or run.records.steps)
    token_s = generation.wall_s / generation.tokens
    return measured_w and measured_w * token_s, estimated_w and estimated_w * token_s


def _energy_rows(run: Run, usual: list[StepRow], added_s: _Estimate, doubts: list[str]) -> list[ForecastRow]:
    measured_w, estimated_w = _power_during(run, usual)
    measured = estimated = None
    if run.energy_j is not None and measured_w is not None:
        measured = _scaled(run.energy_j, measured_w, added_s)
    if run.energy_estimate_j and estimated_w is not None:
        value, low, high = _scaled(run.energy_estimate_j, estimated_w, added_s)
        less = (run.energy_estimate_low_j or run.energy_estimate_j) / run.energy_estimate_j
        more = (run.energy_estimate_high_j or run.energy_estimate_j) / run.energy_estimate_j
        estimated = _Estimate(value, low and low * less, high and high * more)

    partial = " Some devices were not measured, so it is a lower bound." * (run.energy_status == "partial")
    of_measured = " ".join([*doubts, f"From the power that was measured in the steady steps.{partial}"])
    of_estimate = " ".join([*doubts, "From the CPU energy estimate, and no measurement."])
    unmeasured = energy_caveat(run.energy_status, run.records.energy) or "Energy was not measured."
    rows = [
        _row("energy_j", measured, of_measured if measured else unmeasured),
        _row("energy_estimate_j", estimated, of_estimate if estimated else "This run has no CPU energy estimate."),
    ]
    grid, energy = run.records.grid, measured or estimated
    if grid is None or energy is None:
        return [*rows, *(_row(tag, None, unmeasured) for tag in ("carbon_g", "cost"))]
    note = (of_measured + " The estimated CPU energy is left out." * bool(estimated)) if measured else of_estimate
    carbon = _Estimate(grid.carbon_g(energy.value), *(end and grid.carbon_g(end) for end in energy[1:]))
    rows.append(_row("carbon_g", carbon, f"{note} {grid.describe()}"))
    if (cost := grid.cost(energy.value)) is None:
        return [*rows, _row("cost", None, "No price is set. Call `gp.configure(price=0.3)` before you profile.")]
    return [*rows, _row("cost", _Estimate(cost, *(end and grid.cost(end) for end in energy[1:])), note)]


def _scaled(so_far: float, rate: float, added_s: _Estimate) -> _Estimate:
    low, high = (None if time_s is None else max(0.0, so_far + rate * time_s) for time_s in added_s[1:])
    return _Estimate(max(0.0, so_far + rate * added_s.value), low, high)


def _row(metric: str, amounts: _Estimate | None, note: str) -> ForecastRow:
    if amounts is None:
        return ForecastRow(metric=metric, source="unknown", note=note)
    return ForecastRow(
        metric=metric, value=amounts.value, low=amounts.low, high=amounts.high, source="estimated", note=note
    )
