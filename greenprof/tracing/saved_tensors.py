"""How many bytes each layer keeps for its backward pass."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Sequence

from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import is_tensor
from greenprof.tracing.backward import OwnedNode
from greenprof.tracing.modules.call_tree import CallSite


def count_saved_bytes(nodes: Sequence[OwnedNode]) -> None:
    """Given one call's nodes, latest first. Each storage counts once, for the first layer that keeps it."""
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
