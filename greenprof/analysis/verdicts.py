"""Builds a `Comparison` from results, and from paired rounds where there are any."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from greenprof.analysis import differences
from greenprof.analysis.basis import (
    DRIFT_BETWEEN_RUNS,
    UnitCost,
    basis_of,
    changes,
    speedup_interval,
    unit_costs,
)
from greenprof.analysis.differences import UNPAIRED_ALLOWANCE
from greenprof.analysis.output_error import USUAL_TOLERANCE, OutputError
from greenprof.analysis.statistics import Interval, Judgement, judge, mean_interval, paired_ratio
from greenprof.analysis.time_split import BUSY_MACHINE
from greenprof.errors import ArgumentError
from greenprof.results.benchmark import Benchmark
from greenprof.results.comparison import (
    CandidateRow,
    Comparable,
    Comparison,
    ComparisonRecords,
    EnergyVerdict,
    OutputCheck,
    Status,
    Verdict,
)
from greenprof.results.graph_analysis import Analysis
from greenprof.results.metered import sensors_of
from greenprof.results.records.notes import Note, info, warning
from greenprof.results.result import Result, notes_of
from greenprof.results.run import Run

Aim = Literal["time", "energy"]

REJECTED = "not_acceptable"  # the code of a note on a candidate's own result

_SPEED: dict[Judgement, Verdict] = {"above": "faster", "below": "slower", "same": "same", "unclear": "unclear"}
_ENERGY: dict[Judgement, EnergyVerdict] = {"above": "more", "below": "less", "same": "same", "unclear": "unclear"}


@dataclass
class Candidate:
    """Gathers one candidate's measurements. Without a result it failed or was skipped, and `reason` says why."""

    name: str
    result: Comparable | None = None
    status: Status = "ok"
    reason: str | None = None
    is_acceptable: bool = True
    accuracy: float | None = None
    error: OutputError = dataclasses.field(default_factory=OutputError)
    code: str | None = None
    cost: UnitCost | None = None  # on the comparison's basis
    times_s: Sequence[float] = ()  # by round
    energies_j: Sequence[float] = ()  # per call, by round
    energy_doubt: float = 0.0  # a share by which all the rounds may be wrong alike


def compare_results(results: Mapping[str, Result], name: str | None = None) -> Comparison:
    """Compares results that were measured apart, with the first as the baseline."""
    members = {label: result for label, result in results.items() if isinstance(result, Comparable)}
    kinds = {result.kind for result in results.values()}
    if len(members) < len(results) or ("analysis" in kinds and len(kinds) > 1):
        raise ArgumentError(f"Compare runs and benchmarks, or analyses; these are: {', '.join(sorted(kinds))}.")
    notes = differences.warnings(members, basis := basis_of(list(members.values())))
    costs = [cost for cost in unit_costs(list(members.values()), basis) if cost]
    if kinds == {"benchmark"}:
        text = "These were measured at different times, so each interval is widened by 20% to allow for drift."
        notes.insert(0, warning("not_interleaved", text))
    elif len(kinds) > 1:
        text = "A benchmark's time is that of one call. A run's is that of one step, or without a loop of the whole."
        notes.insert(0, warning("mixed_kinds", text))
    elif any(cost.error is None for cost in costs):
        text = (
            "Each run was measured once and has too few like steps, so there is no interval and no verdict. "
            "To get both, call gp.step() in its loop, or pass the functions themselves to gp.compare."
        )
        notes.insert(0, warning("single_runs", text))
    elif costs:
        text = (
            "Times come from the steady steps, without set-up, evaluation or rare checkpoints. "
            f"Intervals allow {DRIFT_BETWEEN_RUNS:.0%} for the machine's drift between runs."
        )
        notes.insert(0, info("steady_steps", text))
    for label, result in members.items():
        notes += [note.about(label) for note in notes_of(result) if note.code in BUSY_MACHINE]
    candidates = [Candidate(label, result) for label, result in members.items()]
    for candidate in candidates:
        candidate.reason = _objection_to(members[candidate.name])
        candidate.is_acceptable = candidate.reason is None
    return build(candidates, name, notes)


