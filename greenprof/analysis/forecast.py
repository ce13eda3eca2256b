"""Predicts what a job of more steps would cost, from the steps that were seen."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from greenprof.analysis.recurring import Recurring, ending_of, recurring_work
from greenprof.analysis.steps import count_of, drift, main_steps, mean_during, mean_s, step_error_s, usual_steps
from greenprof.errors import ArgumentError, NotApplicableError
from greenprof.results.metered import estimate_of
from greenprof.results.records.energy import energy_caveat
from greenprof.results.records.steps import Forecast, ForecastRow, StepRow
from greenprof.results.run import Run
from greenprof.results.units import quantity

FEWEST_STEPS = 5
LATER_TOKENS = "It holds for sequences as long as these. In longer ones, each token takes more time."
_WANDER = 0.05  # a machine's speed wanders by about this much over minutes, which a short run cannot show


_NOTABLE = 0.01  # of the job's time
_STEP_NAMES = {
    "train": "training steps",
    "eval": "inference steps",
    "prefill": "prompts",
    "decode": "decoding steps",
    "marked": "steps",
}
_NOTABLE_OVERHEAD = 0.03  # of the time
_WORK_NAMES = {
    "evaluation": "evaluations",
    "rollout": "rollouts",
    "compilation": "recompilations",
    "interruption": "slow interruptions, such as checkpoints,",
}
_BOTH = "so the interval covers both that and its coming again."
_UNSURE = {
    "evaluation": f"An evaluation of {{}} may have been the only one, {_BOTH} To settle it, pass evaluations=.",
    "rollout": f"A rollout of {{}} may have been the only one, {_BOTH} To settle it, profile two rounds.",
    "interruption": f"A step was slow by {{}} only once, {_BOTH}",
    "compilation": "Recompilations of {} were still coming. The interval covers both their going on and their end.",
    "ending": f"The {{}} after the last step may come only once, {_BOTH}",
}

Further = dict[Recurring, list[float]]


class _Estimate(NamedTuple):
    """Holds a predicted value, and its interval if that is known."""

    value: float
    low: float | None
    high: float | None


def forecast_of(
    run: Run, steps: int | None = None, epochs: int | None = None, evaluations: int | None = None
) -> Forecast:
    """Adds the steps and the recurring work that a run lacks to the run as it was, so that set-up is counted once."""
    main = main_steps(run.records.steps)
    steps = _steps_of_job(run, steps, epochs)
    usual = usual_steps(main)
    work = recurring_work(run, by_epochs=epochs is not None)
    if evaluations and not any(one.kind == "evaluation" for one in work):
        raise NotApplicableError(
            "This run made no evaluation, so the time of one is unknown. Profile one with the steps."
        )

    # For each kind of work: how many more the job has on the likely, the rarest and the commonest reading.
    further = {
        one: [one.further(period, count_of(main), steps) for period in (one.period, one.rarest, one.commonest)]
        if evaluations is None or one.kind != "evaluation"
        else [float(evaluations - one.seen)] * 3
        for one in work
    }
    added_s, doubts = _added_time(main, usual, steps, further), _doubts(main, usual)
    assumptions = _assumptions(run, usual, steps, run.wall_s + added_s.value, further)
    if (share := run.records.recurring_overhead_s / run.wall_s) > _NOTABLE_OVERHEAD:
        added_s = _without_overhead(run, added_s, share)
        assumptions.append(f"Profiling took about {share:.0%} of those times, which a job without a profile saves.")
    wall_s = _scaled(run.wall_s, 1.0, added_s)
    wall = _row("wall_s", wall_s, " ".join([*doubts, *assumptions]))
    job = f"{epochs:,} {'epoch' if epochs == 1 else 'epochs'} ({steps:,} steps)" if epochs else f"{steps:,} steps"
    interval = f" ({quantity(wall.low, 's')} to {quantity(wall.high, 's')})" if wall.low is not None else ""
    sentence = f"A job of {job} will take about {quantity(wall.value, 's')}{interval}."
    return Forecast([wall, *_energy_rows(run, usual, added_s, doubts)], doubts, sentence, assumptions)


def _steps_of_job(run: Run, steps: int | None, epochs: int | None) -> int:
    if not run.records.steps:
        raise NotApplicableError(
            "This run has no steps to forecast from. They are found from backward passes, from calls of a model "
            "and from `generate`. In any other loop, call `gp.step()` at the end of each pass."
        )
    if (steps is None) == (epochs is None):
        raise ArgumentError("Give the length of the whole job as either steps= or epochs=.")
    if epochs and not run.records.steps_per_epoch:
        raise NotApplicableError(
            "The length of an epoch is unknown, because the steps took their batches from no DataLoader that has "
            "a length. Give steps= instead."
        )
    return steps or (epochs or 0) * (run.records.steps_per_epoch or 0)


def _added_time(main: list[StepRow], usual: list[StepRow], steps: int, further: Further) -> _Estimate:
    """Gives the time that the job has beyond the run's. Its interval covers every reading of the recurring work."""
    more_steps, overlap = steps - count_of(main), _overlap(main, usual)
    step_s = (mean_s(usual) or 0.0) / overlap
    value_s = more_steps * step_s + sum(one.cost_s * counts[0] for one, counts in further.items())
    if (error_s := step_error_s(usual)) is None:
        return _Estimate(value_s, None, None)
    unsure = more_steps if more_steps >= 0 else min(-more_steps, steps)  # a shorter job has only its own
    error_s *= unsure * math.sqrt(1 + count_of(usual) / max(1, unsure)) / overlap  # the further steps scatter too
    margin_s = math.hypot(error_s, _WANDER * abs(value_s) * unsure / max(1, abs(more_steps)))
    less_s = sum(max(one.cost_s * (counts[0] - count) for count in counts) for one, counts in further.items())
    more_s = sum(max(one.cost_s * (count - counts[0]) for count in counts) for one, counts in further.items())
    return _Estimate(value_s, value_s - min(margin_s, unsure * step_s) - less_s, value_s + margin_s + more_s)


