"""A call's output as NumPy arrays under their names or positions, with the padding left out."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

from greenprof.torch_utils import nested
from greenprof.torch_utils.example_inputs import Arguments

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Numbers = NDArray[Any]  # of whatever type the model gives

_EMBEDDING_WORDS = ("hidden_state", "embed", "pooler")
_NARROWEST_EMBEDDING, _WIDEST_EMBEDDING = 32, 8192


class Output(NamedTuple):
    path: nested.Path
    values: Numbers
    role: str  # "logits", "embeddings", "tokens", "labels" or "values"
    real: Numbers | None = None  # along its first two axes, the positions that are not padding

    @property
    def is_named(self) -> bool:
        return any(isinstance(step, str) for step in self.path)


def outputs_of(value: object, inputs: Arguments | None = None, function: object = None) -> list[Output]:
    """`inputs` and the `function` that took them show where the padding is."""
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
    """A copy, since a later call may write to the same memory."""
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
    """NumPy would keep these as objects, which cannot be compared."""
    if isinstance(leaf, set | frozenset):
        return sorted(leaf)
    if isinstance(leaf, int):
        return hex(leaf) if leaf.bit_length() > 63 else leaf
    return float(leaf) if isinstance(leaf, Decimal | Fraction) else leaf


def _is_comparable(value: object) -> TypeGuard[object]:
    """A long list of numbers, or a list of labels, is taken as one array."""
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
