"""The tensors that an autograd graph keeps alive. Most of them have no Python object."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import is_tensor

if TYPE_CHECKING:
    from torch import Tensor
    from torch.autograd.graph import Node


def kept_by(node: Node) -> Iterator[Tensor]:
    """What it saved for the backward pass, or the weight whose gradient it accumulates."""
    if type(node).__name__ == "AccumulateGrad":
        yield node.variable  # type: ignore[attr-defined]
    with contextlib.suppress(compat.SavedTensorsHidden):
        yield from filter(is_tensor, compat.saved_by(node))


def nodes_before(node: Node) -> list[Node]:
    try:
        return [earlier for earlier, _ in node.next_functions if earlier is not None]
    except RuntimeError:  # the context of a custom function, whose node is gone
        return []
