"""ONNX's sequences and optionals, whose contents shape inference does not follow."""

import itertools
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from greenprof.flops.graph import Node, Tensor, UnresolvedError
from greenprof.static.onnx.shapes import of_array, tensor


def _items(node: Node) -> list[Tensor]:
    items = node.operand(0).items
    if items is None:
        raise UnresolvedError
    return items


def _position(node: Node, slot: int, default: int) -> int:
    if slot not in node.inputs:
        return default
    position = node.inputs[slot].value
    if position is not None:
        return int(position.flat[0])
    shapes = {item.shape for item in _items(node)}
    if node.op == "SequenceInsert":
        shapes.add(node.inputs[1].shape)
    if len(shapes) > 1:
        raise UnresolvedError
    return 0  # any place gives the same shapes


def _at(node: Node) -> Tensor:
    item = _items(node)[_position(node, 1, 0)]
    return Tensor(item.shape, item.bits, item.dtype, item.value, stored=item.stored, base=item)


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
    if length > 100_000:
        raise UnresolvedError
    if split is None:
        sizes = [(1,) if node.attributes.get("keepdims", 1) else ()] * length
    elif split.value is None:
        raise UnresolvedError
    elif split.value.ndim:
        sizes = [(int(size),) for size in split.value]
    else:
        edges = [*range(0, length, int(split.value)), length]
        sizes = [(end - start,) for start, end in itertools.pairwise(edges)]
    return Tensor(items=[tensor((*whole.dims[:axis], *size, *whole.dims[axis + 1 :]), whole.dtype) for size in sizes])


def _concatenate(node: Node) -> Tensor:
    items = _items(node)
    shape = list(items[0].dims)
    if node.attributes.get("new_axis"):
        shape.insert(node.attributes["axis"] % (len(shape) + 1), len(items))
    else:
        axis = node.attributes["axis"] % len(shape)
        shape[axis] = sum(item.dims[axis] for item in items)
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
    "OptionalHasElement": lambda node: tensor((), TensorProto.BOOL),
}
