"""Defines a suite's cases: the operators, the settings that each needs, and its operands, arithmetic and memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from greenprof.results.records import Shape

if TYPE_CHECKING:
    from numpy.typing import NDArray


Setting = Any  # the value of one of a case's fields, whose type depends on its key

_FAMILIES = {
    "convolution": "conv2d depthwise_conv2d pointwise_conv2d",
    "matrix": "matmul batch_matmul linear",
    "attention": "scaled_dot_product_attention causal_self_attention",
    "lookup": "embedding",
    "pooling": "maxpool2d avgpool2d global_avgpool2d adaptive_avgpool2d adaptive_maxpool2d",
    "activation": """relu relu6 sigmoid tanh gelu silu leaky_relu elu selu celu softplus softsign hard_sigmoid
        hard_swish mish prelu softmax log_softmax glu swiglu geglu""",
    "normalisation": """batchnorm2d layernorm rmsnorm groupnorm instance_norm l2_normalize standardize minmax_normalize
        pixel_norm""",
    "two operands": """add sub mul div maximum minimum bias_add where masked_fill greater less equal not_equal
        cosine_similarity pairwise_distance""",
    "one operand": """identity abs neg square sqrt rsqrt exp log log1p pow sin cos reciprocal floor ceil round clip sign
        dropout_inference rotary_embedding""",
    "reduction": "reduce_mean reduce_sum reduce_max reduce_min reduce_prod argmax argmin topk sort cumsum cumprod",
    "layout": """concat transpose reshape flatten squeeze expand_dims tile slice gather one_hot upsample_nearest2d pad
        channel_shuffle space_to_depth depth_to_space""",
}
FAMILY = {operator: family for family, names in _FAMILIES.items() for operator in names.split()}
SIMULATED = ("int8_sim", "shift_only")
PRECISIONS = ("fp32", *SIMULATED, "int8", "fp16", "bf16")

EPSILON = 1e-5
CLASSES = 16
_ON_IMAGES = """batchnorm2d groupnorm instance_norm upsample_nearest2d channel_shuffle space_to_depth depth_to_space"""
_HALVED = ("glu", "swiglu", "geglu")
_POSITIVE = ("sqrt", "rsqrt", "log", "log1p", "reciprocal")
_NO_ARITHMETIC = ("identity", "dropout_inference", "embedding")


class CaseError(ValueError):
    """A case's settings do not suit its operator. `key` names the setting to change."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


