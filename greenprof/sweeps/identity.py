"""What tells one sweep's model from another's, so that a checkpoint is resumed only by its own sweep."""

import dis
import functools
import hashlib
import os
from pathlib import Path
from types import CodeType

from greenprof.torch_utils import nested
from greenprof.torch_utils.example_inputs import is_module


def of_code(function: object) -> str:
    def parts(code: CodeType) -> list[object]:
        constants = [constant for constant in code.co_consts if not isinstance(constant, frozenset)]
        return [code.co_code, code.co_names, [parts(c) if isinstance(c, CodeType) else c for c in constants]]

    code = getattr(function, "__code__", None)
    return _digest(parts(code)) if code else ""


def of_models(build: object) -> str:
    """Of a (model, inputs) pair, or of the modules that a build function refers to. Weights' values do not count."""
    if isinstance(build, tuple):
        model, inputs = build
        return _digest(
            [_described(model), [_described(leaf) for leaf in nested.leaves(inputs, nested.is_array_or_leaf)]]
        )
    modules = [_described(value) for value in _referred_to(build) if is_module(value)]
    return _digest(modules) if modules else ""


def _described(value: object) -> object:
    if is_module(value):
        shapes = [tuple(weight.shape) for weight in value.parameters() if "Uninitialized" not in type(weight).__name__]
        return [type(module).__name__ for module in value.modules()], shapes
    if nested.is_array(value):
        return tuple(value.shape), str(value.dtype)  # type: ignore[attr-defined]
    if isinstance(value, str | os.PathLike) and str(value).lower().endswith(".onnx") and Path(value).is_file():
        return Path(value).name, Path(value).stat().st_size
    if isinstance(value, functools.partial):
        return _described(value.func), [_described(one) for one in (*value.args, *value.keywords.values())]
    if callable(value):
        return of_code(value), [_described(one) for one in _referred_to(value) if is_module(one)]
    return value if isinstance(value, bool | int | float) else type(value).__name__


def _referred_to(function: object) -> list[object]:
    if isinstance(function, functools.partial):
        return [*_referred_to(function.func), *function.args, *function.keywords.values()]
    code = getattr(function, "__code__", None)
    instructions = dis.get_instructions(code) if code else ()
    names = dict.fromkeys(one.argval for one in instructions if one.opname == "LOAD_GLOBAL")
    found = [getattr(function, "__self__", None), *map(getattr(function, "__globals__", {}).get, names)]
    for cell in getattr(function, "__closure__", None) or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # its variable has no value yet
            continue
    return found


def _digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
