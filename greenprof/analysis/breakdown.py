"""The one account of a run's time, which the headline, the forecast, comparisons, budgets and advice all read."""

import itertools
from collections.abc import Sequence

from greenprof.analysis.steps import count_of, main_steps, mean_s
from greenprof.results.records.steps import PartRow, Pause, StepRow
from greenprof.results.run import Run

PHASES = ("data", "forward", "backward", "optimizer")
_ORDER = ("setup", "compile", *PHASES, "wait", "rollout", "evaluation", "other")


def parts_of(run: Run) -> list[PartRow]:
    """Gives each second of the run to one part. The phases leave out what is in the other parts."""
    pauses = run.records.pauses
    setup_s, in_warm_up = _setup_s(run)
    seconds: dict[str, float | None] = {"setup": setup_s, "compile": run.compile_s}
    waits_s = run.records.waits_s
    seconds["wait"] = sum(waits_s.values())
    for phase in PHASES:
        whole_s = getattr(run, f"{phase}_s")
        elsewhere_s = (
            in_warm_up[phase] + waits_s.get(phase, 0.0) + sum(getattr(pause, f"{phase}_s", 0.0) for pause in pauses)
        )
        seconds[phase] = None if whole_s is None else max(0.0, whole_s - elsewhere_s)
    for kind in ("rollout", "evaluation"):
        seconds[kind] = None if run.forward_s is None else sum(pause.wall_s for pause in pauses if pause.kind == kind)
    known_s = sum(filter(None, seconds.values()))
    seconds["other"] = max(0.0, run.wall_s - known_s)
    scale = min(1.0, run.wall_s / known_s) if known_s else 1.0  # an evaluation in another thread overlaps training
    times_s = [seconds[part] and (seconds[part] or 0.0) * scale for part in _ORDER]
    return [
        PartRow(part=part, wall_s=time_s, share=time_s and time_s / run.wall_s)
        for part, time_s in zip(_ORDER, times_s, strict=True)
    ]


def seconds_by_part(run: Run) -> dict[str, float]:
    """Gives the parts that are known."""
    return {row.part: row.wall_s for row in parts_of(run) if row.wall_s is not None}


def step_by_part(steps: Sequence[StepRow]) -> dict[str, float]:
    """Splits the mean time of these steps by phase."""
    phases = {phase: sum(getattr(row, f"{phase}_s") or 0.0 for row in steps) / count_of(steps) for phase in PHASES}
    compile_s = sum(row.compile_s or 0.0 for row in steps) / count_of(steps)
    return phases | {"other": max(0.0, (mean_s(steps) or 0.0) - sum(phases.values()) - compile_s)}


def rollouts_of(run: Run) -> list[Pause]:
    return [pause for pause in run.records.pauses if pause.kind == "rollout"]


def round_s(run: Run) -> float | None:
    """Gives the time of one rollout and of the updates that follow it, where updates come in such rounds."""
    # The first step of a round holds the work on the rollout, such as its advantages, and may be an outlier for that.
    step_s = mean_s([row for row in main_steps(run.records.steps) if row.reason in (None, "outlier")])
    if not (rollouts := rollouts_of(run)) or step_s is None:
        return None
    return usual_cost_s(rollouts) + step_s * steps_per_round(run)


def steps_per_round(run: Run) -> float:
    rollouts = rollouts_of(run)
    if (rounds := sum(pause.count for pause in rollouts)) == 1:
        return count_of(main_steps(run.records.steps)) - rollouts[0].after_step
    return (rollouts[-1].after_step - rollouts[0].after_step) / (rounds - 1)


def usual_cost_s(pauses: Sequence[Pause]) -> float:
    """Gives the mean time of one of these pauses. A first one that is unlike the rest was cold, or only a check."""
    first, *later = pauses
    later_s = sum(pause.wall_s for pause in later) / sum(pause.count for pause in later) if later else first.wall_s
    if later and not 0.8 < first.wall_s / (later_s or 1) < 1.25:
        return later_s
    return sum(pause.wall_s for pause in pauses) / sum(pause.count for pause in pauses)


def _setup_s(run: Run) -> tuple[float, dict[str, float]]:
    """Gives what came once before the steady steps, and how much of each phase the warm-up added to that."""
    main = main_steps(run.records.steps)
    added = dict.fromkeys(PHASES, 0.0)
    if not main or (count_of(main) < 2 and main[0].kind != "train"):  # with no loop, nothing is set-up for one
        return 0.0, added
    if any(later.start_s < row.start_s + row.wall_s / 2 for row, later in itertools.pairwise(main) if row.count == 1):
        return 0.0, added  # threads make the steps at once, and what came before each is that thread's own work
    generates = main[0].kind == "decode"
    first_s = min(row.start_s for row in (main if main[0].kind in ("train", "marked") else run.records.steps))
    before_s = first_s - sum(one.wall_s for one in run.records.pauses if one.start_s < first_s and one.kind != "setup")
    before_s -= sum(row.wall_s for row in run.records.compilations if row.start_s < first_s)
    warm_up, steady = [row for row in main if row.reason == "warm-up"], [row for row in main if row.steady]
    if not warm_up or not steady or generates:  # a generation's first tokens are part of its answer
        return max(0.0, before_s), added
    cold, usual = step_by_part(warm_up), step_by_part(steady)
    excess = {part: (cold[part] - usual[part]) * count_of(warm_up) for part in usual}
    added = {phase: max(0.0, excess[phase]) for phase in PHASES}
    return max(0.0, before_s + excess["other"]) + sum(added.values()), added
