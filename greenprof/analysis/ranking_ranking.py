"""Gives a sweep's trials their ranks and verdicts, and says what a reader must know about those."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal

from greenprof.analysis.ranking import Goal, figure
from greenprof.results.metrics import is_energy
from greenprof.results.records.notes import Note, info, warning
from greenprof.results.sweep import GPU_METRICS, Trial, label_at
from greenprof.results.units import quantity


def judged(trials: Sequence[Trial], goal: Goal, tied: Sequence[list[int]]) -> list[Trial]:
    """Trials on different hardware are ranked apart. Of those that are `tied`, the earliest is the best."""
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
    notes = []
    if len(kinds := {trial.hardware for trial in trials if trial.hardware}) > 1:
        text = f"Trials ran on {len(kinds)} different kinds of machine, and each kind is ranked separately."
        for best in (trial for trial in trials if trial.verdict == "best"):
            text += f" The best ran on {best.hardware}, and may owe its place to that machine."
        notes.append(warning("machines_differ", text))
    measured = [trial for trial in trials if trial.status == "ok"]
    for tag in goal.tags:
        if measured and all(figure(trial, tag) is None for trial in measured):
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
