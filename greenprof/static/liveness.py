"""Activation memory along a graph: a tensor lives from the node that makes it to the last that reads it."""

import itertools

from greenprof.flops.graph import Graph, Tensor


def live_activation_bytes(graph: Graph) -> list[int | None]:
    """The bytes alive while each node runs. Unresolved tensors add nothing; a node that never runs has None."""
    first_use: dict[Tensor, int] = {}
    last_use: dict[Tensor, int] = {}

    def touch(tensors: list[Tensor], position: int) -> None:
        for tensor in tensors:
            for owner in tensor.owners():
                first_use.setdefault(owner, position)
                last_use[owner] = position

    touch(list(graph.inputs.values()), 0)
    for position, node in enumerate(graph.nodes):
        if node.calls:
            touch([*node.inputs.values(), *node.outputs], position)
    touch(graph.outputs, max(0, len(graph.nodes) - 1))

    changes = [0] * (len(graph.nodes) + 2)
    for tensor, first in first_use.items():
        if tensor.is_resolved:
            changes[first] += tensor.bytes
            changes[last_use[tensor] + 1] -= tensor.bytes
    levels = itertools.accumulate(changes)
    return [level if node.calls else None for node, level in zip(graph.nodes, levels, strict=False)]
