"""Turns the sampled tree into a row per function, and into the boxes of a flame graph with library frames folded."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from greenprof._util.origins import is_ours, is_plumbing, package_of
from greenprof.results.records.layers import CallPath, FunctionRow
from greenprof.tracing.stacks.sampler import Function, StackNode, StackSampler

_MOST_FUNCTIONS = 500
_MOST_BOXES = 150
_PASSES_ON = 0.97  # a library frame that gives this share of its time to one callee adds nothing to the picture
_Z_95 = 1.96


def function_tables(
    sampler: StackSampler, is_steady: Callable[[float], bool]
) -> tuple[list[FunctionRow], list[CallPath]]:
    """Makes the table of functions and the flame graph's boxes. `is_steady` says if a moment is in a steady step."""
    stacks = _stacks(sampler)
    whole_s = sum(sum(node.phases_s.values()) for _, node in stacks)
    if not whole_s:
        return [], []
    self_s: dict[Function, float] = defaultdict(float)
    total_s: dict[Function, float] = defaultdict(float)
    for path, node in stacks:
        self_s[path[-1]] += (time_s := sum(node.phases_s.values()))
        for function in dict.fromkeys(path):
            total_s[function] += time_s
    steady_s: dict[StackNode, float] = defaultdict(float)
    for at, node, time_s in sampler.history:
        steady_s[node] += time_s * is_steady(at)
    boxes = _boxes(_folded_tree(stacks, steady_s))
    # The user's own functions come before a library's where not all can be kept.
    ranked = sorted(total_s, key=lambda one: -total_s[one] * (1 if package_of(one.file) else 100))
    kept = sorted(
        {*ranked[:_MOST_FUNCTIONS], *(call.function for _, call in boxes)}, key=lambda one: (-total_s[one], one)
    )
    rows = [
        FunctionRow(
            function=function.name,
            file=function.file,
            line=function.line,
            package=package_of(function.file),
            self_s=round(self_s[function], 6),
            total_s=round(total_s[function], 6),
            error_s=round(_error_s(sampler, total_s[function] / whole_s, whole_s), 6),
        )
        for function in kept
    ]
    numbers = {function: number for number, function in enumerate(kept)}
    paths = [
        CallPath(
            parent=parent,
            function=numbers[call.function],
            total_s=round(call.total_s, 6),
            other_s=round(call.other_s, 6),
            data_s=round(call.data_s, 6),
            steady_s=round(call.steady_s, 6),
            folded=call.folded,
        )
        for parent, call in boxes
    ]
    return rows, paths


def _error_s(sampler: StackSampler, share: float, whole_s: float) -> float:
    """Gives the 95% sampling error of a function's time.

    It is that of independent samples (Agresti and Coull), or less where the stack seldom changed from one to the next.
    A sample that had to wait for a free core is biased towards code that gives one up, so such samples add to it.
    """
    samples = whole_s**2 / sampler.squares if sampler.squares else 1.0
    share = (share * samples + 2) / (samples + 4)
    variance = min(share * (1 - share) * sampler.squares, sampler.squares_at_changes / 2)
    return min(whole_s, _Z_95 * math.sqrt(variance) + sampler.late_s * min(1.0, 4 * share * (1 - share)))


def _stacks(sampler: StackSampler) -> list[tuple[list[Function], StackNode]]:
    """Lists each sampled stack, from the profiled block inward, with the node that holds its time."""
    entry = [function for function in sampler.entry if not is_ours(function.file)]
    stacks = []
    queue: list[tuple[list[Function], StackNode]] = [([], sampler.root)]
    while queue:
        path, node = queue.pop()
        if node.phases_s and path:
            stacks.append((_trimmed_to_block(path, entry), node))
        queue += [
            (path if _counts_as_its_caller(one, path) else [*path, one], child) for one, child in node.children.items()
        ]
    return stacks


