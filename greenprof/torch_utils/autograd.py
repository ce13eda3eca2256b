"""Walks autograd's graph, and finds the tensors that it keeps alive. Most of those have no Python object."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import is_tensor

if TYPE_CHECKING:
    from torch import Tensor
    from torch.autograd.graph import Node


def nodes_behind(
    roots: Iterable[Node | None], *, since: int = 0, below: int = 2**64, stop_at: Iterable[Node | None] = ()
) -> list[tuple[int, Node]]:
    """Lists the roots and all the nodes that they were computed from, each with its sequence number.

    The walk leaves out, and does not go past, a node in `stop_at` or one whose number is out of range.
    """
    seen: set[Node | None] = {None, *stop_at}  # an input that needs no gradient has None for its node
    queue: list[Any] = [node for node in dict.fromkeys(roots) if node not in seen]
    seen.update(queue)
    found = []
    for node in queue:
        if since <= (number := compat.number_of(node)) < below:
            found.append((number, node))
            for earlier, _ in node.next_functions:
                if earlier not in seen:
                    seen.add(earlier)
                    queue.append(earlier)
    return found


def nodes_before(node: Node) -> list[Node]:
    """Lists the nodes that made this node's inputs."""
    try:
        return [earlier for earlier, _ in node.next_functions if earlier is not None]
    except RuntimeError:  # the context of a custom function, whose node is gone
        return []


def kept_by(node: Node) -> Iterator[Tensor]:
    """Gives what a node saved for the backward pass, or the weight whose gradient it accumulates."""
    if type(node).__name__ == "AccumulateGrad":
        yield node.variable  # type: ignore[attr-defined]
    with contextlib.suppress(compat.SavedTensorsHidden):
        yield from filter(is_tensor, compat.saved_by(node))
