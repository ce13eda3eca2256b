"""Finds what differs between results: their layers, and the conditions that they were measured in."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from greenprof.analysis.basis import UnitCost, layer_scales
from greenprof.results.benchmark import Benchmark, InputSizes
from greenprof.results.comparison import Basis, Comparable, LayerChange
from greenprof.results.graph_analysis import Analysis
from greenprof.results.metered import sensors_of
from greenprof.results.publishing import on_named_hosts
from greenprof.results.records.layers import LayerRow
from greenprof.results.records.notes import Note, warning
from greenprof.results.units import shown

SENSORS_DIFFER = "sensors_differ"

_MACHINE = ("cpu", "gpus", "usable_cores", "architecture", "host")
# One function timed twice, one after the other, differs from itself by up to about this on a shared machine.
UNPAIRED_ALLOWANCE = 1.2


def warnings(results: Mapping[str, Comparable], basis: Basis | None = None) -> list[Note]:
    """Gives a note for each difference in machine, inputs or sensors that makes comparing these results unfair."""
    (first, baseline), *others = zip(results, on_named_hosts(list(results.values())), strict=True)
    notes = []
    for name, result in others:
        ours, theirs = getattr(baseline, "system", {}), getattr(result, "system", {})
        if unlike := [fact for fact in _MACHINE if ours.get(fact) != theirs.get(fact)]:
            facts = "; ".join(f"{fact}: {ours.get(fact)} against {theirs.get(fact)}" for fact in unlike[:2])
            notes.append(
                warning("machines_differ", f"{first} and {name} were measured on different machines ({facts}).")
            )
        if evidence := unlike_inputs(baseline, result, basis):
            notes.append(warning("inputs_differ", f"{first} and {name} had different inputs ({evidence})."))
        if sensors_of(baseline) != sensors_of(result):
            text = f"{name} has no energy verdict, because its sensors or methods differ from those of {first}."
            notes.append(warning(SENSORS_DIFFER, text))
    for name, result in results.items():
        if isinstance(result, Analysis) and not result.complete:
            text = f"The analysis of {name} is incomplete, so its counts are lower bounds."
            notes.append(warning("analysis_incomplete", text))
        if not isinstance(result, Analysis) and any(row.time_source == "sampled" for row in result.records.layers):
            text = f"The layer times of {name} are sampled, so a small change in a layer may be sampling error."
            notes.append(warning("layer_times_sampled", text))
    return notes


def layer_changes(
    name: str, baseline: Comparable, result: Comparable, costs: Sequence[UnitCost | None]
) -> list[LayerChange]:
    """Gives each layer's change from the baseline's layer of the same path. The largest comes first.

    `costs` are those of the baseline and of the result, which put the layers' times on the comparison's basis.
    """
    rows = [row for one in (baseline, result) if not isinstance(one, Analysis) for row in one.records.layers]
    has_backward = any(row.backward_s for row in rows)
    metric = "flops" if isinstance(result, Analysis) else "time_s" if has_backward else "self_s"
    is_sampled = any(row.time_source == "sampled" for row in rows)
    source = "counted" if metric == "flops" else "sampled" if is_sampled else "measured"
    before, after = _by_path(baseline, costs[0]), _by_path(result, costs[1])
    if not before.keys() & after.keys() and metric != "flops":
        return []
    changes = []
    for path in before | after:
        (old_type, old), (new_type, new) = before.get(path, ("", None)), after.get(path, ("", None))
        kind = f"{old_type} → {new_type}" if old_type and new_type and old_type != new_type else old_type or new_type
        change = (new or 0.0) - (old or 0.0)
        changes.append(
            LayerChange(
                name=name,
                layer=path,
                type=kind,
                metric=metric,
                baseline_value=old,
                value=new,
                change=change,
                source=source,
            )
        )
    return sorted(changes, key=lambda row: -abs(row.change))


def _by_path(result: Comparable, cost: UnitCost | None) -> dict[str, tuple[str, float]]:
    """Gives each path's type, and its FLOPs in an analysis or else its own time, forward and backward."""
    if isinstance(result, Analysis):
        entries = [(node.layer, node.op, float(node.flops or 0)) for node in result.records.layers]
    elif cost is None:  # a run that did not finish
        entries = []
    else:
        forward, backward = layer_scales(result, cost)
        # Variables' names differ between variants, so several models are told apart by their order.
        layers = _without_adapter(result.records.layers)
        models = list(dict.fromkeys(row.model for row in layers))
        prefixes = {model: f"model {number}: " if number > 1 else "" for number, model in enumerate(models, 1)}
        entries = [
            (prefixes[row.model] + row.layer, row.type, forward * row.self_s + backward * (row.backward_s or 0.0))
            for row in layers
        ]
    found: dict[str, tuple[str, float]] = {}
    for path, kind, value in entries:
        first_kind, so_far = found.get(path, (kind, 0.0))
        found[path] = (first_kind, so_far + value)
    return found


