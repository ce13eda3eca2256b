"""The parameters that a sweep applies by itself: batch size, threads, concurrent callers, precision and backend."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from greenprof._util.arguments import check_count
from greenprof.benchmarking.options import BenchmarkOptions
from greenprof.errors import ArgumentError, suggestion
from greenprof.runtimes.protocol import Runtime
from greenprof.runtimes.registry import runtime_for
from greenprof.sweeps.space import Space
from greenprof.torch_utils import nested
from greenprof.torch_utils.example_inputs import Arguments, is_module

Parameters = Mapping[str, Any]  # the user's own values, by name
Items = float | str | Callable[..., float] | None

_COUNTS = ("batch_size", "threads", "concurrency")
_CHOICES = {
    "precision": ("fp32", "bf16", "fp16", "int8", "static_int8"),
    "backend": ("torch", "compile", "onnx", "onnxruntime"),
}


@dataclass(frozen=True)
class Prepared:
    runtime: Runtime
    options: BenchmarkOptions
    original: Runtime | None = None  # before its precision or backend was changed


class Builder:
    """A parameter that `build` names is its own business. The others above are applied to what it returns."""

    def __init__(self, build: object, space: Space, items: Items) -> None:
        is_pair = isinstance(build, tuple) and len(build) == 2
        if is_module(build) or not (is_pair or callable(build)):
            raise ArgumentError("build must be a function that returns what to benchmark, or a (model, inputs) pair.")
        signature = inspect.signature(build) if callable(build) else inspect.Signature()
        takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        self._build, self._items = build, items
        self._passed = [name for name in space.values if takes_any or name in signature.parameters]
        self._applied = [n for n in space.values if n in (*_COUNTS, *_CHOICES) and n not in signature.parameters]
        for name in space.values.keys() - {*self._passed, *self._applied}:
            hint = suggestion(name, [*signature.parameters, *_COUNTS, *_CHOICES])
            raise ArgumentError(f"build takes no parameter {name!r}. {hint}")
        try:
            signature.bind(**dict.fromkeys(self._passed))
        except TypeError as error:
            raise ArgumentError(f"The space does not fit the parameters of build: {error}.") from None
        self._applied = [name for name in self._applied if self._can_apply(name, space.values[name])]
        if isinstance(items, str) and items not in space.values:
            raise ArgumentError(f"items must name a parameter of the space. {suggestion(items, space.values)}")

    def prepare(self, parameters: Parameters, options: BenchmarkOptions) -> Prepared:
        made = self._build
        if callable(made):
            made = made(**{name: parameters[name] for name in self._passed})
        model, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        runtime = runtime_for(model, inputs, options.device)
        applied = {name: parameters[name] for name in self._applied}
        if "batch_size" in applied:
            is_needed = "batch_size" not in self._passed
            runtime = runtime_for(runtime.model, _rebatched(runtime.inputs, applied["batch_size"], is_needed=is_needed))
        options = dataclasses.replace(
            options,
            items=self._items_of(parameters),
            concurrency=applied.get("concurrency", 1),
            threads=applied.get("threads"),
        )
        try:
            book = runtime.recipes()
        except ArgumentError:
            for name in (applied.keys() & _CHOICES) - set(self._passed):
                text = f"To change its {name}, build must return a module or an ONNX model, with inputs."
                raise ArgumentError(text) from None
            return Prepared(runtime, options)
        if recipe := book.for_settings(applied.get("backend"), applied.get("precision"), options.threads):
            return Prepared(runtime_for(book.apply(recipe), runtime.inputs), options, runtime)
        return Prepared(runtime, options)

    def _can_apply(self, name: str, values: Sequence[object]) -> bool:
        try:
            for value in values:
                if name in _COUNTS:
                    check_count(name, value)
                elif value not in _CHOICES[name]:
                    raise ArgumentError(f"There is no {name} {value!r}. {suggestion(value, _CHOICES[name])}")
        except ArgumentError:
            if name not in self._passed:
                raise
            return False
        return True

    def _items_of(self, parameters: Parameters) -> float:
        if self._items is None:
            size = parameters.get("batch_size")
            return size if type(size) is int and size > 0 else 1
        if isinstance(self._items, str):
            return parameters[self._items]
        return self._items(**parameters) if callable(self._items) else self._items


def _rebatched(inputs: Arguments, size: int, *, is_needed: bool) -> Arguments:
    """The examples, cut or repeated along their first axis."""
    arrays: list[nested.Array] = []
    nested.with_loose_arrays_mapped(arrays.append, inputs)
    lengths = [len(array) for array in arrays if array.shape]
    if not lengths and is_needed:
        raise ArgumentError("To change batch_size, build must take it, or return (model, inputs) with arrays.")
    if not lengths or size == lengths[0]:
        return inputs
    rows = [number % lengths[0] for number in range(size)]

    def resized(array: nested.Array) -> nested.Array:
        return array[rows] if array.shape and len(array) == lengths[0] else array

    return nested.with_loose_arrays_mapped(resized, inputs)
