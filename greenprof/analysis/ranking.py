"""Ranks a sweep's trials against its goal and a suite's backends by their times, and finds Pareto fronts."""

import dataclasses
import math
import numbers
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from greenprof.analysis import limits
from greenprof.errors import ArgumentError
from greenprof.results.metrics import METRICS, is_energy, is_time
from greenprof.results.records.notes import Note, info, warning
from greenprof.results.result import PlainRow as Row
from greenprof.results.sweep import GPU_METRICS, Trial, label_at
from greenprof.results.units import quantity

HAS_GAPS = "gaps"  # the `energy_status` of a trial during which a sensor failed

_NEGLIGIBLE = {"B": 2**20, "": 1e-6}  # differences among values below these count for little


class Goal:
    """Holds a sweep's objective and its constraints, and judges trials by them."""

    def __init__(self, objective: object, constraints: object) -> None:
        self.weights = _weights_of([objective] if isinstance(objective, str) else objective)
        self.limits = limits.parse_constraints(constraints)

    @property
    def tags(self) -> list[str]:
        """Gives the metrics that the objective and the constraints need."""
        return list(dict.fromkeys([*self.weights, *(limit.tag for limit in self.limits)]))

    def cost(self, trial: Trial) -> float | None:
        """Scores a trial, lower being better. It is the log of a weighted geometric mean, so units do not matter."""
        total = 0.0
        for tag, weight in self.weights.items():
            if (value := _figure(trial, tag)) is None:
                return None
            size = math.copysign(math.log1p(abs(value) / _NEGLIGIBLE.get(METRICS[tag].unit, 1e-15)), value)
            total += weight * (-size if METRICS[tag].better == "higher" else size)
        return total

    def overshoots(self, trial: Trial) -> list[float]:
        """Says how far a trial is from keeping each constraint."""
        return [limit.overshoot(_figure(trial, limit.tag)) for limit in self.limits]

    def broken(self, trial: Trial) -> list[str]:
        """Words the constraints that a trial breaks, each with the trial's figure."""
        values = ((limit, _figure(trial, limit.tag)) for limit in self.limits)
        return [limit.breach(value) for limit, value in values if not limit.holds(value)]

    def ranked(self, trials: Iterable[Trial]) -> list[Trial]:
        """Gives the feasible trials, best first. A first measurement that was lucky cannot pass a second one."""
        usable = [one for one in trials if one.status == "ok" and not self.broken(one) and self.cost(one) is not None]
        return sorted(usable, key=lambda trial: (not trial.remeasured, self.cost(trial)))

    def are_tied(self, first: Trial, second: Trial, time_doubt: float, energy_doubt: float) -> bool:
        """Says whether two trials are within the noise. The doubts are half of 95% intervals, on a log scale."""

        def margin(tag: str) -> float:
            metric = METRICS[tag]
            if is_energy(tag):
                return max(0.01, energy_doubt)
            if is_time(tag):
                return max(0.01, time_doubt) * (3 if tag.startswith(("p9", "max", "std")) else 1)
            return 0.02 if metric.source == "measured" and metric.unit in ("B", "%") else 1e-12

        difference = abs((self.cost(first) or 0) - (self.cost(second) or 0))
        return difference <= sum(weight * margin(tag) for tag, weight in self.weights.items())


def _figure(trial: Trial, tag: str) -> float | None:
    """Gives a trial's metric. Energy with a gap is unknown, but energy that lacks a whole device still counts."""
    return None if is_energy(tag) and trial.energy_status == HAS_GAPS else trial.metrics.get(tag)


def _weights_of(objective: object) -> dict[str, float]:
    if not isinstance(objective, Mapping | list | tuple) or not objective:
        raise ArgumentError('An objective is a metric, a list of them, or weights such as {"p95_s": 2, "accuracy": 1}.')
    for tag in objective:
        limits.check_metric(tag)
        if METRICS[tag].better is None:
            raise ArgumentError(f"Neither a higher nor a lower {tag} is better, so it can only be a constraint.")
    weights = objective if isinstance(objective, Mapping) else dict.fromkeys(objective, 1)
    if not all(isinstance(weight, numbers.Real) and 0 < float(weight) < math.inf for weight in weights.values()):
        raise ArgumentError(
            "An objective's weights must be above zero. greenprof knows which way each metric is better."
        )
    return {tag: float(weight / sum(weights.values())) for tag, weight in weights.items()}


def judged(trials: Sequence[Trial], goal: Goal, tied: Sequence[list[int]]) -> list[Trial]:
    """Gives the trials with ranks and verdicts. Each kind of hardware ranks apart, and the earliest `tied` is best."""
    trials = [_with_feasibility(trial, goal) for trial in trials]
    equals = [trial for trial in trials if trial.position in tied and trial.feasible]
    order = equals + [trial for trial in goal.ranked(trials) if trial.position not in tied]
    counts: Counter[str | None] = Counter()
    placed = {}
    for number, trial in enumerate(order):
        counts[trial.hardware] += 1
        verdict: Literal["best", "tie"] | None = "best" if number == 0 else "tie" if number < len(equals) else None
        placed[tuple(trial.position)] = dataclasses.replace(trial, rank=counts[trial.hardware], verdict=verdict)
    return [placed.get(tuple(trial.position), trial) for trial in trials]


