"""Counts the weights, gradients and optimizer state of the models that a profile calls."""

from __future__ import annotations

import functools
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, cast

from greenprof._util import stacks
from greenprof.results.records.memory import MemoryKind
from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import tensors_in
from greenprof.torch_utils.tensors import allocated_bytes, device_of, storages_of
from greenprof.tracing.events import BackwardStart, ModelCall, ThreadState, TracerListener
from greenprof.tracing.modules.module_tree import ModuleInfo, ModuleTree
from greenprof.tracing.modules.phase_hooks import Ending, Phase

if TYPE_CHECKING:
    from torch import Tensor, UntypedStorage
    from torch.optim import Optimizer

_NEW_SHARE = 0.25  # of the known modules; fewer new ones wait for a later count, or many small models would be slow

Sizes = Counter[tuple[str, MemoryKind, ModuleInfo | None]]  # by device, kind and layer


class ModelState(TracerListener):
    """Counts the models' weights, gradients and optimizer state now and then, and keeps the largest count.

    It holds none of them alive.
    """

    def __init__(self, modules: ModuleTree) -> None:
        self.largest: Sizes = Counter()
        self._tree = modules
        self._has_made_state, self._backward_passes_after_a_step = False, 0
        self._members: list[ModuleInfo] = []  # those that were alive at the last look
        self._members_seen = self._members_counted = self._backward_passes = 0
        self._steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    def call_begins(self, thread: ThreadState, call: ModelCall) -> Ending:
        return self._call_ended

    def backward_begins(self, thread: ThreadState, start: BackwardStart) -> Ending | None:
        return None if start.is_in_backward or start.is_in_forward else self._backward_ended

    def phase_begins(self, thread: ThreadState, phase: Phase, subject: object) -> Ending | None:
        if phase != "optimizer":
            return None
        self._has_made_state |= not getattr(subject, "state", True)
        return functools.partial(self._optimizer_ended, cast("Optimizer", subject))

    def has_made_state_in_its_only_step(self) -> bool:
        has_state = any(kind == "optimizer" for _, kind, _ in self.largest)
        return self._has_made_state and has_state and self._backward_passes_after_a_step == 0

    def _call_ended(self) -> None:
        if len(self._tree.members) - self._members_counted > _NEW_SHARE * len(self._members):
            self._count()

    def _backward_ended(self) -> None:
        self._backward_passes += 1
        self._backward_passes_after_a_step += any(self._steps.values())
        if _is_due(self._backward_passes):
            self._count()

    def _optimizer_ended(self, optimizer: Optimizer) -> None:
        self._steps[optimizer] = steps = self._steps.get(optimizer, 0) + 1
        if _is_due(steps):
            self._count()

    def block_ended(self) -> None:
        """Takes a last count. After backward passes with no step, it looks for optimizers among the variables."""
        if self._backward_passes and not self._steps:
            self.add_optimizers(found for _, found in stacks.named_in_scope(sys.modules["torch"].optim.Optimizer))
        if self._backward_passes or self._steps or len(self._tree.members) > self._members_counted:
            self._count()

    def add_optimizers(self, optimizers: Iterable[Optimizer]) -> None:
        """Adds optimizers that have not taken a step. Only their state for the weights of known models counts."""
        for optimizer in optimizers:
            self._steps.setdefault(optimizer, 0)

    def storages(self) -> Iterator[tuple[UntypedStorage, MemoryKind, ModuleInfo | None]]:
        """Gives each storage once, with its kind and the first layer that holds it."""
        seen: set[int] = set()
        for tensor, kind, owner in self._tensors():
            for storage in storages_of(tensor):
                if id(storage) not in seen:
                    seen.add(id(storage))
                    yield storage, kind, owner

    def _tensors(self) -> Iterator[tuple[Tensor, MemoryKind, ModuleInfo | None]]:
        weights: dict[int, tuple[Tensor, ModuleInfo | None]] = {}
        buffers: list[tuple[Tensor, ModuleInfo]] = []
        for member in self._live_members():
            whole = member.module()
            for module in () if whole is None else whole.modules() if member.is_opaque else (whole,):
                for weight in compat.own_parameters(module):
                    if weight is not None:
                        weights.setdefault(id(weight), (weight, member))
                buffers += [(buffer, member) for buffer in compat.own_buffers(module) if buffer is not None]
        optimizers = [(vars(optimizer), steps) for optimizer, steps in list(self._steps.items())]
        for group in (group for own, steps in optimizers if steps for group in own.get("param_groups", ())):
            for weight in group["params"]:
                weights.setdefault(id(weight), (weight, None))

        yield from ((tensor, "weights", owner) for tensor, owner in (*weights.values(), *buffers))
        for weight, owner in weights.values():
            if (gradient := compat.gradient_of(weight)) is not None:
                yield gradient, "gradients", owner
        for own, _ in optimizers:
            for weight, state in list(own.get("state", {}).items()):
                if id(weight) in weights:
                    yield from ((tensor, "optimizer", weights[id(weight)][1]) for tensor in tensors_in(state))

    def _live_members(self) -> list[ModuleInfo]:
        new = self._tree.members[self._members_seen :]
        self._members_seen += len(new)
        self._members = [member for member in self._members + new if member.module() is not None]
        return self._members

    def _count(self) -> None:
        self._members_counted = len(self._tree.members)
        sizes: Sizes = Counter()
        for storage, kind, owner in self.storages():
            if device := device_of(storage):
                sizes[device, kind, owner] += allocated_bytes(storage.nbytes(), device)
        if sizes.total() > self.largest.total():
            self.largest = sizes


def _is_due(count: int) -> bool:
    """Is true at 1, 2, 4, 8 and so on. The sizes seldom change, and a count in every step would slow a small model."""
    return count.bit_count() == 1
