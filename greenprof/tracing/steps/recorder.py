"""The steps of one profile, from all of its threads."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, cast

from greenprof._util.clocks import Clock
from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import tensors_in
from greenprof.tracing.events import BackwardStart, ModelCall, ThreadState, TracerListener
from greenprof.tracing.gpu.timeline import GpuTimeline
from greenprof.tracing.modules.call_tree import CallSite
from greenprof.tracing.modules.phase_hooks import Ending, HookedCall, Phase
from greenprof.tracing.phases import OPTIMIZER
from greenprof.tracing.steps.finder import StepFinder
from greenprof.tracing.steps.table import Fetch, StepTable
from greenprof.tracing.steps.untrained import Call

_HAVE_BATCH_FIRST = {"RNN", "GRU", "LSTM", "MultiheadAttention"}
_MANY_THREADS = 64


class StepRecorder(TracerListener):
    """Passes the tracer's events on to each thread's step finder.

    With a GPU, a step ends when the GPU has done its work, so the events wait in the GPU timeline's queue.
    """

    def __init__(self, clock: Clock, timeline: GpuTimeline) -> None:
        self._timeline = timeline
        self._table = StepTable()
        self.has_marks = False
        self._loaders: weakref.WeakKeyDictionary[object, tuple[int | None, int | None]] = weakref.WeakKeyDictionary()
        self._loader_batch_size: int | None = None
        self._first_weights: dict[int, tuple[weakref.ref[object], object]] = {}
        self._batch_axes: dict[CallSite, int] = {}
        self._finders: dict[threading.Thread, StepFinder] = {}
        self._started_at = clock.now()

    def begin(self, started_at: float) -> None:
        self._started_at = started_at
        for finder in list(self._finders.values()):
            finder.begin(started_at)

    def finder(self) -> StepFinder:
        """The calling thread's."""
        thread = threading.current_thread()
        if thread not in self._finders:
            ended = {other: finder for other, finder in list(self._finders.items()) if not other.is_alive()}
            # When this thread began is not known. One that takes over from others began after their last steps.
            since = max([self._started_at, *(finder.last_marked_at for finder in ended.values())])
            for other in ended if len(self._finders) >= _MANY_THREADS else ():  # a server may start one per request
                if finder := self._finders.pop(other, None):
                    self._timeline.then(finder.close)
            self._finders[thread] = StepFinder(self._table, since)
        return self._finders[thread]

    def mark(self) -> None:
        """Ends a step at this point, as `gp.step()` asks."""
        self.has_marks = True
        self._timeline.at_this_point(self.finder().mark)

    def tracing_begins(self) -> None:
        self._next_node: Callable[[], int] = compat.NEXT_NODE_NUMBER.get(int)

    def call_begins(self, thread: ThreadState, call: ModelCall) -> Ending | None:
        """A call while data is loaded or a checkpoint is repeated is no step, and nor is a transform in a thread."""
        is_helper = not thread.is_home and next(call.module.parameters(), None) is None
        if thread.phases or thread.is_in_backward or is_helper:
            return None
        model, is_in_eval_mode = call.site.member, not getattr(call.module, "training", False)
        sizes = _leading_sizes(call)
        first_node = self._next_node() if call.records_graph else None

        def end() -> None:
            last_node = None if first_node is None or (node := self._next_node()) == first_node else node
            batch_size = self._batch_size_of(call.site, sizes)
            self._tell(thread, StepFinder.call_ended, Call(model, is_in_eval_mode, last_node, batch_size))

        return end

    def foreign_call_begins(self, thread: ThreadState, model: Hashable) -> Ending | None:
        call = Call(model, True, None, None)
        return None if thread.phases else functools.partial(self._tell, thread, StepFinder.call_ended, call)

    def backward_begins(self, thread: ThreadState, start: BackwardStart) -> Ending | None:
        if start.is_in_backward or start.is_in_forward:
            return None
        first_node = next((node.number for node in reversed(start.nodes) if node.owner), None)
        # Without an optimizer, this tells training from a loop that wants the gradients of its inputs.
        trains = any(map(compat.is_weight, tensors_in(start.wanted))) if start.wanted else bool(start.models)
        begins = functools.partial(StepFinder.backward_begins, trains=trains)
        self._tell(thread, begins, {site.member for site in start.models}, first_node)
        return functools.partial(self._tell, thread, StepFinder.backward_ended)

    def phase_begins(self, thread: ThreadState, phase: Phase, subject: object) -> Ending | None:
        if phase == "data" and not thread.phases:
            if fetch := self._fetch_from(cast(HookedCall, subject).args[0]):
                handled = sys.exception()
                return lambda: self._tell(thread, StepFinder.fetched, fetch if sys.exception() is handled else None)
        elif phase == "optimizer" and not thread.phases & OPTIMIZER:  # one that wraps another makes one update
            return functools.partial(self._tell, thread, StepFinder.update_ended, self._identity_of(subject))
        return None

    def _identity_of(self, optimizer: Any) -> Hashable:
        """Gives a key for an optimizer. One that is made anew for the same weights counts as the same one."""
        weights = (weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"])
        first = next(weights, optimizer)
        if (known := self._first_weights.get(id(first))) is None or known[0]() is not first:
            known = self._first_weights[id(first)] = weakref.ref(first), object()
        return known[1]

    def _fetch_from(self, iterator: object) -> Fetch | None:
        """Describes a request for a batch. It gives None for a DataLoader that is only making its iterator."""
        if (progress := compat.progress_of(iterator)) is None:
            return None
        if iterator not in self._loaders:
            self._loaders[iterator] = compat.sizes_of(iterator)
        length, self._loader_batch_size = self._loaders[iterator]
        return Fetch(progress[0], length, progress[1] + 1)

    def _batch_size_of(self, site: CallSite, sizes: tuple[int, ...]) -> int | None:
        """Gives the first axis of a model's input, or the second where a DataLoader or a layer shows it to be so."""
        if self._loader_batch_size in sizes:
            return self._loader_batch_size
        if len(sizes) == 2 and site not in self._batch_axes:
            self._batch_axes[site] = int(_takes_sequences_first(site, sizes))
        return sizes[self._batch_axes.get(site, 0) % len(sizes)] if sizes else None

    def add_compile_time(self, wall_s: float, at: float, thread: ThreadState | None) -> None:
        finder = cast(StepFinder, thread.log) if thread else self.finder()
        self._timeline.then(functools.partial(finder.compiled, wall_s, at))

    def add_flops(self, flops: int, was_counted: bool) -> None:
        self._timeline.then(functools.partial(self.finder().add_flops, flops, was_counted=was_counted))

    def _tell(self, thread: ThreadState, event: Callable[..., None], *details: object) -> None:
        self._timeline.then(functools.partial(event, thread.log, *details))

    def finished(self) -> StepTable:
        """Gives all the steps. Call it after the GPU timeline has been read."""
        while self._finders:
            self._finders.popitem()[1].close()
        return self._table

    def so_far(self) -> StepTable:
        """Gives the steps up to now, while the work goes on."""
        table = self._table.copy()
        for finder in list(self._finders.values()):
            finder.add_steps_so_far(table)
        return table


def _leading_sizes(call: ModelCall) -> tuple[int, ...]:
    first = next((one for one in tensors_in((call.args, call.kwargs)) if one.dim()), None)
    return () if first is None or first.is_nested else tuple(first.shape[:2])


def _takes_sequences_first(model: CallSite, sizes: tuple[int, ...]) -> bool:
    """Says whether a layer without `batch_first`, such as a default LSTM, had the input's axes in their order."""
    sites = [model]
    for site in sites:
        if site.member.type in _HAVE_BATCH_FIRST and getattr(site.module(), "batch_first", None) is False:
            return (site.output_shape or sizes)[:2] == sizes
        if site.sites:
            sites += site.layers()
    return False
