"""Computes every suite operator in torch, from the case `c` and its operands."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from greenprof.suites.cases import CLASSES, EPSILON, Case
from greenprof.torch_utils import compat

Operator = Callable[..., Tensor]  # from the case and its operands


def _plain(function: Callable[..., Tensor]) -> Operator:
    return lambda c, *operands: function(*operands)


def _along(function: Callable[..., Tensor]) -> Operator:
    return lambda c, x: function(x, c.axis)


def _gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def _gated(gate: Callable[[Tensor], Tensor]) -> Operator:
    def operator(c: Case, x: Tensor) -> Tensor:
        values, gates = x.chunk(2, c.axis)
        return values * gate(gates)

    return operator


def _standard(c: Case, x: Tensor) -> Tensor:
    variance, mean = torch.var_mean(x, c.axis, correction=0, keepdim=True)
    return (x - mean) * torch.rsqrt(variance + EPSILON)


def _between_extremes(c: Case, x: Tensor) -> Tensor:
    low, high = torch.aminmax(x, dim=c.axis, keepdim=True)
    return (x - low) / (high - low + EPSILON)


def _rotary(c: Case, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


_IN_TORCH = """add sub mul div maximum minimum greater less not_equal abs neg square sqrt rsqrt exp log log1p sin cos
reciprocal floor ceil round sign tanh sigmoid matmul squeeze"""
_IN_FUNCTIONAL = "relu relu6 silu leaky_relu elu selu celu softplus softsign mish prelu linear embedding"
_ALONG_AN_AXIS = "argmax argmin cumsum cumprod softmax log_softmax"
_RENAMED: dict[str, Callable[..., Tensor]] = {
    "equal": torch.eq,
    "bias_add": torch.add,
    "batch_matmul": torch.bmm,
    "identity": torch.clone,
}

OPERATORS: dict[str, Operator] = {
    **{name: _plain(getattr(torch, name)) for name in _IN_TORCH.split()},
    **{name: _plain(getattr(F, name)) for name in _IN_FUNCTIONAL.split()},
    **{name: _plain(function) for name, function in _RENAMED.items()},
    **{name: _along(getattr(torch, name)) for name in _ALONG_AN_AXIS.split()},
    **{f"reduce_{name}": _along(getattr(torch, name)) for name in ("mean", "sum", "prod")},
    "reduce_max": _along(torch.amax),
    "reduce_min": _along(torch.amin),
    **dict.fromkeys(
        ("conv2d", "depthwise_conv2d", "pointwise_conv2d"),
        lambda c, x, w: F.conv2d(x, w, None, c.stride, c.padding, 1, c.conv_groups),
    ),
    "scaled_dot_product_attention": _plain(F.scaled_dot_product_attention),
    "causal_self_attention": lambda c, q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "maxpool2d": lambda c, x: F.max_pool2d(x, c.kernel_size, c.stride),
    "avgpool2d": lambda c, x: F.avg_pool2d(x, c.kernel_size, c.stride),
    "global_avgpool2d": lambda c, x: F.adaptive_avg_pool2d(x, 1),
    "adaptive_avgpool2d": lambda c, x: F.adaptive_avg_pool2d(x, c.adaptive_size),
    "adaptive_maxpool2d": lambda c, x: F.adaptive_max_pool2d(x, c.adaptive_size),
    "gelu": _plain(_gelu),
    "hard_sigmoid": _plain(F.hardsigmoid),
    "hard_swish": _plain(F.hardswish),
    "glu": _along(F.glu),
    "swiglu": _gated(F.silu),
    "geglu": _gated(_gelu),
    "batchnorm2d": lambda c, x, w, b, mean, var: F.batch_norm(x, mean, var, w, b, eps=EPSILON),
    "layernorm": lambda c, x, w, b: F.layer_norm(x, w.shape, w, b, EPSILON),
    "rmsnorm": lambda c, x, w: F.rms_norm(x, w.shape, w, EPSILON),
    "groupnorm": lambda c, x, w, b: F.group_norm(x, c.groups, w, b, EPSILON),
    "instance_norm": lambda c, x, w, b: F.instance_norm(x, weight=w, bias=b, eps=EPSILON),
    "l2_normalize": lambda c, x: F.normalize(x, dim=c.axis, eps=EPSILON),
    "standardize": _standard,
    "minmax_normalize": _between_extremes,
    "pixel_norm": lambda c, x: x * torch.rsqrt(x.square().mean(1, keepdim=True) + EPSILON),
    "where": lambda c, x, y: torch.where(x > 0, x, y),
    "masked_fill": lambda c, x, mask: x.masked_fill(mask, 0),
    "cosine_similarity": lambda c, x, y: F.cosine_similarity(x, y, c.axis),
    "pairwise_distance": lambda c, x, y: torch.linalg.vector_norm(x - y, dim=c.axis),
    "pow": lambda c, x: x.pow(3),
    "clip": lambda c, x: x.clamp(-1, 1),
    "dropout_inference": lambda c, x: F.dropout(x, training=False),
    "rotary_embedding": _rotary,
    "topk": lambda c, x: x.topk(c.top, c.axis).values,
    "sort": lambda c, x: x.sort(c.axis).values,
    "concat": lambda c, x, y: torch.cat([x, y], c.axis),
    "transpose": lambda c, x: x.permute(*reversed(range(x.dim()))).contiguous(),
    "reshape": lambda c, x: x.reshape(c.target_shape or x.shape),
    "flatten": lambda c, x: x.reshape(len(x), -1),
    "expand_dims": _along(torch.unsqueeze),
    "tile": lambda c, x: x.tile(c.scale_factor),
    "slice": lambda c, x: x.narrow_copy(c.axis, 0, c.half),
    "gather": lambda c, x, places: x.index_select(c.axis, places),
    "one_hot": lambda c, ids: F.one_hot(ids, CLASSES).float(),
    "upsample_nearest2d": lambda c, x: F.interpolate(x, scale_factor=c.scale_factor),
    "pad": lambda c, x: F.pad(x, [c.padding] * 2 * c.padded_axes),
    "channel_shuffle": lambda c, x: F.channel_shuffle(x, c.groups),
    "space_to_depth": lambda c, x: F.pixel_unshuffle(x, c.scale_factor),
    "depth_to_space": lambda c, x: F.pixel_shuffle(x, c.scale_factor),
}


def int8_product(case: Case, x: Tensor, w: Tensor) -> Tensor:
    """Multiplies int8 operands into int32. torch has such a kernel for matrices only."""
    multiply = compat.INT8_MATMUL.get()
    if case.operator == "batch_matmul":
        return torch.stack([multiply(a, b) for a, b in zip(x, w, strict=True)])
    return multiply(x.flatten(0, -2), w.T if case.operator == "linear" else w).unflatten(0, x.shape[:-1])
