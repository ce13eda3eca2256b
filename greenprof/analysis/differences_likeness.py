"""Whether two results measured like work, and how far apart two measurements of one thing may be."""

import itertools

from greenprof.results.benchmark import Benchmark
from greenprof.results.comparison import Comparable
from greenprof.results.graph_analysis import Analysis
from greenprof.results.records.layers import LayerRow
from greenprof.results.units import shown

# One function timed twice, one after the other, differs from itself by up to about this on a shared machine.
UNPAIRED_ALLOWANCE = 1.2


def unlike_inputs(baseline: Comparable, result: Comparable) -> str | None:
    """What shows that their inputs differed, if anything does."""
    before, after = _inputs_of(baseline), _inputs_of(result)
    tokens = [getattr(one, "tokens", None) for one in (baseline, result)]
    if all(tokens) and tokens[0] != tokens[1]:
        return f"they generated {tokens[0]:g} tokens against {tokens[1]:g}"
    if before and after:
        return f"{before} against {after}" if _differ(before, after, isinstance(baseline, Analysis)) else None
    # A run does not record its inputs, but the output of its first layer follows them.
    old, new = _first_layer_of(baseline), _first_layer_of(result)
    if not (old and new and old.output_shape and new.output_shape):
        return None
    is_same_layer = (old.layer, old.type, old.params) == (new.layer, new.type, new.params)
    axes = None if is_same_layer else 1  # unlike layers have only the batch in common
    if old.output_shape[:axes] == new.output_shape[:axes]:
        return None
    shapes = (shown("output_shape", row.output_shape) for row in (old, new))
    return f"their first layers gave {' against '.join(shapes)}"


def _differ(before: str, after: str, is_ordered: bool) -> bool:
    """Keywords may come in any order, and older files record fewer kinds of input, so only shared kinds count."""
    if is_ordered:
        return before != after
    old, new = _by_kind(before), _by_kind(after)
    shared = old.keys() & new.keys()
    return not shared or any(old[kind] != new[kind] for kind in shared)


def _by_kind(inputs: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for part in sorted(inputs.split(", ")):
        kind = "length" if part.endswith("items") else "number" if part.startswith("the number") else "shape"
        found.setdefault(kind, []).append(part)
    return found


def _inputs_of(result: Comparable) -> str | None:
    if isinstance(result, Analysis):
        return str(list(result.input_shapes.values()))
    return result.inputs if isinstance(result, Benchmark) else None


def _first_layer_of(result: Comparable) -> LayerRow | None:
    """The first module that has no children. The rows of an ONNX model are kernels, which have no parameter totals."""
    rows = [] if isinstance(result, Analysis) else list(result.records.layers)
    leaves = (row for row, after in itertools.zip_longest(rows, rows[1:]) if not after or after.depth <= row.depth)
    return next((row for row in leaves if row.output_shape and row.total_params is not None), None)
