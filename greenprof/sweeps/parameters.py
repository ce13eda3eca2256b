"""The parameters that a sweep applies by itself: batch size, threads, concurrent callers, precision and backend."""

import dataclasses
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from greenprof.arguments import check_count
from greenprof.benchmarking import output_error as outputs
from greenprof.benchmarking.optimize import workshop_for
from greenprof.benchmarking.timer import BenchmarkOptions
from greenprof.benchmarking.workload import is_session, onnx_path
from greenprof.errors import ArgumentError, suggestion
from greenprof.runtimes.inputs import Arguments, as_call, call_of_module, feeds_of, is_module
from greenprof.runtimes.recipes import onnx_steps
from greenprof.sweeps.space import Space

_COUNTS = ("batch_size", "threads", "concurrency")
_CHOICES = {
    "precision": ("fp32", "bf16", "fp16", "int8", "static_int8"),
    "backend": ("torch", "compile", "onnx", "onnxruntime"),
}


@dataclass(frozen=True)
class Prepared:
    model: Any
    inputs: Any
    options: BenchmarkOptions
    original: Any = None  # the model before its precision or backend was changed


class Builder:
    """A parameter that `build` names is its own business. The others above are applied to what it returns."""

    def __init__(self, build: Any, space: Space, items: Any) -> None:
        is_pair = isinstance(build, tuple) and len(build) == 2
        if is_module(build) or not (is_pair or callable(build)):
            raise ArgumentError("build is a function that returns what to benchmark, or a (model, inputs) pair.")
        signature = inspect.Signature() if is_pair else inspect.signature(build)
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
            raise ArgumentError(f"The space does not fit build: {error}.") from None
        self._applied = [name for name in self._applied if self._can_apply(name, space.values[name])]
        if isinstance(items, str) and items not in space.values:
            raise ArgumentError(f"items names no parameter. {suggestion(items, space.values)}")

    def _can_apply(self, name: str, values: list[Any]) -> bool:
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

    def prepare(self, parameters: dict[str, Any], options: BenchmarkOptions) -> Prepared:
        made = (
            self._build(**{name: parameters[name] for name in self._passed}) if callable(self._build) else self._build
        )
        model, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        knobs = {name: parameters[name] for name in self._applied}
        if isinstance(model, str | os.PathLike):
            model = onnx_steps.session_of(onnx_path(model), options.device)
        if "batch_size" in knobs:
            inputs = _rebatched(model, inputs, knobs["batch_size"], is_needed="batch_size" not in self._passed)
        options = dataclasses.replace(
            options, items=self._items_of(parameters), concurrency=knobs.get("concurrency", 1)
        )
        if not is_module(model) and not is_session(model):
            for name in (knobs.keys() & _CHOICES) - set(self._passed):
                raise ArgumentError(f"To change its {name}, build must return a module or an ONNX model, with inputs.")
        elif recipe := _recipe(knobs, is_onnx=is_session(model)):
            changed = workshop_for(model, inputs, options.device).apply(recipe)
            return Prepared(
                changed, inputs, dataclasses.replace(options, device=None, threads=knobs.get("threads")), model
            )
        return Prepared(model, inputs, dataclasses.replace(options, threads=knobs.get("threads")))

    def _items_of(self, parameters: dict[str, Any]) -> Any:
        if self._items is None:
            size = parameters.get("batch_size")
            return size if type(size) is int and size > 0 else 1
        if isinstance(self._items, str):
            return parameters[self._items]
        return self._items(**parameters) if callable(self._items) else self._items


def _recipe(knobs: dict[str, Any], *, is_onnx: bool) -> str:
    backend, precision = knobs.get("backend"), knobs.get("precision")
    if is_onnx and backend in ("torch", "compile"):
        raise ArgumentError(f"An ONNX model cannot run on the backend {backend!r}.")
    steps = [precision] if precision else []
    if backend == "compile":
        steps.append("compile")
    elif is_onnx or backend in ("onnx", "onnxruntime"):
        steps.insert(1 if precision in ("fp16", "bf16") else 0, "onnx")
        steps += [f"threads={knobs['threads']}"] if "threads" in knobs else []
    return "+".join(steps)


def _rebatched(model: Any, inputs: Any, size: int, *, is_needed: bool) -> Any:
    """The examples, cut or repeated along their first axis."""
    if is_session(model):
        call: Any = feeds_of(model, inputs, [])
    else:
        call = tuple(call_of_module(model, inputs) if is_module(model) else as_call(inputs))
    lengths = [len(leaf) for leaf in outputs.leaves(call) if outputs.is_array(leaf) and leaf.shape]
    if not lengths and is_needed:
        raise ArgumentError("To change batch_size, build must take it, or return (model, inputs) with arrays.")
    if not lengths or size == lengths[0]:
        return inputs
    rows = [number % lengths[0] for number in range(size)]
    pick: Callable[[Any], Any] = lambda a: a[rows] if a.shape and len(a) == lengths[0] else a  # noqa: E731
    changed = outputs.mapped(pick, call)
    return changed if is_session(model) else Arguments(*changed)
