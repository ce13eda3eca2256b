"""Maps a torch layer to the operators that it runs, so that a profile can look up its MACs in their table."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from greenprof.flops.graph import Node, Shape, Slot, Tensor
from greenprof.flops.operators import RULES

if TYPE_CHECKING:
    import torch

# The MACs of one call, from its positional arguments and its keywords. It never holds the module alive.
Formula = Callable[[Sequence[object], Mapping[str, object]], int]
Layer = Any  # a module recognised by its class's name; torch types all of a Module's attributes as Tensor | Module

# The classes that define `forward`, by name, so that a layer which a later torch adds is unknown and not free.
_WITHOUT_PRODUCTS = re.compile(
    r"""Identity|Sequential|Flatten|Unflatten|Fold|Unfold|Upsample|ChannelShuffle|Pixel(S|Uns)huffle|Embedding(Bag)?
    |(Adaptive(Avg|Max)|Avg|Max|FractionalMax|LP)Pool[123]d|MaxUnpool[123]d|(Alpha|FeatureAlpha)?Dropout([123]d)?
    |_(Circular|Constant|Reflection|Replication)PadNd
    |(_Batch|SyncBatch|_Instance|Group|Layer|LocalResponse|RMS)Norm|CrossMapLRN2d
    |(CE|E|GE|G|SE|Si|Re|LeakyRe|PRe|RRe)LU|Hard(shrink|sigmoid|swish|tanh)|(Log)?Sigmoid|LogSoftmax|Mish|Threshold
    |Soft(max|max2d|min|plus|shrink|sign)|Tanh(shrink)?
    |(BCE|BCEWithLogits|CTC|CosineEmbedding|CrossEntropy|GaussianNLL|HingeEmbedding|Huber|KLDiv|L1|MSE|NLL|PoissonNLL
    |SmoothL1|MarginRanking|(MultiLabel|MultiLabelSoft|Multi|Soft|Triplet)Margin)Loss""",
    re.VERBOSE,
)
_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def formula_reader(kind: type) -> Callable[[torch.nn.Module], Formula | int | None]:
    """Makes the function that reads a layer of this class, and does not keep the class alive.

    A layer reads as a formula, as its MACs for each element of the output, or as None if it does its own arithmetic.
    """
    # A subclass with its own `forward` may do anything, so what counts is the class that defines it.
    owner = next((base for base in kind.__mro__ if "forward" in vars(base)), kind)
    home, name = owner.__module__, owner.__name__
    is_torchs = home.startswith("torch.nn.")
    has_no_products = home == "transformers.activations" or (is_torchs and bool(_WITHOUT_PRODUCTS.fullmatch(name)))

    def read(layer: Layer) -> Formula | int | None:
        own = layer.__dict__
        # accelerate's hooks for a `device_map` replace `forward`, and call the usual one.
        if "forward" in own and getattr(own.get("_old_forward"), "__func__", None) is not layer.__class__.forward:
            return None
        try:
            return 0 if has_no_products else _product_formula(layer, home, name)
        except AttributeError:  # a subclass that lacks its parent's settings
            return None

    return read


def _product_formula(layer: Layer, home: str, name: str) -> Formula | int | None:
    """Gives the formula of a layer whose `forward` comes from the class `name` in the Python module `home`."""
    if (home, name) == ("transformers.pytorch_utils", "Conv1D"):
        return _linear((int(layer.weight.shape[0]),), 1)
    if (name == "Linear" and home == "torch.nn.modules.linear") or (
        home.startswith("bitsandbytes.") and name.startswith("Linear")
    ):
        return int(layer.in_features)
    if not home.startswith(("torch.nn.", "torch.ao.nn.quantized.", "torch.ao.nn.intrinsic.quantized.")):
        return None
    if name in ("Linear", "LinearReLU"):
        return _linear((layer.in_features,), 1)
    if name == "LinearCrossEntropyLoss":  # it uses the weight of its `linear`, and never calls that layer
        per_input = layer.linear.out_features
        return lambda args, kwargs: int(_operand(args, kwargs, 0, "input").numel() * per_input)
    if name == "Bilinear":
        return _macs("bilinear", (1,), input1=(layer.in1_features,), input2=(layer.in2_features,))
    if name.startswith("ConvTranspose"):
        weight = (layer.in_channels, layer.out_channels // layer.groups, *layer.kernel_size)
        per_input = _macs("convtranspose", (), input=(1,), weight=weight)
        return lambda args, kwargs: int(_operand(args, kwargs, 0, "input").numel() * per_input)
    if name.startswith("Conv"):
        weight = (layer.out_channels, layer.in_channels // layer.groups, *layer.kernel_size)
        return _macs("conv", (1,), weight=weight)
    if name.removesuffix("Cell") in _GATES:
        return _recurrent(layer, name.removesuffix("Cell"))
    if name == "MultiheadAttention" and home.startswith("torch.nn."):
        return _attention(layer)
    return None


@functools.lru_cache(maxsize=4096)
def _macs(operator: str, output: Shape, **operands: Shape) -> int:
    """Looks up the MACs of one operator, from the shapes of its output and operands."""
    inputs: dict[Slot, Tensor] = {name: Tensor(shape) for name, shape in operands.items()}
    formula = RULES[operator].macs
    return formula(Node(operator, operator, operator, inputs, [Tensor(output)])) if formula else 0


def _linear(shape: Shape, out_features: int) -> int:
    return _macs("linear", (*shape[:-1], out_features), input=shape)


def _operand(args: Sequence[object], kwargs: Mapping[str, object], position: int, name: str) -> torch.Tensor:
    """Picks one argument of a call. The layer has accepted it, so it needs no check."""
    return cast("torch.Tensor", args[position] if position < len(args) else kwargs[name])


def _recurrent(layer: Layer, kind: str) -> Formula:
    """Makes a recurrent layer's formula from its settings, since a quantised layer keeps its weights packed."""
    features, hidden = layer.input_size, layer.hidden_size
    projected = getattr(layer, "proj_size", 0)
    state = projected or hidden
    directions = 2 if getattr(layer, "bidirectional", False) else 1
    widths = [features] + [directions * state] * (getattr(layer, "num_layers", 1) - 1)
    matrices = []
    for width in widths * directions:
        matrices += [(_GATES[kind] * hidden, width), (_GATES[kind] * hidden, state), (projected, hidden)]
    weights = {f"weight{number}": shape for number, shape in enumerate(matrices)}
    per_step = _macs(kind.lower(), (1, state), input=(1, features), **weights)

    def macs(args: Sequence[object], kwargs: Mapping[str, object]) -> int:
        steps = _operand(args, kwargs, 0, "input")
        data = steps[0] if isinstance(steps, tuple) else steps  # a packed sequence is a tuple
        return int(data.numel() // features * per_step)

    return macs


def _attention(module: torch.nn.MultiheadAttention) -> Formula:
    width, key_width, value_width = module.embed_dim, module.kdim, module.vdim
    is_batch_first = module.batch_first
    added_keys = int(module.bias_k is not None) + int(module.add_zero_attn)  # each option appends one key

    def macs(args: Sequence[object], kwargs: Mapping[str, object]) -> int:
        query, key = _operand(args, kwargs, 0, "query"), _operand(args, kwargs, 1, "key")
        queries = (query.numel() // width, width)
        keys = math.prod(key.shape[:-1])
        length = key.shape[1 if is_batch_first and key.dim() == 3 else 0] + added_keys
        projected = [queries, (keys, key_width), (keys, value_width), queries]  # the last is the output's projection
        attended = _macs("attention", queries, query=queries, key=(length, width))
        return attended + sum(_linear(shape, width) for shape in projected)

    return macs
