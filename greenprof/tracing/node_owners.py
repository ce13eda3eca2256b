"""Which layer made each node of autograd's graph.

torch numbers the nodes as it makes them, so noting the number at each module's start and end tells whose each node is.
Nothing is added to the graph in the thread that began the profile.
"""

from __future__ import annotations

import bisect
import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from greenprof.torch_utils import compat
from greenprof.torch_utils.autograd import nodes_behind
from greenprof.torch_utils.nested import is_tensor
from greenprof.tracing.backward import OwnedNode
from greenprof.tracing.events import ThreadState
from greenprof.tracing.modules.call_tree import CallSite

if TYPE_CHECKING:
    from torch.autograd.graph import Node


LONGEST_LOG = 500_000  # 8 MB. Only calls with autograd on and no backward pass in sight fill it.
_ACCUMULATOR = 2**63  # these nodes have the highest number, and run straight after the node that feeds them


class NodeOwners:
    def __init__(self, next_number: Callable[[], int]) -> None:
        self.next_number = next_number
        self.has_forgotten_owners = False
        self.has_labels = False
        self._label = f"greenprof {id(self)}"

    def note(self, thread: ThreadState, owner: CallSite | None) -> None:
        """The nodes that this thread makes from now on are this layer's."""
        number, numbers = self.next_number(), thread.numbers
        if numbers[-1] == number:
            thread.owners[-1] = owner
            return
        if len(numbers) >= LONGEST_LOG:
            del numbers[: LONGEST_LOG // 2], thread.owners[: LONGEST_LOG // 2]
        thread.owners += (owner,)
        numbers.append(number)

    def label(self, thread: ThreadState, outputs: Iterable[object], inputs: Iterable[object]) -> None:
        """Write the owners on one call's nodes. Each thread has its own numbers, and another may run backward."""
        self.has_labels = True
        for _, node, owner in self.reachable(thread, outputs, since=thread.first_node, stop_at=inputs):
            node.metadata[self._label] = owner  # type: ignore[index]

    def reachable(
        self, thread: ThreadState, roots: Iterable[object], *, since: int = 0, stop_at: Iterable[object] = ()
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
