"""Watches what models are given: padding, KV caches, and the wait for a DataLoader's workers to start."""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, cast

from greenprof.torch_utils import compat, devices
from greenprof.torch_utils.nested import is_tensor
from greenprof.tracing.events import ModelCall, ThreadState, TracerListener
from greenprof.tracing.modules.call_tree import CallSite
from greenprof.tracing.modules.phase_hooks import Ending, HookedCall, Phase

_MASK = "attention_mask"
_PADDING_MASK = "src_key_padding_mask"  # torch's own, which is true for padding


class InputWatch(TracerListener):
    """Counts padded positions and calls with a KV cache, and times the start of DataLoaders' workers, for advice."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.positions = self.cached_calls = 0
        self.worker_starts, self.worker_start_s = 0, 0.0
        self.workers, self.has_unfused_adam = 0, False
        self.worker_pids: set[int] = set()
        self.state_shape: tuple[int, ...] | None = None
        self._first_input: weakref.ref[Any] | None = None
        self._has_compared_inputs = False
        self._now, self._awaits_first_batch = now, False
        self._padded: dict[object, Any] = {}  # on each device, since reading a count would wait for a GPU
        self._argument_names: dict[CallSite, tuple[str, ...]] = {}

    def call_begins(self, thread: ThreadState, call: ModelCall) -> None:
        """Asks to read a model's inputs in every call, if its first call shows that they may hold a mask or a cache."""
        site, module, args, kwargs, _ = call
        if not self._has_compared_inputs and args and is_tensor(args[0]):
            self._compare_with_first_input(args[0])
        if site in self._argument_names:
            return
        forward = inspect.getattr_static(type(compat.uncompiled(module)), "forward", None)
        code = getattr(inspect.unwrap(forward), "__code__", None) if inspect.isfunction(forward) else None
        names = self._argument_names[site] = code.co_varnames[1 : code.co_argcount] if code else ()
        if kwargs or (args and isinstance(args[0], Mapping)) or _MASK in names or _PADDING_MASK in names:
            site.read_inputs = self._read_inputs
        self._read_inputs(site, args, kwargs)

    def _compare_with_first_input(self, given: Any) -> None:
        """Notes a second input that is neither the first again nor a slice of a dataset, as a loop's state is."""
        if self._first_input is None:
            self._first_input = weakref.ref(given)
            return
        self._has_compared_inputs = True
        if given is not self._first_input() and not given.is_nested and not _is_a_slice(given):
            self.state_shape = tuple(given.shape)

    def _read_inputs(self, site: CallSite, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        named: dict[str, Any] = dict(zip(self._argument_names[site], args, strict=False)) | kwargs
        if args and isinstance(args[0], Mapping):
            named[_MASK] = args[0].get(_MASK, named.get(_MASK))
        if named.get("past_key_values") is not None or named.get("cache") is not None:
            self.cached_calls += 1  # its mask also covers the earlier calls' tokens
        elif _MASK in named and _is_readable(mask := named[_MASK]):
            self._add(mask, mask.numel() - mask.count_nonzero())
        elif _PADDING_MASK in named and _is_readable(mask := named[_PADDING_MASK]):
            self._add(mask, mask.count_nonzero())

    def phase_begins(self, thread: ThreadState, phase: Phase, subject: object) -> Ending | None:
        """Times the start of a DataLoader's worker processes, up to their first batch."""
        if phase == "optimizer" and type(subject).__name__ in ("Adam", "AdamW"):
            self.has_unfused_adam |= getattr(subject, "defaults", {}).get("fused", True) in (None, False)
        if phase != "data":
            return None
        self._has_compared_inputs = True  # a DataLoader's batches do not depend on the model
        source = cast(HookedCall, subject).args[0]  # a DataLoader, or its iterator
        if pids := compat.workers_of(source):
            self.workers = max(self.workers, len(pids))
            self.worker_pids.update(pids)
        is_start = bool(getattr(source, "num_workers", 0))
        if not is_start and not self._awaits_first_batch:
            return None
        self.worker_starts += is_start
        self._awaits_first_batch, began_at = is_start, self._now()

        def end() -> None:
            self.worker_start_s += self._now() - began_at

        return end

    def padded_positions(self) -> int:
        """Gives the count of padded positions, and lets go of the tensors that held it. It may wait for a GPU."""
        padded, self._padded = self._padded, {}
        return sum(map(int, padded.values()))

    def _add(self, mask: Any, padded: object) -> None:
        self.positions += mask.numel()
        self._padded[mask.device] = self._padded.get(mask.device, 0) + padded


def _is_a_slice(tensor: Any) -> bool:
    """Says whether a tensor is a later part of a larger one."""
    return type(tensor) is sys.modules["torch"].Tensor and bool(tensor.storage_offset())


def _is_readable(mask: Any) -> bool:
    """Says whether this is a plain mask of a batch of sequences, on which our own operators disturb nothing."""
    torch = sys.modules["torch"]
    if type(mask) is not torch.Tensor or mask.dim() != 2 or mask.is_floating_point() or mask.is_nested:
        return False
    if compat.IS_PROFILER_ON.get(bool)() or compat.IS_WRAPPED_BY_FUNC.get(bool)(mask):
        return False
    return bool(mask.is_cpu or (mask.is_cuda and devices.can_record_events()))
