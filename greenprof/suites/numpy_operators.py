"""Computes every suite operator in NumPy, from the case `c` and its operands. In fp32 this is the reference."""

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from greenprof.suites.cases import CLASSES, EPSILON, Case

Operator = Callable[..., NDArray]  # from the case and its operands


def _windows(c: Case, x: NDArray) -> NDArray:
    return sliding_window_view(x, c.kernel_size, (2, 3))[:, :, :: c.stride, :: c.stride]


def _conv(c: Case, x: NDArray, w: NDArray) -> NDArray:
    windows = _windows(c, np.pad(x, [(0, 0), (0, 0), (c.padding,) * 2, (c.padding,) * 2]))
    if c.operator == "depthwise_conv2d":
        return np.einsum("nchwij,cij->nchw", windows, w[:, 0])
    return np.tensordot(windows, w, ((1, 4, 5), (1, 2, 3))).transpose(0, 3, 1, 2)


def _tiles(c: Case, x: NDArray) -> NDArray:
    """Cuts an image into the tiles of an adaptive pool, whose own axes are 3 and 5."""
    n, channels, height, width = x.shape
    rows, columns = c.adaptive_size
    return x.reshape(n, channels, rows, height // rows, columns, width // columns)


def _log_softmax(x: NDArray, axis: int) -> NDArray:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _softmax(x: NDArray, axis: int) -> NDArray:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _attention(c: Case, q: NDArray, k: NDArray, v: NDArray) -> NDArray:
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    if c.operator == "causal_self_attention":
        scores = np.where(np.tri(c.sequence_length, dtype=bool), scores, np.float32(-np.inf))
    return _softmax(scores, -1) @ v


def _sigmoid(x: NDArray) -> NDArray:
    return 1 / (1 + np.exp(-x))


def _gelu(x: NDArray) -> NDArray:
    """Computes GELU in its tanh form, since NumPy has no erf."""
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _elu(x: NDArray, alpha: float = 1.0) -> NDArray:
    return np.where(x > 0, x, alpha * np.expm1(x))


def _gated(gate: Callable[[NDArray], NDArray]) -> Operator:
    def operator(c: Case, x: NDArray) -> NDArray:
        values, gates = np.split(x, 2, c.axis)
        return values * gate(gates)

    return operator


def _standard(x: NDArray, axis: int | tuple[int, ...]) -> NDArray:
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + EPSILON)


def _over_rms(x: NDArray, axis: int) -> NDArray:
    return x / np.sqrt((x * x).mean(axis, keepdims=True) + EPSILON)


def _by_channel(x: NDArray, scale: NDArray, shift: NDArray) -> NDArray:
    return x * scale[:, None, None] + shift[:, None, None]


def _norm(x: NDArray, axis: int, keepdims: bool = False) -> NDArray:
    return np.sqrt((x * x).sum(axis, keepdims=keepdims))


def _where_positive(c: Case, x: NDArray, y: NDArray) -> NDArray:
    return np.where(x > 0, x, y)


def _rotary(c: Case, x: NDArray, cos: NDArray, sin: NDArray) -> NDArray:
    a, b = np.split(x, 2, -1)
    return np.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def _to_depth(c: Case, x: NDArray) -> NDArray:
    n, channels, h, w = x.shape
    f = c.scale_factor
    return x.reshape(n, channels, h // f, f, w // f, f).transpose(0, 1, 3, 5, 2, 4).reshape(n, -1, h // f, w // f)


def _to_space(c: Case, x: NDArray) -> NDArray:
    n, _, h, w = x.shape
    f = c.scale_factor
    return x.reshape(n, -1, f, f, h, w).transpose(0, 1, 4, 2, 5, 3).reshape(n, -1, h * f, w * f)


def _plain(function: Callable[..., NDArray]) -> Operator:
    return lambda c, *operands: function(*operands)


def _along(function: Callable[..., NDArray]) -> Operator:
    return lambda c, x: function(x, axis=c.axis)


_SAME = """add maximum minimum greater less equal not_equal abs square sqrt exp log log1p sin cos reciprocal floor
ceil round sign tanh matmul squeeze"""
_RENAMED = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "neg": "negative",
    "bias_add": "add",
    "batch_matmul": "matmul",
    "identity": "copy",
    "dropout_inference": "copy",
}

