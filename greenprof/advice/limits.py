"""Budgets and constraints, written as people would: `p95_s < 20 ms`, `median_s < +5%`."""

import operator
import re
from dataclasses import dataclass
from typing import Any

from greenprof.benchmarking import differences
from greenprof.errors import ArgumentError, suggestion
from greenprof.results.metrics import METRICS
from greenprof.results.units import factor_of, shown

_FORM = re.compile(r"\s*(\w+)\s*(<=|>=|<|>|≤|≥)\s*([+-]?)\s*((?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*(\S*)\s*")
_HOLDS = {"<": operator.lt, "<=": operator.le, "≤": operator.le, ">": operator.gt, ">=": operator.ge, "≥": operator.ge}


@dataclass(frozen=True)
class Limit:
    text: str
    tag: str
    relation: str
    value: float
    is_relative: bool  # then `value` is a factor on the baseline's figure

    def holds(self, figure: float | None, baseline: float | None = None) -> bool:
        """What was not measured never passes."""
        if figure is None or (self.is_relative and baseline is None):
            return False
        return bool(_HOLDS[self.relation](figure, self.value * (baseline or 0) if self.is_relative else self.value))

    def overshoot(self, figure: float | None) -> float:
        """How far a figure is from passing, as a share of the limit."""
        if figure is None:
            return float("inf")
        return 0.0 if self.holds(figure) else abs(figure - self.value) / (abs(self.value) or 1) + 1e-12


def check_metric(tag: Any) -> None:
    if not isinstance(tag, str) or tag not in METRICS:
        raise ArgumentError(f"There is no metric {tag!r}. {suggestion(tag, METRICS)}")
    if METRICS[tag].source == "estimated":
        raise ArgumentError(f"{tag} is an estimate, and an estimate never decides.")


def tag_of(text: str) -> str | None:
    """The metric that a limit is on. Unlike `parse` it never raises, since a saved result may hold any text."""
    match = _FORM.fullmatch(text)
    return match[1] if match and match[1] in METRICS else None


def parse(text: str, *, may_be_relative: bool) -> Limit:
    match = _FORM.fullmatch(text) if isinstance(text, str) else None
    if match is None:
        raise ArgumentError(f'Cannot read the limit {text!r:.80}. Write it like "p95_s < 20 ms".')
    tag, relation, sign, digits, unit = match.groups()
    check_metric(tag)
    number, base = float(sign + digits.replace("_", "")), METRICS[tag].unit
    if unit == "%" and (sign or base not in ("", "share", "%")):
        if not may_be_relative or not sign:
            hint = "Give it a sign, as in +5%." if may_be_relative else "There is no baseline here: give a value."
            raise ArgumentError(f"In {text!r}, a percentage is a change from the baseline. {hint}")
        return Limit(text.strip(), tag, relation, 1 + number / 100, is_relative=True)
    factor = (1 if base == "%" else 0.01) if unit == "%" else factor_of(unit, base) if unit else 1
    if factor is None:
        raise ArgumentError(f"In {text!r}, {unit!r} is not a unit of {tag}, which is in {base or 'plain numbers'}.")
    return Limit(text.strip(), tag, relation, number * factor, is_relative=False)


def judge(comparison: Any, limits: list[Limit]) -> list[tuple[bool, str]]:
    """Whether each candidate keeps each budget, and a line that says so."""
    if comparison._kind == "suite":
        return _judge_suite(comparison._rows("table"), limits)
    rows, results, lines = {row["name"]: row for row in comparison._rows("table")}, comparison.results, []

    def figure(name: str, tag: str) -> Any:
        result = results.get(name)
        if not rows[name]["acceptable"] or getattr(result, "complete", True) is False:
            return None
        return rows[name][tag] if tag in rows[name] else getattr(result, tag, None)

    for name in (name for name in rows if name != comparison.baseline):
        for limit in limits:
            value, before = figure(name, limit.tag), figure(comparison.baseline, limit.tag)
            found = f"{shown(limit.tag, value)}" if value is not None else "not measured, or not in full"
            if limit.is_relative and value is not None:
                sensors = [differences.sensors_of(results[one]) for one in (name, comparison.baseline)]
                before = None if METRICS[limit.tag].unit in ("J", "W") and sensors[0] != sensors[1] else before
                found += f", {value / before - 1:+.1%}" if before else ", with no like figure in the baseline"
            holds = limit.holds(value, before)
            lines.append((holds, f"{'kept' if holds else 'BROKEN'}: {limit.text} ({name}: {found})"))
    return lines


def _judge_suite(rows: list[dict[str, Any]], limits: list[Limit]) -> list[tuple[bool, str]]:
    """A row that ran in neither folder is not judged."""
    rows, lines = [row for row in rows if row["median_s"] or row["baseline_median_s"]], []
    for limit in limits:
        broken = [row for row in rows if not limit.holds(row.get(limit.tag), row.get(f"baseline_{limit.tag}"))]
        names = "; ".join(f"{row['name']} in {row['precision']} on {row['backend']}" for row in broken[:3])
        holds = bool(rows) and not broken
        lines.append(
            (holds, f"kept: {limit.text}" if holds else f"BROKEN: {limit.text} in {len(broken)} rows ({names})")
        )
    return lines
