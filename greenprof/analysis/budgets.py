"""Judges whether a comparison's candidates keep their budgets."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from greenprof.analysis.basis import basis_of
from greenprof.analysis.differences import UNPAIRED_ALLOWANCE, unlike_inputs
from greenprof.analysis.limits import Limit
from greenprof.analysis.statistics import Interval
from greenprof.analysis.verdicts import compare_results
from greenprof.errors import ArgumentError
from greenprof.results.comparison import CandidateRow, Comparable, Comparison
from greenprof.results.graph_analysis import Analysis
from greenprof.results.metered import Metered, sensors_of
from greenprof.results.metrics import METRICS, is_energy
from greenprof.results.result import summary_of
from greenprof.results.run import Run
from greenprof.results.suite import CaseRow, Suite
from greenprof.results.units import shown

_ON_THE_BASIS = ("median_s", "mean_s", "p95_s", "p99_s", "energy_per_call_j")
_WITHIN_THE_NOISE = "; that is within the noise, so it is unclear"
_RSS_NOISE_BYTES = 8 << 20  # the allocator and the libraries' own caches differ by this much between processes


class BudgetOutcome(NamedTuple):
    """Says whether one budget was kept, with the line to print."""

    holds: bool
    text: str
    is_unclear: bool = False  # measuring again could well give the other outcome


def judge(
    judged: Comparison | Suite | Comparable, budgets: Sequence[Limit], *, allow_unclear: bool = True
) -> list[BudgetOutcome]:
    """Judges each budget for each candidate, for a suite as a whole, or for one result, which has no baseline."""
    if isinstance(judged, Suite):
        outcomes = [_of_suite(judged, budget) for budget in budgets]
    elif isinstance(judged, Comparison):
        rows = {row.name: row for row in judged.records.table}
        baseline = rows.pop(judged.baseline)
        outcomes = [_of_candidate(judged, row, baseline, budget) for row in rows.values() for budget in budgets]
    else:
        if relative := next((budget for budget in budgets if budget.is_relative), None):
            raise ArgumentError(f"{relative.text!r} is a change from a baseline, so give two results.")
        alone = compare_results({judged.name: judged})
        (row,) = alone.records.table
        outcomes = [_of_candidate(alone, row, row, budget) for budget in budgets]
    return [_worded(outcome, allow_unclear) for outcome in outcomes]


def _worded(outcome: BudgetOutcome, allow_unclear: bool) -> BudgetOutcome:
    if outcome.holds or not outcome.is_unclear:
        return outcome._replace(text=f"{'kept' if outcome.holds else 'BROKEN'}: {outcome.text}")
    if allow_unclear:
        return outcome._replace(holds=True, text=f"unclear, and allowed: {outcome.text}")
    return outcome._replace(text=f"BROKEN: {outcome.text}")


def _of_candidate(comparison: Comparison, row: CandidateRow, baseline: CandidateRow, budget: Limit) -> BudgetOutcome:
    def outcome(holds: bool, found: str, is_unclear: bool = False) -> BudgetOutcome:
        return BudgetOutcome(holds, f"{budget.text} ({row.name}: {found})", is_unclear)

    result, reference = (comparison.records.results.get(one.name) for one in (row, baseline))
    basis = comparison.basis
    if not budget.is_relative and result is not None and basis != (own := basis_of([result])):
        # An absolute limit must not change its meaning with the baseline.
        row, basis = dataclasses.replace(row, **_times_alone(result)), own
    value, before = _figure(row, result, budget.tag), _figure(baseline, reference, budget.tag)
    if value is None or result is None:
        return outcome(False, "it was not measured, or not in full")
    is_on_basis = budget.tag in _ON_THE_BASIS
    found = shown(budget.tag, value) + f" per {basis}" * (is_on_basis and basis in ("item", "sample", "step"))
    if budget.is_upper and _is_lower_bound(result, budget.tag):
        return outcome(False, f"{found} is only a lower bound, because it was not measured in full")
    if not budget.is_relative:
        return outcome(budget.holds(value), found)
    if before is None or reference is None or not _are_comparable(reference, result, budget):
        return outcome(False, f"{found}, but the baseline has no comparable figure")
    is_a_rate = is_on_basis or budget.tag == "items_per_s" or (budget.tag, basis) == ("step_s", "step")
    evidence = unlike_inputs(reference, result, basis if is_a_rate else None)
    if evidence := evidence or (None if is_a_rate and basis == "item" else _unlike_items(reference, result)):
        return outcome(False, f"{found}, but the inputs differ from the baseline's: {evidence}")
    holds = budget.holds(value, before)
    if not before:
        return outcome(holds, f"{found}, against 0")
    # The interval of runs is that of their steady steps, and says nothing of their other times.
    low, high = _noise(
        row, budget.tag, value, before, has_interval=not isinstance(result, Run) or budget.tag in ("median_s", "step_s")
    )
    found += f", {value / before - 1:+.1%}"
    if budget.holds(low, 1.0) == budget.holds(high, 1.0):
        return outcome(holds, found)
    return outcome(
        holds, f"{found}; that is within the noise, {low - 1:+.1%} to {high - 1:+.1%}, so it is unclear", True
    )


def _times_alone(result: Comparable) -> dict[str, Any]:
    """Gives the figures that follow the basis, on the basis that a result has by itself."""
    (row,) = compare_results({result.name: result}).records.table
    return {tag: getattr(row, tag) for tag in _ON_THE_BASIS}


def _figure(row: CandidateRow, result: Comparable | None, tag: str) -> float | None:
    has_nan = row.output_check == "different" and row.relative_error is None
    if not row.acceptable and (has_nan or row.output_check is None):  # other answers alone spoil no figure
        return None
    own: float | None = getattr(row, tag, None)
    return getattr(result, tag, None) if own is None else own


def _is_lower_bound(result: Comparable, tag: str) -> bool:
    if isinstance(result, Analysis):
        return result.is_lower_bound(tag)
    if is_energy(tag):
        return result.energy_status == "partial"
    return any((row.metric, row.source) == (tag, "lower bound") for row in summary_of(result))


def _are_comparable(reference: Comparable, result: Comparable, budget: Limit) -> bool:
    if not budget.is_upper and _is_lower_bound(reference, budget.tag):
        return False
    return not is_energy(budget.tag) or sensors_of(reference) == sensors_of(result)


def _unlike_items(reference: Comparable, result: Comparable) -> str | None:
    before, after = (getattr(one, "items", None) if isinstance(one, Metered) else None for one in (reference, result))
    return f"{before:g} items against {after:g}" if before and after and before != after else None


def _noise(row: CandidateRow, tag: str, value: float, before: float, *, has_interval: bool) -> Interval:
    """Gives the ratios to the baseline that the measurements cannot tell from the one that was found."""
    ratio, unit = value / before, METRICS[tag].unit
    if "rss" in tag:
        return max(0.0, ratio - _RSS_NOISE_BYTES / abs(before)), ratio + _RSS_NOISE_BYTES / abs(before)
    if is_energy(tag) and row.energy_ratio and row.energy_ratio_low and row.energy_ratio_high:
        return ratio * row.energy_ratio_low / row.energy_ratio, ratio * row.energy_ratio_high / row.energy_ratio
    if not is_energy(tag) and unit not in ("s", "items/s", "tokens/s"):
        return ratio, ratio
    if is_energy(tag) or not (has_interval and row.speedup and row.speedup_low and row.speedup_high):
        return ratio / UNPAIRED_ALLOWANCE, ratio * UNPAIRED_ALLOWANCE
    if unit != "s":
        return ratio * row.speedup_low / row.speedup, ratio * row.speedup_high / row.speedup
    # Interleaved rounds pair the times, so their interval need not hold the ratio of the two medians.
    middle = 1 / row.speedup if tag == "median_s" else ratio
    return min(ratio, middle * row.speedup / row.speedup_high), max(ratio, middle * row.speedup / row.speedup_low)


def _of_suite(suite: Suite, budget: Limit) -> BudgetOutcome:
    """Judges one budget over a suite's rows. A row that ran in neither folder is left out."""

    def holds(row: CaseRow, scale: float = 1.0) -> bool:
        value, before = getattr(row, budget.tag, None), getattr(row, f"baseline_{budget.tag}", None)
        is_bound = budget.is_upper and is_energy(budget.tag) and row.energy_status == "partial"
        return not is_bound and budget.holds(value and value * scale, before)

    rows = [row for row in suite.records.table if row.median_s or row.baseline_median_s]
    broken = [row for row in rows if not holds(row)]
    in_favour = 1 / UNPAIRED_ALLOWANCE if budget.is_upper else UNPAIRED_ALLOWANCE
    if rows and not broken:
        is_unclear = budget.is_relative and not all(holds(row, 1 / in_favour) for row in rows)
        return BudgetOutcome(True, budget.text + _WITHIN_THE_NOISE * is_unclear, is_unclear)
    names = "; ".join(f"{row.name} in {row.precision} on {row.backend}" for row in broken[:3])
    is_unclear = bool(rows) and budget.is_relative and all(holds(row, in_favour) for row in broken)
    noise = _WITHIN_THE_NOISE * is_unclear
    return BudgetOutcome(False, f"{budget.text} in {len(broken)} rows ({names}){noise}", is_unclear)
