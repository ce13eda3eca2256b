"""Which constants are learned. A model file does not say, so their use decides."""

from collections import defaultdict

from greenprof.flops.graph import Graph, Node, Slot, Stored, Tensor
from greenprof.flops.operators import RULES


def add_or_fold(graph: Graph, node: Node) -> None:
    """Add a node to the graph, unless it only rearranges constants: a runtime does that once, on loading."""
    rule = RULES.get(node.key)
    if rule and rule.reads == "view" and node.inputs and node.outputs:
        node.output.base = node.operand()
    is_constant = node.inputs and all(tensor.stored is not None for tensor in node.inputs.values())
    if not rule or rule.macs or not is_constant or not all(tensor.is_resolved for tensor in node.outputs):
        graph.nodes.append(node)
        return
    sources: list[Stored] = []
    for slot, tensor in node.inputs.items():
        for stored in tensor.stored or ():
            if isinstance(rule.weights, tuple):
                if slot in rule.weights:
                    stored.is_index = False
                    sources.append(stored)
            elif tensor is node.operand() or (stored.elements > 1 and not stored.is_index):
                sources.append(stored)
    for output in node.outputs:
        output.stored = tuple(dict.fromkeys(sources))


def first_uses(graph: Graph) -> dict[Stored, Node | None]:
    """Each learned constant, and the first node that uses it."""
    neighbours = _Neighbours(graph.nodes)
    found: dict[Stored, Node | None] = {}
    for node in sorted(graph.nodes, key=lambda node: not node.calls):
        rule = RULES.get(node.key)
        for slot, tensor in node.inputs.items():
            for stored in tensor.stored or ():
                if stored in found or not neighbours.is_learned(node, slot, stored):
                    continue
                found[stored] = node
                if rule and rule.unpacked and not node.problem:
                    stored.elements = rule.unpacked(node, slot, tensor)
    return found | {stored: None for stored in graph.constants if stored.is_learned and stored not in found}


class _Neighbours:
    def __init__(self, nodes: list[Node]) -> None:
        self._makers = {output: node for node in nodes for output in node.outputs}
        self._users: dict[Tensor, list[Node]] = defaultdict(list)
        for node in nodes:
            for tensor in node.inputs.values():
                self._users[tensor].append(node)

    def is_learned(self, node: Node, slot: Slot, stored: Stored) -> bool:
        if stored.is_learned is not None:
            return stored.is_learned
        weights = RULES[node.key].weights if node.key in RULES else "maybe"
        if weights != "maybe":
            return slot in (weights or ())
        tensor = node.inputs[slot]
        if stored.is_index or self._is_rescaling(node) or self._is_attention_mask(node, tensor):
            return False
        if stored.elements > 1:
            return True
        return node.key == "add" and tensor.shape == (1,) and self._follows_one_unit(node)

    def _makers_of(self, node: Node) -> list[Node]:
        return [self._makers[tensor] for tensor in node.inputs.values() if tensor in self._makers]

    def _follows_one_unit(self, node: Node) -> bool:
        """The bias of a layer with one output is a single number, and is learned."""
        is_narrow = (node.output.shape or ())[-1:] == (1,)
        return is_narrow and any(maker.key == "matmul" for maker in self._makers_of(node))

    def _is_rescaling(self, node: Node) -> bool:
        """Dynamic quantisation multiplies by per-channel scales in a plain Mul."""
        return node.key == "mul" and any(
            maker.key == "dynamicquantizelinear"
            or (maker.key == "cast" and any("integer" in earlier.key for earlier in self._makers_of(maker)))
            for maker in self._makers_of(node)
        )

    def _is_attention_mask(self, node: Node, tensor: Tensor) -> bool:
        """Added just before a softmax, and not shaped like a bias."""
        shape = tensor.shape or ()
        is_like_bias = len(shape) < 2 or shape[-1] == 1 or (shape[-2] == 1 and len(shape) < 4)
        if node.key != "add" or is_like_bias:
            return False
        users = self._users[node.output]
        after_casts = [later for user in users if user.key == "cast" for later in self._users[user.output]]
        return any(user.key == "softmax" for user in users + after_casts)
