"""A module call's MACs from its settings and shapes, for the types whose arithmetic is known."""

import functools
import math
from collections.abc import Callable
from typing import Any

# From a call's positional arguments, keywords and output. It holds numbers only, never the module.
Formula = Callable[[tuple[Any, ...], dict[str, Any], Any], int]

_FAMILIES_WITHOUT_PRODUCTS = """activation batchnorm channelshuffle container dropout flatten fold instancenorm loss
normalization padding pixelshuffle pooling sparse upsampling"""
_WITHOUT_PRODUCTS = {"transformers.activations", *(f"torch.nn.modules.{n}" for n in _FAMILIES_WITHOUT_PRODUCTS.split())}
_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def formula_for(module: Any) -> Formula | int | None:
    """A number is the MACs for each element of the output. None means that the module does its own arithmetic."""
    home, name = _forward_of(module.__class__)
    if "forward" in vars(module):
        return None
    if home in _WITHOUT_PRODUCTS and name != "MultiheadAttention":
        return 0
    if home == "transformers.pytorch_utils" and name == "Conv1D":
        return int(module.weight.shape[0])
    if home.startswith(("torch.nn.", "torch.ao.nn.quantized.", "torch.ao.nn.intrinsic.quantized.")):
        if name in ("Linear", "LinearReLU"):
            return int(module.in_features)
        if name == "Bilinear":
            return int(module.in1_features * module.in2_features)
        if name.startswith("ConvTranspose"):
            per_input = module.out_channels // module.groups * math.prod(module.kernel_size)
            return lambda args, kwargs, output: _operand(args, kwargs, 0, "input").numel() * per_input
        if name.startswith("Conv"):
            return int(module.in_channels // module.groups * math.prod(module.kernel_size))
        if name.removesuffix("Cell") in _GATES:
            return _recurrent(module, _GATES[name.removesuffix("Cell")])
        if name == "MultiheadAttention":
            return _attention(module) if home.startswith("torch.nn.") else None
    return 0 if (home, name) == ("torch.nn.modules.linear", "Identity") else None


@functools.lru_cache(maxsize=256)
def _forward_of(kind: Any) -> tuple[str, str]:
    """A subclass with a `forward` of its own may do anything."""
    owner = next((base for base in kind.__mro__ if "forward" in vars(base)), kind)
    return owner.__module__, owner.__name__


def _operand(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs[name]


def _recurrent(module: Any, gates: int) -> Formula:
    features, hidden, projected = module.input_size, module.hidden_size, getattr(module, "proj_size", 0)
    directions, state = 1 + getattr(module, "bidirectional", False), projected or hidden
    widths = [features] + [directions * state] * (getattr(module, "num_layers", 1) - 1)
    per_step = directions * sum(gates * hidden * (width + state) + hidden * projected for width in widths)

    def macs(args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> int:
        steps = _operand(args, kwargs, 0, "input")
        return int((steps[0] if isinstance(steps, tuple) else steps).numel() // features * per_step)

    return macs


def _attention(module: Any) -> Formula:
    width, key_width, value_width = module.embed_dim, module.kdim, module.vdim
    is_batch_first, added_keys = module.batch_first, (module.bias_k is not None) + module.add_zero_attn

    def macs(args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> int:
        query, key = _operand(args, kwargs, 0, "query"), _operand(args, kwargs, 1, "key")
        length = key.shape[1 if is_batch_first and key.dim() == 3 else 0] + added_keys
        projections = 2 * query.numel() * width + key.numel() // key_width * (key_width + value_width) * width
        return int(projections + 2 * query.numel() * length)

    return macs
