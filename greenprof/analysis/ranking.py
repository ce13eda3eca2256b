"""What a sweep aims at, and how a trial stands against that."""

import math
import numbers
from collections.abc import Iterable, Mapping

from greenprof.analysis import limits
from greenprof.errors import ArgumentError
from greenprof.results.metrics import METRICS, is_energy, is_time
from greenprof.results.sweep import Trial
from greenprof.results.units import shown

HAS_GAPS = "gaps"  # the `energy_status` of a trial during which a sensor failed

_NEGLIGIBLE = {"B": 2**20, "": 1e-6}  # differences among values below these count for little


class Goal:
    """An objective and its constraints."""

    def __init__(self, objective: object, constraints: object) -> None:
        self.weights = _weights_of([objective] if isinstance(objective, str) else objective)
        constraints = [constraints] if isinstance(constraints, str) else constraints or ()
        if not isinstance(constraints, list | tuple):
            raise ArgumentError('Give constraints as a list, such as ["p95_s < 20 ms"].')
        self.limits = [limits.parse(text, may_be_relative=False) for text in constraints]

    @property
    def tags(self) -> list[str]:
        return list(dict.fromkeys([*self.weights, *(limit.tag for limit in self.limits)]))

    def cost(self, trial: Trial) -> float | None:
        """The log of a weighted geometric mean, so that units do not matter and the order is consistent."""
        total = 0.0
        for tag, weight in self.weights.items():
            if (value := figure(trial, tag)) is None:
                return None
            size = math.copysign(math.log1p(abs(value) / _NEGLIGIBLE.get(METRICS[tag].unit, 1e-15)), value)
            total += weight * (-size if METRICS[tag].better == "higher" else size)
        return total

    def overshoots(self, trial: Trial) -> list[float]:
        return [limit.overshoot(figure(trial, limit.tag)) for limit in self.limits]

    def broken(self, trial: Trial) -> list[str]:
        values = ((limit, figure(trial, limit.tag)) for limit in self.limits)
        return [
            f"{limit.text} ({'not measured' if value is None else shown(limit.tag, value)})"
            for limit, value in values
            if not limit.holds(value)
        ]

    def ranked(self, trials: Iterable[Trial]) -> list[Trial]:
        """The feasible ones, best first. A first measurement that was lucky cannot pass a second one."""
        usable = [one for one in trials if one.status == "ok" and not self.broken(one) and self.cost(one) is not None]
        return sorted(usable, key=lambda trial: (not trial.remeasured, self.cost(trial)))

    def are_tied(self, first: Trial, second: Trial, time_doubt: float, energy_doubt: float) -> bool:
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


def figure(trial: Trial, tag: str) -> float | None:
    """Energy with a gap is a lower bound. With a whole device missing, it is still what the sensors can say."""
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
