"""Measures how far a candidate's output is from the baseline's, by measures that suit each output."""

from __future__ import annotations

import dataclasses
import inspect
import numbers
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

from greenprof.torch_utils import nested
from greenprof.torch_utils.example_inputs import Arguments
from greenprof.torch_utils.nested import Path

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Numbers = NDArray[Any]  # of whatever type the model gives


USUAL_TOLERANCE = 0.02
LEAST_COSINE, LEAST_AGREEMENT = 0.98, 0.99
_MOST_ERROR_OF_A_CLOSE_OUTPUT = 0.25  # a cosine is blind to scale, and a mean to one bad row
_LARGEST = 1e299  # an overflow to infinity could not be saved as JSON
_NOT_FINITE = "Its output holds NaN or infinity where the baseline's does not."
_VARIES = "Its output was not checked, because the baseline's own answers vary between calls."
_EMBEDDING_WORDS = ("hidden_state", "embed", "pooler")
_NARROWEST_EMBEDDING, _WIDEST_EMBEDDING = 32, 8192


class Output(NamedTuple):
    """Holds one array that a call returned, with its path of names or positions in the returned value."""

    path: nested.Path
    values: Numbers
    role: str  # "logits", "embeddings", "tokens", "labels" or "values"
    real: Numbers | None = None  # along its first two axes, the positions that are not padding

    @property
    def is_named(self) -> bool:
        return any(isinstance(step, str) for step in self.path)


@dataclass(frozen=True)
class OutputError:
    """Holds how far outputs are from the baseline's, each figure from the output where it is worst.

    `relative` is the largest error over the largest value.
    """

    max_abs: float | None = None
    mean_abs: float | None = None
    relative: float | None = None
    cosine: float | None = None
    agreement: float | None = None
    # The largest relative error among the outputs that their own measure does not show to be close.
    unexcused: float | None = None
    problem: str | None = None
    is_broken: bool = False
    has_no_reference: bool = False  # the baseline gives no output, or none that it repeats

    @property
    def is_close(self) -> bool:
        return self.unexcused is not None and self.unexcused <= USUAL_TOLERANCE

    @property
    def changes_answers(self) -> bool:
        return self.agreement is not None and self.agreement < LEAST_AGREEMENT


def between(reference: Sequence[Output], outputs: Sequence[Output], varying: Collection[Path] = ()) -> OutputError:
    """Measures the error of a call's outputs. `varying` names those to leave out, as `varying_between` finds them."""
    if not reference:
        return OutputError(has_no_reference=True)
    pairs = [pair for pair in _matched(reference, outputs) if _group_of(pair[0]) not in varying]
    reference = [one for one in reference if _group_of(one) not in varying]
    outputs = [one for one in outputs if _group_of(one) not in varying]
    if not reference:
        return OutputError(problem=_VARIES, has_no_reference=True)
    if not pairs:
        return OutputError(problem="It gives no output that can be compared.")
    if _has_floats(reference) and not _has_floats(expected for expected, _ in pairs):
        return OutputError(problem="None of the baseline's floating-point outputs could be matched.")
    if not all(_are_alike(expected, actual) for expected, actual in pairs) or _lists_differ(reference, outputs):
        return OutputError(problem="Its output has different shapes from the baseline's, so they were not compared.")
    errors = [_of_pair(*pair) for pair in pairs]
    sizes = [expected.values.size for expected, _ in pairs]
    total = sum(size * (error.mean_abs or 0.0) for size, error in zip(sizes, errors, strict=True))
    error = worst(errors)
    if error.is_broken:
        return error
    partly = f"Only {len(pairs)} of the baseline's {len(reference)} outputs could be matched and compared."
    mean_abs = None if error.max_abs is None else min(total / (sum(sizes) or 1), _LARGEST)
    return dataclasses.replace(error, mean_abs=mean_abs, problem=partly if len(pairs) < len(reference) else None)