def _objection_to(result: Comparable) -> str | None:
    if isinstance(result, Run) and result.status != "ok":
        return f"Its status is {result.status}, so it did not do all of its work."
    return next((note.text for note in notes_of(result) if note.code == REJECTED), None)


def build(
    candidates: Sequence[Candidate],
    name: str | None,
    notes: Sequence[Note],
    *,
    goal: str | None = None,
    aim: Aim = "time",
) -> Comparison:
    """Builds a comparison, whose baseline is the first candidate that has a result and ran to its end."""
    measured = [one for one in candidates if one.result is not None]
    results = {one.name: one.result for one in candidates if one.result is not None}
    basis = basis_of(list(results.values()))
    for candidate, cost in zip(measured, unit_costs(list(results.values()), basis), strict=True):
        candidate.cost = cost
    baseline = next((one for one in measured if one.cost), measured[0])
    rows = [_row(one, baseline) for one in candidates]
    by_layer, by_subject, reference = [], [], results[baseline.name]
    for one in (one for one in measured if one is not baseline):
        by_layer += differences.layer_changes(one.name, reference, results[one.name], [baseline.cost, one.cost])
        if baseline.cost and one.cost:
            by_subject += changes(one.name, (reference, baseline.cost), (results[one.name], one.cost))
    names = [one.name for one in candidates[:3]] + (["…"] if candidates[3:] else [])
    return Comparison(
        name=name or " vs ".join(names),
        baseline=baseline.name,
        best=_best([row for row in rows if not _is_lower_bound(results.get(row.name))], baseline.name, aim),
        basis=basis,
        rounds=len(baseline.times_s) or None,
        goal=goal,
        records=ComparisonRecords(table=rows, layers=by_layer, changes=by_subject, results=results, note_details=notes),
    )


def _row(candidate: Candidate, baseline: Candidate) -> CandidateRow:
    """Gives a candidate's own figures, and how its time and its energy stand to the baseline's."""
    row, reference = _own_figures(candidate), _own_figures(baseline)
    if candidate.result is None or baseline.result is None:
        return row
    if candidate is baseline:
        row = dataclasses.replace(row, verdict="baseline", speedup=1.0 if row.median_s else None)
        return dataclasses.replace(row, energy_verdict="baseline", energy_ratio=1.0) if row.energy_per_call_j else row
    if row.median_s and reference.median_s:
        ratio, interval = reference.median_s / row.median_s, _unpaired_interval(baseline, candidate)
        if candidate.times_s:
            ratio, interval = paired_ratio(baseline.times_s, candidate.times_s)
        low, high = interval or (None, None)
        verdict = _SPEED[judge(ratio, interval)]
        row = dataclasses.replace(row, speedup=ratio, speedup_low=low, speedup_high=high, verdict=verdict)
        if verdict == "faster" and isinstance(candidate.result, Benchmark) and isinstance(baseline.result, Benchmark):
            row = dataclasses.replace(row, break_even_calls=_break_even_calls(baseline.result, candidate.result, ratio))
    is_alike = sensors_of(candidate.result) == sensors_of(baseline.result)
    if row.energy_per_call_j and reference.energy_per_call_j and is_alike:
        ratio, interval = row.energy_per_call_j / reference.energy_per_call_j, None
        logs = [math.log(a / b) for a, b in zip(candidate.energies_j, baseline.energies_j, strict=False)]
        if bounds := mean_interval(logs):
            bias = math.hypot(candidate.energy_doubt, baseline.energy_doubt)
            ratio = math.exp(statistics.fmean(logs))
            interval = (math.exp(bounds[0] - bias), math.exp(bounds[1] + bias))
        low, high = interval or (None, None)
        row = dataclasses.replace(row, energy_ratio=ratio, energy_ratio_low=low, energy_ratio_high=high)
        row = dataclasses.replace(row, energy_verdict=_ENERGY[judge(ratio, interval)])
    return row


def _break_even_calls(baseline: Benchmark, result: Benchmark, speedup: float) -> int | None:
    """Counts the calls after which a candidate has made up for a slow first call, such as one that compiles it."""
    extra_s = (result.first_call_s or 0.0) - (baseline.first_call_s or 0.0)
    is_notable = extra_s > max(0.5, 2 * baseline.median_s)
    return 1 + math.ceil(extra_s / (baseline.median_s * (1 - 1 / speedup))) if is_notable else None


