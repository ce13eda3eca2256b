"""Puts back what calling a model may change."""

from __future__ import annotations

import contextlib
import itertools
import logging
import random
import sys
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from greenprof.nested import is_tensor
from greenprof.tracing.tensors import bytes_of

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

_MOST_COPIED_BYTES = 32 << 20
_MOST_LOOKED_INTO = 1000


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy.random"):
            undo.callback(numpy.set_state, numpy.get_state())
        if torch := sys.modules.get("torch"):
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield


@contextlib.contextmanager
def state_kept(model: Module, *, depth: int = 1) -> Iterator[None]:
    """Every module's attributes, such as its mode and caches, each weight's storage, and the buffers' values.

    `depth` is how far it looks into the lists, dicts and plain objects among those attributes.
    """
    attributes: list[tuple[Any, Any]] = [(vars(module), dict(vars(module))) for module in model.modules()]
    containers = _containers_in([value for _, saved in attributes for value in saved.values()], depth)
    tensors = [*model.parameters(), *model.buffers()]
    data = [(tensor, tensor.data) for tensor in tensors if not sys.modules["torch"].nn.parameter.is_lazy(tensor)]
    values = _copies_of_buffers(model)
    try:
        yield
    finally:
        for live, saved in attributes + containers:
            if isinstance(live, list):
                live[:] = saved
            elif len(live) != len(saved) or any(live.get(key, saved) is not value for key, value in saved.items()):
                live.clear()
                live.update(saved)
        for tensor, before in data:
            if type(before) is sys.modules["torch"].Tensor:
                tensor.data = before
        torch = sys.modules["torch"]
        for buffer, before in values:
            if buffer.shape == before.shape and not torch.equal(buffer.cpu(), before):
                with torch.inference_mode():
                    buffer.copy_(before)


def _containers_in(values: list[Any], depth: int) -> list[tuple[Any, Any]]:
    """Each with a copy of it."""
    found: dict[int, tuple[Any, Any]] = {}
    for _ in range(depth):
        if depth > 1:
            plain = (one for one in values if hasattr(one, "__dict__") and not callable(one) and not is_tensor(one))
            values += [vars(one) for one in plain if not isinstance(one, types.ModuleType | logging.Logger)]
        new = {id(one): (one, one.copy()) for one in values if isinstance(one, dict | list) and id(one) not in found}
        found |= new
        small = (saved for _, saved in new.values() if len(saved) <= _MOST_LOOKED_INTO and depth > 1)
        values = [item for saved in small for item in (saved.values() if isinstance(saved, dict) else saved)]
    return list(found.values())


def _copies_of_buffers(model: Module) -> list[tuple[Tensor, Tensor]]:
    """Counters and running statistics change in place. Large buffers, such as packed weights, are not copied."""
    torch = sys.modules["torch"]
    plain = [buffer for buffer in model.buffers() if type(buffer) is torch.Tensor and buffer.layout is torch.strided]
    plain = sorted((buffer for buffer in plain if not buffer.is_meta and not buffer.is_quantized), key=bytes_of)
    sizes = itertools.accumulate(map(bytes_of, plain))
    small = [buffer for buffer, size in zip(plain, sizes, strict=True) if size <= _MOST_COPIED_BYTES]
    return [(buffer, buffer.detach().to("cpu", copy=True)) for buffer in small]