def _counts_as_its_caller(function: Function, path: list[Function]) -> bool:
    """Says whether a frame is one of greenprof's wrappers or a comprehension, whose time is its caller's."""
    is_comprehension = function.name.endswith(("<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>"))
    return is_ours(function.file) or (is_comprehension and bool(path) and path[-1].file == function.file)


def _trimmed_to_block(path: list[Function], entry: list[Function]) -> list[Function]:
    """Cuts a stack so that it starts at the first of the user's frames, from the one that opened the profile on."""
    shared = next((depth for depth, pair in enumerate(zip(path, entry, strict=False)) if pair[0] != pair[1]), None)
    start = max(0, (min(len(path), len(entry)) if shared is None else shared) - 1)
    first_own = next((depth for depth in range(start, len(path)) if package_of(path[depth].file) is None), start)
    return path[first_own:]


@dataclass(eq=False)
class _FlameNode:
    """A box of the flame graph: a function, as called by one chain of others."""

    function: Function
    total_s: float = 0.0
    other_s: float = 0.0
    data_s: float = 0.0
    steady_s: float = 0.0
    folded: int = 0  # how many frames were left out above it
    children: dict[Function, "_FlameNode"] = field(default_factory=dict)


def _folded_tree(stacks: list[tuple[list[Function], StackNode]], steady_s: dict[StackNode, float]) -> _FlameNode:
    """Merges the stacks into a tree, without plumbing and without library frames that only pass a call on."""
    root = _FlameNode(Function("", "", 0))
    for path, node in stacks:
        call, skipped = root, 0
        for function in path:
            if is_plumbing(function.name, function.file) and call is not root:
                skipped += 1
                continue
            call = call.children.setdefault(function, _FlameNode(function, folded=skipped))
            call.total_s += sum(node.phases_s.values())
            call.other_s += node.phases_s.get("other", 0.0)
            call.data_s += node.phases_s.get("data", 0.0)
            call.steady_s += steady_s.get(node, 0.0)
            skipped = 0
    queue = [root]
    for call in queue:
        call.children = {one: _past_library_frames(child, call) for one, child in call.children.items()}
        queue += call.children.values()
    return root


def _past_library_frames(call: _FlameNode, caller: _FlameNode) -> _FlameNode:
    """Skips down a chain of one library's frames. The one where the library is entered stays: its user wrote that."""
    package, folded = package_of(call.function.file), call.folded
    while package is not None and package == package_of(caller.function.file) and call.children:
        callee = max(call.children.values(), key=lambda child: child.total_s)
        if callee.total_s < _PASSES_ON * call.total_s or package_of(callee.function.file) != package:
            break
        if call.other_s == call.total_s and caller.other_s < caller.total_s:  # it names a piece of "everything else"
            break
        if call.function.name.endswith(".forward") and not caller.function.name.endswith((".forward", ".__call__")):
            break  # it names the model
        call, folded = callee, folded + 1 + callee.folded
    call.folded = folded
    return call


def _boxes(root: _FlameNode) -> list[tuple[int | None, _FlameNode]]:
    """Picks the largest calls, each with its parent's number. The user's, and those outside models, weigh more."""
    calls = list(root.children.values())
    for call in calls:
        calls += call.children.values()
    weights: dict[_FlameNode, float] = {}
    for call in reversed(calls):  # a parent weighs at least as much as its children, so it is kept if they are
        own = call.total_s * (1 if package_of(call.function.file) else 10) + 4 * call.other_s
        weights[call] = max([own, *(weights[child] for child in call.children.values())])
    kept = set(sorted(calls, key=lambda call: -weights[call])[:_MOST_BOXES])
    boxes: list[tuple[int | None, _FlameNode]] = [(None, call) for call in _largest_first(root) if call in kept]
    for number, (_, call) in enumerate(boxes):
        boxes += [(number, child) for child in _largest_first(call) if child in kept]
    return boxes


def _largest_first(call: _FlameNode) -> list[_FlameNode]:
    return sorted(call.children.values(), key=lambda child: -child.total_s)
