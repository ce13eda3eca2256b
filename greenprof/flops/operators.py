"""The one table of operator costs, for ONNX, Core ML and torch, with torch's fused and backward kernels.

Names are matched without case or underscores. `ms.` is ONNX Runtime's com.microsoft domain, and `quantized.` torch's.
Besides MACs, one arithmetic step, comparison or elementary function on one element is one operation.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from greenprof.flops import formulas
from greenprof.flops.formulas import Formula
from greenprof.flops.graph import Node, Slot, Tensor, key_of

# The operands where a constant is a learned weight. With "maybe", its type and size decide.
Weights = tuple[Slot, ...] | Literal["maybe"] | None


@dataclass(frozen=True)
class CostRule:
    """The formulas for one operator's arithmetic, and how that operator uses its operands."""

    macs: Formula | None = None
    others: Formula | None = None  # the operations besides MACs
    weights: Weights = None
    # "view" shares its input's memory; "part" reads only as much as it writes; "none" reads only shapes.
    reads: Literal["all", "part", "view", "none"] = "all"
    # How many weights an operand stands for, where it packs several in an element.
    unpacked: Callable[[Node, Slot, Tensor], int] | None = None

    def moved_bytes(self, node: Node) -> int:
        """Counts what one call reads and writes, if each operand is touched once."""
        if self.reads == "view":
            return 0
        if self.reads == "none":
            return sum(tensor.bytes for tensor in node.outputs if tensor.base is None and tensor.items is None)
        written = sum(tensor.bytes for tensor in node.outputs)
        sizes = [_bytes_read(tensor) for tensor in node.inputs.values()]
        if self.reads == "part":
            sizes = [min(size, written) for size in sizes]
        return written + sum(sizes)


def key_in(domain: str, op: str) -> str:
    """Finds the key of a vendor's operator: its own if it has a rule, or else that of the standard one of its name."""
    own = f"{domain}.{key_of(op)}"
    return own if own in RULES else key_of(op)


def _bytes_read(tensor: Tensor) -> int:
    """Gives an operand's bytes. A compressed or broadcast constant is read at its stored size."""
    if tensor.stored:
        return min(tensor.bytes, sum(stored.bytes for stored in tensor.stored))
    return tensor.bytes


def _per_output(count: int, weights: Weights = None, *, macs: Formula | None = None) -> CostRule:
    """Makes the rule of an operator that takes `count` operations for each element of its output."""
    return CostRule(macs, lambda node: count * node.output.size, weights)


def _per_input(count: int) -> CostRule:
    """Makes the rule of a reduction that takes `count` operations for each element of its input."""
    return CostRule(others=lambda node: count * node.operand().size)


def _added(*slots: Slot) -> Formula:
    """Makes a formula with one step per output for each of these that a node has: a bias, say, or an activation."""
    return lambda node: node.output.size * sum(slot in node.inputs or slot in node.attributes for slot in slots)


def _extreme(node: Node) -> int:
    """Counts an operator such as torch's `max`, which reduces one operand or compares several."""
    return (len(node.inputs) - 1) * node.output.size if len(node.inputs) > 1 else node.operand().size


def _pooling(node: Node) -> int:
    window = next((node.attributes[name] for name in _WINDOWS if name in node.attributes), None)
    if window is None:
        return node.operand().size
    window = [window] if isinstance(window, int) else list(window)
    axes = int(node.key[-2]) if len(window) == 1 and node.key.endswith(("2d", "3d")) else 1
    return node.output.size * math.prod(window) ** axes


def _resizing(node: Node) -> int:
    """Counts a multiply and an add for each neighbour that an output pixel is interpolated from."""
    mode = f"{node.key} {node.attributes.get('mode', '')} {node.attributes.get('interpolation_mode', '')}".lower()
    if "cubic" in mode:
        return 32 * node.output.size
    return node.output.size * (8 if "linear" in mode else 0)


def _sorting(node: Node) -> int:
    longest_axis = max(node.operand().dims, default=1)
    return node.operand().size * _log2(longest_axis)


def _fourier(node: Node) -> int:
    """Counts 5 n log n for n complex numbers. ONNX keeps the real and imaginary parts in a last axis of size two."""
    dims = node.output.dims
    has_parts_axis = node.key in ("dft", "stft")
    length = dims[-2] if has_parts_axis and len(dims) > 1 else dims[-1]
    steps = 5 * node.output.size * _log2(length)
    return steps // 2 if has_parts_axis else steps


