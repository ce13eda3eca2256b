"""What one real call of a torch operator costs, for the operators that run below autograd, backward ones included."""

from __future__ import annotations

import functools
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from greenprof.flops.graph import Node, Slot, Tensor, UnresolvedError, key_of
from greenprof.flops.operators import RULES, CostRule, key_in, moved_bytes
from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import is_tensor, tensors_in

if TYPE_CHECKING:
    import torch


Arguments = Mapping[str, Any]  # by the names in the operator's schema
Formula = Callable[[Arguments, Any], int]  # the MACs, from the arguments and the result

# An operator with no formula may hold products if its name says so, or if another library defines it.
_PLAIN_NAMESPACES = {"aten", "prim", "prims", "profiler", "c10d", "_c10d_functional", "inductor", "torchvision"}


class OperatorCost:
    def __init__(self, operator: compat.Operator) -> None:
        schema = compat.schema_of(operator)
        name = schema.name.partition("::")[2]
        is_aten = operator.namespace == "aten"
        self._names = [argument.name for argument in schema.arguments]
        self._key = key_of(name) if is_aten else key_in(operator.namespace, name)
        self._is_view = operator.is_view
        self._rule = RULES.get(self._key, CostRule()) if is_aten or "." in self._key else CostRule()
        self._formula = _FORMULAS.get(name.strip("_")) if is_aten else None
        self.has_formula = bool(self._formula or self._rule.macs)
        sounds_so = may_have_products(name)
        self.may_have_products = bool(self.has_formula or sounds_so or operator.namespace not in _PLAIN_NAMESPACES)

    def macs(self, args: Sequence[object], kwargs: Mapping[str, object], result: object) -> int | None:
        """None if it may have products that cannot be counted."""
        if not self.has_formula:
            return None if self.may_have_products else 0
        arguments = dict(zip(self._names, args, strict=False)) | dict(kwargs)
        try:
            if self._formula:
                return int(self._formula(arguments, result))
            return int(self._rule.macs(self._node(arguments, result))) if self._rule.macs else None
        except (UnresolvedError, LookupError, RuntimeError):  # sparse, ragged or packed operands
            return None

    def moved_bytes(self, args: Sequence[object], kwargs: Mapping[str, object], result: object) -> int:
        if self._is_view or self._key == "unsafeview":
            return 0
        try:
            return moved_bytes(
                self._node(dict(zip(self._names, args, strict=False)) | dict(kwargs), result), self._rule
            )
        except UnresolvedError:
            return 0

    def _node(self, arguments: Arguments, result: object) -> Node:
        inputs: dict[Slot, Tensor] = {}
        for name, value in arguments.items():
            if is_tensor(value):
                inputs[name] = _described(value)
            elif isinstance(value, list | tuple):
                inputs |= {f"{name}.{n}": _described(item) for n, item in enumerate(value) if is_tensor(item)}
        inputs.pop("out", None)
        settings = {name: value for name, value in arguments.items() if isinstance(value, int | str)}
        return Node("", self._key, self._key, inputs, list(map(_described, tensors_in(result))), settings)


@functools.lru_cache(maxsize=4096)
def cost_of(operator: compat.Operator) -> OperatorCost:
    return OperatorCost(operator)


def _described(tensor: torch.Tensor) -> Tensor:
    if tensor.is_nested or tensor.layout is not sys.modules["torch"].strided:
        return Tensor()
    return Tensor(tuple(tensor.shape), 8 * tensor.element_size())


def _rows(tensor: torch.Tensor) -> int:
    return tensor.numel() // max(1, tensor.size(-1))


def _product(left: str) -> Formula:
    return lambda given, result: result.numel() * given[left].size(-1)


def _grouped_product(given: Arguments, result: torch.Tensor) -> int:
    """Two matrices are cut along their summed axis, so each element of that axis meets only one group."""
    left, right = given["self"], given["mat2"]
    groups = result.size(0) if left.dim() == right.dim() == 2 else 1
    return int(result.numel() * left.size(-1) // groups)


def _convolution_backward(given: Arguments, _: object) -> int:
    """The input's gradient and the weight's each cost one forward pass. A frozen weight has none."""
    positions = given["input"] if given["transposed"] else given["grad_output"]
    return int(positions.numel() * math.prod(given["weight"].shape[1:]) * sum(given["output_mask"][:2]))


def _attention(given: Arguments, _: object) -> int:
    """Queries by keys, then weights by values: in full whatever the mask, as eager attention computes them."""
    query, value = given["query"], given["value"]
    return int(_rows(query) * given["key"].shape[-2] * (query.shape[-1] + value.shape[-1]))


def _attention_backward(given: Arguments, result: object) -> int:
    """A fused kernel also computes the scores again. That is left out, so that it counts as eager attention does."""
    return 2 * _attention(given, result)


def _recurrent(*weights: str, passes: int = 1) -> Formula:
    def macs(given: Arguments, _: object) -> int:
        matrices = [matrix for matrix in tensors_in([given[name] for name in weights]) if matrix.dim() == 2]
        return _rows(given["input"]) * sum(matrix.numel() for matrix in matrices) * passes

    return macs


def _self_attention(source: str, *weights: str) -> Formula:
    """torch's fused encoder layers, which skip padding by taking a nested tensor."""

    def macs(given: Arguments, _: object) -> int:
        batch = given[source]
        lengths = [len(row) for row in batch.unbind()] if batch.is_nested else [batch.shape[1]] * len(batch)
        scores = sum(length * length for length in lengths)
        return int(sum(lengths) * sum(given[name].numel() for name in weights) + 2 * scores * given["embed_dim"])

    return macs


_FUSED_ATTENTION = [
    f"scaled_dot_product_{kernel}"
    for kernel in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
]
_FORMULAS: dict[str, Formula] = {
    "addmm_activation": _product("mat1"),
    "grouped_mm": _grouped_product,
    "convolution_backward": _convolution_backward,
    **dict.fromkeys(_FUSED_ATTENTION, _attention),
    **{f"{name}_backward": _attention_backward for name in _FUSED_ATTENTION},
    "mkldnn_rnn_layer": _recurrent("weight0", "weight1"),
    "mkldnn_rnn_layer_backward": _recurrent("weight1", "weight2", passes=2),
    "cudnn_rnn": _recurrent("weight"),
    "cudnn_rnn_backward": _recurrent("weight", passes=2),
    "native_multi_head_attention": _self_attention("query", "qkv_weight", "proj_weight"),
    "transformer_encoder_layer_fwd": _self_attention(
        "src", "qkv_weight", "proj_weight", "ffn_weight_1", "ffn_weight_2"
    ),
}


# Which of torch's operators may multiply and accumulate. Any other has no MACs, even if it has no cost rule.

_MAY_HAVE_PRODUCTS = re.compile(
    r"""mm(_|$)|matmul|gemm|conv(\d|olution|_)|attention|rnn|lstm|gru|transformer_encoder|(^|_)(tri|q)?linear(_|$)
    |dist(_|$)|^linalg_|cholesky|solve|^(geqrf|ormqr|addr)$""",
    re.VERBOSE,
)
_WITHOUT_PRODUCTS = re.compile(
    r"upsample|fused_(lstm|gru)_cell|reorder_conv|flatten_weight|^dist$|^linalg_(check_errors|cross|vector_norm)"
)


def may_have_products(name: str) -> bool:
    """For an operator of torch's own, by its name."""
    name = name.strip("_")
    return bool(_MAY_HAVE_PRODUCTS.search(name)) and not _WITHOUT_PRODUCTS.search(name)