def varying_between(first: Sequence[Output], again: Sequence[Output]) -> set[Path]:
    """Finds the outputs for which two calls of the same work gave different answers."""
    by_path = {output.path: [output] for output in again}
    return {_group_of(one) for one in first if not between([one], by_path.get(one.path, [])).is_close}


def _group_of(output: Output) -> Path:
    """Gives the path by which an output varies. A list's numbers vary together, though some repeat by chance."""
    is_item = not output.values.ndim and output.path and isinstance(output.path[-1], int)
    return output.path[:-1] if is_item else output.path


def _lists_differ(reference: Sequence[Output], outputs: Sequence[Output]) -> bool:
    """Says whether a list of like items, such as token ids or images, has another length."""

    def lengths(side: Sequence[Output]) -> Counter[tuple[Path, tuple[int, ...]]]:
        items = (one for one in side if one.path and isinstance(one.path[-1], int))
        return Counter((one.path[:-1], one.values.shape) for one in items)

    expected, actual = lengths(reference), lengths(outputs)
    # A lone array may be the first of a model's outputs, without the rest.
    return any(actual[path, shape] not in (0, bool(shape), length) for (path, shape), length in expected.items())


def worst(errors: Sequence[OutputError]) -> OutputError:
    """Combines the errors of several outputs, or of several inputs, into the worst of each figure."""
    if failed := [error for error in errors if error.is_broken or error.relative is None]:
        return failed[0]

    def known(name: str) -> Iterable[float]:
        return (value for error in errors if (value := getattr(error, name)) is not None)

    return OutputError(
        max_abs=max(known("max_abs"), default=None),
        mean_abs=max(known("mean_abs"), default=None),
        relative=max(known("relative")),
        cosine=min(known("cosine"), default=None),
        agreement=min(known("agreement"), default=None),
        unexcused=max(known("unexcused")),
        problem=next((error.problem for error in errors if error.problem), None),
    )


def _matched(reference: Sequence[Output], outputs: Sequence[Output]) -> list[tuple[Output, Output]]:
    """Pairs outputs by name where they have names in common, and otherwise by position."""
    by_path = {output.path: output for output in outputs}
    if any(one.is_named and one.path in by_path for one in reference):
        named = [(one, by_path[one.path]) for one in reference if one.path in by_path]
        if _has_floats(expected for expected, _ in named):
            return named
        # Only counts or labels have their names in common, which says little of the rest.
        paths = {one.path for one, _ in named}
        rest = ([one for one in side if one.path not in paths] for side in (reference, outputs))
        return named + [pair for pair in zip(*rest, strict=False) if _are_alike(*pair)]
    pairs = list(zip(reference, outputs, strict=False))
    if len(reference) == len(outputs):
        return pairs
    return pairs[:1] + [pair for pair in pairs[1:] if _are_alike(*pair)]


def _has_floats(outputs: Iterable[Output]) -> bool:
    return any(output.values.dtype.kind in "fc" for output in outputs)


def _are_alike(expected: Output, actual: Output) -> bool:
    if (expected.values.dtype.kind in "US") != (actual.values.dtype.kind in "US"):
        return False
    if expected.role == "tokens" and actual.values.ndim == 2:
        return len(expected.values) == len(actual.values)
    return bool(expected.values.squeeze().shape == actual.values.squeeze().shape)


