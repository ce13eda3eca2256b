"""Whether a comparison's candidates keep their budgets."""

from collections.abc import Sequence
from typing import NamedTuple

from greenprof.advice.limits import Limit
from greenprof.results.analysis import Analysis
from greenprof.results.comparison import CandidateRow, Comparison
from greenprof.results.metered import sensors_of
from greenprof.results.metrics import METRICS
from greenprof.results.suite import Suite
from greenprof.results.units import shown


class Outcome(NamedTuple):
    holds: bool
    text: str


def judge(comparison: Comparison | Suite, budgets: Sequence[Limit]) -> list[Outcome]:
    if isinstance(comparison, Suite):
        return [_of_suite(comparison, budget) for budget in budgets]
    rows = {row.name: row for row in comparison.records.table}
    baseline = rows.pop(comparison.baseline)
    return [_of_candidate(comparison, row, baseline, budget) for row in rows.values() for budget in budgets]


def _of_candidate(comparison: Comparison, row: CandidateRow, baseline: CandidateRow, budget: Limit) -> Outcome:
    value, before = _figure(comparison, row, budget.tag), _figure(comparison, baseline, budget.tag)
    found = "it was not measured, or not in full" if value is None else shown(budget.tag, value)
    if budget.is_relative and value is not None:
        results = comparison.records.results
        is_energy = METRICS[budget.tag].unit in ("J", "W")
        if is_energy and sensors_of(results[row.name]) != sensors_of(results[baseline.name]):
            before = None
        found += f", {value / before - 1:+.1%}" if before else ", but the baseline has no comparable figure"
    holds = budget.holds(value, before)
    return Outcome(holds, f"{'kept' if holds else 'BROKEN'}: {budget.text} ({row.name}: {found})")


def _figure(comparison: Comparison, row: CandidateRow, tag: str) -> float | None:
    result = comparison.records.results.get(row.name)
    if not row.acceptable or (isinstance(result, Analysis) and not result.complete):
        return None
    return getattr(row, tag) if hasattr(row, tag) else getattr(result, tag, None)


def _of_suite(suite: Suite, budget: Limit) -> Outcome:
    """A row that ran in neither folder is not judged."""
    rows = [row for row in suite.records.table if row.median_s or row.baseline_median_s]
    tag = budget.tag
    broken = [row for row in rows if not budget.holds(getattr(row, tag, None), getattr(row, f"baseline_{tag}", None))]
    if rows and not broken:
        return Outcome(True, f"kept: {budget.text}")
    names = "; ".join(f"{row.name} in {row.precision} on {row.backend}" for row in broken[:3])
    return Outcome(False, f"BROKEN: {budget.text} in {len(broken)} rows ({names})")