@dataclass(frozen=True)
class Case:
    """One operator with its sizes, or one ONNX model. Its fields are the keys of a case in a suite file."""

    name: str
    operator: str
    precision_modes: tuple[str, ...] = ("fp32",)
    input_shape: Shape = ()
    output_channels: int = 0
    kernel_size: Shape = (1, 1)
    stride: int = 1
    padding: int = 0
    matrix_m: int = 0
    matrix_k: int = 0
    matrix_n: int = 0
    batch_size: int = 1
    sequence_length: int = 16
    embedding_dim: int = 32
    num_heads: int = 1
    vocab_size: int = 128
    axis: int = -1
    groups: int = 1
    scale_factor: int = 2
    target_shape: Shape = ()
    model: Path | None = None

    @property
    def family(self) -> str:
        return FAMILY.get(self.operator, "model")

    @property
    def length(self) -> int:
        """Gives the size of the axis that the operator works along."""
        return self.input_shape[self.axis]

    @property
    def top(self) -> int:
        """Gives the number of values that `topk` keeps."""
        return min(5, self.length)

    @property
    def half(self) -> int:
        """Gives the number of elements that `slice` and `gather` take along the axis."""
        return max(1, self.length // 2)

    @property
    def conv_groups(self) -> int:
        return self.input_shape[1] if self.operator == "depthwise_conv2d" else 1

    @property
    def adaptive_size(self) -> Shape:
        return self.target_shape[-2:] or (1, 1)

    @property
    def padded_axes(self) -> int:
        return min(2, len(self.input_shape))

    @property
    def has_weights(self) -> bool:
        """Tells whether the operands after the first belong to the model, and not to its input."""
        is_pair = self.family in ("attention", "two operands") or self.operator in ("concat", "batch_matmul")
        return not is_pair or self.operator in ("bias_add", "masked_fill")


def make(name: str, operator: str, **given: Setting) -> Case:
    """Makes a case with the format's defaults. It raises CaseError if the settings do not suit the operator."""
    for key in _required_keys(operator):
        if key not in given:
            raise CaseError(key, f"{operator} needs {key}, which this case does not give")
    defaults: dict[str, Setting] = {"input_shape": (1, 16, 16, 16)}
    if FAMILY[operator] == "convolution":
        defaults["kernel_size"] = (1, 1) if operator == "pointwise_conv2d" else (3, 3)
    elif operator in ("maxpool2d", "avgpool2d"):
        defaults |= {"kernel_size": (2, 2), "stride": 2}
        given["padding"] = 0  # the format's pools never pad
    elif operator == "pad":
        defaults["padding"] = 1
    case = Case(name, operator, **defaults | given)
    if case.family == "attention" and case.embedding_dim % case.num_heads:
        problem = f"embedding_dim ({case.embedding_dim}) must be divisible by num_heads ({case.num_heads})"
        raise CaseError("num_heads", problem)
    rank = len(case.input_shape)
    if not -rank <= case.axis < rank:
        raise CaseError("axis", f"input_shape has no axis {case.axis}. Choose an axis from {-rank} to {rank - 1}")
    if case.family not in ("matrix", "lookup", "attention"):  # these take their sizes from other keys
        _check_input_shape(case)
    return case


def _required_keys(operator: str) -> tuple[str, ...]:
    if operator == "depthwise_conv2d":
        return ("input_shape",)
    if FAMILY[operator] == "convolution":
        return ("input_shape", "output_channels")
    if FAMILY[operator] == "matrix":
        return ("matrix_m", "matrix_k", "matrix_n")
    return ()


def _check_input_shape(case: Case) -> None:
    shape, operator = case.input_shape, case.operator
    rank = len(shape)
    is_on_images = case.family in ("convolution", "pooling") or operator in _ON_IMAGES.split()
    if is_on_images and rank != 4:
        problem = f"{operator} needs an input_shape of four sizes: batch, channels, height and width"
        raise CaseError("input_shape", problem)
    has_window = case.family == "convolution" or operator in ("maxpool2d", "avgpool2d")
    if has_window and min(_window_counts(case)) < 1:
        raise CaseError("kernel_size", "kernel_size is larger than the height or width of the padded input")
    if operator in ("groupnorm", "channel_shuffle") and shape[1] % case.groups:
        raise CaseError("groups", f"the number of channels ({shape[1]}) must be divisible by groups ({case.groups})")
    if operator in (*_HALVED, "rotary_embedding"):
        size = case.length if operator in _HALVED else shape[-1]
        if size % 2:
            problem = f"{operator} splits an axis into two halves, so its size must be even, not {size}"
            raise CaseError("input_shape", problem)
    if operator in ("rotary_embedding", "pixel_norm") and rank < 2:
        raise CaseError("input_shape", f"{operator} needs an input_shape with at least two axes")
    if operator == "reshape" and case.target_shape and math.prod(case.target_shape) != math.prod(shape):
        raise CaseError("target_shape", "target_shape must hold as many elements as input_shape")
    if operator.startswith("adaptive"):
        sides = case.adaptive_size
        if len(sides) != 2 or shape[2] % sides[0] or shape[3] % sides[1]:
            raise CaseError(
                "target_shape",
                "target_shape must end with the output's height and width, and these must divide the input's "
                f"height and width ({shape[2]} and {shape[3]})",
            )
    factor = case.scale_factor
    if operator == "space_to_depth" and (shape[2] % factor or shape[3] % factor):
        raise CaseError(
            "scale_factor",
            f"{operator} needs the height and width ({shape[2]} and {shape[3]}) to be divisible by "
            f"scale_factor ({factor})",
        )
    if operator == "depth_to_space" and shape[1] % factor**2:
        raise CaseError(
            "scale_factor",
            f"{operator} needs the number of channels ({shape[1]}) to be divisible by the square of "
            f"scale_factor ({factor})",
        )


def _window_counts(case: Case) -> Shape:
    """Gives the height and width of a convolution's or a pool's output."""
    sides = zip(case.input_shape[2:], case.kernel_size, strict=True)
    return tuple((side + 2 * case.padding - kernel) // case.stride + 1 for side, kernel in sides)


def operand_shapes(case: Case) -> list[Shape]:
    shape, batch = case.input_shape, case.batch_size
    m, k, n = case.matrix_m, case.matrix_k, case.matrix_n
    rows = (m, k) if batch == 1 else (batch, m, k)
    if case.family == "convolution":
        filters = shape[1] if case.operator == "depthwise_conv2d" else case.output_channels
        return [shape, (filters, shape[1] // case.conv_groups, *case.kernel_size)]
    if case.family == "attention":
        return [(batch, case.num_heads, case.sequence_length, case.embedding_dim // case.num_heads)] * 3
    channels, last = shape[1:2], shape[-1:]
    special: dict[str, list[Shape]] = {
        "matmul": [rows, (k, n)],
        "batch_matmul": [(batch, m, k), (batch, k, n)],
        "linear": [rows, (n, k), (n,)],
        "embedding": [(batch, case.sequence_length), (case.vocab_size, case.embedding_dim)],
        "batchnorm2d": [shape, *[channels] * 4],
        "groupnorm": [shape, channels, channels],
        "instance_norm": [shape, channels, channels],
        "layernorm": [shape, last, last],
        "rmsnorm": [shape, last],
        "bias_add": [shape, last],
        "prelu": [shape, (1,)],
        "rotary_embedding": [shape, *[(*shape[-2:-1], shape[-1] // 2)] * 2],
        "gather": [shape, (case.half,)],
        "concat": [shape, shape],
    }
    return special.get(case.operator, [shape] * (2 if case.family == "two operands" else 1))


def operands(case: Case, seed: int) -> list[NDArray]:
    """Makes random operands within the operator's domain. Weights are scaled so that outputs stay near 1."""
    import numpy as np

    generator = np.random.default_rng(seed)
    operator = case.operator
    arrays: list[NDArray] = [generator.standard_normal(shape, np.float32) for shape in operand_shapes(case)]
    if case.family in ("convolution", "matrix"):
        arrays[1] /= math.sqrt(case.matrix_k if case.family == "matrix" else arrays[1][0].size)
    elif operator in (*_POSITIVE, "div", "batchnorm2d"):  # the input, a divisor, a variance
        arrays[-1] = np.abs(arrays[-1]) + 0.5
    elif operator in ("equal", "not_equal"):
        arrays = [np.round(array) for array in arrays]
    elif operator in ("reduce_prod", "cumprod"):
        arrays[0] = np.exp(arrays[0] / math.sqrt(case.length) / 2)
    elif operator == "embedding":
        arrays[0] = generator.integers(case.vocab_size, size=arrays[0].shape)
    elif operator == "one_hot":
        arrays[0] = generator.integers(CLASSES, size=arrays[0].shape)
    elif operator == "gather":
        arrays[1] = generator.integers(case.length, size=arrays[1].shape)
    elif operator == "masked_fill":
        arrays[1] = arrays[1] > 0
    elif operator == "rotary_embedding":
        positions, pairs = arrays[1].shape
        angles = np.outer(np.arange(positions), 10_000.0 ** (-np.arange(pairs) / pairs)).astype(np.float32)
        arrays[1:] = np.cos(angles), np.sin(angles)
    return arrays


def arithmetic(case: Case) -> int | None:
    """Counts a case's operations: two for each multiply-accumulate, or else one for each element of the input."""
    first, *rest = operand_shapes(case)
    if case.family == "convolution":
        return 2 * first[0] * math.prod(_window_counts(case)) * math.prod(rest[0])
    if case.family == "matrix":
        return 2 * math.prod(first) * case.matrix_n
    if case.family == "attention":
        return 4 * math.prod(first) * case.sequence_length
    return None if case.family == "layout" or case.operator in _NO_ARITHMETIC else math.prod(first)


def needed_bytes(case: Case) -> int:
    """Estimates a case's memory: its operands and the arrays made from them, in the few copies that a run holds."""
    operand_elements = sum(map(math.prod, operand_shapes(case)))
    copies, bytes_per_element = 4, 4
    return copies * bytes_per_element * (operand_elements + _made_elements(case))


def _made_elements(case: Case) -> int:
    """Counts the elements of the output, and of the temporary arrays on the way to it."""
    shapes = operand_shapes(case)
    shape = case.input_shape
    first = math.prod(shapes[0])
    padded = math.prod(shape[:-2]) * math.prod(side + 2 * case.padding for side in shape[-2:])
    if case.family == "convolution":
        positions = shape[0] * math.prod(_window_counts(case))
        filters = shapes[1][0]
        window = shape[1] * math.prod(case.kernel_size)
        return padded + positions * (filters + window)
    if case.family == "matrix":
        return case.batch_size * case.matrix_m * case.matrix_n
    if case.family == "attention":
        return 3 * math.prod(shapes[0][:3]) * case.sequence_length
    if case.family == "lookup":
        return first * case.embedding_dim
    if case.operator == "pad":
        return padded
    growth = {"upsample_nearest2d": case.scale_factor**2, "tile": case.scale_factor, "one_hot": CLASSES}
    return 2 * first * growth.get(case.operator, 1)


def described(case: Case) -> str:
    """Words a case's inputs for the table of results."""
    if case.model:
        return case.model.name
    return ", ".join("x".join(map(str, shape)) for shape in operand_shapes(case)[:2])
