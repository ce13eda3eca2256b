"""`sweep()`."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from greenprof.arguments import check_count, check_flag, check_name, check_positive
from greenprof.benchmarking.progress_bar import progress
from greenprof.benchmarking.timer import BenchmarkOptions
from greenprof.errors import ArgumentError
from greenprof.files import PathLike
from greenprof.results.history import remember
from greenprof.results.sweep import Sweep
from greenprof.results.upward import later
from greenprof.sweeps import objective as goals
from greenprof.sweeps import runners, strategies
from greenprof.sweeps.checkpoint import FINAL, Ledger
from greenprof.sweeps.parameters import Builder
from greenprof.sweeps.space import Space
from greenprof.sweeps.trials import Lab

Runner = runners.Local | runners.Cluster

_FINALISTS, _MOST_FINALISTS, _NEAR = 3, 6, 0.1
_DEFAULT_TIMEOUT_S = 600.0


def sweep(
    build: Any,
    space: Mapping[str, Sequence[Any]],
    *,
    objective: str | Sequence[str] | Mapping[str, float] = "items_per_s",
    constraints: Sequence[str] = (),
    strategy: Literal["grid", "doubling", "optuna"] = "grid",
    trials: int | None = None,
    checkpoint: PathLike | None = None,
    isolate: bool = False,
    timeout_s: float | None = None,
    cluster: Any = None,
    accuracy: Callable[[Any], float] | None = None,
    name: str | None = None,
    items: float | str | Callable[..., float] | None = None,
    warmup: int | None = None,
    iterations: int | None = None,
    seconds: float | None = None,
    device: str | None = None,
    energy: bool = True,
) -> Sweep:
    """Find the best configuration that keeps some constraints.

    build: from parameters to a callable or a (model, inputs) pair; or such a pair. Unless it names them, batch_size,
        threads, concurrency, precision and backend are applied for it.
    space: each parameter's values.
    objective: a metric, several, or a mapping of them to weights.
    constraints: such as "p95_s < 20 ms".
    strategy, trials: how to search, and the most trials to make.
    checkpoint: a file that keeps each trial. The same call resumes from it.
    isolate, timeout_s: give each trial its own process and a time limit, by default 600 s.
    cluster: a Dask client. One trial at a time runs on each host.
    accuracy: a function from the model to a number, where higher is better.
    items: per call; a number, a parameter's name or a function of the parameters. By default batch_size, or 1.
    The other options are `benchmark`'s, for each trial.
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
    if accuracy is not None and not callable(accuracy):
        raise ArgumentError(f"accuracy must be a function from a model to a number, not {accuracy!r:.80}.")
    goal, parameters = goals.Goal(objective, constraints), Space(space)
    options = BenchmarkOptions(1, warmup, iterations, seconds, device, "macs" in goal.tags, energy)
    lab = Lab(Builder(build, parameters, items), options, accuracy)
    search = strategies.choose(strategy, parameters, goal, trials)
    limit_s = (timeout_s or _DEFAULT_TIMEOUT_S) if isolate else None
    runner = runners.Local(limit_s) if cluster is None else runners.Cluster(cluster, limit_s)
    settings = {"build": build, "strategy": strategy, "trials": trials, "accuracy": accuracy, "items": items}
    settings |= {
        "warmup": warmup,
        "iterations": iterations,
        "seconds": seconds,
        "device": options.device,
        "energy": energy,
    }
    ledger = Ledger(name or "sweep", build, parameters, goal, {k: _plain(v) for k, v in settings.items()}, checkpoint)
    with progress(name or "Sweeping") as report, later("views.live").Live() as live:

        def show() -> None:
            report(len(ledger.done) / search.most, f"{len(ledger.done)} of {search.most} trials")
            live.update(ledger.result)

        try:
            if not ledger.is_complete:
                _search(search, parameters, lab, runner, ledger, show)
                report(1, "measuring the finalists again")
                _final_round(parameters, goal, lab, runner, ledger)
                ledger.is_complete = True
        finally:
            for position in runner.running:
                ledger.withdraw(position)
            with contextlib.suppress(Exception):  # the cluster may be what failed
                runner.close()
            remember(result := ledger.result())
            live.result = result
            ledger.save()
    return result


def _plain(setting: Any) -> Any:
    if setting is None or isinstance(setting, str | bool):
        return setting
    if isinstance(setting, tuple) or callable(setting):
        subject = setting[0] if isinstance(setting, tuple) else setting
        return subject if isinstance(subject, str) else getattr(subject, "__name__", type(subject).__name__)
    return float(setting)


def _search(
    search: strategies.Strategy, space: Space, lab: Lab, runner: Runner, ledger: Ledger, show: Callable[[], None]
) -> None:
    unfinished = [position for position in ledger.attempts if position != FINAL]
    while True:
        while len(ledger.done) + len(runner.running) < search.most and runner.has_room():
            position = unfinished.pop(0) if unfinished else search.next(ledger.done, runner.running)
            if position is None:
                break
            if ledger.is_hopeless(position):
                reason = "The process died twice during this trial. isolate=True would show why."
                ledger.finish(position, {"status": "failed", "reason": reason})
            else:
                runner.start(position, functools.partial(lab.trial, space.at(position)))
                ledger.begin(position)
        if not runner.running:
            return
        if finished := runner.wait():
            ledger.finish(*finished)
            show()


def _final_round(space: Space, goal: goals.Goal, lab: Lab, runner: Runner, ledger: Ledger) -> None:
    ranked = goal.ranked(list(ledger.done.values()))
    ranked = [row for row in ranked if row["hardware"] == ranked[0]["hardware"]]
    if not any(goals.is_time(tag) or goals.is_energy(tag) for tag in goal.weights):  # a second time would be the same
        ledger.tied = [row["position"] for row in ranked if goal.are_tied(ranked[0], row, 0, 0)]
        return
    near = [row for row in ranked[:_MOST_FINALISTS] if (goal.cost(row) or 0) < (goal.cost(ranked[0]) or 0) + _NEAR]
    if len(finalists := ranked[: max(_FINALISTS, len(near))]) < 2:
        return
    outcome: dict[str, Any] = {"status": "failed", "reason": "The process died twice."}
    if not ledger.is_hopeless(FINAL):
        job = functools.partial(lab.final, [space.at(row["position"]) for row in finalists])
        runner.start(FINAL, job, trials=len(finalists), near=finalists[0]["hardware"])
        ledger.begin(FINAL)
        _, outcome = next(filter(None, iter(runner.wait, False)))
    ledger.attempts.pop(FINAL)
    if outcome["status"] != "ok":
        ledger.notes.append(f"The finalists could not be measured again, so noise may decide. {outcome['reason']}")
        return
    for row, again in zip(finalists, outcome["rows"], strict=True):
        row |= {tag: value for tag, value in again.items() if value is not None} | {"remeasured": True}
    if standing := goal.ranked(finalists):
        doubts = outcome["doubts"][finalists.index(standing[0])]
        tied = (row for row in standing if goal.are_tied(standing[0], row, *doubts[finalists.index(row)]))
        ledger.tied = [row["position"] for row in tied]
