"""Branches and loops, counted the same way in every format."""

from collections.abc import Callable, Sequence

from greenprof.flops.graph import Graph, Node, Tensor
from greenprof.static.accounting import work_of

MAX_UNROLLED_TRIPS = 1000

# From the trip's number, if known, and the carried tensors to the next condition, carried tensors and other outputs.
Body = Callable[[int | None, list[Tensor]], tuple[bool | None, list[Tensor], list[Tensor]]]


def truth_of(condition: Tensor | None) -> bool | None:
    return None if condition is None or condition.value is None else bool(condition.value.all())


def like(tensor: Tensor) -> Tensor:
    """A view of a tensor whose value may have changed."""
    return Tensor(tensor.shape, tensor.bits, tensor.dtype, base=tensor, items=tensor.items)


def branch(graph: Graph, name: str, condition: bool | None, ways: Sequence[Callable[[], list[Tensor]]]) -> list[Tensor]:
    """Count the way that a known condition takes, or else the costlier. The weights of both count."""
    walked = []
    for way in ways:
        start = len(graph.nodes)
        outputs = way()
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
    return outputs if condition is not None else [like(output) for output in outputs]


def loop(
    graph: Graph, node: Node, limit: int | None, condition: bool | None, carried: list[Tensor], body: Body
) -> tuple[int | None, list[Tensor], list[Tensor]]:
    """Count a loop, and add `node` at its end. Gives its trips, its carried tensors, and its last other outputs."""
    start = len(graph.nodes)
    # Most loops do the same work on every trip, so one walk will do.
    first = [tensor if tensor.stored is not None and tensor.value is None else like(tensor) for tensor in carried]
    going_on, last, others = body(None, first)
    is_resolved = all(tensor.is_resolved for walked in graph.nodes[start:] for tensor in walked.outputs)
    is_steady = is_resolved and all(_is_alike(before, after) for before, after in zip(carried, last, strict=True))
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
    return trips, [like(tensor) for tensor in last], others


def _is_alike(before: Tensor, after: Tensor) -> bool:
    return before.shape == after.shape and len(before.items or ()) == len(after.items or ())


def _unroll(limit: int | None, carried: list[Tensor], body: Body) -> tuple[int, list[Tensor], list[Tensor]] | None:
    """Walk trip by trip, for loops whose shapes or condition follow from a counter."""
    for trip in range(MAX_UNROLLED_TRIPS):
        going_on, carried, others = body(trip, carried)
        if going_on is False or trip + 1 == limit:
            return trip + 1, carried, others
        if going_on is None and (limit is None or limit > MAX_UNROLLED_TRIPS):
            break
    return None