def _log2(length: int) -> int:
    """Gives the base 2 logarithm, rounded down, and at least 1."""
    return max(1, length.bit_length() - 1)


def _gates(node: Node) -> int:
    """Counts the element-wise work in the cells of a recurrent layer."""
    settings = node.attributes
    hidden = node.output.dims[-1]
    if "hidden_size" in settings:  # in ONNX the output gives directions an axis of their own
        hidden = settings["hidden_size"] * (2 if settings.get("direction") == "bidirectional" else 1)
    if "lstm" in node.key:
        per_unit = 17
    elif "gru" in node.key:
        per_unit = 13
    else:
        per_unit = 3
    return formulas.rows_of(node) * hidden * settings.get("num_layers", 1) * per_unit


def _tree_comparisons(node: Node) -> int:
    """Counts the comparisons as each row goes down each tree, which is taken to be balanced."""
    trees = node.attributes["nodes_treeids"]
    count = len(set(trees))
    return math.prod(node.operand().dims[:-1]) * count * _log2(len(trees) // max(1, count))


def _softmax_of_scores(node: Node) -> int:
    return 6 * formulas.attention_scores(node)


def _matrix_weights(node: Node, slot: Slot, tensor: Tensor) -> int:
    return node.attributes["K"] * node.attributes["N"] if slot == 1 else tensor.size


def _packed_in_bytes(attribute: str, *slots: int) -> Callable[[Node, Slot, Tensor], int]:
    """Makes an `unpacked` function for weights whose width in bits is given by `attribute`."""

    def count(node: Node, slot: Slot, tensor: Tensor) -> int:
        return tensor.size * tensor.bits // node.attributes.get(attribute, 4) if slot in slots else tensor.size

    return count


def _conv(weight: int, bias: int | None) -> CostRule:
    """Makes the rule of a convolution, from the places of its weight and bias among ONNX's operands."""
    biases: tuple[Slot, ...] = ("bias",) if bias is None else (bias, "bias")
    return CostRule(formulas.convolution(weight), _added(*biases, "activation"), (weight, "weight", *biases))


def _product(right: int, bias: Slot = "bias", unpacked: Callable[[Node, Slot, Tensor], int] | None = None) -> CostRule:
    """Makes the rule of a matrix product, from the places of its right operand and bias."""
    weights = (0, right, bias, "x", "y", "weight")
    return CostRule(formulas.matrix_product, _added(bias, "activation"), weights, unpacked=unpacked)


_WINDOWS = ("kernel_shape", "kernel_sizes", "kernel_size")
_AFFINE = ("gamma", "beta")
_CELL = (1, 2, 3, 7, "weight", "weight_ih", "weight_hh", "bias", "peephole")
_CELL_BACKWARDS = ("weight_ih_back", "weight_hh_back", "bias_back", "peephole_back")
_PROJECTIONS = ("qkv_weight", "proj_weight")
_FUSED_ATTENTION = [
    f"scaled_dot_product_{kernel}"
    for kernel in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
]

_FAMILIES: list[tuple[str, CostRule]] = [
    # Convolutions
    ("conv conv1d conv2d conv3d convolution ms.FusedConv ms.NhwcConv ms.NhwcFusedConv conv_quantized", _conv(1, 2)),
    ("ConvTranspose conv_transpose1d conv_transpose2d conv_transpose3d CausalConvWithState", _conv(1, 2)),
    ("quantized.conv1d quantized.conv2d quantized.conv3d quantized.conv1d_relu quantized.conv2d_relu", _conv(1, 2)),
    ("quantized.conv3d_relu quantized.conv_transpose1d quantized.conv_transpose2d", _conv(1, 2)),
    ("ConvInteger", _conv(1, None)),
    ("DeformConv ms.ConvTransposeWithDynamicPads torchvision.deform_conv2d", _conv(1, 3)),
    ("QLinearConv", _conv(3, 8)),
    ("convolution_backward", CostRule(formulas.convolution_backward)),
    # Matrix products
    ("matmul linear mm bmm mv dot vdot int_mm scaled_mm weight_int8pack_mm", _product(1)),
    ("quantized.linear quantized.linear_relu quantized.linear_dynamic quantized.linear_relu_dynamic", _product(1)),
    ("quantized.linear_dynamic_fp16 weight_int4pack_mm weight_int4pack_mm_for_cpu", _product(1)),
    ("MatMulInteger ms.MatMulInteger16 ms.FusedMatMul ms.TransposeMatMul ms.FusedMatMulActivation", _product(1)),
    ("transformers.grouped_mm_fallback sparse_sparse_matmul hspmm", _product(1)),
    ("grouped_mm", CostRule(formulas.grouped_product, _added("bias"))),
    ("sparse_sampled_addmm", _per_output(1, macs=formulas.sampled_product)),
    ("LinearRegressor LinearClassifier", _per_output(1, macs=formulas.classical("coefficients"))),
    ("SVMRegressor SVMClassifier", _per_output(1, macs=formulas.classical("support_vectors", "coefficients"))),
    ("classical", CostRule(formulas.classical("matrix"))),
    ("addmm addmm_activation addmv baddbmm sparse_addmm sspaddmm", _product(1, "self")),
    ("Gemm ms.FusedGemm ms.GemmFastGelu ms.GemmFloat8", _product(1, 2)),
    ("GroupedMatMul", _product(1, 3)),
    ("ms.DynamicQuantizeMatMul ms.MatMulBlockQuantizedFp8Weight", _product(1, 4)),
    ("ms.MatMulIntegerToFloat", _product(1, 6)),
    ("QLinearMatMul", _product(3)),
    ("ms.QGemm", _product(3, 6)),
    ("ms.MatMulNBits ms.MatMulBnb4", _product(1, 5, _matrix_weights)),
    ("addbmm", _per_output(1, macs=formulas.summed_products)),
    ("bilinear", CostRule(formulas.bilinear, _added("bias"))),
    ("einsum", CostRule(lambda n: formulas.einsum_costs(n)[0], lambda n: formulas.einsum_costs(n)[1], "maybe")),
    ("ms.MoE", CostRule(formulas.experts(2, 4, 6), weights=(2, 3, 4, 5, 6, 7))),
    (
        "ms.QMoE",
        CostRule(
            formulas.experts(2, 5, 8),
            weights=(2, 4, 5, 7, 8, 10),
            unpacked=_packed_in_bytes("expert_weight_bits", 2, 5, 8),
        ),
    ),
    # Recurrent layers and attention
    (
        "lstm gru rnn rnn_tanh rnn_relu ms.DynamicQuantizeLSTM quantized_lstm quantized_gru",
        CostRule(formulas.recurrent, _gates, _CELL + _CELL_BACKWARDS),
    ),
    ("mkldnn_rnn_layer", CostRule(formulas.recurrent_kernel("weight0", "weight1"))),
    ("mkldnn_rnn_layer_backward", CostRule(formulas.recurrent_kernel("weight1", "weight2", passes=2))),
    ("cudnn_rnn", CostRule(formulas.recurrent_kernel("weight"))),
    ("cudnn_rnn_backward", CostRule(formulas.recurrent_kernel("weight", passes=2))),
    (
        "attention scaled_dot_product_attention FlexAttention " + " ".join(_FUSED_ATTENTION),
        CostRule(formulas.attention, _softmax_of_scores, (0, 1, 2, "query", "key", "value")),
    ),
    (" ".join(f"{name}_backward" for name in _FUSED_ATTENTION), CostRule(formulas.attention_backward)),
    ("native_multi_head_attention", CostRule(formulas.fused_encoder(*_PROJECTIONS))),
    ("transformer_encoder_layer_fwd", CostRule(formulas.fused_encoder(*_PROJECTIONS, "ffn_weight_1", "ffn_weight_2"))),
    ("ms.MultiHeadAttention", CostRule(formulas.attention, _softmax_of_scores, (0, 1, 2, 3))),
    ("ms.GroupQueryAttention", CostRule(formulas.attention, _softmax_of_scores, (11, 14, 15))),
    ("ms.Attention ms.QAttention", CostRule(formulas.projected_attention, _softmax_of_scores, (1, 2))),
    ("LinearAttention", CostRule(formulas.linear_attention)),
    # Norms. Running statistics are not learned.
    (
        "batch_norm BatchNormalization native_batch_norm native_batch_norm_legit_no_training",
        _per_output(2, (1, 2, *_AFFINE)),
    ),
    (
        """layer_norm LayerNormalization native_layer_norm instance_norm InstanceNormalization group_norm
        GroupNormalization native_group_norm MeanVarianceNormalization ms.GroupNorm""",
        _per_output(7, (1, 2, *_AFFINE)),
    ),
    ("rms_norm fused_rms_norm RMSNormalization SimplifiedLayerNormalization", _per_output(4, (1,))),
    ("ms.SkipLayerNormalization", _per_output(8, (1, 2, 3, 4))),
    ("ms.SkipSimplifiedLayerNormalization", _per_output(5, (2, 3))),
    ("ms.SkipGroupNorm", _per_output(8, (1, 2, 4))),
    ("ms.EmbedLayerNormalization ms.QEmbedLayerNormalization", replace(_per_output(9, (2, 3, 4, 5, 6)), reads="part")),
    ("LpNormalization l2_norm weight_norm_interface", _per_output(3)),
    (
        "LRN local_response_norm",
        CostRule(others=lambda node: node.output.size * (2 * node.attributes.get("size", 1) + 3)),
    ),
    ("softmax log_softmax safe_softmax ms.BiasSoftmax ms.QLinearSoftmax LogCumSumExp", _per_output(5)),
    # Element by element
    ("add mul multiply ms.QLinearAdd ms.QLinearMul ms.BiasAdd", _per_output(1, "maybe")),
    ("quantized.add quantized.add_relu quantized.mul", _per_output(1)),
    ("sum", CostRule(others=_extreme, weights="maybe")),
    ("max min mean", CostRule(others=_extreme)),
    (
        """abs acos acosh and asin asinh atan atanh BitShift bitwise_and bitwise_not bitwise_or bitwise_xor ceil cos
        cosh cumprod cumsum div equal erf exp exp2 expm1 floor floor_div floor_divide greater greater_equal
        GreaterOrEqual inverse isinf isnan less less_equal LessOrEqual log log1p logical_and logical_not logical_or
        logical_xor masked_fill maximum minimum mod neg not not_equal or pointwise pow real_div reciprocal relu round
        rsqrt select sigmoid sign sin sinh sqrt square sub tan tanh threshold ThresholdedRelu where xor
        ms.QLinearSigmoid ms.QLinearWhere""",
        _per_output(1),
    ),
    (
        """clamp clamped_relu clip hardtanh leaky_relu linear_activation log_sigmoid_forward relu6 shrink silu swish
        softplus glu ms.QLinearLeakyRelu native_dropout""",
        _per_output(2),
    ),
    ("prelu prelu_kernel softplus_parametric", _per_output(2, (1, "alpha", "beta"))),
    ("celu elu selu softsign scaled_tanh SwiGLU ms.QuickGelu RotaryEmbedding", _per_output(3)),
    ("hard_sigmoid sigmoid_hard mish", _per_output(4)),
    ("gelu hard_swish GeGLU", _per_output(5)),
    ("ms.BiasGelu ms.FastGelu ms.BiasSplitGelu", _per_output(6, (1,))),
    # Quantisation. Scales, zero points and palettes are not weights.
    (
        """QuantizeLinear DequantizeLinear quantize dequantize quantize_per_tensor constexpr_affine_dequantize
        constexpr_blockwise_shift_scale constexpr_cast constexpr_lut_to_dense constexpr_sparse_to_dense
        DequantizePacked Pack Unpack""",
        _per_output(2, (0, "input", "quantized_data", "data", "source_val", "indices", "nonzero_data")),
    ),
    ("DynamicQuantizeLinear", _per_output(4, (0,))),
    # Pools, reductions and resampling
    (
        """AveragePool LpPool MaxPool avg_pool l2_pool avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d
        max_pool3d max_pool2d_with_indices max_pool3d_with_indices ms.NhwcMaxPool ms.QLinearAveragePool""",
        CostRule(others=_pooling),
    ),
    (
        """GlobalAveragePool GlobalLpPool GlobalMaxPool adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
        adaptive_max_pool2d adaptive_max_pool3d ms.QLinearGlobalAveragePool ms.QLinearReduceMean all amax amin any
        argmax argmin Col2Im Hardmax prod reduce reduce_argmax reduce_argmin ReduceLogSum ReduceMax ReduceMean
        ReduceMin ReduceProd ReduceSum ms.ReduceSumInteger""",
        _per_input(1),
    ),
    (
        """ReduceL1 ReduceL2 reduce_l1_norm reduce_l2_norm ReduceLogSumExp ReduceSumSquare linalg_vector_norm
        logsumexp""",
        _per_input(2),
    ),
    ("var std var_mean std_mean mse_loss", _per_input(4)),
    ("SoftmaxCrossEntropyLoss", _per_input(5)),
    (
        "NegativeLogLikelihoodLoss nll_loss_forward nll_loss2d_forward",
        CostRule(others=lambda n: n.operand(1, "target").size),
    ),
    (
        """Resize Upsample resize_bilinear resize_nearest_neighbor upsample_bilinear upsample_nearest_neighbor
        upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_nearest_exact2d upsample_linear1d
        upsample_bilinear2d upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d upsample_bicubic2d_aa""",
        CostRule(others=_resizing),
    ),
    (
        """GridSample grid_sampler_2d grid_sampler_3d resample affine AffineGrid affine_grid_generator RoiAlign
        MaxRoiPool crop_resize ms.CropAndResize torchvision.roi_align""",
        _per_output(8),
    ),
    ("topk sort argsort Unique unique2 NonMaxSuppression non_maximum_suppression", CostRule(others=_sorting)),
    ("DFT STFT fft_r2c fft_c2r fft_c2c", CostRule(others=_fourier)),
    ("Det", CostRule(others=lambda node: 2 * node.operand().size * node.operand().dims[-1] // 3)),
    (
        "embedding_bag embedding_bag_forward_only",
        CostRule(others=lambda n: n.operand("indices").size * n.output.dims[-1]),
    ),
    ("TreeEnsemble", CostRule(others=lambda node: node.output.dims[0] * len(node.attributes["nodes_featureids"]))),
    ("TreeEnsembleRegressor TreeEnsembleClassifier", CostRule(others=_tree_comparisons)),
    ("ZipMap DictVectorizer FeatureVectorizer CastMap", CostRule(reads="none")),
    (
        "without_products",
        CostRule(others=lambda n: max((one.size for one in (*n.inputs.values(), *n.outputs)), default=0)),
    ),
    ("Binarizer Imputer Normalizer Scaler", _per_output(1)),
    ("Adagrad Adam Momentum", CostRule(others=lambda node: 4 * sum(tensor.size for tensor in node.outputs))),
    # Moving data
    ("reshape reshape_like flatten flatten2d squeeze unsqueeze expand_dims identity dropout", CostRule(reads="view")),
    ("read_state BitCast Optional OptionalGetElement", CostRule(reads="view")),
    (
        """gather GatherElements GatherND gather_along_axis embedding index index_select take slice slice_by_index
        slice_by_size crop CenterCropPad Compress masked_select quantized.embedding_byte""",
        CostRule(weights="maybe", reads="part"),
    ),
    ("ms.GatherBlockQuantized", CostRule(weights=(0,), reads="part", unpacked=_packed_in_bytes("bits", 0))),
    ("concat cat stack expand tile repeat ms.QLinearConcat quantized.cat", CostRule(weights="maybe")),
    (
        """band_part batch_to_space cast CastLike channel_shuffle clone constant_pad_nd copy coreml_update_state
        DepthToSpace diag_embed flip im2col index_add index_copy index_fill index_put MaxUnpool max_unpool2d
        masked_scatter nonzero one_hot pad pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d
        reflection_pad3d repeat_interleave replication_pad1d replication_pad2d replication_pad3d reverse
        ReverseSequence roll scatter scatter_add scatter_along_axis ScatterElements ScatterND scatter_reduce
        select_scatter slice_scatter slice_update sliding_windows space_to_batch SpaceToDepth split TensorScatter
        to_copy transpose tril Trilu triu write_state classify pack_padded_sequence embedding_renorm
        ConcatFromSequence SplitToSequence list_gather list_read list_scatter list_write MemcpyFromHost MemcpyToHost
        RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer ArrayFeatureExtractor CategoryMapper
        LabelEncoder OneHotEncoder ImageDecoder""",
        CostRule(),
    ),
    (
        """shape size list_length SequenceLength OptionalHasElement SequenceAt SequenceConstruct SequenceEmpty
        SequenceErase SequenceInsert control_flow make_list arange range range_1d linspace ConstantOfShape empty
        empty_like empty_strided eye EyeLike fill fill_like full full_like new_empty new_full new_ones new_zeros ones
        ones_like scalar_tensor zero zeros zeros_like BlackmanWindow HammingWindow HannWindow MelWeightMatrix""",
        CostRule(weights=(), reads="none"),
    ),
    (
        """bernoulli multinomial normal rand rand_like randint randn randn_like randperm uniform random_bernoulli
        random_categorical RandomNormal RandomNormalLike RandomUniform RandomUniformLike""",
        _per_output(1, ()),
    ),
]

RULES = {key_of(name): rule for names, rule in _FAMILIES for name in names.split()}
