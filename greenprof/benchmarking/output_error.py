"""The arrays in a call's inputs or outputs: copies of them, and how far two sets are apart."""

import copy
import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from greenprof.results.schema import Row


def is_array(value: Any) -> bool:
    return hasattr(type(value), "shape") and hasattr(type(value), "dtype")


def leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if (
        is_array(value)
        or isinstance(value, numbers.Number)
        or (depth < 6 and isinstance(value, list | tuple) and len(value) > 64 and isinstance(value[0], numbers.Number))
    ):
        yield value
    elif depth < 6:
        if dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
            value = vars(value)
        for item in value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ():
            yield from leaves(item, depth + 1)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested lists, tuples and dicts, with `function` applied to each array."""
    if is_array(value):
        return function(value)
    if type(value) is dict:
        return {key: mapped(function, item) for key, item in value.items()}
    return type(value)(mapped(function, item) for item in value) if type(value) in (list, tuple) else value


def copied(value: Any) -> Any:
    """One array given twice stays one array: self-attention takes a faster path then."""
    copies: dict[int, Any] = {}

    def copy_of(array: Any) -> Any:
        if id(array) not in copies:
            is_tensor = hasattr(array, "detach")
            copies[id(array)] = (
                array.detach().clone().requires_grad_(array.requires_grad) if is_tensor else copy.copy(array)
            )
        return copies[id(array)]

    return mapped(copy_of, value)


def as_numbers(value: Any) -> list[Any]:
    """Each numeric leaf as a numpy array of its own."""
    import numpy as np

    arrays = []
    for leaf in leaves(value):
        try:
            if hasattr(leaf, "detach"):
                leaf = leaf.detach().cpu()
                leaf = (leaf.float() if leaf.is_floating_point() and leaf.element_size() < 4 else leaf).numpy()
            if (array := np.array(leaf)).dtype.kind in "biufc":
                arrays.append(array)
        except (TypeError, ValueError, RuntimeError):  # sparse, quantised or ragged
            continue
    return arrays


def are_equal(first: Any, second: Any) -> bool:
    import numpy as np

    ours, theirs = as_numbers(first), as_numbers(second)
    return len(ours) == len(theirs) and all(np.array_equal(a, b, True) for a, b in zip(ours, theirs, strict=True))


def error_between(reference: list[Any], arrays: list[Any]) -> Row:
    """`relative_error` is the largest error over the largest value, in the output where that is worst."""
    import numpy as np

    if not reference or not arrays:
        return {}
    if [np.squeeze(a).shape for a in reference] != [np.squeeze(a).shape for a in arrays]:
        return {"reason": "Its output has other shapes than the baseline's."}
    worst = relative = total = 0.0
    for expected, actual in zip(reference, arrays, strict=True):
        expected, actual = (np.squeeze(a).astype(np.result_type(a, np.float64)) for a in (expected, actual))
        finite = np.isfinite(expected)
        if not np.isfinite(actual[finite]).all() or not np.array_equal(expected[~finite], actual[~finite], True):
            return {"acceptable": False, "reason": "Its output holds NaN or infinity where the baseline's does not."}
        errors = np.abs(actual[finite] - expected[finite])
        error, total = float(errors.max(initial=0)), total + float(errors.sum())
        worst, relative = max(worst, error), max(relative, error / (np.abs(expected[finite]).max(initial=0) or 1))
    mean = total / (sum(array.size for array in reference) or 1)
    found = {"max_abs_error": worst, "mean_abs_error": mean, "relative_error": float(relative)}
    return {tag: min(value, 1e299) for tag, value in found.items()}


def described(value: Any) -> str | None:
    shapes = ["×".join(map(str, leaf.shape)) or "scalar" for leaf in leaves(value) if is_array(leaf)]
    return ", ".join(shapes[:8]) or None
