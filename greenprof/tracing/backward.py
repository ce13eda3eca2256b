"""Charges each backward pass's time, and the tensors that were saved for it, to the layers that made its graph."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from array import array
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from threading import get_ident
from typing import TYPE_CHECKING, NamedTuple, Protocol

from greenprof.torch_utils import compat
from greenprof.torch_utils.autograd import nodes_behind
from greenprof.torch_utils.nested import is_tensor
from greenprof.tracing.gpu.sampling import CallEvents
from greenprof.tracing.modules.call_tree import CallSite

if TYPE_CHECKING:
    from torch.autograd.graph import Node
    from torch.utils.hooks import RemovableHandle


LONGEST_LOG = 500_000  # 8 MB. Only calls with autograd on and no backward pass in sight fill it.
_ACCUMULATOR = 2**63  # these nodes have the highest number, and run straight after the node that feeds them


class OwnedNode(NamedTuple):
    """A node of autograd's graph, with its sequence number and the layer that made it."""

    number: int
    node: Node
    owner: CallSite | None


class NodeLog(Protocol):
    """One thread's record of its autograd nodes: from each of `numbers` on, they belong to that one of `owners`."""

    numbers: array[int]
    owners: list[CallSite | None]
    first_node: int  # of the outermost call


class NodeOwners:
    """Finds which layer made each node of autograd's graph.

    torch numbers the nodes as it makes them, so it is enough to note the number at each module's start and end. Nothing
    is added to the graph in the thread that began the profile.
    """

    def __init__(self) -> None:
        self.next_number: Callable[[], int] = int  # torch's counter takes its place, if this torch has one
        self.has_forgotten_owners = False
        self.has_labels = False
        self._label = f"greenprof {id(self)}"

    def note(self, thread: NodeLog, owner: CallSite | None) -> None:
        """Notes that the nodes which this thread makes from now on belong to `owner`."""
        number, numbers = self.next_number(), thread.numbers
        if numbers[-1] == number:
            thread.owners[-1] = owner
            return
        if len(numbers) >= LONGEST_LOG:
            del numbers[: LONGEST_LOG // 2], thread.owners[: LONGEST_LOG // 2]
        thread.owners += (owner,)
        numbers.append(number)

    def label(self, thread: NodeLog, outputs: Iterable[object], inputs: Iterable[object]) -> None:
        """Writes the owners on one call's nodes, since another thread, with other numbers, may run backward."""
        self.has_labels = True
        for _, node, owner in self.reachable(thread, outputs, since=thread.first_node, stop_at=inputs):
            node.metadata[self._label] = owner  # type: ignore[index]

    def reachable(
        self, thread: NodeLog, roots: Iterable[object], *, since: int = 0, stop_at: Iterable[object] = ()
    ) -> list[OwnedNode]:
        """Lists the nodes that `roots` were computed from, latest first, which is the order that they will run in."""
        nodes = nodes_behind(map(_node_of, roots), since=since, below=_ACCUMULATOR, stop_at=map(_node_of, stop_at))
        nodes.sort(key=operator.itemgetter(0), reverse=True)
        numbers, owners, oldest = thread.numbers, thread.owners, thread.numbers[0]
        self.has_forgotten_owners |= bool(nodes) and nodes[-1][0] < oldest
        found = [
            OwnedNode(number, node, owners[bisect(numbers, number) - 1] if number >= oldest else None)
            for number, node in nodes
        ]
        if self.has_labels:
            return [OwnedNode(number, node, node.metadata.get(self._label, owner)) for number, node, owner in found]  # type: ignore[attr-defined]
        return found


class BackwardPass:
    """Times one backward pass by layer, with hooks on its nodes that do not outlive the pass.

    It uses the GPU's clock if it has `events`, and otherwise the host's. `note_thread` is called in each thread that
    runs a GPU's nodes. `note_owner` is told whose turn it is, in a pass that makes a graph for a second derivative.
    """

    def __init__(
        self,
        now: Callable[[], float],
        events: CallEvents | None,
        note_thread: Callable[[BackwardPass], None],
        failed: Callable[[Exception], None],
        note_owner: Callable[[CallSite | None], None] | None,
    ) -> None:
        self.events = events
        self.is_open = True
        self._now, self._note_thread, self._failed = now, note_thread, failed
        self._note_owner = note_owner
        self.owner: CallSite | None = None
        self.on_last_node: Callable[[], object] = bool
        self.paused_owner: CallSite | None = None
        self._has_begun, self._ident = False, get_ident()
        self._since = now()
        self._handles: list[RemovableHandle] = []

    def hook(self, nodes: Sequence[OwnedNode], *, runs_in_order: bool) -> None:
        """Hooks the nodes. If autograd runs them all in this order, a hook at each change of owner is enough."""
        if self.events is not None and not self.events.weight:  # the pass is not sampled, so only models are timed
            nodes = [OwnedNode(number, node, site and site.outermost) for number, node, site in nodes]
        previous: object = self
        for _, node, owner in nodes:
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
        """Stops the clock while a checkpoint is recomputed or an inner pass runs. Those count on their own."""
        self.paused_owner = self.owner
        self._switch(None)

    def resume(self) -> None:
        self._switch(self.paused_owner)

    def leave_out(self, wall_s: float) -> None:
        """Charges time that has just passed to no layer."""
        self._since += wall_s

    def end(self) -> None:
        self.is_open = False
        if self.events is None:
            self._switch(None)
        while self._handles:
            self._handles.pop().remove()

    def _reached(self, owner: CallSite | None, gradients: object) -> None:
        try:  # an error here would surface in the user's `backward()`
            if self.events is not None or get_ident() != self._ident:  # autograd has a thread for each GPU
                self._note_thread(self)
            if not self._has_begun:
                self._has_begun = True
                compat.call_after_last_node(self._last_node_ended)
            if owner is not self.owner:
                self._switch(owner)
        except Exception as error:
            self._failed(error)

    def _last_node_ended(self) -> None:
        """Charges what follows, such as DistributedDataParallel's wait for the other ranks, to no layer."""
        self._reached(None, ())
        try:
            self.on_last_node()
        except Exception as error:
            self._failed(error)

    def _switch(self, owner: CallSite | None) -> None:
        """Charges the time so far to the current layer, and moves on to `owner`."""
        previous, self.owner = self.owner, owner
        if self.events is not None:
            self.events.switch(owner)
            return
        now = self._now()
        if previous is not None:
            previous.backward_s = (previous.backward_s or 0.0) + now - self._since
        self._since = now
        if self._note_owner:
            self._note_owner(owner)


def count_saved_bytes(nodes: Sequence[OwnedNode]) -> None:
    """Sets the bytes that each layer keeps for backward, from one call's nodes, latest first.

    Each storage counts once, for the first layer that keeps it.
    """
    sizes: dict[CallSite, int] = defaultdict(int)
    seen: set[int] = set()
    for _, node, owner in reversed(nodes):
        if owner is not None:
            sizes[owner] += sum(_new_bytes(tensor, seen) for tensor in compat.saved_by(node))
    for site, size in sizes.items():
        site.saved_bytes = max(size, site.saved_bytes or 0)


def _new_bytes(tensor: object, seen: set[int]) -> int:
    """Gives the bytes of a saved tensor, unless it is a weight or its storage is already in `seen`."""
    if not is_tensor(tensor) or isinstance(compat.base_of(tensor), sys.modules["torch"].nn.Parameter):
        return 0
    with contextlib.suppress(RuntimeError):  # a sparse tensor has no storage
        if (storage := compat.storage_id(tensor)) not in seen:
            seen.add(storage)
            return min(tensor.untyped_storage().nbytes(), tensor.nbytes)  # it may be a slice of a whole data set
    return 0


def _node_of(value: object) -> Node | None:
    """Gives the node of a tensor or of an edge of the graph, since a backward pass may start from either."""
    return getattr(value, "grad_fn", None) or getattr(value, "node", None)
