"""Builds every suite operator as an ONNX graph on `g`, from the case `c` and its operands' names."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from greenprof.suites.cases import CLASSES, EPSILON, Case

_OPSET = 20
_IR_VERSION = 9

Operator = Callable[..., str]  # from the graph, the case and its operands to the name of the output


class GraphBuilder:
    """Builds an ONNX graph. `g.Add(x, 1.0)` adds a node and gives its output's name, and 1.0 becomes an initializer."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = dtype
        self._nodes: list[NodeProto] = []
        self._weights: list[TensorProto] = []

    def __getattr__(self, kind: str) -> Callable[..., str]:
        return lambda *inputs, **attributes: self._node(kind, inputs, 1, attributes)[0]

    def with_two_outputs(self, kind: str, *inputs: str | ArrayLike, **attributes: object) -> list[str]:
        return self._node(kind, inputs, 2, attributes)

    def _node(
        self, kind: str, inputs: Sequence[str | ArrayLike], outputs: int, attributes: dict[str, object]
    ) -> list[str]:
        names = [f"t{len(self._nodes)}_{number}" for number in range(outputs)]
        node = helper.make_node(kind, [self._named(value) for value in inputs], names)
        node.attribute.extend(helper.make_attribute(name, attributes[name]) for name in sorted(attributes))
        self._nodes.append(node)
        return names

    def _named(self, value: str | ArrayLike) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(self._dtype) if array.dtype == np.float64 else array
        self._weights.append(numpy_helper.from_array(array, f"w{len(self._weights)}"))
        return str(self._weights[-1].name)

    def serialised(self, feeds: dict[str, NDArray], output: str) -> bytes:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        graph = helper.make_graph(
            self._nodes, "case", inputs, [helper.make_empty_tensor_value_info(output)], self._weights
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
        return bytes(model.SerializeToString())


def _sliding(c: Case) -> dict[str, Sequence[int]]:
    return {"kernel_shape": c.kernel_size, "strides": [c.stride] * 2, "pads": [c.padding] * 4}


def _tiling(c: Case) -> dict[str, Sequence[int]]:
    tile = [side // count for side, count in zip(c.input_shape[2:], c.adaptive_size, strict=True)]
    return {"kernel_shape": tile, "strides": tile}


def _attention(g: GraphBuilder, c: Case, q: str, k: str, v: str) -> str:
    scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), math.sqrt(c.num_heads / c.embedding_dim))
    if c.operator == "causal_self_attention":
        scores = g.Add(scores, np.where(np.tri(c.sequence_length), 0.0, -np.inf))
    return g.MatMul(g.Softmax(scores), v)


def _silu(g: GraphBuilder, x: str) -> str:
    return g.Mul(x, g.Sigmoid(x))


def _gated(gate: Callable[[GraphBuilder, str], str]) -> Operator:
    def operator(g: GraphBuilder, c: Case, x: str) -> str:
        values, gates = g.with_two_outputs("Split", x, axis=c.axis, num_outputs=2)
        return g.Mul(values, gate(g, gates))

    return operator


def _over_rms(g: GraphBuilder, x: str, axis: int) -> str:
    return g.Div(x, g.Sqrt(g.Add(g.ReduceMean(g.Mul(x, x), [axis]), EPSILON)))


def _group_norm(g: GraphBuilder, c: Case, x: str, w: NDArray, b: NDArray) -> str:
    groups = g.InstanceNormalization(g.Reshape(x, [0, c.groups, -1]), [1.0] * c.groups, [0.0] * c.groups)
    return g.Add(g.Mul(g.Reshape(groups, c.input_shape), w[:, None, None]), b[:, None, None])


def _between_extremes(g: GraphBuilder, c: Case, x: str) -> str:
    low = g.ReduceMin(x, [c.axis])
    return g.Div(g.Sub(x, low), g.Add(g.Sub(g.ReduceMax(x, [c.axis]), low), EPSILON))


