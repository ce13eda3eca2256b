"""ONNX's sequences and optionals, whose contents shape inference does not follow."""

import itertools
from collections.abc import Callable

import numpy as np

from greenprof.costs.graph import Node, Tensor, UnresolvedError
from greenprof.static.onnx.shapes import of_array, tensor


def _items(node: Node) -> list[Tensor]:
    items = node.operand(0).items
    if items is None:
        raise UnresolvedError
    return items


def _position(node: Node, slot: int, default: int) -> int:
    if slot not in node.inputs:
        return default
    if node.inputs[slot].value is not None:
        return int(node.inputs[slot].value.flat[0])
    if len({item.shape for item in _items(node)} | ({node.inputs[1].shape} if slot == 2 else set())) > 1:
        raise UnresolvedError
    return 0  # any place gives the same shapes


def _at(node: Node) -> Tensor:
    item = _items(node)[_position(node, 1, 0)]
    return Tensor(item.shape, item.bits, item.dtype, item.value, item.stored, item)


def _insert(node: Node) -> Tensor:
    items = list(_items(node))
    items.insert(_position(node, 2, len(items)), node.operand(1))
    return Tensor(items=items)


def _erase(node: Node) -> Tensor:
    items = list(_items(node))
    del items[_position(node, 1, -1)]
    return Tensor(items=items)


def _split(node: Node) -> Tensor:
    whole, split = node.operand(0), node.find(1)
    axis = node.attributes.get("axis", 0) % len(whole.dims)
    length = whole.dims[axis]
    if (split is not None and split.value is None) or length > 100_000:
        raise UnresolvedError
    if split is None:
        sizes = [(1,) if node.attributes.get("keepdims", 1) else ()] * length
    elif split.value.ndim:
        sizes = [(int(size),) for size in split.value]
    else:
        sizes = [(b - a,) for a, b in itertools.pairwise([*range(0, length, int(split.value)), length])]
    return Tensor(items=[tensor((*whole.dims[:axis], *size, *whole.dims[axis + 1 :]), whole.dtype) for size in sizes])


def _concatenate(node: Node) -> Tensor:
    items, is_stacked = _items(node), node.attributes.get("new_axis", 0)
    shape = list(items[0].dims)
    axis = node.attributes["axis"] % (len(shape) + is_stacked)
    shape[axis : axis + 1 - is_stacked] = [len(items) if is_stacked else sum(item.dims[axis] for item in items)]
    return tensor(shape, items[0].dtype)


def _same(node: Node) -> Tensor:
    source = node.find(0) or Tensor(items=[])
    return Tensor(source.shape, source.bits, source.dtype, source.value, items=source.items)


RULES: dict[str, Callable[[Node], Tensor]] = {
    "SequenceEmpty": lambda node: Tensor(items=[]),
    "SequenceConstruct": lambda node: Tensor(items=list(node.inputs.values())),
    "SequenceAt": _at,
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SequenceLength": lambda node: of_array(np.array(len(_items(node)), np.int64)),
    "SplitToSequence": _split,
    "ConcatFromSequence": _concatenate,
    "Identity": _same,
    "Optional": _same,
    "OptionalGetElement": _same,
    "OptionalHasElement": lambda node: tensor((), 9),
}
