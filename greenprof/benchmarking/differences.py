"""What differs between results: their figures, their layers, and the conditions that they were measured in."""

from collections.abc import Iterable
from typing import Any

from greenprof.results.comparison import COPIED_METRICS
from greenprof.results.schema import Row

_MACHINE = ("cpu", "gpus", "usable_cores", "architecture", "host")
# Where a run or an analysis calls one of a comparison's columns something else.
_ALSO_CALLED = {"median_s": "wall_s", "energy_per_call_j": "energy_j", "model_bytes": "param_bytes"}


def distinct(names: Iterable[str]) -> list[str]:
    found: list[str] = []
    for name in names:
        candidate, number = name, 1
        while candidate in found:
            number += 1
            candidate = f"{name} #{number}"
        found.append(candidate)
    return found


def figures_of(result: Any) -> Row:
    row = {tag: getattr(result, tag, getattr(result, _ALSO_CALLED.get(tag, tag), None)) for tag in COPIED_METRICS}
    peaks = [gpu["peak_allocated_bytes"] or 0 for gpu in getattr(result, "_stored_rows", {}).get("gpus", [])]
    return row | {"peak_allocated_bytes": sum(peaks) or None}


def sensors_of(result: Any) -> set[tuple[str, str, str]]:
    return sensors_in(result._stored_rows.get("energy", []))


def sensors_in(rows: list[Row]) -> set[tuple[str, str, str]]:
    return {(r["sensor"], r["domain"], str(r["method"]).partition(",")[0] + r["status"]) for r in rows if r["counted"]}


def warnings(results: dict[str, Any]) -> list[str]:
    (first, baseline), *others = results.items()
    notes = []
    for name, result in others:
        ours, theirs = getattr(baseline, "system", {}), getattr(result, "system", {})
        if unlike := [fact for fact in _MACHINE if ours.get(fact) != theirs.get(fact)]:
            facts = "; ".join(f"{fact}: {ours.get(fact)} against {theirs.get(fact)}" for fact in unlike[:2])
            notes.append(f"{first} and {name} were measured on different machines ({facts}).")
        if None not in (pair := (_work_of(baseline), _work_of(result))) and pair[0] != pair[1]:
            notes.append(f"{first} and {name} had different inputs ({pair[0]} against {pair[1]}).")
        if getattr(baseline, "items", None) != getattr(result, "items", None):
            notes.append(f"{first} and {name} handle different numbers of items: compare their throughput.")
        if sensors_of(baseline) != sensors_of(result):
            notes.append(f"{name} has no energy verdict: its sensors or methods differ from those of {first}.")
    for name, result in results.items():
        if getattr(result, "complete", True) is False:
            notes.append(f"The analysis of {name} is incomplete, so its counts are lower bounds.")
    return notes


def _work_of(result: Any) -> str | None:
    """A run does not record inputs, but the shape of its model's output follows them."""
    if result._kind == "run":
        return next((f"output {row['output_shape']}" for row in result._rows("layers") if row["output_shape"]), None)
    return result.inputs if result._kind == "benchmark" else str(list(result.input_shapes.values()))


def layer_changes(name: str, baseline: Any, result: Any) -> list[Row]:
    """Layers are matched by path. The largest change comes first."""
    metric = "flops" if result._kind == "analysis" else "self_s"
    before, after = _by_path(baseline, metric), _by_path(result, metric)
    if not before.keys() & after.keys() and metric == "self_s":
        return []
    rows = []
    for path in before | after:
        (old_type, old), (new_type, new) = before.get(path, (None, None)), after.get(path, (None, None))
        kind = f"{old_type} → {new_type}" if old_type and new_type and old_type != new_type else old_type or new_type
        row = {"name": name, "layer": path, "type": kind, "metric": metric, "baseline_value": old, "value": new}
        rows.append(row | {"change": (new or 0) - (old or 0)})
    return sorted(rows, key=lambda row: -abs(row["change"]))


def _by_path(result: Any, metric: str) -> dict[str, tuple[Any, Any]]:
    """Variables' names differ between variants, so several models are told apart by their order."""
    found: dict[str, tuple[Any, Any]] = {}
    models = list(dict.fromkeys(row.get("model") for row in result._rows("layers")))
    for row in result._rows("layers"):
        number = models.index(row.get("model"))
        path = f"model {number + 1}: {row['layer']}" if number else row["layer"]
        kind, value = found.get(path, (row.get("type") or row["op"], 0))
        found[path] = (kind, value + (row[metric] or 0))
    return found
