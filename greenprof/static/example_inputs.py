"""A user's `inputs` as the arguments of one call."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from greenprof.errors import ArgumentError
from greenprof.static.input_shapes import bind, is_shape

Call = tuple[tuple[Any, ...], dict[str, Any]]
_WHOLE_NUMBERS = ("ids", "mask", "tokens", "labels")


class Arguments(NamedTuple):
    """Inputs that are already split into positional arguments and keywords."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def is_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def as_call(inputs: Any) -> Call:
    """One value, a tuple (positional) or a mapping (keywords)."""
    if isinstance(inputs, Arguments):
        return inputs.args, inputs.kwargs
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return () if inputs is None else inputs if type(inputs) is tuple else (inputs,), {}


def call_of_module(model: Any, inputs: Any, *, device: Any = None) -> Call:
    """As `as_call`, except that inputs which are all shapes become tensors."""
    args, kwargs = as_call((inputs,) if inputs is not None and is_shape(inputs) and len(inputs) else inputs)
    if not all(is_shape(value) and len(value) for value in (*args, *kwargs.values())):
        return args, kwargs
    try:
        names = list(inspect.signature(model.forward).parameters)
    except (TypeError, ValueError):
        names = []
    names += [""] * len(args)
    return (
        tuple(_generated(model, names[n], shape, device, is_first=n == 0) for n, shape in enumerate(args)),
        {name: _generated(model, name, shape, device, is_first=name in names[:1]) for name, shape in kwargs.items()},
    )


def _generated(model: Any, name: str, shape: Any, device: Any, *, is_first: bool) -> Any:
    torch = sys.modules["torch"]
    weight = next((parameter for parameter in model.parameters() if parameter.is_floating_point()), None)
    device = device or (weight.device if weight is not None else "cpu")
    first_layer = next((module for module in model.modules() if module._parameters), None)
    if name.endswith(_WHOLE_NUMBERS) or (is_first and isinstance(first_layer, torch.nn.Embedding)):
        # Every vocabulary has a token 1, and a mask of ones hides nothing.
        return torch.full(tuple(shape), 0 if "type" in name else 1, dtype=torch.int64, device=device)
    dtype = weight.dtype if weight is not None else torch.float32
    if str(device) == "meta":
        return torch.empty(tuple(shape), dtype=dtype, device="meta")
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(0)).to(device, dtype)


def feeds_of(session: Any, inputs: Any, notes: list[str]) -> dict[str, Any]:
    """An array for each of an ONNX model's inputs: the one given, or one made to its shape and type."""
    import numpy as np

    entries = {entry.name: entry for entry in session.get_inputs()}
    declared: dict[str, Any] = {
        name: [axis if isinstance(axis, int) else axis or f"{name}[{n}]" for n, axis in enumerate(entry.shape)] or None
        for name, entry in entries.items()
    }
    binding = bind(declared, inputs, None)
    if binding.open_dims:
        notes.append(f"Taken as 1: {', '.join(binding.open_dims)}. Give inputs, or their shapes, for real sizes.")
    feeds, generator = {}, np.random.default_rng(0)
    for name, entry in entries.items():
        value, element = binding.given.get(name), entry.type.removeprefix("tensor(").removesuffix(")")
        dtype = np.sctypeDict.get({"float": "float32", "string": "object"}.get(element, element))
        if value is not None and not is_shape(value):
            value = value.detach().cpu().numpy() if hasattr(value, "detach") else value
            feeds[name] = np.asarray(value, dtype) if dtype else value
        elif dtype is None or element == "string":
            raise ArgumentError(f"Input {name!r} is a {entry.type}, which cannot be made up. Give it in inputs.")
        elif np.issubdtype(dtype, np.floating):
            feeds[name] = np.asarray(generator.standard_normal(binding.shapes[name] or ()), dtype)
        else:
            feeds[name] = np.full(binding.shapes[name] or (), 0 if "type" in name else 1, dtype)
    return feeds