def _own_figures(candidate: Candidate) -> CandidateRow:
    """Gives a candidate's row without its ratios to the baseline."""
    return CandidateRow(
        name=candidate.name,
        status=candidate.status,
        reason=candidate.reason,
        acceptable=candidate.is_acceptable and candidate.result is not None,
        max_abs_error=candidate.error.max_abs,
        relative_error=candidate.error.relative,
        cosine=candidate.error.cosine,
        top1_agreement=candidate.error.agreement,
        output_check=_output_check(candidate),
        code=candidate.code,
        **(_figures_of(candidate.result, candidate.cost) if candidate.result else {}),
    )


def _figures_of(result: Comparable, cost: UnitCost | None) -> dict[str, Any]:
    """Gives the columns of a candidate's row that come from its result."""
    if isinstance(result, Analysis):
        counts = {tag: getattr(result, tag) for tag in ("params", "macs", "flops", "peak_activation_bytes")}
        return counts | {"model_bytes": result.param_bytes}
    figures = {tag: getattr(result, tag) for tag in ("items_per_s", "peak_rss_bytes", "peak_rss_delta_bytes")}
    figures["peak_allocated_bytes"] = sum(gpu.peak_allocated_bytes or 0 for gpu in result.records.gpus) or None
    figures["energy_per_call_j"] = cost.energy_j if cost else None
    if isinstance(result, Run):
        return figures | {"median_s": cost.time_s if cost else None, "peak_tensor_bytes": result.peak_tensor_bytes}
    units = round(result.median_s / cost.time_s, 9) if cost and cost.time_s else 1
    times_s = {tag: getattr(result, tag) for tag in ("median_s", "mean_s", "p95_s", "p99_s")}
    figures |= {tag: time_s and time_s / units for tag, time_s in times_s.items()}
    return figures | {tag: getattr(result, tag) for tag in ("accuracy", "params", "model_bytes", "macs")}


def _output_check(candidate: Candidate) -> OutputCheck | None:
    """Says how a candidate's output stands to the baseline's. Saved results keep no outputs, and get None."""
    error = candidate.error
    if not candidate.times_s:
        return None
    if error.relative is None or error.unexcused is None:
        return "different" if error.is_broken else "unchecked"
    if not error.is_close:
        return "different"
    return "close" if error.relative > USUAL_TOLERANCE or error.changes_answers else "same"


def _unpaired_interval(baseline: Candidate, candidate: Candidate) -> Interval | None:
    """Gives the interval of the speed-up between two results that were measured at different times."""
    old, new = baseline.result, candidate.result
    if not (baseline.cost and candidate.cost):
        return None
    if not isinstance(old, Benchmark) or not isinstance(new, Benchmark):
        return speedup_interval(baseline.cost, candidate.cost)
    if not (old.median_low_s and old.median_high_s and new.median_low_s and new.median_high_s):
        return None
    to_basis = (baseline.cost.time_s / old.median_s) / (candidate.cost.time_s / new.median_s)
    low, high = old.median_low_s / new.median_high_s, old.median_high_s / new.median_low_s
    return to_basis * low / UNPAIRED_ALLOWANCE, to_basis * high * UNPAIRED_ALLOWANCE


def _is_lower_bound(result: Comparable | None) -> bool:
    return isinstance(result, Analysis) and result.is_lower_bound("flops")


def _best(rows: Sequence[CandidateRow], baseline: str, aim: Aim) -> str:
    """Names the best candidate. Where there are intervals, the baseline stays best until one is shown to beat it."""
    usable = [row for row in rows if row.acceptable]
    is_baseline_usable = any(row.name == baseline for row in usable)
    if aim == "energy":
        costs = {row.name: row.energy_ratio or 0.0 for row in usable if row.energy_verdict == "less"}
    elif is_baseline_usable and any(row.speedup_low for row in rows):
        costs = {row.name: -(row.speedup or 0.0) for row in usable if row.verdict == "faster"}
    else:
        costs = {row.name: row.median_s or row.flops or 0.0 for row in usable}
    return min(costs, key=costs.__getitem__, default=baseline)
