"""Turns a user's `inputs` into the arguments of one call, and makes tensors where only shapes were given."""

from __future__ import annotations

import inspect
import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

from greenprof.torch_utils import compat, nested

if TYPE_CHECKING:
    import torch

_WHOLE_NUMBERS = ("ids", "mask", "tokens", "labels")


class Arguments(NamedTuple):
    """Inputs that are already split into positional arguments and keywords. The user's model sets their types."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def is_module(value: object) -> TypeGuard[torch.nn.Module]:
    torch = sys.modules.get("torch")
    return torch is not None and compat.is_real(torch) and isinstance(value, torch.nn.Module)


def as_arguments(inputs: object) -> Arguments:
    """Makes arguments from one value, a tuple (positional) or a mapping (keywords)."""
    if isinstance(inputs, Arguments):
        return inputs
    if isinstance(inputs, Mapping):
        return Arguments((), dict(inputs))
    if inputs is None:
        return Arguments((), {})
    return Arguments(inputs if type(inputs) is tuple else (inputs,), {})


def arguments_for(
    model: torch.nn.Module, inputs: object, device: torch.device | None = None, *, has_values: bool = True
) -> Arguments:
    """Makes a module's arguments as `as_arguments` does, except that inputs which are all shapes become tensors.

    Without `has_values`, floating-point ones are on the meta device.
    """
    args, kwargs = given = as_arguments((inputs,) if _is_nonempty_shape(inputs) else inputs)
    if not all(map(_is_nonempty_shape, (*args, *kwargs.values()))):
        return given
    try:
        names = list(inspect.signature(model.forward).parameters)
    except (TypeError, ValueError):
        names = []
    names += [""] * len(args)
    return Arguments(
        tuple(_tensor_for(model, names[n], shape, device, has_values, is_first=n == 0) for n, shape in enumerate(args)),
        {
            name: _tensor_for(model, name, shape, device, has_values, is_first=name in names[:1])
            for name, shape in kwargs.items()
        },
    )


def likely_mistake(model: object, inputs: Arguments) -> str | None:
    """Gives a hint for a module that has failed on these inputs, if they show a common mistake."""
    values = [*inputs.args, *inputs.kwargs.values()]
    if values and all(isinstance(leaf, str) for leaf in nested.leaves(values[0], nested.is_leaf)):
        return (
            "A module takes tensors, not text. Tokenize the text first: a SentenceTransformer takes "
            "`(model.tokenize(texts),)`. To time the whole of it, use `gp.benchmark(model.encode, texts)`."
        )
    is_for_decoder = (name in inputs.kwargs for name in ("decoder_input_ids", "decoder_inputs_embeds", "labels"))
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False) and not any(is_for_decoder):
        return "An encoder-decoder model also needs `decoder_input_ids`. To measure generation, give `model.generate`."
    return None


def _is_nonempty_shape(value: object) -> bool:
    return is_shape(value) and value not in ((), [])


def _tensor_for(
    model: torch.nn.Module,
    name: str,
    shape: Sequence[int],
    device: torch.device | None,
    has_values: bool,
    *,
    is_first: bool,
) -> torch.Tensor:
    """Makes a tensor for the argument `name`: of whole numbers for tokens and masks, or else random floats."""
    import torch

    weight = next((parameter for parameter in model.parameters() if parameter.is_floating_point()), None)
    device = device or (weight.device if weight is not None else torch.device("cpu"))
    first_layer = next((module for module in model.modules() if compat.own_parameters(module)), None)
    if name.endswith(_WHOLE_NUMBERS) or (is_first and isinstance(first_layer, torch.nn.Embedding)):
        # Every vocabulary has a token 1, and a mask of ones hides nothing.
        return torch.full(tuple(shape), 0 if "type" in name else 1, dtype=torch.int64, device=device)
    dtype = weight.dtype if weight is not None else torch.float32
    if device.type == "meta" or not has_values:
        return torch.empty(tuple(shape), dtype=dtype, device="meta")
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(0)).to(device, dtype)


def is_size(value: object) -> TypeGuard[int]:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_shape(value: object) -> TypeGuard[Sequence[int]]:
    return isinstance(value, tuple | list) and all(map(is_size, value))
