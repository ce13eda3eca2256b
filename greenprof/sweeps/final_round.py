"""Measures the best trials again, interleaved, so that one lucky measurement cannot win."""

import dataclasses
import functools

from greenprof.analysis.ranking import Goal
from greenprof.results.metrics import is_energy, is_time
from greenprof.results.records.notes import warning
from greenprof.results.sweep import Trial
from greenprof.sweeps.checkpoint import FINAL, Checkpoint
from greenprof.sweeps.runners import Runner
from greenprof.sweeps.space import Space
from greenprof.sweeps.trials import FinalRound, Outcome, TrialJobs

_FINALISTS, _MOST_FINALISTS = 3, 6
_NEAR = 0.1  # in the log of the objective


def run(space: Space, goal: Goal, jobs: TrialJobs, runner: Runner, checkpoint: Checkpoint) -> None:
    ranked = goal.ranked(checkpoint.done.values())
    ranked = [trial for trial in ranked if trial.hardware == ranked[0].hardware]
    if not any(map(_varies, goal.weights)):  # a second measurement would be the same
        checkpoint.tied = [trial.position for trial in ranked if goal.are_tied(ranked[0], trial, 0, 0)]
        return
    near = [one for one in ranked[:_MOST_FINALISTS] if (goal.cost(one) or 0) < (goal.cost(ranked[0]) or 0) + _NEAR]
    finalists = ranked[: max(_FINALISTS, len(near))]
    if len(finalists) < 2:
        return
    outcome: Outcome = Trial(status="failed", reason="The process died twice during that round.")
    if not checkpoint.is_hopeless(FINAL):
        job = functools.partial(jobs.final_round, [space.at(trial.position) for trial in finalists])
        runner.start(FINAL, job, trials=len(finalists), near=finalists[0].hardware)
        checkpoint.begin(FINAL)
        while not (finished := runner.wait()):
            pass
        _, outcome = finished
    checkpoint.attempts.pop(FINAL)
    if not isinstance(outcome, FinalRound):
        text = f"The best trials could not be measured again, so noise may have decided their order. {outcome.reason}"
        checkpoint.notes.append(warning("final_round_failed", text))
        return
    finalists = [_updated(first, again) for first, again in zip(finalists, outcome.trials, strict=True)]
    checkpoint.done |= {tuple(trial.position): trial for trial in finalists}
    if standing := goal.ranked(finalists):
        doubts = outcome.doubts[finalists.index(standing[0])]
        tied = (trial for trial in standing if goal.are_tied(standing[0], trial, *doubts[finalists.index(trial)]))
        checkpoint.tied = [trial.position for trial in tied]


def _varies(tag: str) -> bool:
    return is_time(tag) or is_energy(tag)


def _updated(first: Trial, again: Trial) -> Trial:
    """Memory is left as it was first measured, because in the final round the finalists share a process."""
    newer = {tag: value for tag, value in again.metrics.items() if value is not None and _varies(tag)}
    return dataclasses.replace(first, metrics=first.metrics | newer, energy_status=again.energy_status, remeasured=True)
