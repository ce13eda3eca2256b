"""Builds a `Comparison` from results, and from paired rounds where there are any."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from greenprof.benchmarking import differences
from greenprof.benchmarking.statistics import Interval, mean_interval, paired_ratio, verdict
from greenprof.errors import ArgumentError
from greenprof.results.comparison import Comparison
from greenprof.results.result import now
from greenprof.results.schema import Row

# One function timed twice, one after the other, differs from itself by up to about this on a shared machine.
UNPAIRED_ALLOWANCE = 1.2


@dataclass
class Entry:
    """One candidate. Without a result it failed or was skipped, and `row` says why."""

    name: str
    result: Any = None
    row: Row = field(default_factory=dict)
    times_s: Sequence[float] = ()  # by round
    energies_j: Sequence[float] = ()  # per call, by round


def of_results(results: dict[str, Any], name: str | None = None) -> Comparison:
    kinds = {result._kind for result in results.values()}
    if not kinds <= {"run", "benchmark"} and kinds != {"analysis"}:
        raise ArgumentError(f"Compare runs and benchmarks, or analyses; these are: {', '.join(sorted(kinds))}.")
    notes = differences.warnings(results)
    if "run" in kinds:
        notes.insert(0, "Single runs give no interval, and so no verdict. For one, give gp.compare the functions.")
    elif "benchmark" in kinds:
        notes.insert(0, "These were not interleaved, so each interval is widened by 20% for the machine's drift.")
    if len(kinds) > 1:
        notes.append("A run is a whole block, and a benchmark is one call.")
    entries = [Entry(label, result) for label, result in results.items()]
    for entry in entries:
        if (status := getattr(entry.result, "status", "ok")) != "ok":
            entry.row = {"acceptable": False, "reason": f"Its status is {status}: it did not do all its work."}
    return build(entries, name, notes)


def build(
    entries: list[Entry], name: str | None, notes: list[str], *, goal: str | None = None, aim: str = "time"
) -> Comparison:
    measured = [entry for entry in entries if entry.result is not None]
    baseline = measured[0]
    rows = [_row(entry, baseline) for entry in entries]
    changes = (differences.layer_changes(e.name, baseline.result, e.result) for e in measured[1:])
    return Comparison._from(
        {
            "name": name or " vs ".join(entry.name for entry in entries[:3]) + (" vs …" if entries[3:] else ""),
            "created": now(),
            "notes": notes,
            "baseline": baseline.name,
            "best": _best(rows, baseline.name, aim),
            "rounds": len(baseline.times_s) or None,
            "goal": goal,
            "table": rows,
            "layers": [row for change in changes for row in change],
            "results": {entry.name: entry.result for entry in measured},
        }
    )


def _row(entry: Entry, baseline: Entry) -> Row:
    row: Row = {"name": entry.name, "status": "ok", "acceptable": entry.result is not None}
    if entry.result is None:
        return row | entry.row
    row |= differences.figures_of(entry.result)
    reference = differences.figures_of(baseline.result)
    if entry is baseline:
        row |= {"verdict": "baseline", "speedup": 1.0 if row["median_s"] else None}
        row |= {"energy_verdict": "baseline", "energy_ratio": 1.0} if row["energy_per_call_j"] else {}
        return row | entry.row
    if row["median_s"] and reference["median_s"]:
        ratio, interval = reference["median_s"] / row["median_s"], _unpaired(baseline.result, entry.result)
        if entry.times_s:
            ratio, interval = paired_ratio(baseline.times_s, entry.times_s)
        row |= _judged("speedup", ratio, interval) | {
            "verdict": verdict(ratio, interval, above="faster", below="slower")
        }
    is_alike = differences.sensors_of(entry.result) == differences.sensors_of(baseline.result)
    if row["energy_per_call_j"] and reference["energy_per_call_j"] and is_alike:
        ratio, interval = row["energy_per_call_j"] / reference["energy_per_call_j"], None
        logs = [math.log(a / b) for a, b in zip(entry.energies_j, baseline.energies_j, strict=False) if a and b]
        if bounds := mean_interval(logs):
            ratio, interval = math.exp(sum(logs) / len(logs)), (math.exp(bounds[0]), math.exp(bounds[1]))
        row |= _judged("energy_ratio", ratio, interval)
        row["energy_verdict"] = verdict(ratio, interval, above="more", below="less")
    return row | entry.row


def _judged(tag: str, ratio: float, interval: Interval | None) -> Row:
    return {tag: ratio} | ({f"{tag}_low": interval[0], f"{tag}_high": interval[1]} if interval else {})


def _unpaired(baseline: Any, result: Any) -> Interval | None:
    if not all(getattr(one, "median_low_s", None) and one.median_high_s for one in (baseline, result)):
        return None
    low, high = baseline.median_low_s / result.median_high_s, baseline.median_high_s / result.median_low_s
    return low / UNPAIRED_ALLOWANCE, high * UNPAIRED_ALLOWANCE


def _best(rows: list[Row], baseline: str, aim: str) -> str:
    """The baseline stays best until another is shown to beat it, wherever intervals can show that."""
    usable = [row for row in rows if row["acceptable"]]
    if aim == "energy":
        better = [row for row in usable if row.get("energy_verdict") == "less"]
        return min(better, key=lambda row: row["energy_ratio"], default={"name": baseline})["name"]
    if any(row.get("speedup_low") for row in rows):
        better = [row for row in usable if row.get("verdict") == "faster"]
        return max(better, key=lambda row: row["speedup"], default={"name": baseline})["name"]
    return min(usable, key=lambda row: row["median_s"] or row["flops"] or 0, default={"name": baseline})["name"]


def conclusion(row: Row) -> str:
    """A row's verdict in plain words."""
    if row["status"] != "ok" or row["verdict"] in (None, "baseline"):
        return row["status"] if row["status"] != "ok" else row["verdict"] or ""
    factor = max(row["speedup"], 1 / row["speedup"])
    if row["verdict"] in ("faster", "slower"):
        return f"{factor:.2f}× {row['verdict']}" if factor >= 1.2 else f"{factor - 1:.0%} {row['verdict']}"
    return "the same, within 2%" if row["verdict"] == "same" else "unclear"