def _of_pair(reference: Output, output: Output) -> OutputError:
    """Measures the error of one output, by the measures that suit its role."""
    import numpy as np

    expected, actual = reference.values, output.values
    if reference.role == "tokens":
        length = min(expected.shape[1], actual.shape[1])
        return _of_answers(int((expected[:, :length] == actual[:, :length]).sum()), max(expected.size, actual.size))
    actual = actual.reshape(expected.shape)
    if expected.dtype.kind in "US":
        return _of_answers(int((expected == actual).sum()), expected.size)
    expected, actual = (array.astype(np.result_type(array, np.float64)) for array in (expected, actual))
    if reference.real is not None and expected.ndim == 2:  # a logit for each position, of which the largest is chosen
        expected, actual = (np.where(reference.real, array, -np.inf) for array in (expected, actual))
    elif reference.real is not None:
        expected, actual = expected[reference.real], actual[reference.real]
    finite = np.isfinite(expected)
    if not np.isfinite(actual[finite]).all() or not np.array_equal(expected[~finite], actual[~finite], True):
        return OutputError(problem=_NOT_FINITE, is_broken=True)
    errors = np.abs(actual[finite] - expected[finite])
    largest = min(float(errors.max(initial=0)), _LARGEST)
    relative = min(largest / float(np.abs(expected[finite]).max(initial=0) or 1), _LARGEST)
    role = reference.role if reference.role != "values" else output.role
    cosine = agreement = None
    if expected.size and role == "labels" and reference.role == "labels":
        agreement = float((expected == actual).mean())
    elif expected.size and expected.ndim and expected.shape[-1] > 1 and expected.dtype.kind == "f":
        cosine = _cosine(np.where(finite, expected, 0), np.where(finite, actual, 0))
        if role == "logits" or (role == "values" and expected.ndim == 2):
            agreement = float((expected.argmax(-1) == actual.argmax(-1)).mean())
    has_its_answers = role == "embeddings" or (role == "logits" and (agreement or 0) >= LEAST_AGREEMENT)
    is_close = has_its_answers and (cosine or 0) >= LEAST_COSINE and relative <= _MOST_ERROR_OF_A_CLOSE_OUTPUT
    mean = float(errors.mean()) if errors.size else 0.0
    unexcused = 0.0 if is_close else relative
    # Class 990 is not near class 991. Narrower integers are pixels or sound, which can be near.
    if role == "labels" and agreement is not None and reference.values.itemsize >= 4:
        unexcused = max(relative, 1 - agreement)
    return OutputError(largest, mean, relative, cosine, agreement, unexcused)


def _of_answers(equal: int, count: int) -> OutputError:
    """Gives the error of tokens or text. Those have no distance, so it is the share of them that differ."""
    agreement = equal / count if count else 1.0
    return OutputError(relative=1 - agreement, agreement=agreement, unexcused=1 - agreement)


def _cosine(expected: Numbers, actual: Numbers) -> float:
    """Gives the mean cosine similarity of the rows. A row of zeros is like another, and unlike everything else."""
    import numpy as np

    expected, actual = (array / (np.abs(array).max() or 1) for array in (expected, actual))  # so as not to overflow
    lengths = np.linalg.norm(expected, axis=-1) * np.linalg.norm(actual, axis=-1)
    are_equal = (expected == actual).all(-1)
    cosines = np.where(lengths > 0, (expected * actual).sum(-1) / np.where(lengths > 0, lengths, 1), are_equal)
    return float(np.clip(cosines.mean(), -1, 1))


def outputs_of(value: object, inputs: Arguments | None = None, function: object = None) -> list[Output]:
    """Gives a call's outputs as NumPy arrays. `inputs` and the `function` that took them show the padding."""
    given = _by_name(inputs, function) if inputs else {}
    is_generated = getattr(getattr(function, "func", function), "__name__", None) == "generate"
    found = []
    for path, leaf in nested.leaves_with_paths(value, _is_comparable):
        if (array := as_array(leaf)) is None:
            continue
        name = ".".join(map(str, path)).lower()
        if is_generated and array.dtype.kind == "i" and array.ndim == 2 and name in ("", "sequences"):
            found.append(Output(path, _without_prompt(array, given), "tokens"))
            continue
        real = _real_positions(name, array, given)
        found.append(Output(path, array, _role_of(name, array, "attention_mask" in given), real))
    return found


