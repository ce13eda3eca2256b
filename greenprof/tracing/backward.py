"""Times one backward pass by layer, with hooks on autograd's nodes that do not outlive the pass."""

from __future__ import annotations

import bisect
import contextlib
import functools
import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from greenprof.torch_utils import compat
from greenprof.torch_utils.autograd import nodes_behind
from greenprof.torch_utils.nested import is_tensor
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


# Which layer made each node of autograd's graph.
#
# torch numbers the nodes as it makes them, so the number at each module's start and end tells whose each node is.
# Nothing is added to the graph in the thread that began the profile.


LONGEST_LOG = 500_000  # 8 MB. Only calls with autograd on and no backward pass in sight fill it.
_ACCUMULATOR = 2**63  # these nodes have the highest number, and run straight after the node that feeds them


class NodeLog(Protocol):
    """One thread's record of its autograd nodes: from each of `numbers` on, they belong to that one of `owners`."""

    numbers: array[int]
    owners: list[CallSite | None]
    first_node: int  # of the outermost call


class NodeOwners:
    def __init__(self, next_number: Callable[[], int]) -> None:
        self.next_number = next_number
        self.has_forgotten_owners = False
        self.has_labels = False
        self._label = f"greenprof {id(self)}"

    def note(self, thread: NodeLog, owner: CallSite | None) -> None:
        """The nodes that this thread makes from now on are this layer's."""
        number, numbers = self.next_number(), thread.numbers
        if numbers[-1] == number:
            thread.owners[-1] = owner
            return
        if len(numbers) >= LONGEST_LOG:
            del numbers[: LONGEST_LOG // 2], thread.owners[: LONGEST_LOG // 2]
        thread.owners += (owner,)
        numbers.append(number)

    def label(self, thread: NodeLog, outputs: Iterable[object], inputs: Iterable[object]) -> None:
        """Write the owners on one call's nodes. Each thread has its own numbers, and another may run backward."""
        self.has_labels = True
        for _, node, owner in self.reachable(thread, outputs, since=thread.first_node, stop_at=inputs):
            node.metadata[self._label] = owner  # type: ignore[index]

    def reachable(
        self, thread: NodeLog, roots: Iterable[object], *, since: int = 0, stop_at: Iterable[object] = ()
    ) -> list[OwnedNode]:
        """The nodes that `roots` were computed from, latest first, which is the order that autograd runs them in."""
        numbers, owners, label = thread.numbers, thread.owners, self._label if self.has_labels else None
        stops, found = set(_nodes_of(stop_at)), []

        def is_wanted(node: Node) -> bool:
            return since <= compat.number_of(node) < _ACCUMULATOR and node not in stops

        for node in nodes_behind(_nodes_of(roots), is_wanted):
            number = compat.number_of(node)
            place = bisect.bisect_right(numbers, number)
            self.has_forgotten_owners |= not place
            owner = owners[place - 1] if place else None
            if label:
                owner = node.metadata.get(label, owner)  # type: ignore[attr-defined]
            found.append(OwnedNode(number, node, owner))
        found.sort(key=lambda entry: -entry.number)
        return found


def _nodes_of(values: Iterable[object]) -> list[Node]:
    """A backward pass may start from tensors or from edges of the graph."""
    nodes = (getattr(value, "grad_fn", None) or getattr(value, "node", None) for value in values)
    return [node for node in nodes if node is not None]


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
    """Weights are not activations, so they do not count."""
    if not is_tensor(tensor) or isinstance(compat.base_of(tensor), sys.modules["torch"].nn.Parameter):
        return 0
    with contextlib.suppress(RuntimeError):  # a sparse tensor has no storage
        if (storage := compat.storage_id(tensor)) not in seen:
            seen.add(storage)
            return min(tensor.untyped_storage().nbytes(), tensor.nbytes)  # it may be a slice of a whole data set
    return 0
