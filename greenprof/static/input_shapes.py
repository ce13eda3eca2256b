"""Gives a model file's inputs their sizes, from the user's `inputs` and `dims`."""

from __future__ import annotations

import ast
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeGuard

from greenprof.errors import ArgumentError, suggestion
from greenprof.results.records import Shape
from greenprof.torch_utils.example_inputs import is_shape, is_size

if TYPE_CHECKING:
    from numpy.typing import NDArray

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}


@dataclass
class Binding:
    """The sizes that a model's inputs and symbolic dimensions have been given."""

    shapes: dict[str, Shape | None] = field(default_factory=dict)
    given: dict[str, object] = field(default_factory=dict)  # the user's arrays or shapes, by input
    dims: dict[str, int] = field(default_factory=dict)
    open_dims: list[str] = field(default_factory=list)
    resized: list[str] = field(default_factory=list)  # inputs given another size than their fixed one


def bind(declared: Mapping[str, Sequence[int | str] | None], inputs: object, dims: Mapping[str, int] | None) -> Binding:
    """Sizes the inputs whose axes are `declared`, each as a size or a name. An axis that is given no size is 1."""
    names = list(dict.fromkeys(axis for axes in declared.values() for axis in axes or () if isinstance(axis, str)))
    given = by_name(inputs, list(declared))
    chosen = _checked_dims(dims, names)
    binding = Binding(given=given, dims=dict(chosen))
    for name, value in given.items():
        if is_sequence(value):
            continue
        shape = _shape_of(name, value)
        binding.shapes[name] = shape
        axes = declared[name]
        if axes is not None and len(axes) != len(shape):
            raise ArgumentError(
                f"Input {name!r} has {len(axes)} axes in the model, {list(axes)}, but was given the shape {shape}. "
                "Give one size for each axis."
            )
        for axis, size in zip(axes or (), shape, strict=False):
            if isinstance(axis, str):
                if chosen.get(axis, size) != size:
                    raise ArgumentError(
                        f"dims gives the dimension {axis!r} as {chosen[axis]}, but the shape given for input {name!r} "
                        f"makes it {size}. Make the two agree, or leave {axis!r} out of dims."
                    )
                binding.dims.setdefault(axis, size)
            elif axis != size and name not in binding.resized:
                binding.resized.append(name)
    for name in sorted(names, key=lambda name: not name.isidentifier()):  # sums of names come after the names
        if name in binding.dims:
            continue
        worked_out = _evaluated(name, binding.dims)
        if worked_out is None:
            binding.dims[name] = 1
            binding.open_dims.append(name)
        else:
            binding.dims[name] = worked_out
    for name, axes in declared.items():
        sizes = None if axes is None else tuple(binding.dims[a] if isinstance(a, str) else a for a in axes)
        binding.shapes.setdefault(name, sizes)
    return binding


def is_sequence(value: object) -> TypeGuard[list[NDArray]]:
    """Tells whether this is a list of arrays, which is how ONNX's sequence inputs are given."""
    return isinstance(value, list) and not is_shape(value) and all(hasattr(item, "ndim") for item in value)


def by_name(inputs: object, names: Sequence[str]) -> dict[str, object]:
    """Turns one value, a tuple or a mapping into a mapping by the names of the model's inputs."""
    if inputs is None:
        return {}
    if isinstance(inputs, Mapping):
        for name in inputs:
            if name not in names:
                raise ArgumentError(f"The model has no input {name!r}. {suggestion(name, names)}")
        return {name: value for name, value in inputs.items() if value is not None}
    values = list(inputs) if isinstance(inputs, tuple | list) and not is_shape(inputs) else [inputs]
    if len(values) > len(names):
        raise ArgumentError(f"{len(values)} inputs were given, but the model takes {len(names)}: {', '.join(names)}.")
    return dict(zip(names, values, strict=False))


def _checked_dims(dims: object, names: list[str]) -> dict[str, int]:
    if dims is None:
        return {}
    if not isinstance(dims, Mapping):
        raise ArgumentError(f'dims must map names to sizes, as in {{"batch_size": 1}}, not {dims!r:.80}.')
    for name, size in dims.items():
        if name not in names:
            raise ArgumentError(f"The model has no symbolic dimension {name!r}. {suggestion(name, names)}")
        if not is_size(size) or not 0 <= size < 2**62:
            raise ArgumentError(f"The dimension {name!r} must be a whole number from 0 up, not {size!r:.80}.")
    return {name: int(size) for name, size in dims.items()}


def _shape_of(name: str, value: object) -> Shape:
    shape = getattr(value, "shape", () if isinstance(value, bool | int | float) else value)
    if not is_shape(shape) or not all(0 <= size < 2**62 for size in shape):
        raise ArgumentError(f"Input {name!r} must be an array, a tensor or a shape, not {value!r:.80}.")
    return tuple(map(int, shape))


def _evaluated(text: str, dims: dict[str, int]) -> int | None:
    """Works out an axis whose name is a formula, such as `past_length + 1`, or gives None."""

    def value(part: ast.expr) -> int:
        if isinstance(part, ast.BinOp):
            return _OPERATORS[type(part.op)](value(part.left), value(part.right))
        if isinstance(part, ast.Constant) and type(part.value) is int:
            return part.value
        return dims[ast.unparse(part)]

    try:
        tree = ast.parse(text[:200], mode="eval").body
        return max(0, value(tree)) if isinstance(tree, ast.BinOp) else None
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return None
