"""Counts branches and loops, in the same way for every format."""

from collections.abc import Callable, Sequence

from greenprof.flops.graph import Graph, Node, Tensor
from greenprof.static.accounting import work_of

MAX_UNROLLED_TRIPS = 1000

Trip = tuple[bool | None, list[Tensor], list[Tensor]]  # the next condition, the carried tensors and the other outputs
Body = Callable[[int | None, list[Tensor]], Trip]  # from the trip's number, if known, and the carried tensors


def truth_of(condition: Tensor | None) -> bool | None:
    """Gives the value of a condition, or None if it depends on the data."""
    return None if condition is None or condition.value is None else bool(condition.value.all())


def branch(
    graph: Graph, name: str, condition: bool | None, branches: Sequence[Callable[[], list[Tensor]]]
) -> list[Tensor]:
    """Counts the branch that a known condition takes, or else the costlier one. The weights of both count."""
    walked = []
    for walk in branches:
        start = len(graph.nodes)
        outputs = walk()
        walked.append((outputs, graph.nodes[start:]))
    if condition is None:
        graph.note(
            "branch_assumed",
            f"Which branch of {name} runs depends on the input data, so the branch with more computation is counted.",
        )
        outputs, taken = max(walked, key=lambda pair: work_of(pair[1]))
    else:
        outputs, taken = walked[0 if condition else 1]
    for _, nodes in walked:
        if nodes is taken:
            continue
        for node in nodes:
            node.calls = 0
            if condition is not None:
                node.is_unreachable = True
    return outputs if condition is not None else [_view_of(output) for output in outputs]


def loop(
    graph: Graph, node: Node, limit: int | None, condition: bool | None, carried: list[Tensor], body: Body
) -> tuple[int | None, list[Tensor], list[Tensor]]:
    """Counts a loop, and adds `node` at its end. It gives the trips, the carried tensors and the last other outputs."""
    start = len(graph.nodes)
    # Most loops do the same work on every trip, so one walk will do.
    first = [tensor if tensor.stored is not None and tensor.value is None else _view_of(tensor) for tensor in carried]
    going_on, last, others = body(None, first)
    is_resolved = all(tensor.is_resolved for walked in graph.nodes[start:] for tensor in walked.outputs)
    is_steady = is_resolved and all(_has_same_shape(before, after) for before, after in zip(carried, last, strict=True))
    trips = 0 if condition is False else limit
    repeats = 1 if trips is None else max(0, trips)
    if trips != 0 and not (is_steady and going_on and limit is not None):
        one_trip = graph.nodes[start:]
        del graph.nodes[start:]
        if unrolled := _unroll(limit, carried, body):
            trips, last, others = unrolled
            repeats = 1
        else:
            graph.nodes[start:] = one_trip
            if limit is None or not is_steady:
                node.problem = (
                    "The number of iterations of this loop, or the shapes inside it, depend on the input data. "
                    "Only one iteration is counted."
                )
                trips, repeats = None, 1
        if limit is not None and going_on is None and trips == limit:
            graph.note(
                "trips_assumed",
                f"The loop {node.name} may stop early, depending on the input data. "
                f"It is counted at its maximum of {limit:,} iterations.",
            )
    for walked_node in graph.nodes[start:]:
        walked_node.calls *= repeats
    # What the body reads from outside stays alive until the last trip.
    made = {output for walked_node in graph.nodes[start:] for output in walked_node.outputs}
    read = (tensor for walked_node in graph.nodes[start:] for tensor in walked_node.inputs.values())
    kept = dict.fromkeys(tensor for tensor in read if tensor not in made and tensor not in first)
    node.inputs = dict(enumerate([*kept, *last, *others]))
    graph.nodes.append(node)
    if trips is None and not is_steady:  # the final shapes depend on the unknown number of trips
        return None, [Tensor() for _ in last], others
    return trips, [_view_of(tensor) for tensor in last], others


def _has_same_shape(before: Tensor, after: Tensor) -> bool:
    return before.shape == after.shape and len(before.items or ()) == len(after.items or ())


def _unroll(limit: int | None, carried: list[Tensor], body: Body) -> tuple[int, list[Tensor], list[Tensor]] | None:
    """Walks a loop trip by trip, which works where its shapes or its condition follow from a counter."""
    for trip in range(MAX_UNROLLED_TRIPS):
        going_on, carried, others = body(trip, carried)
        if going_on is False or trip + 1 == limit:
            return trip + 1, carried, others
        if going_on is None and (limit is None or limit > MAX_UNROLLED_TRIPS):
            break
    return None


def _view_of(tensor: Tensor) -> Tensor:
    """Makes a view of a tensor, without its value, which may have changed."""
    return Tensor(tensor.shape, tensor.bits, tensor.dtype, base=tensor, items=tensor.items)
