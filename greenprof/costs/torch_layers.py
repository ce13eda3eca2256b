"""Which operators a torch layer stands for, so that a profile can look up its MACs in the table of operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from greenprof.costs.graph import Node, Shape, Slot, Tensor
from greenprof.costs.operators import RULES, cost_of

if TYPE_CHECKING:
    import torch

# The MACs of one call, from its positional arguments and its keywords. It never holds the module alive.
Formula = Callable[[tuple[Any, ...], dict[str, Any]], int]

_FAMILIES_WITHOUT_PRODUCTS = """activation batchnorm channelshuffle container dropout flatten fold instancenorm loss
normalization padding pixelshuffle pooling sparse upsampling"""
_WITHOUT_PRODUCTS = {"transformers.activations", *(f"torch.nn.modules.{n}" for n in _FAMILIES_WITHOUT_PRODUCTS.split())}
_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def formula_for(module: Any) -> Formula | int | None:
    """A number is the MACs for each element of the output. None means that the module does its own arithmetic."""
    home, name = _owner_of_forward(module.__class__)
    if "forward" in vars(module):
        return None
    if home in _WITHOUT_PRODUCTS and name != "MultiheadAttention":
        return 0
    if home == "transformers.pytorch_utils" and name == "Conv1D":
        return _linear((int(module.weight.shape[0]),), 1)
    if home.startswith(("torch.nn.", "torch.ao.nn.quantized.", "torch.ao.nn.intrinsic.quantized.")):
        if name in ("Linear", "LinearReLU"):
            return _linear((module.in_features,), 1)
        if name == "Bilinear":
            return _macs("bilinear", (1,), input1=(module.in1_features,), input2=(module.in2_features,))
        if name.startswith("ConvTranspose"):
            weight = (module.in_channels, module.out_channels // module.groups, *module.kernel_size)
            per_input = _macs("convtranspose", (), input=(1,), weight=weight)
            return lambda args, kwargs: int(_operand(args, kwargs, 0, "input").numel() * per_input)
        if name.startswith("Conv"):
            weight = (module.out_channels, module.in_channels // module.groups, *module.kernel_size)
            return _macs("conv", (1,), weight=weight)
        if name.removesuffix("Cell") in _GATES:
            return _recurrent(module, name.removesuffix("Cell"))
        if name == "MultiheadAttention":
            return _attention(module) if home.startswith("torch.nn.") else None
    return 0 if (home, name) == ("torch.nn.modules.linear", "Identity") else None


@functools.lru_cache(maxsize=4096)
def _macs(operator: str, output: Shape, **operands: Shape) -> int:
    inputs: dict[Slot, Tensor] = {name: Tensor(shape) for name, shape in operands.items()}
    return cost_of(Node(operator, operator, operator, inputs, [Tensor(output)]), RULES[operator])[0]


def _linear(shape: Shape, out_features: int) -> int:
    return _macs("linear", (*shape[:-1], out_features), input=shape)


@functools.lru_cache(maxsize=256)
def _owner_of_forward(kind: type) -> tuple[str, str]:
    """A subclass with a `forward` of its own may do anything."""
    owner = next((base for base in kind.__mro__ if "forward" in vars(base)), kind)
    return owner.__module__, owner.__name__


def _operand(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs[name]


def _recurrent(module: Any, kind: str) -> Formula:
    """The shapes come from the settings, since a quantised layer keeps its weights packed."""
    features, hidden, projected = module.input_size, module.hidden_size, getattr(module, "proj_size", 0)
    directions, state = 1 + getattr(module, "bidirectional", False), projected or hidden
    widths = [features] + [directions * state] * (getattr(module, "num_layers", 1) - 1)
    matrices = []
    for width in widths * directions:
        matrices += [(_GATES[kind] * hidden, width), (_GATES[kind] * hidden, state), (projected, hidden)]
    weights = {f"weight{number}": shape for number, shape in enumerate(matrices)}
    per_step = _macs(kind.lower(), (1, state), input=(1, features), **weights)

    def macs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        steps = _operand(args, kwargs, 0, "input")
        data = steps[0] if isinstance(steps, tuple) else steps  # a packed sequence is a tuple
        return int(data.numel() // features * per_step)

    return macs


def _attention(module: torch.nn.MultiheadAttention) -> Formula:
    width, key_width, value_width = module.embed_dim, module.kdim, module.vdim
    is_batch_first, added_keys = module.batch_first, (module.bias_k is not None) + module.add_zero_attn

    def macs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        query, key = _operand(args, kwargs, 0, "query"), _operand(args, kwargs, 1, "key")
        queries, keys = (query.numel() // width, width), math.prod(key.shape[:-1])
        length = key.shape[1 if is_batch_first and key.dim() == 3 else 0] + added_keys
        projected = [queries, (keys, key_width), (keys, value_width), queries]  # the last is the output's projection
        attended = _macs("attention", queries, query=queries, key=(length, width))
        return attended + sum(_linear(shape, width) for shape in projected)

    return macs
