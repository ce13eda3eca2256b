"""The work that comes between a run's steps, and how often a longer job would have it."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from greenprof.analysis.breakdown import step_by_part, steps_per_round, usual_cost_s
from greenprof.analysis.compiling import recompiling
from greenprof.analysis.steps import count_of, main_steps, mean_s, usual_steps
from greenprof.results.records.steps import Pause, StepRow
from greenprof.results.run import Run

WorkKind = Literal["evaluation", "rollout", "interruption", "compilation", "ending", "between"]

_NOTABLE = 0.01  # of the run's time
_LIKE = 3  # interruptions within this factor of the longest are of one sort


@dataclass(frozen=True, eq=False)
class Recurring:
    """One kind of work, with three readings of how often it comes.

    Each reading is a period in steps, or None for never again.
    """

    kind: WorkKind
    cost_s: float
    seen: int
    period: float | None  # the likely reading
    rarest: float | None
    commonest: float | None
    is_regular: bool = False  # it comes at whole periods, and not at random
    most_further: float | None = None
    part: str = "other"  # of the step, in which most of an interruption is

    @property
    def per_step_s(self) -> float:
        return self.cost_s / self.period if self.period else 0.0

    @property
    def is_certain(self) -> bool:
        return self.rarest is not None

    def further(self, period: float | None, steps_seen: int, steps: int) -> float:
        """Counts how many more of it a job of `steps` has than the run, on the reading `period`."""
        if period is None:
            return 0.0
        if not self.is_regular:
            return min((steps - steps_seen) / period, math.inf if self.most_further is None else self.most_further)
        whole = math.ceil if self.kind == "rollout" else math.floor  # a rollout comes before its steps
        return whole(round(steps / period, 6)) - whole(round(steps_seen / period, 6))


def recurring_work(run: Run, *, by_epochs: bool = False) -> list[Recurring]:
    """Lists evaluations, rollouts, slow interruptions such as checkpoints, and what followed the last step."""
    main = main_steps(run.records.steps)
    steps, epoch = count_of(main), run.records.steps_per_epoch
    usual = usual_steps(main)
    found = []
    if evaluations := [pause for pause in run.records.pauses if pause.kind == "evaluation"]:
        found.append(_of_evaluations(evaluations, steps, epoch, by_epochs))
    if rollouts := [pause for pause in run.records.pauses if pause.kind == "rollout"]:
        seen, period = sum(pause.count for pause in rollouts), max(1.0, steps_per_round(run))
        found.append(
            Recurring("rollout", usual_cost_s(rollouts), seen, period, period if seen > 1 else None, period, True)
        )
    periods = [period for period in (epoch, *(one.period for one in found if one.is_certain)) if period]
    ending_s = ending_of(run, usual)
    found += _of_interruptions(main, usual, periods, ending_s)
    # What followed the last step may follow every epoch, unless the run shows what does.
    has_shown_a_cycle = any(one.is_certain and one.is_regular and (one.period or steps) < steps for one in found)
    has_shown_a_cycle |= steps >= 2 * (epoch or steps)
    if ending_s and not has_shown_a_cycle:
        found.append(Recurring("ending", ending_s, 1, None, None, epoch if by_epochs and epoch else steps, True))
    if (again := recompiling(run)) and again.keeps_coming:
        seen, period = len(again.rows), steps / (len(again.rows) + 1)
        found.append(
            Recurring("compilation", again.wall_s / seen, seen, period, None, period, False, again.most_further)
        )
    if between_s := _between_s(run, main):
        found.append(Recurring("between", between_s, steps, 1, 1, 1))
    return found


def _of_evaluations(pauses: Sequence[Pause], steps: int, epoch: int | None, by_epochs: bool) -> Recurring:
    seen, cost_s = sum(pause.count for pause in pauses), usual_cost_s(pauses)
    places = [pause.after_step for pause in pauses]
    is_merged = seen > len(pauses)
    period = (places[-2] - places[1]) / (seen - 3) if is_merged else _period_of(places, steps)
    if period is None and places[-1] == steps:  # the last may be a final evaluation, which comes once
        period = _period_of(places[:-1], steps)
    if period and (period < steps or (period == epoch and by_epochs)):
        is_certain = seen > 1 or period == epoch
        return Recurring("evaluation", cost_s, seen, period, period if is_certain else None, period, True)
    if len(between := [place for place in places if 0 < place < steps]) > 1:
        return _at_random("evaluation", cost_s, len(between), steps, seen)
    if steps >= 2 * (epoch or steps):  # whole epochs went by without one
        return Recurring("evaluation", cost_s, seen, None, None, steps, True)
    # It came only before or after the steps. Asked for epochs, we take it to go with each, as it did with this one.
    if by_epochs and epoch:
        return Recurring("evaluation", cost_s, seen, epoch, epoch if steps >= epoch else None, epoch, True)
    return Recurring("evaluation", cost_s, seen, None, None, steps, True)


def _of_interruptions(
    main: list[StepRow], usual: list[StepRow], periods: list[float], ending_s: float
) -> list[Recurring]:
    """Groups the outliers by size. A checkpoint counts in the step that follows it."""
    steps, step_s, found = count_of(main), mean_s(usual) or 0.0, []
    numbered = list(zip(itertools.accumulate((row.count for row in main), initial=0), main, strict=False))
    outliers = [
        (row.wall_s / row.count - step_s, place, row.count) for place, row in numbered if row.reason == "outlier"
    ]
    while outliers and (longest_s := max(outliers)[0]) > 0:
        alike = [one for one in outliers if one[0] > longest_s / _LIKE]
        outliers = [one for one in outliers if one[0] <= longest_s / _LIKE]
        seen, places = sum(count for *_, count in alike), sorted(place for _, place, _ in alike)
        cost_s = sum(excess_s * count for excess_s, _, count in alike) / seen
        period = _period_of(places, steps) if seen == len(alike) else None
        # One alone is of a recurring sort if it came with an epoch's end, or if another like it ended the run.
        is_confirmed = seen > 1 or period in periods or (period == steps / 2 and ending_s > cost_s / _LIKE)
        if period and is_confirmed:
            found.append(Recurring("interruption", cost_s, seen, period, period, period, True))
        elif seen > 1:
            found.append(_at_random("interruption", cost_s, seen, steps, seen))
        else:
            found.append(Recurring("interruption", cost_s, 1, None, None, max(places[0], steps - places[0] + 1)))
        slow, parts_s = step_by_part([row for place, row in numbered if place in set(places)]), step_by_part(usual)
        found[-1] = dataclasses.replace(found[-1], part=max(slow, key=lambda part: slow[part] - parts_s[part]))
    if fast := [(excess_s, count) for excess_s, _, count in outliers]:
        seen = sum(count for _, count in fast)
        found.append(
            _at_random("interruption", sum(excess_s * count for excess_s, count in fast) / seen, seen, steps, seen)
        )
    return found


def _period_of(places: Sequence[int], steps: int) -> float | None:
    """Gives the period of work that came after these steps, if it came at every multiple of one."""
    if not (later := [place for place in places if place]):
        return None
    period = (later[-1] - later[0]) / (len(later) - 1) if len(later) > 1 else later[0]
    slack = min(1.0, period / 4)  # epochs of a fractional number of steps differ by one
    is_even = all(abs(second - first - period) <= slack for first, second in itertools.pairwise(later))
    begins_in_time = abs(later[0] - period) <= slack or (len(later) > 2 and later[0] <= 2 * period + slack)
    return period if period and is_even and begins_in_time and steps - later[-1] <= period + slack else None


def _at_random(kind: WorkKind, cost_s: float, count: int, steps: int, seen: int) -> Recurring:
    """Gives work that came `count` times at no fixed period, with a Poisson interval on its rate."""
    fewest, most = max(0.1, count - 1.96 * math.sqrt(count) + 1), count + 1.96 * math.sqrt(count) + 2
    return Recurring(kind, cost_s, seen, steps / count, steps / fewest, steps / most)


def ending_of(run: Run, usual: list[StepRow]) -> float:
    """Gives the time after the last step or pause, less the code that follows any step."""
    ends_s = [row.start_s + row.wall_s for row in run.records.steps if row.count == 1]
    first_s = min(row.start_s for row in run.records.steps)
    ending_s = run.wall_s - max([*ends_s, first_s + sum(row.wall_s for row in run.records.steps)])
    ending_s -= step_by_part(usual)["other"]
    return ending_s if ending_s > _NOTABLE * run.wall_s else 0.0


def _between_s(run: Run, main: list[StepRow]) -> float:
    """Gives the time for each step of a loop without training that is in none of them, such as prompts' prefills."""
    if main[0].kind in ("train", "marked"):
        return 0.0
    others = [row for row in run.records.steps if row.kind != main[0].kind]
    interruptions = count_of([row for row in others if main[0].start_s < row.start_s < main[-1].start_s])
    span_s = max(row.start_s + row.wall_s for row in main) - main[0].start_s
    between_s = max(0.0, span_s - sum(row.wall_s for row in main))
    if not interruptions:
        return 0.0
    prompts = count_of([row for row in others if row.kind == "prefill"])
    return between_s * (prompts / (prompts - 1) if prompts > 1 else 1) / count_of(main)
