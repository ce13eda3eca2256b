"""Turns a call of a torch operator into a `Node`, so that the table of operators can give its cost."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from greenprof.flops.graph import Node, Slot, Tensor, UnresolvedError, key_of
from greenprof.flops.operators import RULES, CostRule, key_in
from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import is_tensor, tensors_in

if TYPE_CHECKING:
    import torch

# An operator with no formula may have products if its name says so, or if another library defines it.
_PLAIN_NAMESPACES = {"aten", "prim", "prims", "profiler", "c10d", "_c10d_functional", "inductor", "torchvision"}
_MAY_HAVE_PRODUCTS = re.compile(
    r"""mm(_|$)|matmul|gemm|conv(\d|olution|_)|attention|rnn|lstm|gru|transformer_encoder|(^|_)(tri|q)?linear(_|$)
    |dist(_|$)|^linalg_|cholesky|solve|^(geqrf|ormqr|addr)$""",
    re.VERBOSE,
)
_WITHOUT_PRODUCTS = re.compile(
    r"upsample|fused_(lstm|gru)_cell|reorder_conv|flatten_weight|^dist$|^linalg_(check_errors|cross|vector_norm)"
)


class OperatorCost:
    """The cost rule of one torch operator. `analyze` and a profile's FLOP counter both count with it."""

    def __init__(self, operator: compat.Operator) -> None:
        schema, namespace = compat.schema_of(operator), operator.namespace
        self._argument_names = [argument.name for argument in schema.arguments]
        self._name = name = schema.name.partition("::")[2].strip("_")
        self._is_view = operator.is_view or name == "unsafe_view"
        key = key_of(name) if namespace == "aten" else key_in(namespace, name)
        self.has_own_rule = key in RULES and (namespace in ("aten", "quantized") or "." in key)
        is_named_for_products = bool(_MAY_HAVE_PRODUCTS.search(name)) and not _WITHOUT_PRODUCTS.search(name)
        self.key = key if self.has_own_rule else _generic_key(operator, is_named_for_products)
        self._rule = RULES.get(self.key, CostRule())
        self.has_formula = self._rule.macs is not None
        self.may_have_products = self.has_formula or is_named_for_products or namespace not in _PLAIN_NAMESPACES

    def arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
        """Gives a call's arguments under the names in the operator's schema."""
        return dict(zip(self._argument_names, args, strict=False)) | dict(kwargs)

    def node(self, arguments: Mapping[str, object], describe: Callable[[torch.Tensor], Tensor]) -> Node:
        """Makes the node of one call, without a name or outputs. The tensors of a list get slots such as `weight.0`."""
        inputs: dict[Slot, Tensor] = {}
        for name, value in arguments.items():
            if is_tensor(value) and name != "out":
                inputs[name] = describe(value)
            elif isinstance(value, list | tuple):
                inputs |= {f"{name}.{n}": describe(item) for n, item in enumerate(value) if is_tensor(item)}
        settings = {name: value for name, value in arguments.items() if _is_setting(value)}
        return Node("", self._name, self.key, inputs, attributes=settings)

    def macs(self, args: Sequence[object], kwargs: Mapping[str, object], result: object) -> int | None:
        """Counts one call's MACs, or gives None if it may have products that cannot be counted."""
        if self._rule.macs is None:
            return None if self.may_have_products else 0
        try:
            return int(self._rule.macs(self._finished_node(args, kwargs, result)))
        except (UnresolvedError, LookupError, RuntimeError):  # sparse, ragged or packed operands
            return None

    def moved_bytes(self, args: Sequence[object], kwargs: Mapping[str, object], result: object) -> int:
        """Counts the bytes that one call reads and writes. An operand of unknown shape makes that 0."""
        try:
            return 0 if self._is_view else self._rule.moved_bytes(self._finished_node(args, kwargs, result))
        except UnresolvedError:
            return 0

    def _finished_node(self, args: Sequence[object], kwargs: Mapping[str, object], result: object) -> Node:
        node = self.node(self.arguments(args, kwargs), graph_tensor)
        node.outputs = list(map(graph_tensor, tensors_in(result)))
        return node


cost_of = functools.lru_cache(maxsize=4096)(OperatorCost)


def graph_tensor(tensor: torch.Tensor) -> Tensor:
    """Describes a torch tensor. A nested one becomes a sequence, and a sparse or jagged one has no known shape."""
    if tensor.layout is not sys.modules["torch"].strided:
        return Tensor()
    if tensor.is_nested:
        return Tensor(items=list(map(graph_tensor, tensor.unbind())))
    return Tensor(tuple(tensor.shape), 8 * tensor.element_size())


def _generic_key(operator: compat.Operator, may_have_products: bool) -> str:
    """Picks the rule of its kind for an operator that has none of its own, or else a key that is not in the table."""
    tags = {str(tag) for tag in operator.tags}  # by name, since older versions of torch have no reduction tag
    if "Tag.pointwise" in tags:
        return "pointwise"
    if "Tag.reduction" in tags:
        return "reduce"
    return "withoutproducts" if operator.namespace == "aten" and not may_have_products else str(operator)


def _is_setting(value: object) -> bool:
    is_list_of_sizes = isinstance(value, list) and all(isinstance(item, int) for item in value)
    return is_list_of_sizes or isinstance(value, int | float | str)
