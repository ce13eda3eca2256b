"""Walks autograd's graph, and finds the tensors that it keeps alive. Most of those have no Python object."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import is_tensor

if TYPE_CHECKING:
    from torch import Tensor
    from torch.autograd.graph import Node


def nodes_behind(roots: Iterable[Node | None], is_wanted: Callable[[Node], bool] = bool) -> list[Node]:
    """Lists the roots and all the nodes that they were computed from. It does not go past a node that is not wanted."""
    queue = list(dict.fromkeys(filter(None, roots)))
    seen, found = set(queue), []
    for node in queue:
        if is_wanted(node):
            found.append(node)
            for earlier in nodes_before(node):
                if earlier not in seen:
                    seen.add(earlier)
                    queue.append(earlier)
    return found


def kept_by(node: Node) -> Iterator[Tensor]:
    """Gives what a node saved for the backward pass, or the weight whose gradient it accumulates."""
    if type(node).__name__ == "AccumulateGrad":
        yield node.variable  # type: ignore[attr-defined]
    with contextlib.suppress(compat.SavedTensorsHidden):
        yield from filter(is_tensor, compat.saved_by(node))


def nodes_before(node: Node) -> list[Node]:
    try:
        return [earlier for earlier, _ in node.next_functions if earlier is not None]
    except RuntimeError:  # the context of a custom function, whose node is gone
        return []
