"""Reads budgets and constraints, written as people would: `p95_s < 20 ms`, `median_s < +5%`."""

import contextlib
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass

from greenprof.errors import ArgumentError, suggestion
from greenprof.results.metrics import METRICS
from greenprof.results.units import factor_of, shown

_FORM = re.compile(r"\s*(\w+)\s*(<=|>=|<|>|≤|≥)\s*([+-]?)\s*((?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*(\S*)\s*")
_HOLDS = {"<": operator.lt, "<=": operator.le, "≤": operator.le, ">": operator.gt, ">=": operator.ge, "≥": operator.ge}


@dataclass(frozen=True)
class Limit:
    """Holds one bound on a metric, in the metric's own unit."""

    text: str
    tag: str
    relation: str
    value: float
    is_relative: bool  # then `value` is a factor on the baseline's figure

    @property
    def is_upper(self) -> bool:
        return self.relation in ("<", "<=", "≤")

    def holds(self, figure: float | None, baseline: float | None = None) -> bool:
        """Says whether a figure keeps the limit. What was not measured never does."""
        if figure is None or (self.is_relative and baseline is None):
            return False
        return bool(_HOLDS[self.relation](figure, self.value * (baseline or 0) if self.is_relative else self.value))

    def breach(self, figure: float | None) -> str:
        """Words the limit, with the figure that breaks it."""
        return f"{self.text} ({'not measured' if figure is None else shown(self.tag, figure)})"

    def overshoot(self, figure: float | None) -> float:
        """Says how far a figure is from passing, as a share of the limit."""
        if figure is None:
            return float("inf")
        return 0.0 if self.holds(figure) else abs(figure - self.value) / (abs(self.value) or 1) + 1e-12


def check_metric(tag: object) -> None:
    """Raises unless `tag` names a metric that can pass or fail something."""
    if not isinstance(tag, str) or tag not in METRICS or tag == "latency_s":  # that is a sample's, and no result's
        hint = "For latency, use median_s or p95_s." if "latency" in str(tag) else suggestion(tag, METRICS)
        raise ArgumentError(f"There is no metric {tag!r}. {hint}")
    if METRICS[tag].source == "estimated":
        raise ArgumentError(
            f"{tag} is an estimate, which is too rough to pass or fail anything. Use a measured metric instead."
        )


def parse_constraints(constraints: object) -> list[Limit]:
    """Reads the `constraints` of a sweep or of a server benchmark."""
    constraints = [constraints] if isinstance(constraints, str) else constraints or ()
    if not isinstance(constraints, list | tuple):
        raise ArgumentError('Give constraints as a list, such as ["p95_s < 20 ms"].')
    return [parse(text, may_be_relative=False) for text in constraints]


def readable(constraints: Iterable[str]) -> list[Limit]:
    """Reads those of a saved result's constraints that can be read, since a file may hold any text."""
    found = []
    for text in constraints:
        with contextlib.suppress(ArgumentError):
            found.append(parse(text, may_be_relative=False))
    return found


def parse(text: str, *, may_be_relative: bool) -> Limit:
    """Reads a limit such as "p95_s < 20 ms". One such as "median_s < +5%" needs `may_be_relative`."""
    match = _FORM.fullmatch(text) if isinstance(text, str) else None
    if match is None:
        raise ArgumentError(f'Cannot read the limit {text!r:.80}. Write it like "p95_s < 20 ms".')
    tag, relation, sign, digits, unit = match.groups()
    check_metric(tag)
    number, base = float(sign + digits.replace("_", "")), METRICS[tag].unit
    if unit == "%" and (sign or base not in ("", "share", "%")):
        if not may_be_relative or not sign:
            hint = (
                "Give it a sign, as in +5%."
                if may_be_relative
                else "There is no baseline here, so give an absolute value."
            )
            raise ArgumentError(f"In {text!r}, a percentage is a change from the baseline. {hint}")
        return Limit(text.strip(), tag, relation, 1 + number / 100, is_relative=True)
    factor = (1 if base == "%" else 0.01) if unit == "%" else factor_of(unit, base) if unit else 1
    if factor is None:
        raise ArgumentError(f"In {text!r}, {unit!r} is not a unit of {tag}, which is in {base or 'plain numbers'}.")
    return Limit(text.strip(), tag, relation, number * factor, is_relative=False)
