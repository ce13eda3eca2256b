"""What a sweep aims at, and how its trials stand by that."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from greenprof.advice import limits
from greenprof.errors import ArgumentError
from greenprof.results.metrics import METRICS
from greenprof.results.schema import Row
from greenprof.results.units import shown

_NEGLIGIBLE = {"B": 2**20, "": 1e-6}  # differences among values below these count for little
_ENERGY_UNITS = ("J", "J·s", "W", "g")


class Goal:
    def __init__(self, objective: Any, constraints: Any) -> None:
        objective = [objective] if isinstance(objective, str) else objective
        if not isinstance(objective, Mapping | list | tuple) or not objective:
            raise ArgumentError(
                'An objective is a metric, a list of them, or weights such as {"p95_s": 2, "accuracy": 1}.'
            )
        for tag in objective:
            limits.check_metric(tag)
            if METRICS[tag].better is None:
                raise ArgumentError(f"{tag} is neither better high nor better low, so it can only be a constraint.")
        weights = objective if isinstance(objective, Mapping) else dict.fromkeys(objective, 1)
        if not all(isinstance(weight, numbers.Real) and 0 < float(weight) < math.inf for weight in weights.values()):
            raise ArgumentError("An objective's weights are numbers above zero: each metric has its own direction.")
        self.weights = {tag: float(weight / sum(weights.values())) for tag, weight in weights.items()}
        constraints = [constraints] if isinstance(constraints, str) else constraints or ()
        if not isinstance(constraints, list | tuple):
            raise ArgumentError('Give constraints as a list, such as ["p95_s < 20 ms"].')
        self.limits = [limits.parse(text, may_be_relative=False) for text in constraints]

    @property
    def tags(self) -> list[str]:
        return list(dict.fromkeys([*self.weights, *(limit.tag for limit in self.limits)]))

    def cost(self, row: Row) -> float | None:
        """The log of a weighted geometric mean, so that units do not matter and the order is consistent."""
        total = 0.0
        for tag, weight in self.weights.items():
            if (value := figure(row, tag)) is None:
                return None
            size = math.copysign(math.log1p(abs(value) / _NEGLIGIBLE.get(METRICS[tag].unit, 1e-15)), value)
            total += weight * (-size if METRICS[tag].better == "higher" else size)
        return total

    def overshoot(self, row: Row) -> float:
        return sum(limit.overshoot(figure(row, limit.tag)) for limit in self.limits)

    def broken(self, row: Row) -> list[str]:
        values = ((limit, figure(row, limit.tag)) for limit in self.limits)
        return [
            f"{limit.text} ({'not measured' if value is None else shown(limit.tag, value)})"
            for limit, value in values
            if not limit.holds(value)
        ]

    def ranked(self, rows: Sequence[Row]) -> list[Row]:
        """The feasible ones, best first. A first measurement that was lucky cannot pass a second one."""
        usable = [row for row in rows if row["status"] == "ok" and not self.broken(row) and self.cost(row) is not None]
        return sorted(usable, key=lambda row: (not row.get("remeasured"), self.cost(row)))

    def are_tied(self, first: Row, second: Row, time_doubt: float, energy_doubt: float) -> bool:
        """The doubts are half the widths of 95% intervals, on a log scale."""

        def doubt(tag: str) -> float:
            metric = METRICS[tag]
            if is_energy(tag):
                return max(0.01, energy_doubt)
            if is_time(tag):
                return max(0.01, time_doubt) * (3 if tag.startswith(("p9", "max", "std")) else 1)
            return 0.02 if metric.source == "measured" and metric.unit in ("B", "%") else 1e-12

        difference = abs((self.cost(first) or 0) - (self.cost(second) or 0))
        return difference <= sum(weight * doubt(tag) for tag, weight in self.weights.items())


def is_time(tag: str) -> bool:
    return METRICS[tag].unit in ("s", "items/s", "tokens/s") and tag != "first_call_s"


def is_energy(tag: str) -> bool:
    return METRICS[tag].unit in _ENERGY_UNITS or tag == "cost"


def figure(row: Row, tag: str) -> float | None:
    """Energy with a gap is a lower bound. With a whole device missing, it is still what the sensors can say."""
    return None if is_energy(tag) and row.get("energy_status") == "gaps" else row.get(tag)


def judged(rows: Sequence[Row], goal: Goal, tied: Sequence[Sequence[int]]) -> tuple[list[Row], list[str]]:
    """The rows with their ranks and verdicts, and what a reader must know. Unlike machines are ranked apart."""
    rows = [row | {"rank": None, "verdict": None} for row in rows]
    for row in rows:
        broken = goal.broken(row) if row["status"] == "ok" else []
        row["feasible"] = row["status"] == "ok" and not broken
        row["reason"] = f"It breaks {' and '.join(broken)}." if broken else row.get("reason")
    ranked = goal.ranked(rows)
    equals = [row for row in rows if row["position"] in tied and row["feasible"]]
    ranked = equals + [row for row in ranked if row["position"] not in tied]  # of equals, the earliest wins
    counts: dict[Any, int] = {}
    for number, row in enumerate(ranked):
        row["rank"] = counts[row.get("hardware")] = counts.get(row.get("hardware"), 0) + 1
        row["verdict"] = "best" if number == 0 else "tie" if number < len(equals) else None
    notes = []
    if len(kinds := dict.fromkeys(row["hardware"] for row in rows if row.get("hardware"))) > 1:
        best = f" The best is on {ranked[0]['hardware']}, and may owe that to its machine." if ranked else ""
        notes.append(f"Trials ran on {len(kinds)} unlike machines, and each kind is ranked apart.{best}")
    measured = [row for row in rows if row["status"] == "ok"]
    for tag in goal.tags:
        if measured and all(figure(row, tag) is None for row in measured):
            notes.append(f"No trial has {tag}. {_why_missing(tag)}")
    if any(is_energy(tag) for tag in goal.tags) and any(row.get("energy_status") == "partial" for row in measured):
        notes.append("The energy is partial: some part of the machine has no sensor.")
    return rows, notes


def _why_missing(tag: str) -> str:
    if tag == "accuracy":
        return "Pass accuracy=, a function of the model."
    if is_energy(tag) and tag != "energy_j":
        return "`greenprof system-info` shows each sensor's state. With a sensor, leave out iterations and seconds."
    return "The table's columns are what a trial measures."


def closest(rows: Sequence[Row], goal: Goal) -> Row | None:
    """The one that breaks the constraints by least."""

    def distance(row: Row) -> tuple[int, float, float]:
        misses = [limit.overshoot(figure(row, limit.tag)) for limit in goal.limits]
        return misses.count(math.inf), sum(filter(math.isfinite, misses)), goal.cost(row) or 0

    return min((row for row in rows if row["status"] == "ok"), key=distance, default=None)
