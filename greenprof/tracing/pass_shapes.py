"""The shape of a model's call or of a backward pass: a key that is equal for those that do the same work."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import is_array, is_leaf, is_tensor, leaves, tensors_in
from greenprof.tracing.backward import OwnedNode
from greenprof.tracing.modules.call_tree import CallSite
from greenprof.tracing.stacks.origins import is_users, operators_caller

if TYPE_CHECKING:
    from torch.nn import Module

_MOST_CALLS = 4096


class _RecordedCall:
    """The autograd nodes from `first` up to `last` are its own."""

    def __init__(self, shape: Hashable) -> None:
        self.shape = shape
        self.first = self.last = compat.NEXT_NODE_NUMBER.get(int)()

    def end(self, *, has_fixed_work: bool) -> None:
        self.last = compat.NEXT_NODE_NUMBER.get(int)()
        self.shape = self.shape if has_fixed_work else None


class CallShapes:
    """One thread's recent calls. A backward pass has the shape of those that it reaches."""

    def __init__(self) -> None:
        self._calls: list[_RecordedCall] = []
        self._since_backward: list[_RecordedCall] = []

    @property
    def is_first_since_backward(self) -> bool:
        return len(self._since_backward) == 1

    def add(self, shape: Hashable) -> _RecordedCall:
        call = _RecordedCall(shape)
        for calls in (self._calls, self._since_backward):
            calls.append(call)
            if len(calls) > _MOST_CALLS:
                del calls[: _MOST_CALLS // 2]
        return call

    def shape_of_backward(self, nodes: Sequence[OwnedNode]) -> Hashable:
        """None if it cannot be told."""
        calls, recent, self._since_backward = self._calls, self._since_backward, []
        names = tuple(node.name() for _, node, _ in nodes)
        reached: dict[_RecordedCall, None] = {}
        for number in (number for number, _, owner in nodes if owner):
            place = bisect.bisect(calls, number, key=lambda call: call.first) - 1
            if place < 0 or number >= calls[place].last:
                return None
            reached[calls[place]] = None
        if "CheckpointFunctionBackward" in names:  # it repeats calls that left no nodes
            reached |= dict.fromkeys(recent)
        shapes = tuple(call.shape for call in reached)
        return (shapes, names) if shapes and None not in shapes else None


def depends_on_values(operator: compat.Operator, args: Sequence[object], result: object) -> bool:
    """Whether the sizes of what follows, or the user's choice of branch, come from the values in a tensor."""
    torch = sys.modules["torch"]
    if torch.Tag.data_dependent_output in operator.tags:  # libraries read masks and flags without changing their work
        return is_users(operators_caller().f_code.co_filename)
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    return torch.Tag.dynamic_output_shape in operator.tags or (is_tensor(result) and result.is_nested)


def shape_of_call(site: CallSite, module: Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Hashable:
    """Equal for calls that do the same work, unless that depends on the values in their tensors."""
    torch = sys.modules["torch"]
    records_graph = torch.is_grad_enabled()
    trainable = bytes(weight.requires_grad for weight in module.parameters()) if records_graph else None
    autocast = tuple(torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind))
    inputs = tuple(map(_shape_of_value, leaves((args, kwargs), is_leaf)))
    return site, module.training, trainable, autocast, tuple(kwargs), inputs


def _shape_of_value(value: object, depth: int = 3) -> Hashable:
    """It looks into objects too, because a KV cache's length sets the work of attention."""
    if is_tensor(value):
        is_dense = not value.is_nested and value.layout is sys.modules["torch"].strided
        return (value.shape, value.dtype, value.device, value.requires_grad) if is_dense else object()
    if isinstance(value, bool | int) or (isinstance(value, str) and value.isidentifier()):
        return value
    if isinstance(value, str):
        return len(value)
    if is_array(value):
        return tuple(value.shape)
    attributes = getattr(value, "__dict__", {}) if depth and not callable(value) else {}
    return type(value).__qualname__, *(_shape_of_value(item, depth - 1) for item in leaves(attributes, is_leaf))
