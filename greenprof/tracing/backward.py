"""Times one backward pass by layer, with hooks on autograd's nodes that do not outlive the pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from greenprof.torch_utils import compat
from greenprof.tracing.gpu.sampling import CallEvents
from greenprof.tracing.modules.call_tree import CallSite

if TYPE_CHECKING:
    from torch.autograd.graph import Node
    from torch.utils.hooks import RemovableHandle


class OwnedNode(NamedTuple):
    number: int
    node: Node
    owner: CallSite | None


class BackwardPass:
    """Charges a backward pass's time to layers: on the GPU's clock if it has `events`, and otherwise on the host's."""

    def __init__(
        self,
        now: Callable[[], float],
        events: CallEvents | None,
        runs_in_this_thread: Callable[[BackwardPass], None],
        failed: Callable[[Exception], None],
        note_maker: Callable[[CallSite | None], None] | None,
    ) -> None:
        """`note_maker` is told whose turn it is, in a pass that makes a graph for a second derivative."""
        self.events = events
        self.is_open = True
        self._now, self._runs_in_this_thread, self._failed = now, runs_in_this_thread, failed
        self._note_maker = note_maker
        self.owner: CallSite | None = None
        self.paused_owner: CallSite | None = None
        self._has_begun = False
        self._since = now()
        self._handles: list[RemovableHandle] = []

    def hook(self, nodes: Sequence[OwnedNode], *, runs_in_order: bool) -> None:
        """Where autograd runs all the nodes in the order given, one hook at each change of owner is enough."""
        by_model = self.events is not None and not self.events.weight
        previous: object = self
        for _, node, site in nodes:
            owner = site.outermost if site and by_model else site
            if owner is not previous or not runs_in_order:
                self._handles.append(node.register_prehook(functools.partial(self._reached, owner)))
            previous = owner

    def after_each(self, nodes: Sequence[OwnedNode], action: Callable[[], object]) -> None:
        """Calls `action` as each node ends, while its inputs, its results and what it saved are all still alive."""

        def hook(*_: object) -> None:
            try:
                action()
            except Exception as error:
                self._failed(error)

        self._handles += [node.register_hook(hook) for _, node, _ in nodes]

    def pause(self) -> None:
        """For a forward pass that a checkpoint repeats, or a backward pass inside this one. They count on their own."""
        self.paused_owner = self.owner
        self._switch(None)

    def resume(self) -> None:
        self._switch(self.paused_owner)

    def end(self) -> None:
        self.is_open = False
        if self.events is None:
            self._switch(None)
        while self._handles:
            self._handles.pop().remove()

    def _reached(self, owner: CallSite | None, gradients: object) -> None:
        try:  # an error here would surface in the user's `backward()`
            if self.events is not None:  # autograd runs a GPU's nodes in a thread of its own
                self._runs_in_this_thread(self)
            if not self._has_begun:
                self._has_begun = True
                compat.call_after_last_node(self._last_node_ended)
            if owner is not self.owner:
                self._switch(owner)
        except Exception as error:
            self._failed(error)

    def _last_node_ended(self) -> None:
        """What follows, such as DistributedDataParallel's wait for the other ranks, is no layer's."""
        self._reached(None, ())

    def _switch(self, owner: CallSite | None) -> None:
        previous, self.owner = self.owner, owner
        if self.events is not None:
            self.events.switch(owner)
            return
        now = self._now()
        if previous is not None:
            previous.backward_s = (previous.backward_s or 0.0) + now - self._since
        self._since = now
        if self._note_maker:
            self._note_maker(owner)
