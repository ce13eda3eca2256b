"""The steps of one profile, from all of its threads."""

import functools
import threading
from collections.abc import Callable

from greenprof._util.clocks import Clock
from greenprof.results.records.steps import StepRow
from greenprof.tracing.gpu.timeline import GpuTimeline
from greenprof.tracing.steps.finder import StepFinder
from greenprof.tracing.steps.table import StepTable

_MANY_THREADS = 64


class StepRecorder:
    """With a GPU, a step ends when the GPU has done its work, so what happens waits in the GPU timeline's queue."""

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

    def at_this_point(self, action: Callable[[StepFinder, float], None]) -> None:
        """Calls `action` with the time at which both the host and the GPUs have come this far."""
        finder, mark = self.finder(), self._timeline.mark_all()
        self._timeline.then(lambda: action(finder, mark.at))
        self._timeline.read()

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