def as_array(leaf: object) -> Numbers | None:
    """Copies a value into a NumPy array, since a later call may write to its memory. It gives None if it cannot."""
    import numpy as np

    try:
        if nested.is_tensor(leaf):
            tensor = leaf.detach().cpu()
            tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
            leaf = (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()
        elif hasattr(leaf, "__cuda_array_interface__") and hasattr(leaf, "get"):  # CuPy's
            leaf = leaf.get()
        array = np.array(_in_numpys_types(leaf))
        if array.dtype.kind in "OV":  # text in an array of objects, or a type that NumPy lacks, such as JAX's bfloat16
            array = np.array(array.tolist())
    except (TypeError, ValueError, RuntimeError, OverflowError):  # it is ragged, or too large for a float
        return None
    return array if array.dtype.kind in "biufcUS" else None


def _in_numpys_types(leaf: object) -> object:
    """Converts the values that NumPy would keep as objects, which cannot be compared."""
    if isinstance(leaf, set | frozenset):
        return sorted(leaf)
    if isinstance(leaf, int):
        return hex(leaf) if leaf.bit_length() > 63 else leaf
    return float(leaf) if isinstance(leaf, Decimal | Fraction) else leaf


def _is_comparable(value: object) -> TypeGuard[object]:
    """Says whether a value is one output. A long list of numbers, or a list of labels, is taken as one array."""
    if isinstance(value, list) and value and all(isinstance(one, str) for one in value):
        return True
    is_long_list = isinstance(value, list | tuple) and len(value) > 64 and isinstance(value[0], numbers.Number)
    is_table = hasattr(type(value), "__array__")
    is_plain = isinstance(value, numbers.Number | str | bytes | set | frozenset)
    return is_long_list or is_table or is_plain or nested.is_array(value)


def _by_name(inputs: Arguments, function: object) -> dict[str, object]:
    try:
        names = list(inspect.signature(getattr(function, "forward", function)).parameters)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        names = []
    first = inputs.args[0] if inputs.args and isinstance(inputs.args[0], Mapping) else {}
    return {**dict(zip(names, inputs.args, strict=False)), **first, **inputs.kwargs}


def _role_of(name: str, array: Numbers, has_mask: bool) -> str:
    """Guesses from its name and its shape whether an output holds labels, logits, embeddings or other values."""
    if array.dtype.kind not in "fc":
        return "labels"
    if "logits" in name and array.ndim and array.shape[-1] > 1:
        return "logits"
    if array.ndim < 2 or array.shape[-1] < _NARROWEST_EMBEDDING:
        return "values"
    is_unnamed = not any(letter.isalpha() for letter in name.replace("output", ""))
    # Hidden sizes are round numbers, and the counts of classes and of tokens seldom are.
    is_likely = is_unnamed and has_mask and array.shape[-1] % 64 == 0 and array.shape[-1] <= _WIDEST_EMBEDDING
    return "embeddings" if is_likely or any(word in name for word in _EMBEDDING_WORDS) else "values"


def _real_positions(name: str, array: Numbers, given: Mapping[str, object]) -> Numbers | None:
    is_the_decoders = given.get("decoder_input_ids") is not None and "encoder" not in name
    mask = given.get("decoder_attention_mask" if is_the_decoders else "attention_mask")
    padding = given.get("src_key_padding_mask")  # torch's own, which is true for padding
    values = as_array(padding if mask is None else mask) if nested.is_array(padding if mask is None else mask) else None
    if values is None or values.ndim != 2 or array.shape[:2] != values.shape:
        return None
    if array.ndim == 2 and "logits" not in name:  # a sentence's embedding may happen to be as wide as it is long
        return None
    return (values == 0) if mask is None else (values != 0)


def _without_prompt(tokens: Numbers, given: Mapping[str, object]) -> Numbers:
    prompt = as_array(given.get("input_ids", given.get("inputs")))
    if prompt is None or prompt.ndim != 2 or len(prompt) != len(tokens) or prompt.shape[1] >= tokens.shape[1]:
        return tokens
    return tokens[:, prompt.shape[1] :] if (tokens[:, : prompt.shape[1]] == prompt).all() else tokens
