"""Which rows are better, by metrics' declared directions."""

from collections.abc import Sequence

from greenprof.results.frames import PlainRow as Row
from greenprof.results.metrics import METRICS


def cost(row: Row, tag: str) -> float:
    """A metric's value, turned so that lower is better."""
    return -row[tag] if METRICS[tag].better == "higher" else row[tag]


def pareto_front(rows: Sequence[Row], tags: Sequence[str]) -> list[Row]:
    """The rows that no other beats on one metric without losing on another."""
    costs = [[cost(row, tag) for tag in tags] for row in rows]

    def is_beaten(own: list[float]) -> bool:
        return any(other != own and all(a <= b for a, b in zip(other, own, strict=True)) for other in costs)

    return [row for row, own in zip(rows, costs, strict=True) if not is_beaten(own)]
