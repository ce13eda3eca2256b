"""The steps of one profile, from all of its threads."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable

from greenprof._util.clocks import Clock
from greenprof.results.records.steps import StepRow
from greenprof.torch_utils import compat
from greenprof.tracing.events import BackwardStart, ModelCall, ThreadState, TracerListener
from greenprof.tracing.gpu.timeline import GpuTimeline
from greenprof.tracing.modules.phase_hooks import Ending, Phase
from greenprof.tracing.phases import OPTIMIZER
from greenprof.tracing.steps.finder import EndedModelCall, StepFinder
from greenprof.tracing.steps.table import StepTable

_MANY_THREADS = 64


class StepRecorder(TracerListener):
    """Passes the tracer's events on to each thread's step finder.

    With a GPU, a step ends when the GPU has done its work, so the events wait in the GPU timeline's queue.
    """

    def __init__(self, clock: Clock, timeline: GpuTimeline) -> None:
        self.evaluations_with_graph, self.evaluation_with_graph_s = 0, 0.0
        self.has_training_in_no_step = False
        self._timeline = timeline
        self._table = StepTable()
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
                self._timeline.then(functools.partial(self._close, self._finders.pop(other, None)))
            self._finders[thread] = StepFinder(self._table, since)
        return self._finders[thread]

    def mark(self) -> None:
        """Ends a step at this point, as `gp.step()` asks."""
        self._timeline.at_this_point(self.finder().mark)

    def tracing_begins(self) -> None:
        self._next_node: Callable[[], int] = compat.NEXT_NODE_NUMBER.get(int)

    def call_begins(self, thread: ThreadState, call: ModelCall) -> Ending | None:
        """A call while data is loaded or a checkpoint is repeated is no step, and nor is a transform in a thread."""
        is_helper = not thread.is_home and next(call.module.parameters(), None) is None
        if thread.phases or thread.is_in_backward or is_helper:
            return None
        model, is_in_eval_mode = call.site.member, not getattr(call.module, "training", False)
        first_node = self._next_node() if call.records_graph else None

        def end() -> None:
            last_node = None if first_node is None or (node := self._next_node()) == first_node else node
            self._tell(thread, StepFinder.call_ended, EndedModelCall(model, is_in_eval_mode, last_node))

        return end

    def foreign_call_begins(self, thread: ThreadState, model: Hashable) -> Ending | None:
        call = EndedModelCall(model, True, None)
        return None if thread.phases else functools.partial(self._tell, thread, StepFinder.call_ended, call)

    def backward_begins(self, thread: ThreadState, start: BackwardStart) -> Ending | None:
        if start.is_in_backward or start.is_in_forward:
            return None
        first_node = next((node.number for node in reversed(start.nodes) if node.owner), None)
        self._tell(thread, StepFinder.backward_begins, {site.member for site in start.models}, first_node)
        return functools.partial(self._tell, thread, StepFinder.backward_ended)

    def phase_begins(self, thread: ThreadState, phase: Phase, subject: object) -> Ending | None:
        if phase != "optimizer" or thread.phases & OPTIMIZER:  # one that wraps another makes one step
            return None
        return functools.partial(self._tell, thread, StepFinder.optimizer_ended, weakref.ref(subject), id(subject))

    def add_flops(self, flops: int, was_counted: bool) -> None:
        self._timeline.then(functools.partial(self.finder().add_flops, flops, was_counted=was_counted))

    def _tell(self, thread: ThreadState, event: Callable[..., None], *details: object) -> None:
        self._timeline.then(functools.partial(event, thread.log, *details))

    def close(self) -> None:
        """Call it after the GPU timeline has been read. Until then, the latest steps have no rows."""
        while self._finders:
            self._close(self._finders.popitem()[1])

    def rows(self, *, has_phases: bool, has_flops: bool) -> list[StepRow]:
        return self._table.rows(self._started_at, has_phases=has_phases, has_flops=has_flops)

    def _close(self, finder: StepFinder | None) -> None:
        if finder is not None:
            finder.close()
            self.has_training_in_no_step |= finder.has_open_training
            self.evaluations_with_graph += finder.evaluations_with_graph
            self.evaluation_with_graph_s += finder.evaluation_with_graph_s
