"""Tells each thread's step finder what the layer tracer sees."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from greenprof.tracing.backward import OwnedNode
from greenprof.tracing.gpu.timeline import GpuTimeline
from greenprof.tracing.modules.call_tree import CallSite
from greenprof.tracing.node_owners import NodeOwners
from greenprof.tracing.steps.finder import ModelCall
from greenprof.tracing.thread_state import ThreadState

if TYPE_CHECKING:
    from torch.nn import Module


class StepFeed:
    """Each of these follows the change of phase that gives it its time."""

    def __init__(self, timeline: GpuTimeline, owners: NodeOwners) -> None:
        self._then, self._owners = timeline.then, owners

    def call_begins(self, thread: ThreadState, site: CallSite, module: Module, records_graph: bool) -> None:
        """A call while data is loaded or a checkpoint is repeated is no step, and nor is a transform in a thread."""
        is_repeat = thread.backward_pass is not None and thread.backward_pass.is_open
        is_helper = not thread.is_home and next(module.parameters(), None) is None
        first_node = self._owners.next_number() if records_graph else None
        call = ModelCall(site.member, not getattr(module, "training", False), first_node)
        thread.call = None if thread.phases or is_repeat or is_helper else call

    def call_ended(self, thread: ThreadState) -> None:
        if (call := thread.call) is None:
            return
        if call.last_node is not None:  # so far it holds the first
            last_node = self._owners.next_number()
            call = ModelCall(call.model, call.is_in_eval_mode, last_node if last_node > call.last_node else None)
        self._then(functools.partial(thread.steps.call_ended, call))

    def backward_begins(self, thread: ThreadState, nodes: Sequence[OwnedNode], models: set[CallSite]) -> None:
        first_node = next((node.number for node in reversed(nodes) if node.owner), None)
        self._then(functools.partial(thread.steps.backward_begins, {site.member for site in models}, first_node))

    def backward_ended(self, thread: ThreadState) -> None:
        self._then(thread.steps.backward_ended)

    def optimizer_ended(self, thread: ThreadState, optimizer: object) -> None:
        reference: Callable[[], object] = weakref.ref(optimizer)
        self._then(functools.partial(thread.steps.optimizer_ended, reference, id(optimizer)))

    def add_flops(self, thread: ThreadState, flops: int, was_counted: bool) -> None:
        self._then(functools.partial(thread.steps.add_flops, flops, was_counted=was_counted))
