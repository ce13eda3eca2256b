"""Watches what models are given: padding, KV caches, and the wait for a DataLoader's workers to start."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, cast

from greenprof.torch_utils import compat, devices
from greenprof.tracing.events import ModelCall, ThreadState, TracerListener
from greenprof.tracing.modules.call_tree import CallSite
from greenprof.tracing.modules.phase_hooks import Ending, HookedCall, Phase

_MASK = "attention_mask"
_CACHES = ("past_key_values", "cache")
_PADDING_MASK = "src_key_padding_mask"  # torch's own, which is true for padding


class InputWatch(TracerListener):
    """Gathers the `Symptoms` that advice on inputs rests on."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.worker_starts, self.worker_start_s = 0, 0.0
        self._now, self._awaits_first_batch = now, False
        self.positions = self.cached_calls = 0
        self._padded: dict[object, Any] = {}  # on each device, since reading a count would wait for a GPU
        self._argument_names: dict[CallSite, tuple[str, ...]] = {}

    def call_begins(self, thread: ThreadState, call: ModelCall) -> None:
        site, module, args, kwargs, _ = call
        if not site.has_telling_inputs:
            return
        if site not in self._argument_names:
            forward = inspect.getattr_static(type(compat.uncompiled(module)), "forward", None)
            code = getattr(inspect.unwrap(forward), "__code__", None) if inspect.isfunction(forward) else None
            names = self._argument_names[site] = code.co_varnames[1 : code.co_argcount] if code else ()
            takes_mapping = bool(args) and isinstance(args[0], Mapping)
            site.has_telling_inputs = bool(kwargs) or takes_mapping or not {_MASK, _PADDING_MASK}.isdisjoint(names)
        mask: Any
        named = dict(zip(self._argument_names[site], args, strict=False)) | kwargs
        if args and isinstance(args[0], Mapping):
            named[_MASK] = args[0].get(_MASK, named.get(_MASK))
        if any(named.get(name) is not None for name in _CACHES):  # its mask also covers the earlier calls' tokens
            self.cached_calls += 1
        elif _is_readable(mask := named.get(_MASK)):
            self._add(mask, mask.numel() - mask.count_nonzero())
        elif _is_readable(mask := named.get(_PADDING_MASK)):
            self._add(mask, mask.count_nonzero())

    def phase_begins(self, thread: ThreadState, phase: Phase, subject: object) -> Ending | None:
        """Times the start of a DataLoader's worker processes, up to their first batch."""
        is_start = phase == "data" and bool(getattr(cast(HookedCall, subject).args[0], "num_workers", 0))
        if phase != "data" or not (is_start or self._awaits_first_batch):
            return None
        self.worker_starts += is_start
        self._awaits_first_batch, began_at = is_start, self._now()

        def end() -> None:
            self.worker_start_s += self._now() - began_at

        return end

    def padded_positions(self) -> int:
        padded, self._padded = self._padded, {}
        return sum(map(int, padded.values()))

    def _add(self, mask: Any, padded: object) -> None:
        self.positions += mask.numel()
        self._padded[mask.device] = self._padded.get(mask.device, 0) + padded


def _is_readable(mask: Any) -> bool:
    """A plain mask of a batch of sequences, at a time when our own operators disturb nothing."""
    torch = sys.modules["torch"]
    if type(mask) is not torch.Tensor or mask.dim() != 2 or mask.is_floating_point() or mask.is_nested:
        return False
    if compat.IS_PROFILER_ON.get(bool)() or compat.IS_WRAPPED_BY_FUNC.get(bool)(mask):
        return False
    return bool(mask.is_cpu or (mask.is_cuda and devices.can_record_events()))
