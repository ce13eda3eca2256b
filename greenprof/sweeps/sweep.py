"""`sweep()` searches a space of configurations, and then measures the best ones again."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, SupportsFloat

from greenprof._util.arguments import check_count, check_flag, check_name, check_positive
from greenprof._util.files import PathLike, as_path
from greenprof._util.interrupts import explain_interrupt
from greenprof._util.progress_bar import progress
from greenprof.analysis.ranking import Goal
from greenprof.benchmarking.interleaving import Accuracy, check_accuracy
from greenprof.benchmarking.options import BenchmarkOptions
from greenprof.errors import ArgumentError, suggestion
from greenprof.results.history import remember
from greenprof.results.metrics import is_energy, is_time
from greenprof.results.records.notes import warning
from greenprof.results.sweep import TRIAL_METRICS, Sweep, Trial
from greenprof.sweeps.checkpoint import FINAL, Checkpoint
from greenprof.sweeps.runners import ClusterRunner, LocalRunner, Runner
from greenprof.sweeps.search import Space, Strategy, choose_strategy
from greenprof.sweeps.trials import FinalRound, Items, Outcome, TrialBuilder, TrialJobs
from greenprof.totals import ledger
from greenprof.totals.job_meter import JobMeter
from greenprof.views.display import Live

_DEFAULT_TIMEOUT_S = 600.0


_FINALISTS, _MOST_FINALISTS = 3, 6
_NEAR = 0.1  # in the log of the objective


def sweep(
    build: object,
    space: Mapping[str, Sequence[object]],
    *,
    objective: str | Sequence[str] | Mapping[str, float] = "items_per_s",
    constraints: Sequence[str] = (),
    strategy: Literal["grid", "doubling", "optuna"] = "grid",
    trials: int | None = None,
    checkpoint: PathLike | None = None,
    isolate: bool = False,
    timeout_s: float | None = None,
    cluster: object = None,
    accuracy: Accuracy | None = None,
    name: str | None = None,
    items: Items = None,
    warmup: int | None = None,
    iterations: int | None = None,
    seconds: float | None = None,
    device: str | None = None,
    energy: bool = True,
) -> Sweep:
    """Benchmarks the configurations in a space, and finds the best that keeps your constraints, as a `Sweep`.

    Where time or energy is an objective, the best few are then measured again, interleaved. An exception costs one row.

    build: a function from the parameters to a callable or a `(model, inputs)` pair; or such a pair. Unless it names
        them, these parameters are applied for it. `batch_size` cuts or repeats the inputs along their first axis.
        `threads` are those of torch, ONNX Runtime, BLAS and OpenMP. `concurrency` is how many threads call at once.
        `precision` is `fp32`, `bf16`, `fp16`, `int8` or `static_int8`. `backend` is `torch`, `compile` or `onnx`.
    space: each parameter's values.
    objective: any measured column of the table, a list of several, or a mapping of them to weights. Several are ranked
        by their weighted geometric mean.
    constraints: limits such as `"p95_s < 20 ms"`. One on a figure that was not measured never passes.
    strategy: `"grid"` tries every configuration. `"doubling"` raises one numeric parameter until two steps gain under
        5%. `"optuna"` tries a tenth of the space, from 25 to 200 trials.
    trials: the most trials to make.
    checkpoint: a file that keeps each trial. The same call resumes from it, and tries again the trials that raised. A
        trial that kills the process is tried twice. Another sweep's file is refused.
    isolate, timeout_s: give each trial a process of its own and a time limit, by default 600 s.
    cluster: a Dask client, whose workers need greenprof and your libraries. One trial at a time runs on each host.
    accuracy: a function from the model to a number, where higher is better.
    name: the result's name.
    items: the items in a call, as a number, a parameter's name or a function of the parameters. By default it is
        `batch_size`, or 1.
    warmup, iterations, seconds, device, energy: as for `benchmark`, in each trial.

    >>> result = gp.sweep((model, batch), {"batch_size": [1, 32]}, constraints=["p95_s < 5 s"], iterations=5)
    >>> configuration = result.best
    """
    check_name(name)
    check_flag("isolate", isolate)
    if timeout_s is not None:
        check_positive("timeout_s", timeout_s)
        if not isolate:
            raise ArgumentError("Only a trial in its own process can be stopped, so timeout_s needs isolate=True.")
    if trials is not None:
        check_count("trials", trials)
    if items is not None and not isinstance(items, str) and not callable(items):
        check_positive("items", items)
    check_accuracy(accuracy)
    goal, parameters = Goal(objective, constraints), Space(space)
    if other := next((tag for tag in goal.tags if tag not in TRIAL_METRICS), None):
        raise ArgumentError(f"A trial has no figure {other!r}. {suggestion(other, TRIAL_METRICS)}")
    options = BenchmarkOptions(1, warmup, iterations, seconds, device, "macs" in goal.tags, energy)
    jobs = TrialJobs(TrialBuilder(build, parameters, items), options, accuracy)
    search = choose_strategy(strategy, parameters, goal, trials)
    limit_s = (timeout_s or _DEFAULT_TIMEOUT_S) if isolate else None
    runner = LocalRunner(limit_s) if cluster is None else ClusterRunner(cluster, limit_s)
    settings = {
        "build": build,
        "strategy": strategy,
        "trials": trials,
        "accuracy": accuracy,
        "items": items,
        "warmup": warmup,
        "iterations": iterations,
        "seconds": seconds,
        "device": options.device,
        "energy": energy,
    }
    saved_settings = {key: _as_saved(value) for key, value in settings.items()}
    state = Checkpoint(name or "sweep", build, parameters, goal, saved_settings, checkpoint)
    job = contextlib.nullcontext() if state.is_complete else JobMeter(name or "sweep", "sweep", energy=energy)
    with job as meter, progress(name or "Sweeping") as report, Live() as live:

        def show() -> None:
            report(len(state.done) / search.most, f"{len(state.done)} of {search.most} trials")
            with contextlib.suppress(Exception):  # the finished sweep's panel shows what cannot be drawn
                live.update(state.result)

        try:
            if not state.is_complete:
                _search(search, parameters, jobs, runner, state, show)
                report(1, "measuring the best trials again")
                _measure_finalists(parameters, goal, jobs, runner, state)
                state.is_complete = True
        except KeyboardInterrupt as interrupt:
            _explain_interrupt(interrupt, state.result(), checkpoint)
            raise
        finally:
            for position in runner.running:
                state.withdraw(position)
            runner.close()
            if meter:
                ledger.enter(elsewhere := state.spent_elsewhere())
                state.spent += [*meter.stop(), *elsewhere]
            remember(result := state.result())
            live.result = result
            state.close()
    return result


def _search(
    search: Strategy,
    space: Space,
    jobs: TrialJobs,
    runner: Runner,
    state: Checkpoint,
    show: Callable[[], None],
) -> None:
    """Runs trials until the strategy has no more. Those that an earlier process left unfinished come first."""
    unfinished = [position for position in state.attempts if position != FINAL]
    while True:
        while len(state.done) + len(runner.running) < search.most and runner.has_room():
            position = unfinished.pop(0) if unfinished else search.next(state.done, runner.running)
            if position is None:
                break
            if state.has_crashed_twice(position):
                reason = "The process died twice during this trial. Run the sweep with isolate=True to see why."
                state.finish(position, Trial(status="failed", reason=reason))
            else:
                runner.start(position, functools.partial(jobs.trial, space.at(position)))
                state.begin(position)
        if not runner.running:
            return
        if finished := runner.wait():
            position, trial = finished
            assert isinstance(trial, Trial)  # the final round comes later
            state.finish(position, trial)
            show()


def _measure_finalists(space: Space, goal: Goal, jobs: TrialJobs, runner: Runner, checkpoint: Checkpoint) -> None:
    """Measures the best trials again, interleaved, so that one lucky measurement cannot win, and notes any tie."""
    ranked = goal.ranked(checkpoint.done.values())
    ranked = [trial for trial in ranked if trial.hardware == ranked[0].hardware]
    if not any(map(_is_noisy, goal.weights)):  # a second measurement would be the same
        checkpoint.tied = [trial.position for trial in ranked if goal.are_tied(ranked[0], trial, 0, 0)]
        return
    near = [one for one in ranked[:_MOST_FINALISTS] if (goal.cost(one) or 0) < (goal.cost(ranked[0]) or 0) + _NEAR]
    finalists = ranked[: max(_FINALISTS, len(near))]
    if len(finalists) < 2:
        return
    outcome: Outcome = Trial(status="failed", reason="The process died twice during that round.")
    if not checkpoint.has_crashed_twice(FINAL):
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
        errors = outcome.uncertainties[finalists.index(standing[0])]
        tied = (trial for trial in standing if goal.are_tied(standing[0], trial, *errors[finalists.index(trial)]))
        checkpoint.tied = [trial.position for trial in tied]


def _is_noisy(tag: str) -> bool:
    return is_time(tag) or is_energy(tag)


def _updated(first: Trial, again: Trial) -> Trial:
    """Gives a trial its second times and energies. Its memory stays, because the finalists shared a process."""
    newer = {tag: value for tag, value in again.metrics.items() if value is not None and _is_noisy(tag)}
    return dataclasses.replace(first, metrics=first.metrics | newer, energy_status=again.energy_status, remeasured=True)


def _as_saved(setting: object) -> str | float | None:
    """Gives what a checkpoint keeps of a setting, to tell whether a later call is the same sweep."""
    if setting is None or isinstance(setting, str | bool):
        return setting
    if isinstance(setting, SupportsFloat):
        return float(setting)
    subject = setting[0] if isinstance(setting, tuple) else setting
    return subject if isinstance(subject, str) else getattr(subject, "__name__", type(subject).__name__)


def _explain_interrupt(interrupt: KeyboardInterrupt, so_far: Sweep, checkpoint: PathLike | None) -> None:
    """Adds how to resume to the interrupt."""
    count = len(so_far.records.trials)
    text = f"The sweep was interrupted after {count} {'trial' if count == 1 else 'trials'}.\n"
    if checkpoint is None:
        text += (
            f"To resume it, run import greenprof; greenprof.runs({so_far.name!r}).save('sweep.json') in this session, "
            "then the same call with checkpoint='sweep.json'."
        )
    else:
        text += f"To resume it from {as_path(checkpoint)}, run the same call again."
    explain_interrupt(interrupt, text)
