"""Gives each layer of Core ML's older neural network form its entry in the table of costs, and its output shape."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from greenprof.flops.graph import Node, Tensor, UnresolvedError, key_of
from greenprof.results.records import Shape
from greenprof.static.file_formats import Message

# From a layer's settings and input shapes to one shape for every output, or a list of them.
# The arguments are `p` (the layer's Params message), `shapes` and `node`; the table shortens them to `p, s, n`.
ShapeRule = Callable[[Message, list[Shape], Node], Shape | list[Shape]]
_AXES_3D = ("Depth", "Height", "Width")
_SIDES_3D = (("Front", "Back"), ("Top", "Bottom"), ("Left", "Right"))
_ACTIVATIONS = {"linear": "linear_activation", "parametricSoftplus": "softplus_parametric"}


def weight_shapes(kind: str, p: Message) -> dict[str, Shape]:
    """Gives the shapes of the weights that the cost formulas read. Other weights are taken as flat."""
    if kind in ("convolution", "convolution3d"):
        groups = p.nGroups or 1
        if kind == "convolution":
            channels = p.kernelChannels * (1 if p.isDeconvolution else groups)
            kernel = tuple(p.kernelSize or (3, 3))
        else:
            channels = p.inputChannels
            kernel = tuple(getattr(p, f"kernel{axis}") for axis in _AXES_3D)
        outer, inner = (channels, p.outputChannels) if p.isDeconvolution else (p.outputChannels, channels)
        return {"weights": (outer, inner // groups, *kernel), "bias": (p.outputChannels,)}
    if kind == "innerProduct":
        return {"weights": (p.outputChannels, p.inputChannels), "bias": (p.outputChannels,)}
    if kind == "batchedMatmul":
        return {"weights": (p.weightMatrixFirstDimension, p.weightMatrixSecondDimension)}
    return {}


def _with(shape: Sequence[int], axis: int, *sizes: int) -> Shape:
    """Gives a shape with these sizes in the place of one axis."""
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _inserted(shape: Sequence[int], axis: int, size: int) -> Shape:
    axis %= len(shape) + 1
    return (*shape[:axis], size, *shape[axis:])


def _known_values(node: Node, slot: int) -> list[int]:
    """Gives the values of an operand that holds sizes or indices. They must be known."""
    value = node.inputs[slot].value
    if value is None:
        raise UnresolvedError
    return [int(size) for size in np.ravel(value)]


def _borders(amounts: Message) -> list[int]:
    return [edge.startEdgeSize + edge.endEdgeSize for edge in amounts.borderAmounts] or [0, 0]


def _divided_up(size: int, step: int) -> int:
    return -(-size // step)


def _window_counts(
    sizes: Shape,
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: Sequence[int] | None,
    is_transposed: bool,
) -> list[int]:
    """Counts a sliding window's positions on each axis. `padding` is each axis's total, or None to keep the size."""
    found = []
    for axis, size in enumerate(sizes):
        stride = strides[axis] or 1
        span = (kernel[axis] - 1) * (dilations[axis] or 1) + 1
        if padding is None:
            found.append(size * stride if is_transposed else _divided_up(size, stride))
        elif is_transposed:
            found.append((size - 1) * stride + span - padding[axis])
        else:
            found.append((size + padding[axis] - span) // stride + 1)
    return found


def _convolution(p: Message, shapes: list[Shape], node: Node) -> Shape:
    node.attributes["transposed"] = p.isDeconvolution
    if p.isDeconvolution and p.outputShape:
        sizes = p.outputShape
    else:
        padding = None if p.HasField("same") else _borders(p.valid.paddingAmounts)
        kernel = p.kernelSize or (3, 3)
        strides = p.stride or (1, 1)
        dilations = p.dilationFactor or (1, 1)
        sizes = _window_counts(shapes[0][-2:], kernel, strides, dilations, padding, p.isDeconvolution)
    return (*shapes[0][:-3], p.outputChannels, *sizes)


def _window_3d(p: Message, shapes: list[Shape], node: Node) -> Shape:
    """Shapes a 3-D convolution or pool. A pool has no dilation or output channels, and is never transposed."""
    kernel = [getattr(p, f"kernel{axis}") for axis in _AXES_3D]
    strides = [getattr(p, f"stride{axis}") for axis in _AXES_3D]
    dilations = [getattr(p, f"dilation{axis}", 1) for axis in _AXES_3D]
    custom = [sum(getattr(p, f"customPadding{side}") for side in sides) for sides in _SIDES_3D]
    is_transposed = getattr(p, "isDeconvolution", False)
    node.attributes |= {"transposed": is_transposed, "kernel_shape": kernel}
    padding = [custom, [0, 0, 0], None][p.paddingType]  # CUSTOM, VALID, SAME
    if is_transposed and p.outputShape:
        sizes = p.outputShape
    else:
        sizes = _window_counts(shapes[0][-3:], kernel, strides, dilations, padding, is_transposed)
    return (*shapes[0][:-4], getattr(p, "outputChannels", shapes[0][-4]), *sizes)


def _pooling(p: Message, shapes: list[Shape], node: Node) -> Shape:
    if p.globalPooling:
        return (*shapes[0][:-2], 1, 1)
    kernel = node.attributes["kernel_shape"] = list(p.kernelSize or (3, 3))
    strides = p.stride or (1, 1)
    if not p.HasField("includeLastPixel"):
        padding = None if p.HasField("same") else _borders(p.valid.paddingAmounts)
        return (*shapes[0][:-2], *_window_counts(shapes[0][-2:], kernel, strides, (1, 1), padding, False))
    pads = p.includeLastPixel.paddingAmounts or (0, 0)
    sizes = []
    for size, span, stride, pad in zip(shapes[0][-2:], kernel, strides, pads, strict=True):
        count = _divided_up(size + 2 * pad - span, stride) + 1
        if any(pads) and (count - 1) * stride >= size + pad:  # the last window would hold only padding
            count -= 1
        sizes.append(count)
    return (*shapes[0][:-2], *sizes)


def _inner_product(p: Message, shapes: list[Shape], node: Node) -> Shape:
    """Shapes a dense layer. From rank 4, the last three axes are its features."""
    source = node.operand()
    kept = shapes[0][:-3] if len(shapes[0]) > 3 else shapes[0][:-1]
    features = math.prod(shapes[0][len(kept) :])
    if features != p.inputChannels:
        raise ValueError(f"the layer takes {p.inputChannels} input features, but receives {features}")
    node.inputs[0] = Tensor((*kept, p.inputChannels), source.bits, stored=source.stored, base=source)
    return (*kept, p.outputChannels, 1, 1) if len(shapes[0]) > 3 else (*kept, p.outputChannels)


def _batched_matmul(p: Message, shapes: list[Shape], node: Node) -> Shape:
    if len(shapes) == 1:
        return (*shapes[0][:-1], p.weightMatrixSecondDimension)
    node.attributes["transA"] = p.transposeA
    # A vector is a row on the left, and a column on the right.
    left = shapes[0] if len(shapes[0]) > 1 else (1, *shapes[0])
    right = shapes[1] if len(shapes[1]) > 1 else (*shapes[1], 1)
    rows = left[-1] if p.transposeA else left[-2]
    columns = right[-2] if p.transposeB else right[-1]
    return (*np.broadcast_shapes(left[:-2], right[:-2]), rows, columns)


def _recurrent(p: Message, shapes: list[Shape], node: Node) -> list[Shape]:
    source = node.operand()
    is_two_way = node.op.startswith("bi")
    node.inputs[0] = Tensor(shapes[0][:-2], source.bits, base=source)
    node.attributes |= {"hidden_size": p.outputVectorSize, "direction": "bidirectional" if is_two_way else "forward"}
    options = p.params if hasattr(p, "params") else p  # an LSTM keeps them in a message of their own
    steps = shapes[0][0] if options.sequenceOutput else 1
    batch = shapes[0][1]
    width = 2 * p.outputVectorSize if is_two_way else p.outputVectorSize
    state = (1, batch, p.outputVectorSize, 1, 1)
    return [(steps, batch, width, 1, 1), *[state] * 4]  # at most a hidden and a cell state for each direction


def _activation(p: Message, shapes: list[Shape], node: Node) -> Shape:
    node.op = p.WhichOneof("NonlinearityType") or node.op
    node.key = key_of(_ACTIVATIONS.get(node.op, node.op))
    return shapes[0]


def _reshaped(shape: Shape, target: Sequence[int]) -> Shape:
    """Fills in a size of -1 with what is left over. That size also makes the product of `target` negative."""
    return tuple(math.prod(shape) // -math.prod(target) if size == -1 else size for size in target)


def _reduced(shape: Shape, axes: Sequence[int], keep: bool) -> Shape:
    gone = {axis % len(shape) for axis in axes}
    return tuple(1 if axis in gone else size for axis, size in enumerate(shape) if keep or axis not in gone) or (1,)


def _concatenated(shapes: list[Shape], axis: int) -> Shape:
    return _with(shapes[0], axis, sum(shape[axis] for shape in shapes))


def _split(p: Message, shapes: list[Shape], node: Node) -> list[Shape]:
    sizes = p.splitSizes or [shapes[0][p.axis] // p.numSplits] * min(p.numSplits, len(node.outputs))
    return [_with(shapes[0], p.axis, size) for size in sizes]


def _sliced(p: Message, shapes: list[Shape], node: Node) -> Shape:
    begins = p.beginIds if node.op == "sliceStatic" else _known_values(node, 1)
    ends = _known_values(node, 2) if 2 in node.inputs else p.endIds
    strides = _known_values(node, 3) if 3 in node.inputs else p.strides
    sizes = []
    for axis, size in enumerate(shapes[0]):
        if p.squeezeMasks and p.squeezeMasks[axis]:
            continue
        begin = None if p.beginMasks[axis] else begins[axis]
        end = None if p.endMasks[axis] else ends[axis]
        sizes.append(len(range(size)[begin : end : strides[axis]]))
    return tuple(sizes) or (1,)


def _squeezed(p: Message, shapes: list[Shape], node: Node) -> Shape:
    axes = [axis for axis, size in enumerate(shapes[0]) if size == 1] if p.squeezeAll else p.axes
    return _reduced(shapes[0], axes, keep=False)


def _expanded(p: Message, shapes: list[Shape], node: Node) -> Shape:
    sizes = list(shapes[0])
    rank = len(sizes) + len(p.axes)
    for axis in sorted(axis % rank for axis in p.axes):
        sizes.insert(axis, 1)
    return tuple(sizes)


def _upsampled(p: Message, shapes: list[Shape], node: Node) -> Shape:
    node.attributes["mode"] = "linear" if p.mode else "nearest"
    factors = p.scalingFactor or p.fractionalScalingFactor or (1, 1)
    return (*shapes[0][:-2], *(int(size * factor) for size, factor in zip(shapes[0][-2:], factors, strict=True)))


def _bordered(shape: Shape, amounts: Message, sign: int) -> Shape:
    return (*shape[:-2], *(size + sign * edge for size, edge in zip(shape[-2:], _borders(amounts), strict=True)))


def _padded(p: Message, shapes: list[Shape], node: Node) -> Shape:
    amounts = _known_values(node, 1) if 1 in node.inputs else p.padAmounts
    totals = [sum(amounts[2 * axis : 2 * axis + 2]) for axis in range(len(shapes[0]))]
    if p.padToGivenOutputSizeMode:
        return tuple(max(size, total) for size, total in zip(shapes[0], totals, strict=True))
    return tuple(size + total for size, total in zip(shapes[0], totals, strict=True))


def _reorganised(p: Message, shapes: list[Shape], node: Node) -> Shape:
    *rest, channels, height, width = shapes[0]
    block = p.blockSize
    if p.mode == 0:  # SPACE_TO_DEPTH
        return (*rest, channels * block**2, height // block, width // block)
    return (*rest, channels // block**2, height * block, width * block)


def _tiled(p: Message, shapes: list[Shape], node: Node) -> Shape:
    repeats = [1] * len(shapes[0]) + list(_known_values(node, 1) if 1 in node.inputs else p.reps)
    return tuple(size * count for size, count in zip(shapes[0], repeats[-len(shapes[0]) :], strict=True))


def _range(p: Message, shapes: list[Shape], node: Node) -> Shape:
    given = [_known_values(node, int(slot))[0] for slot in node.inputs]
    settings = [getattr(p, "endValue", 0), p.startValue, p.stepSizeValue]
    end, start, step = given + settings[len(given) :]  # inputs override the settings, in this order
    return (max(0, math.ceil((end - start) / step)),)


def _same(p: Message, shapes: list[Shape], node: Node) -> Shape:
    return shapes[0]


def _broadcast(p: Message, shapes: list[Shape], node: Node) -> Shape:
    return np.broadcast_shapes(*shapes)


def _depends_on_data(p: Message, shapes: list[Shape], node: Node) -> Shape:
    raise UnresolvedError


_GROUPS: list[tuple[str, str, ShapeRule]] = [
    ("convolution", "conv", _convolution),
    ("convolution3d", "conv", _window_3d),
    ("innerProduct", "linear", _inner_product),
    ("batchedMatmul", "matmul", _batched_matmul),
    ("uniDirectionalLSTM biDirectionalLSTM", "lstm", _recurrent),
    ("gru", "gru", _recurrent),
    ("simpleRecurrent", "rnn", _recurrent),
    ("pooling", "MaxPool", _pooling),
    ("pooling3d", "MaxPool", _window_3d),
    ("globalPooling3d", "GlobalMaxPool", lambda p, s, n: (*s[0][:-3], 1, 1, 1)),
    ("activation", "relu", _activation),
    ("embedding", "embedding", lambda p, s, n: _with(s[0], -3, p.outputChannels)),
    ("embeddingND", "embedding", lambda p, s, n: (*s[0][:-1], p.embeddingSize)),
    ("batchnorm", "batch_norm", _same),
    ("mvn layerNormalization", "layer_norm", _same),
    ("l2normalize", "l2_norm", _same),
    ("lrn", "LRN", _same),
    ("softmax softmaxND", "softmax", _same),
    ("scale bias clip clampedReLU", "clip", _same),
    ("gelu", "gelu", _same),
    ("unary ceil floor sign round exp2 sin cos tan asin acos atan sinh cosh tanh asinh acosh", "pointwise", _same),
    ("atanh erf logicalNot cumSum", "pointwise", _same),
    ("add addBroadcastable multiply multiplyBroadcastable", "add", _broadcast),
    ("average max min equal notEqual lessThan lessEqual greaterThan greaterEqual logicalOr", "pointwise", _broadcast),
    ("logicalXor logicalAnd modBroadcastable minBroadcastable maxBroadcastable", "pointwise", _broadcast),
    ("powBroadcastable divideBroadcastable floorDivBroadcastable subtractBroadcastable", "pointwise", _broadcast),
    ("whereBroadcastable", "where", _broadcast),
    ("dot", "ReduceSumSquare", lambda p, s, n: _with(s[0], -3, 1)),
    ("reduce", "reduce", lambda p, s, n: _reduced(s[0], [(-3, -2, -1), (-2, -1), (-3,), (-2,), (-1,)][p.axis], True)),
    (
        """reduceL1 reduceL2 reduceMax reduceMin reduceSum reduceProd reduceMean reduceLogSum reduceSumSquare
        reduceLogSumExp""",
        "reduce",
        lambda p, s, n: _reduced(s[0], range(len(s[0])) if p.reduceAll else p.axes, p.keepDims),
    ),
    ("argMin argMax", "argmax", lambda p, s, n: _reduced(s[0], [p.axis], not p.removeDim)),
    ("argSort", "argsort", _same),
    ("topK", "topk", lambda p, s, n: _with(s[0], p.axis, _known_values(n, 1)[0] if len(s) > 1 else p.K)),
    ("upsample", "Upsample", _upsampled),
    ("resizeBilinear", "resize_bilinear", lambda p, s, n: (*s[0][:-2], *(p.targetSize or (1, 1)))),
    ("cropResize", "crop_resize", lambda p, s, n: (s[1][0], 1, s[0][-3], *p.targetSize)),
    ("crop", "crop", lambda p, s, n: (*s[0][:-2], *s[1][-2:]) if s[1:] else _bordered(s[0], p.cropAmounts, -1)),
    ("padding", "pad", lambda p, s, n: _bordered(s[0], p.paddingAmounts, 1)),
    ("constantPad", "pad", _padded),
    ("loadConstant", "identity", lambda p, s, n: (1, 1, *p.shape)),
    ("loadConstantND", "identity", lambda p, s, n: tuple(p.shape)),
    ("copy", "identity", _same),
    (
        "reshape",
        "reshape",
        lambda p, s, n: (p.targetShape[0] if len(p.targetShape) == 4 else s[0][0], s[0][1], *p.targetShape[-3:]),
    ),
    ("flatten", "reshape", lambda p, s, n: (*s[0][:-3], math.prod(s[0][-3:]), 1, 1)),
    ("flattenTo2D", "reshape", lambda p, s, n: (math.prod(s[0][: p.axis]), math.prod(s[0][p.axis :]))),
    ("reshapeStatic", "reshape", lambda p, s, n: _reshaped(s[0], p.targetShape)),
    ("reshapeDynamic", "reshape", lambda p, s, n: _reshaped(s[0], _known_values(n, 1))),
    ("reshapeLike", "reshape", lambda p, s, n: s[1]),
    (
        "rankPreservingReshape",
        "reshape",
        lambda p, s, n: _reshaped(s[0], [size or s[0][axis] for axis, size in enumerate(p.targetShape)]),
    ),
    ("squeeze", "reshape", _squeezed),
    ("expandDims", "reshape", _expanded),
    ("transpose", "transpose", lambda p, s, n: tuple(s[0][axis] for axis in p.axes)),
    ("permute", "transpose", lambda p, s, n: _inserted([_with(s[0], 1)[a] for a in p.axis or range(4)], 1, s[0][1])),
    ("concat", "concat", lambda p, s, n: _concatenated(s, -5 if p.sequenceConcat else -3)),
    ("concatND", "concat", lambda p, s, n: _concatenated(s, p.axis)),
    ("stack", "stack", lambda p, s, n: _inserted(s[0], p.axis, len(s))),
    ("split", "split", lambda p, s, n: _with(s[0], -3, s[0][-3] // p.nOutputs)),
    ("splitND", "split", _split),
    ("sequenceRepeat", "tile", lambda p, s, n: _with(s[0], 0, s[0][0] * p.nRepetitions)),
    ("tile", "tile", _tiled),
    ("reorganizeData", "DepthToSpace", _reorganised),
    (
        "slice",
        "slice",
        lambda p, s, n: _with(s[0], p.axis - 3, len(range(s[0][p.axis - 3])[p.startIndex : p.endIndex : p.stride])),
    ),
    ("sliceStatic sliceDynamic", "slice", _sliced),
    ("sliceBySize", "slice", lambda p, s, n: _with(s[0], p.axis, p.size)),
    (
        "slidingWindows",
        "sliding_windows",
        lambda p, s, n: _with(s[0], p.axis, (s[0][p.axis] - p.windowSize) // p.step + 1, p.windowSize),
    ),
    ("gather", "gather", lambda p, s, n: _with(s[0], p.axis, *s[1])),
    ("gatherND", "gather", lambda p, s, n: (*s[1][:-1], *s[0][s[1][-1] :])),
    ("gatherAlongAxis", "gather", lambda p, s, n: s[1]),
    ("scatter scatterND scatterAlongAxis reverse reverseSeq", "scatter", _same),
    ("matrixBandPart lowerTriangular upperTriangular", "Trilu", _same),
    (
        "oneHot",
        "one_hot",
        lambda p, s, n: _inserted(s[0], p.axis, _known_values(n, 1)[0] if s[1:] else p.oneHotVectorSize),
    ),
    ("getShape", "shape", lambda p, s, n: (len(s[0]),)),
    ("fillLike randomNormalLike randomUniformLike randomBernoulliLike", "fill", _same),
    ("fillStatic", "fill", lambda p, s, n: tuple(p.targetShape)),
    ("randomNormalStatic randomUniformStatic randomBernoulliStatic", "fill", lambda p, s, n: tuple(p.outputShape)),
    (
        "fillDynamic randomNormalDynamic randomUniformDynamic randomBernoulliDynamic",
        "fill",
        lambda p, s, n: tuple(_known_values(n, 0)),
    ),
    ("rangeStatic rangeDynamic", "range", _range),
    ("broadcastToLike", "expand", _broadcast),
    ("broadcastToStatic", "expand", lambda p, s, n: tuple(p.targetShape)),
    ("broadcastToDynamic", "expand", lambda p, s, n: tuple(_known_values(n, 1))),
    ("whereNonZero", "nonzero", _depends_on_data),
]

LAYERS = {kind: (op, rule) for kinds, op, rule in _GROUPS for kind in kinds.split()}