def _without_overhead(run: Run, added_s: _Estimate, share: float) -> _Estimate:
    """Takes our own time out of the job. It may be twice what we timed, or a GPU's work may have hidden it all."""
    is_on_cpu = all(row.device == "cpu" for row in run.records.layers)

    def less(time_s: float, times: float) -> float:
        return time_s - min(times * share, 0.75) * (run.wall_s + time_s)

    return _Estimate(less(added_s.value, is_on_cpu), added_s.low and less(added_s.low, 2), added_s.high)


def _assumptions(run: Run, usual: list[StepRow], steps: int, wall_s: float, further: Further) -> list[str]:
    """Says what the forecast is made of, in a sentence for each part."""
    step_s = mean_s(usual) or 0.0
    sentences = [f"It has {steps:,} {_STEP_NAMES[usual[0].kind]} at {quantity(step_s, 's')} each."]
    once_s = wall_s - steps * step_s / _overlap(main_steps(run.records.steps), usual)
    for one, (likely, rarest, commonest) in further.items():
        if one.kind in _WORK_NAMES and (one.period or likely):
            count = one.seen + likely
            if one.kind == "interruption" and one.is_regular and ending_of(run, usual) > one.cost_s / 2:
                count += 1  # the one that followed the last step
            once_s -= count * one.cost_s
            if count * one.cost_s >= _NOTABLE * wall_s or one.kind != "interruption":
                sentences.append(f"It has {count:,.0f} {_WORK_NAMES[one.kind]} at {quantity(one.cost_s, 's')} each.")
        elif one.kind == "between":
            once_s -= steps * one.cost_s
            sentences.append(f"Between those, other calls such as prefills take {quantity(steps * one.cost_s, 's')}.")
        if not one.is_certain and abs(commonest - rarest) * one.cost_s >= _NOTABLE * wall_s:
            sentences.append(_UNSURE[one.kind].format(quantity(one.cost_s, "s")))
    if once_s >= _NOTABLE * wall_s:
        sentences.append(f"Set-up and other one-off work take {quantity(once_s, 's')}.")
    return sentences + [LATER_TOKENS] * (usual[0].kind == "decode")


def _overlap(main: list[StepRow], usual: list[StepRow]) -> float:
    """Gives how many steps ran at once, in threads."""
    if len(main) == count_of(main):
        rows, span_s = main, max(row.start_s + row.wall_s for row in main) - main[0].start_s
    else:  # a row of many steps does not tell when the last of them ended
        rows, span_s = usual[:-1], usual[-1].start_s - usual[0].start_s
    return max(1.0, sum(row.wall_s for row in rows) / (span_s or math.inf))


def _doubts(main: list[StepRow], usual: list[StepRow]) -> list[str]:
    if (steady := count_of([row for row in usual if row.steady])) < FEWEST_STEPS:
        return [
            f"There are too few steps for a sound forecast: {steady} of {count_of(main)} were steady. Profile about 20."
        ]
    if times_s := drift(usual):
        early, late = (quantity(time_s, "s") for time_s in times_s)
        return [f"The steps have not settled: they went from {early} to {late}. Profile more of them."]
    return []


def power_during(run: Run, steps: Sequence[StepRow]) -> tuple[float | None, float | None]:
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
    measured_w, estimated_w = power_during(run, generated or run.records.steps)
    token_s = generation.wall_s / generation.tokens
    return measured_w and measured_w * token_s, estimated_w and estimated_w * token_s


def _energy_rows(run: Run, usual: list[StepRow], added_s: _Estimate, doubts: list[str]) -> list[ForecastRow]:
    measured_w, estimated_w = power_during(run, usual)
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
