"""Backward time and saved tensors by layer.

torch numbers autograd's nodes as it makes them, so noting the number at each module's start and end tells whose each
node is. No hook is set during the forward pass, and none outlives a backward pass.
"""

import bisect
import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Iterable
from time import perf_counter
from typing import Any

from greenprof.tracing.module_index import Layer
from greenprof.tracing.stopwatch import Stopwatch

_LONGEST_LOG = 100_000
_LEAF = 2**63  # gradient accumulators have the highest number, and run straight after the node that feeds them

Key = tuple[Layer, bool] | None  # whose time it is, and whether in the first pass


class _Log(threading.local):
    def __init__(self) -> None:
        self.numbers: list[int] = []
        self.owners: list[Layer | None] = []


class BackwardTracer:
    def __init__(self, torch: Any, cuda: Any) -> None:
        self.watch = Stopwatch(cuda)
        self.has_run = False
        self._first_s = self._later_s = self._untraced_s = 0.0  # of whole passes; the first two were traced
        self._torch, self._next_number = torch, torch.autograd._get_sequence_nr
        self._log = _Log()
        self._passes: list[tuple[list[Any], Key, float, bool]] = []
        self._paused: Key = None

    def note_owner(self, layer: Layer | None) -> None:
        """Nodes made from now on are this layer's."""
        log, number = self._log, self._next_number()
        numbers = log.numbers
        if numbers and numbers[-1] == number:
            log.owners[-1] = layer
            return
        if len(numbers) >= _LONGEST_LOG:
            del numbers[: _LONGEST_LOG // 2], log.owners[: _LONGEST_LOG // 2]
        numbers.append(number)
        log.owners.append(layer)

    def begin(self, roots: Iterable[Any], *, is_traced: bool) -> None:
        self.has_run, handles, previous = True, [], self
        # The engine runs nodes from the highest number down, so one hook at each change of owner is enough.
        for _, node, owner in self._nodes(roots, 0) if is_traced else ():
            if owner is not previous:
                key = (owner, not self._first_s) if owner else None
                handles.append(node.register_prehook(functools.partial(self._reached, key)))
            previous = owner  # type: ignore[assignment]
        self._passes.append((handles, self.watch.key, perf_counter(), is_traced))

    def end(self) -> None:
        if not self._passes:
            return
        (handles, outer, began_at, is_traced), now = self._passes.pop(), perf_counter()
        self.watch.switch(outer, now)
        for handle in handles:
            handle.remove()
        if self._passes:
            return
        if not is_traced:
            self._untraced_s += now - began_at
        elif self._first_s:
            self._later_s += now - began_at
        else:
            self._first_s = now - began_at

    def seconds_of(self, layer: Layer) -> float:
        """With its share of the untraced passes. The first pass warms up, so it is the pattern only if no other is."""
        first_s, later_s = self.watch.seconds[layer, True], self.watch.seconds[layer, False]
        share = later_s / self._later_s if self._later_s else first_s / (self._first_s or 1)
        return first_s + later_s + share * self._untraced_s

    def forward_begins(self, now: float) -> None:
        """A checkpoint's second forward pass is already in the layers' forward times."""
        if self._passes:
            self._paused = self.watch.key
            self.watch.switch(None, now)

    def forward_ends(self, now: float) -> None:
        if self._passes:
            self.watch.switch(self._paused, now)

    def _reached(self, key: Key, gradients: Any) -> None:
        self.watch.switch(key, perf_counter())

    def count_saved(self, outputs: Iterable[Any], first_number: int) -> None:
        """Each storage counts once, for the first layer that keeps it. Weights are not activations."""
        sizes: dict[Layer, int] = defaultdict(int)
        seen: set[int] = set()
        for _, node, owner in reversed(self._nodes(outputs, first_number)):
            if owner is None:
                continue
            sizes[owner] += 0
            for name in _saved_slots(node.__class__):
                with contextlib.suppress(RuntimeError):  # already freed, or sparse
                    slots = getattr(node, name)
                    for slot in slots if isinstance(slots, tuple) else (slots,):
                        if not hasattr(slot, "unpack_hook"):
                            return  # this torch can only show them by unpacking, which may recompute
                        sizes[owner] += self._new_bytes(slot.data if slot.unpack_hook is None else None, seen)
        for layer, size in sizes.items():
            layer.saved_bytes = max(size, layer.saved_bytes or 0)

    def _new_bytes(self, tensor: Any, seen: set[int]) -> int:
        if not isinstance(tensor, self._torch.Tensor):
            return 0
        storage = tensor.untyped_storage()
        if storage._cdata in seen or isinstance(
            tensor._base if tensor._base is not None else tensor, self._torch.nn.Parameter
        ):
            return 0
        seen.add(storage._cdata)
        return int(min(storage.nbytes(), tensor.numel() * tensor.element_size()))  # a slice of a data set

    def _nodes(self, roots: Iterable[Any], first_number: int) -> list[tuple[int, Any, Layer | None]]:
        """With their numbers and owners, latest first."""
        numbers, owners = self._log.numbers, self._log.owners
        queue = [node for root in roots if (node := getattr(root, "grad_fn", None) or getattr(root, "node", None))]
        seen, found = set(queue), []
        for node in queue if numbers else ():
            number = node._sequence_nr()
            if first_number <= number < _LEAF:
                place = bisect.bisect_right(numbers, number)
                found.append((number, node, owners[place - 1] if place else None))
                for earlier, _ in node.next_functions:
                    if earlier is not None and earlier not in seen:
                        seen.add(earlier)
                        queue.append(earlier)
        return sorted(found, key=lambda entry: -entry[0])


@functools.lru_cache(maxsize=1024)
def _saved_slots(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
