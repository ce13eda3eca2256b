"""Puts back what calling a model may change."""

from __future__ import annotations

import contextlib
import itertools
import random
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from greenprof.tracing.tensors import bytes_of

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

_MOST_COPIED_BYTES = 32 << 20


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
def state_kept(model: Module) -> Iterator[None]:
    """Every module's attributes, such as its mode and caches, each weight's storage, and the buffers' values."""
    attributes: list[tuple[Any, Any]] = [(vars(module), dict(vars(module))) for module in model.modules()]
    containers: list[tuple[Any, Any]] = [
        (value, value.copy()) for _, saved in attributes for value in saved.values() if isinstance(value, dict | list)
    ]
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


def _copies_of_buffers(model: Module) -> list[tuple[Tensor, Tensor]]:
    """Counters and running statistics change in place. Large buffers, such as packed weights, are not copied."""
    torch = sys.modules["torch"]
    plain = [buffer for buffer in model.buffers() if type(buffer) is torch.Tensor and buffer.layout is torch.strided]
    plain = sorted((buffer for buffer in plain if not buffer.is_meta and not buffer.is_quantized), key=bytes_of)
    sizes = itertools.accumulate(map(bytes_of, plain))
    small = [buffer for buffer, size in zip(plain, sizes, strict=True) if size <= _MOST_COPIED_BYTES]
    return [(buffer, buffer.detach().to("cpu", copy=True)) for buffer in small]