def _cosine(g: GraphBuilder, c: Case, x: str, y: str) -> str:
    lengths = g.Mul(*(g.ReduceL2(one, [c.axis], keepdims=0) for one in (x, y)))
    return g.Div(g.ReduceSum(g.Mul(x, y), [c.axis], keepdims=0), g.Max(lengths, 1e-8))


def _rotary(g: GraphBuilder, c: Case, x: str, cos: NDArray, sin: NDArray) -> str:
    a, b = g.with_two_outputs("Split", x, axis=-1, num_outputs=2)
    return g.Concat(g.Sub(g.Mul(a, cos), g.Mul(b, sin)), g.Add(g.Mul(a, sin), g.Mul(b, cos)), axis=-1)


def _shuffled(g: GraphBuilder, x: str, split: list[int], order: list[int], joined: Sequence[int]) -> str:
    return g.Reshape(g.Transpose(g.Reshape(x, split), perm=order), joined)


def _to_depth(g: GraphBuilder, c: Case, x: str) -> str:
    """Builds space-to-depth from reshapes, since ONNX's own operator orders the channels differently from torch."""
    n, channels, h, w = c.input_shape
    f = c.scale_factor
    return _shuffled(g, x, [n, channels, h // f, f, w // f, f], [0, 1, 3, 5, 2, 4], [n, -1, h // f, w // f])


def _plain(kind: str, **attributes: object) -> Operator:
    return lambda g, c, *operands: getattr(g, kind)(*operands, **attributes)


def _along(kind: str, **attributes: object) -> Operator:
    return lambda g, c, *operands: getattr(g, kind)(*operands, axis=c.axis, **attributes)


def _reduced(kind: str) -> Operator:
    return lambda g, c, x: getattr(g, kind)(x, [c.axis], keepdims=0)


_SAME = """add sub mul div greater less equal abs neg sqrt exp log sin cos reciprocal floor ceil round sign identity
relu sigmoid tanh elu selu celu softplus softsign mish squeeze transpose flatten"""
_RENAMED = """matmul=MatMul batch_matmul=MatMul maximum=Max minimum=Min bias_add=Add leaky_relu=LeakyRelu prelu=PRelu
hard_swish=HardSwish global_avgpool2d=GlobalAveragePool batchnorm2d=BatchNormalization layernorm=LayerNormalization
instance_norm=InstanceNormalization dropout_inference=Dropout"""

OPERATORS: dict[str, Operator] = {
    **{name: _plain(name.capitalize()) for name in _SAME.split()},
    **{name: _plain(kind) for name, kind in (pair.split("=") for pair in _RENAMED.split())},
    **{f"reduce_{name}": _reduced(f"Reduce{name.capitalize()}") for name in ("mean", "sum", "max", "min", "prod")},
    **dict.fromkeys(
        ("conv2d", "depthwise_conv2d", "pointwise_conv2d"),
        lambda g, c, x, w: g.Conv(x, w, group=c.conv_groups, **_sliding(c)),
    ),
    **dict.fromkeys(("scaled_dot_product_attention", "causal_self_attention"), _attention),
    "linear": lambda g, c, x, w, b: g.Add(g.MatMul(x, w.T), b),
    "embedding": lambda g, c, ids, table: g.Gather(table, ids),
    "maxpool2d": lambda g, c, x: g.MaxPool(x, **_sliding(c)),
    "avgpool2d": lambda g, c, x: g.AveragePool(x, **_sliding(c)),
    "adaptive_avgpool2d": lambda g, c, x: g.AveragePool(x, **_tiling(c)),
    "adaptive_maxpool2d": lambda g, c, x: g.MaxPool(x, **_tiling(c)),
    "relu6": lambda g, c, x: g.Clip(x, 0.0, 6.0),
    "gelu": _plain("Gelu", approximate="tanh"),
    "silu": lambda g, c, x: _silu(g, x),
    "hard_sigmoid": _plain("HardSigmoid", alpha=1 / 6),
    "softmax": _along("Softmax"),
    "log_softmax": _along("LogSoftmax"),
    "glu": _gated(lambda g, x: g.Sigmoid(x)),
    "swiglu": _gated(_silu),
    "geglu": _gated(lambda g, x: g.Gelu(x, approximate="tanh")),
    "rmsnorm": lambda g, c, x, w: g.Mul(_over_rms(g, x, -1), w),
    "groupnorm": _group_norm,
    "l2_normalize": lambda g, c, x: g.Div(x, g.Max(g.ReduceL2(x, [c.axis]), EPSILON)),
    "standardize": lambda g, c, x: _over_rms(g, g.Sub(x, g.ReduceMean(x, [c.axis])), c.axis),
    "minmax_normalize": _between_extremes,
    "pixel_norm": lambda g, c, x: _over_rms(g, x, 1),
    "where": lambda g, c, x, y: g.Where(g.Greater(x, 0.0), x, y),
    "masked_fill": lambda g, c, x, mask: g.Where(mask, 0.0, x),
    "not_equal": lambda g, c, x, y: g.Not(g.Equal(x, y)),
    "cosine_similarity": _cosine,
    "pairwise_distance": lambda g, c, x, y: g.ReduceL2(g.Sub(x, y), [c.axis], keepdims=0),
    "square": lambda g, c, x: g.Mul(x, x),
    "rsqrt": lambda g, c, x: g.Reciprocal(g.Sqrt(x)),
    "log1p": lambda g, c, x: g.Log(g.Add(x, 1.0)),
    "pow": lambda g, c, x: g.Pow(x, 3.0),
    "clip": lambda g, c, x: g.Clip(x, -1.0, 1.0),
    "rotary_embedding": _rotary,
    "argmax": _along("ArgMax", keepdims=0),
    "argmin": _along("ArgMin", keepdims=0),
    "topk": lambda g, c, x: g.with_two_outputs("TopK", x, [c.top], axis=c.axis)[0],
    "sort": lambda g, c, x: g.with_two_outputs("TopK", x, [c.length], axis=c.axis, largest=0)[0],
    "cumsum": lambda g, c, x: g.CumSum(x, c.axis),
    "cumprod": lambda g, c, x: g.Exp(g.CumSum(g.Log(x), c.axis)),  # this opset has none; the operands are positive
    "concat": _along("Concat"),
    "reshape": lambda g, c, x: g.Reshape(x, c.target_shape or c.input_shape),
    "expand_dims": lambda g, c, x: g.Unsqueeze(x, [c.axis]),
    "tile": lambda g, c, x: g.Tile(x, [1] * (len(c.input_shape) - 1) + [c.scale_factor]),
    "slice": lambda g, c, x: g.Slice(x, [0], [c.half], [c.axis]),
    "gather": _along("Gather"),
    "one_hot": lambda g, c, ids: g.OneHot(ids, CLASSES, [0.0, 1.0]),
    "upsample_nearest2d": lambda g, c, x: g.Resize(
        x,
        "",
        np.array([1, 1, c.scale_factor, c.scale_factor], np.float32),
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    ),
    "pad": lambda g, c, x: g.Pad(x, ([0] * (len(c.input_shape) - c.padded_axes) + [c.padding] * c.padded_axes) * 2),
    "channel_shuffle": lambda g, c, x: _shuffled(
        g, x, [0, c.groups, -1, *c.input_shape[2:]], [0, 2, 1, 3, 4], c.input_shape
    ),
    "space_to_depth": _to_depth,
    "depth_to_space": lambda g, c, x: g.DepthToSpace(x, blocksize=c.scale_factor, mode="CRD"),
}


def int8_product(g: GraphBuilder, c: Case, x: str, w: str | NDArray) -> str:
    """Builds an integer product, as floats. Its operands are uint8 around 128: signed ones overflow without VNNI."""
    zero = np.uint8(128)
    if c.family == "convolution":
        return g.Cast(g.ConvInteger(x, w, zero, zero, group=c.conv_groups, **_sliding(c)), to=TensorProto.FLOAT)
    if c.operator == "linear":  # its weights are an array with one row for each output
        w = np.transpose(w)
    return g.Cast(g.MatMulInteger(x, w, zero, zero), to=TensorProto.FLOAT)