def _without_adapter(rows: Sequence[LayerRow]) -> list[LayerRow]:
    """Removes the wrapper that a recipe such as bf16 puts round its model, which would change every path."""
    if not rows or rows[0].type != "Adapted":
        return list(rows)
    inner = [dataclasses.replace(row, layer=row.layer.removeprefix("model").lstrip(".")) for row in rows[1:]]
    return _without_adapter(inner)


def unlike_inputs(baseline: Comparable, result: Comparable, basis: Basis | None = None) -> str | None:
    """Gives the evidence that two results had different inputs, or None. The `basis` may allow for some differences."""
    if basis == "item":  # the user has said what an equal amount of work is
        return None
    tokens = [getattr(one, "tokens", None) for one in (baseline, result)]
    if all(tokens) and tokens[0] != tokens[1] and basis not in ("step", "sample"):
        return f"they generated {tokens[0]:g} tokens against {tokens[1]:g}"
    if isinstance(baseline, Analysis) and isinstance(result, Analysis):
        before, after = list(baseline.input_shapes.values()), list(result.input_shapes.values())
        return f"{before} against {after}" if before != after else None
    if isinstance(baseline, Benchmark) and isinstance(result, Benchmark):
        first, second = baseline.records.input_sizes, result.records.input_sizes
        if first and second:
            return f"{baseline.inputs} against {result.inputs}" if _sizes_differ(first, second) else None
    # Steps count their samples, so their batches may differ, as they also do with accumulation.
    first_axis = 1 if basis in ("step", "sample") else 0
    return _unlike_first_layers(_first_layer_of(baseline), _first_layer_of(result), first_axis)


def _sizes_differ(first: InputSizes, second: InputSizes) -> bool:
    """Compares the kinds of input that both record. Their order does not count, since keywords may come in any."""
    pairs = zip(vars(first).values(), vars(second).values(), strict=True)
    shared = [(before, after) for before, after in pairs if before and after]
    return not shared or any(sorted(before) != sorted(after) for before, after in shared)


def _unlike_first_layers(old: LayerRow | None, new: LayerRow | None, first_axis: int) -> str | None:
    """Compares the outputs of two first layers. A run does not record its inputs, but those outputs follow them."""
    if not (old and new and old.output_shape and new.output_shape):
        return None
    is_same_layer = (old.layer, old.type, old.params) == (new.layer, new.type, new.params)
    axes = None if is_same_layer else 1  # unlike layers have only the batch in common
    if old.output_shape[first_axis:axes] == new.output_shape[first_axis:axes]:
        return None
    shapes = (shown("output_shape", row.output_shape) for row in (old, new))
    return f"their first layers gave {' against '.join(shapes)}"


def _first_layer_of(result: Comparable) -> LayerRow | None:
    """Gives the first module without children. An ONNX model has none, since its rows have no parameter totals."""
    rows = [] if isinstance(result, Analysis) else list(result.records.layers)
    leaves = (row for row, after in itertools.zip_longest(rows, rows[1:]) if not after or after.depth <= row.depth)
    return next((row for row in leaves if row.output_shape and row.total_params is not None), None)