OPERATORS: dict[str, Operator] = {
    **{name: _plain(getattr(np, _RENAMED.get(name, name))) for name in [*_SAME.split(), *_RENAMED]},
    **{f"reduce_{name}": _along(getattr(np, name)) for name in ("mean", "sum", "max", "min", "prod")},
    **{name: _along(getattr(np, name)) for name in ("argmax", "argmin", "sort", "cumsum", "cumprod", "expand_dims")},
    **dict.fromkeys(("conv2d", "depthwise_conv2d", "pointwise_conv2d"), _conv),
    **dict.fromkeys(("scaled_dot_product_attention", "causal_self_attention"), _attention),
    "linear": lambda c, x, w, b: x @ w.T + b,
    "embedding": lambda c, ids, table: table[ids],
    "maxpool2d": lambda c, x: _windows(c, x).max((4, 5)),
    "avgpool2d": lambda c, x: _windows(c, x).mean((4, 5)),
    "global_avgpool2d": lambda c, x: x.mean((2, 3), keepdims=True),
    "adaptive_avgpool2d": lambda c, x: _tiles(c, x).mean((3, 5)),
    "adaptive_maxpool2d": lambda c, x: _tiles(c, x).max((3, 5)),
    "relu": lambda c, x: np.maximum(x, 0),
    "relu6": lambda c, x: np.clip(x, 0, 6),
    "sigmoid": _plain(_sigmoid),
    "gelu": _plain(_gelu),
    "silu": lambda c, x: x * _sigmoid(x),
    "leaky_relu": lambda c, x: np.maximum(x, 0.01 * x),
    "elu": _plain(_elu),
    "celu": _plain(_elu),
    "selu": lambda c, x: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "softplus": lambda c, x: np.logaddexp(0, x),
    "softsign": lambda c, x: x / (1 + np.abs(x)),
    "hard_sigmoid": lambda c, x: np.clip(x / 6 + 0.5, 0, 1),
    "hard_swish": lambda c, x: x * np.clip(x / 6 + 0.5, 0, 1),
    "mish": lambda c, x: x * np.tanh(np.logaddexp(0, x)),
    "prelu": lambda c, x, slope: np.where(x > 0, x, slope * x),
    "softmax": _along(_softmax),
    "log_softmax": _along(_log_softmax),
    "glu": _gated(_sigmoid),
    "swiglu": _gated(lambda x: x * _sigmoid(x)),
    "geglu": _gated(_gelu),
    "batchnorm2d": lambda c, x, w, b, mean, var: _by_channel(x - mean[:, None, None], w / np.sqrt(var + EPSILON), b),
    "layernorm": lambda c, x, w, b: _standard(x, -1) * w + b,
    "rmsnorm": lambda c, x, w: _over_rms(x, -1) * w,
    "groupnorm": lambda c, x, w, b: _by_channel(_standard(x.reshape(len(x), c.groups, -1), 2).reshape(x.shape), w, b),
    "instance_norm": lambda c, x, w, b: _by_channel(_standard(x, (2, 3)), w, b),
    "l2_normalize": lambda c, x: x / np.maximum(_norm(x, c.axis, True), EPSILON),
    "standardize": _along(_standard),
    "minmax_normalize": lambda c, x: (x - x.min(c.axis, keepdims=True)) / (np.ptp(x, c.axis, keepdims=True) + EPSILON),
    "pixel_norm": lambda c, x: _over_rms(x, 1),
    "where": _where_positive,
    "masked_fill": lambda c, x, mask: np.where(mask, np.float32(0), x),
    "cosine_similarity": lambda c, x, y: (x * y).sum(c.axis) / np.maximum(_norm(x, c.axis) * _norm(y, c.axis), 1e-8),
    "pairwise_distance": lambda c, x, y: _norm(x - y, c.axis),
    "rsqrt": lambda c, x: 1 / np.sqrt(x),
    "pow": lambda c, x: x**3,
    "clip": lambda c, x: np.clip(x, -1, 1),
    "rotary_embedding": _rotary,
    "topk": lambda c, x: np.take(np.sort(x, c.axis), range(-1, -1 - c.top, -1), c.axis),
    "concat": lambda c, x, y: np.concatenate([x, y], c.axis),
    "transpose": lambda c, x: x.T.copy(),
    "reshape": lambda c, x: x.reshape(c.target_shape or x.shape),
    "flatten": lambda c, x: x.reshape(len(x), -1),
    "tile": lambda c, x: np.tile(x, c.scale_factor),
    "slice": lambda c, x: np.split(x, [c.half], c.axis)[0].copy(),
    "gather": lambda c, x, places: np.take(x, places, c.axis),
    "one_hot": lambda c, ids: np.eye(CLASSES, dtype=np.float32)[ids],
    "upsample_nearest2d": lambda c, x: x.repeat(c.scale_factor, 2).repeat(c.scale_factor, 3),
    "pad": lambda c, x: np.pad(x, [(0, 0)] * (x.ndim - c.padded_axes) + [(c.padding,) * 2] * c.padded_axes),
    "channel_shuffle": lambda c, x: x.reshape(len(x), c.groups, -1, *x.shape[2:]).swapaxes(1, 2).reshape(x.shape),
    "space_to_depth": _to_depth,
    "depth_to_space": _to_space,
}
