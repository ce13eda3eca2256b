"""Remembers the shapes of operators' results. A model repeats its layers, and torch is slow to work each out."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import tensors_among

_Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # the shape, the strides and the type


class KnownShapes:
    def __init__(self) -> None:
        self.fake_mode = compat.fake_tensor_mode()
        self._layouts: dict[Hashable, _Layout] = {}
        self._in_place: set[Hashable] = set()

    def run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        """All tensors that it is given are fake."""
        key = (operator, _key_of(args), tuple(kwargs), _key_of(tuple(kwargs.values())))
        if key in self._in_place:
            return args[0]
        if layout := self._layouts.get(key):
            return compat.empty_fake(self.fake_mode, *layout)
        with self.fake_mode:
            result = operator(*args, **kwargs)
        if operator is torch.ops.aten.mkldnn_rnn_layer.default and args[-1]:
            return *result[:3], self._recurrent_workspace(result[0])
        if args and result is args[0] and _key_of(args) == key[1] and torch.Tag.inplace_view not in operator.tags:
            self._in_place.add(key)
        elif compat.is_fake(result) and _is_new(result, tensors_among((*args, *kwargs.values()))):
            self._layouts[key] = tuple(result.shape), result.stride(), result.dtype
        return result

    def _recurrent_workspace(self, output: torch.Tensor) -> torch.Tensor:
        """torch's fake kernel leaves it empty. oneDNN keeps four gates, and three states and their gradients twice."""
        return compat.empty_fake(self.fake_mode, (16 * output.nbytes,), (1,), torch.uint8)


def _key_of(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return (value.shape, value.stride(), value.dtype) if value.layout is torch.strided else object()
    if isinstance(value, list | tuple):
        return tuple(map(_key_of, value))
    return type(value).__name__, value  # 1, 1.0 and True are equal, but give different types


def _is_new(result: torch.Tensor, operands: list[torch.Tensor]) -> bool:
    if any(tensor.layout is not torch.strided for tensor in (result, *operands)):
        return False
    storage = result.untyped_storage()
    return storage.nbytes() == result.nbytes and all(one.untyped_storage() is not storage for one in operands)
