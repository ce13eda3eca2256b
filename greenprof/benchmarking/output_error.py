"""How far a candidate's output is from the baseline's."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeGuard

from greenprof import nested

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Numbers = NDArray[Any]  # of whatever numeric type the model gives

_LARGEST = 1e299  # an overflow to infinity could not be saved as JSON


@dataclass(frozen=True)
class OutputError:
    """`relative` is the largest error over the largest value, in the output where that is worst."""

    max_abs: float | None = None
    mean_abs: float | None = None
    relative: float | None = None
    problem: str | None = None
    is_broken: bool = False


def as_numbers(value: object) -> list[Numbers]:
    """Each numeric leaf as a NumPy array of its own."""
    import numpy as np

    arrays = []
    for leaf in nested.leaves(value, _is_numeric):
        try:
            if nested.is_tensor(leaf):
                tensor = leaf.detach().cpu()
                leaf = (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()
            if (array := np.array(leaf)).dtype.kind in "biufc":
                arrays.append(array)
        except (TypeError, ValueError, RuntimeError):  # sparse, quantised or ragged
            continue
    return arrays


def are_equal(first: object, second: object) -> bool:
    import numpy as np

    ours, theirs = as_numbers(first), as_numbers(second)
    return len(ours) == len(theirs) and all(np.array_equal(a, b, True) for a, b in zip(ours, theirs, strict=True))


def between(reference: Sequence[Numbers], arrays: Sequence[Numbers]) -> OutputError:
    import numpy as np

    if not reference or not arrays:
        return OutputError()
    if [np.squeeze(a).shape for a in reference] != [np.squeeze(a).shape for a in arrays]:
        return OutputError(problem="Its output has different shapes from the baseline's, so they were not compared.")
    worst = relative = total = 0.0
    for pair in zip(reference, arrays, strict=True):
        expected, actual = (np.squeeze(array).astype(np.result_type(array, np.float64)) for array in pair)
        finite = np.isfinite(expected)
        if not np.isfinite(actual[finite]).all() or not np.array_equal(expected[~finite], actual[~finite], True):
            return OutputError(
                problem="Its output holds NaN or infinity where the baseline's does not.", is_broken=True
            )
        errors = np.abs(actual[finite] - expected[finite])
        largest = float(errors.max(initial=0))
        worst, total = max(worst, largest), total + float(errors.sum())
        relative = max(relative, largest / float(np.abs(expected[finite]).max(initial=0) or 1))
    mean = total / (sum(array.size for array in reference) or 1)
    return OutputError(min(worst, _LARGEST), min(mean, _LARGEST), min(relative, _LARGEST))


def _is_numeric(value: object) -> TypeGuard[object]:
    """A long list of numbers is taken as one array."""
    is_long_list = isinstance(value, list | tuple) and len(value) > 64 and isinstance(value[0], numbers.Number)
    return is_long_list or nested.is_array(value) or isinstance(value, numbers.Number)