def nothing_feasible(trials: Sequence[Trial], goal: Goal, space: Mapping[str, Sequence[object]]) -> list[Note]:
    """Gives a note that names the closest trial, if none keeps the constraints."""

    def distance(trial: Trial) -> tuple[int, float, float]:
        misses = goal.overshoots(trial)
        return misses.count(math.inf), sum(filter(math.isfinite, misses)), goal.cost(trial) or 0

    measured = [trial for trial in trials if trial.status == "ok"]
    if not measured or any(trial.feasible for trial in measured):
        return []
    closest = min(measured, key=distance)
    text = (
        f"No configuration keeps the constraints. The closest is {label_at(space, closest.position)}. {closest.reason}"
    )
    return [warning("nothing_feasible", text)]


def caveats(trials: Sequence[Trial], goal: Goal) -> list[Note]:
    """Gives the notes that a reader of a sweep's ranking must know."""
    notes = []
    if len(kinds := {trial.hardware for trial in trials if trial.hardware}) > 1:
        text = f"Trials ran on {len(kinds)} different kinds of machine, and each kind is ranked separately."
        for best in (trial for trial in trials if trial.verdict == "best"):
            text += f" The best ran on {best.hardware}, and may owe its place to that machine."
        notes.append(warning("machines_differ", text))
    measured = [trial for trial in trials if trial.status == "ok"]
    for tag in goal.tags:
        if measured and all(_figure(trial, tag) is None for trial in measured):
            notes.append(warning("metric_missing", f"No trial has {tag}. {_how_to_get(tag)}"))
    left_out = max((trial.left_out_bytes or 0 for trial in measured), default=0)
    if left_out and any(tag in ("peak_rss_bytes", *GPU_METRICS) for tag in goal.tags):
        text = (
            f"Earlier trials kept up to {quantity(left_out, 'B')} in the process, which is left out of the memory of "
            "later ones. If those need it too, as with a library that all of them load, use isolate=True."
        )
        notes.append(info("kept_memory_left_out", text))
    if any(map(is_energy, goal.tags)) and any(trial.energy_status == "partial" for trial in measured):
        notes.append(
            warning("energy_partial", "The energy is partial, because some part of the machine has no sensor.")
        )
    return notes


def _with_feasibility(trial: Trial, goal: Goal) -> Trial:
    broken = goal.broken(trial) if trial.status == "ok" else []
    reason = f"It breaks {' and '.join(broken)}." if broken else trial.reason
    return dataclasses.replace(
        trial, feasible=trial.status == "ok" and not broken, reason=reason, rank=None, verdict=None
    )


def _how_to_get(tag: str) -> str:
    if tag == "accuracy":
        return "Pass accuracy=, a function from the model to a number."
    if is_energy(tag) and tag != "energy_j":
        return (
            "Run `greenprof system-info` to see each sensor's state. If a sensor works, leave out iterations and "
            "seconds, so that each trial lasts long enough for it."
        )
    return "Choose one of the columns of the sweep's table."


def _cost(row: Row, tag: str) -> float:
    """Gives a metric's value, turned so that lower is better."""
    return -row[tag] if METRICS[tag].better == "higher" else row[tag]


def pareto_front(rows: Sequence[Row], tags: Sequence[str]) -> list[Row]:
    """Gives the rows that no other beats on one metric without losing on another."""
    costs = [[_cost(row, tag) for tag in tags] for row in rows]

    def is_beaten(own: list[float]) -> bool:
        return any(other != own and all(a <= b for a, b in zip(other, own, strict=True)) for other in costs)

    return [row for row, own in zip(rows, costs, strict=True) if not is_beaten(own)]


class BackendRank(NamedTuple):
    """Sums up one backend over the cases of a suite."""

    backend: str
    time_s: float  # the geometric mean of its medians
    wins: int  # the cases in which it was the fastest
    cases: int


def rank_backends(rows: Sequence[Row]) -> list[BackendRank]:
    """Ranks a suite's backends over the cases that all of them ran, so that skipping a slow case cannot help one."""
    cases: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for row in rows:
        if not row["simulated"] and row["median_s"] > 0:
            cases[row["name"], row["precision"]][row["backend"]] = row["median_s"]
    backends = list(dict.fromkeys(backend for case in cases.values() for backend in case))
    shared = [case for case in cases.values() if len(case) == len(backends)]
    wins = Counter(min(case, key=case.__getitem__) for case in shared)
    means_s = {name: statistics.geometric_mean(case[name] for case in shared) for name in backends if shared}
    return [
        BackendRank(name, means_s[name], wins[name], len(shared)) for name in sorted(means_s, key=means_s.__getitem__)
    ]
