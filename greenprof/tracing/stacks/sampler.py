"""Samples the stacks of the busy threads into trees of calls. It sets no trace function and no signal handler."""

import operator
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from types import CodeType, FrameType
from typing import NamedTuple

from greenprof._util import scheduling, stacks
from greenprof._util.clocks import Clock
from greenprof._util.origins import is_ours, is_users
from greenprof._util.stacks import Call
from greenprof.results.records.memory import PhaseName
from greenprof.system.cpu_time import queued_s_of
from greenprof.tracing.phases import leading_phase
from greenprof.tracing.stacks.coroutines import Awaits
from greenprof.tracing.stacks.lines import LineTimes
from greenprof.tracing.stacks.threads import OtherThreads

_SHORTEST_S, _LONGEST_S = 0.003, 0.1
_SHORTEST_IN_MODELS_S = 0.024  # their stacks are deep, so a sample costs more, and their layers are timed anyway
_STEADY_S = 0.03  # the interval while the stack stays the same
_WAITING_S = (0.001, 0.02)  # the shortest and the longest interval while the process waits
_LOAD_S, _LONGEST_LOAD_S = 0.05, 0.5  # how often the process is judged busy or not, early and late
_WANTED_SAMPLES = 400  # the interval grows with the run, since a longer one needs no more of them
_RECENT_SAMPLES = 16
_LATE_S = 5e-4  # a sample that comes this long after its time is late
_SMOOTHING = 0.93  # of the average over recent samples
_MOST_NODES = 30_000
_LONGEST_HISTORY = 20_000
_DEEPEST = 400
_MOST_THREAD_NAMES = 20
_MOST_THREADS_AT_ONCE = 8
LINE = "<line>"  # the name of a node that stands for one line of the profiled block


class Function(NamedTuple):
    """A Python function, identified by its qualified name, its file and its first line."""

    name: str
    file: str
    line: int


class StackNode:
    """A function, as called by one chain of others. `phases_s` has its own time in each phase."""

    __slots__ = ("children", "function", "phases_s")

    def __init__(self, function: Function) -> None:
        self.function = function
        self.children: dict[Function, StackNode] = {}
        self.phases_s: dict[PhaseName, float] = {}


class Sample(NamedTuple):
    """A stack of the profile's own thread, its phase, and the lines that the user's functions in it were on."""

    node: StackNode
    phase: PhaseName
    lines: tuple[tuple[Function, int], ...]


class PastSample(NamedTuple):
    """A sample with its moment, the time since the one before, and the time that was planned between them."""

    at: float
    sample: Sample
    elapsed_s: float
    planned_s: float
    delay_s: float = 0.0  # in waiting for a core


class StackSampler:
    """Samples the stacks of the thread that makes it and of any busy ones, for the times of functions and lines.

    Each sample stands for the time around it, so the rate may vary freely.
    """

    def __init__(self, clock: Clock, read_phases: Callable[[], int] = int) -> None:
        self.root = StackNode(Function("", "", 0))
        self.thread_roots: dict[str, StackNode] = {}  # by the threads' name
        self.lines: LineTimes | None = None
        self.lines_s: dict[tuple[Function, int], float] = defaultdict(float)  # of the functions that the block calls
        self.count = 0
        self.has_short_slices: bool | None = None  # of the sampling thread, from its first sample on
        self.history: list[PastSample] = []
        self._now, self._owner = clock.now, threading.get_ident()
        self._read_phases = read_phases  # a builtin, so that it is read at the same moment as the stack
        self._has_ended = False
        self._due_at: float | None = None  # of the next sample
        self._planned_after = -1  # the count when that was chosen; it stands still if a sample finds no stack
        # Each function, whether it is the user's, and its code, which is kept so that its id stays its own.
        self._functions: dict[int, tuple[Function, bool, CodeType]] = {}
        self._nodes = 0
        self._snapshot: tuple[float, stacks.Snapshot] | None = None
        self._queued_s = self._delay_s = self._cpu_s = 0.0
        self._pause_s = 0.0  # for which our own jobs stopped the work after the last sample, as by collecting garbage
        self.shortest_s = _SHORTEST_S  # between samples
        self._latest: Sample | None = None
        self._changes = 0  # a bit for each recent sample, set if the stack had changed
        self._in_models = 0  # likewise, set if it was in a model or another phase
        self._contention = self._jitter = self._planned_s = 0.0
        self._reading_s = 0.0  # between readings of memory, which need not hurry when the stack does
        self._threads = OtherThreads()
        self._awaits: Awaits | None = Awaits()
        self._load = (0.0, time.process_time(), False)  # when it was last judged, the CPU time then, and the verdict
        self._lock = threading.Lock()
        self._sampled_at = self._now()
        self.entry = self._path_to(sys._getframe())

    def begin(self, now: float) -> None:
        self._sampled_at = now
        scheduling.shorten_switch_interval(self)

    def interval_s(self, elapsed_s: float) -> float:
        """Gives the time until the next sample is due. The thread may wake earlier, for another job."""
        if self._due_at is None:
            self._plan(elapsed_s)
            cpu_before_s, self._cpu_s = self._cpu_s, time.thread_time()
            self._pause_s = min(self._cpu_s - cpu_before_s, self._now() - self._sampled_at)
            has_failed, self._planned_after = self._planned_after == self.count, self.count
            self._due_at = (self._now() if has_failed else self._sampled_at) + self._planned_s
        return self._due_at - self._now()

    def _plan(self, elapsed_s: float) -> None:
        """Chooses the time between the last sample and the next, which is short while the stack keeps changing.

        It is jittered, or it could fall into step with a loop.
        """
        self._jitter = (self._jitter + 0.618) % 1
        since_first_in_models = self._in_models.bit_length()  # so that the set-up before it does not count
        is_in_models = self._in_models.bit_count() > max(2, 0.75 * since_first_in_models)
        shortest_s = max(self.shortest_s, _SHORTEST_IN_MODELS_S * is_in_models)
        busy_s = min(max(elapsed_s / _WANTED_SAMPLES, shortest_s), _LONGEST_S)
        is_steady = self._changes.bit_count() < 2  # one change is a new stretch of work, and no reason to hurry
        steady_s = max(busy_s, min(_STEADY_S, _SHORTEST_S + elapsed_s / 5))
        usual_s, self._reading_s = (steady_s, 0.0) if is_steady else (busy_s, steady_s - busy_s)
        if self.lines and self.lines.is_growing:  # so that little of a statement's memory falls after its last sample
            usual_s, self._reading_s = _SHORTEST_S, 0.0
        elif self.lines and not self._is_process_busy(elapsed_s):  # a sample then costs the work nothing
            usual_s, self._reading_s = min(max(elapsed_s / 100, _WAITING_S[0]), _WAITING_S[1]), 0.0
        self._planned_s = usual_s * (0.5 + self._jitter)

    def _is_process_busy(self, elapsed_s: float) -> bool:
        """Says whether the process has lately used at least half a core."""
        since_s, cpu_s, is_busy = self._load
        if elapsed_s - since_s > min(since_s, max(_LOAD_S, since_s / 5), _LONGEST_LOAD_S):
            now_cpu_s = time.process_time()
            self._load = (elapsed_s, now_cpu_s, is_busy := now_cpu_s - cpu_s >= (elapsed_s - since_s) / 2)
        return is_busy

    def snapshot_after(self, wait: Callable[[], object]) -> object:
        """Makes the sampling thread's wait, and reads the stacks for the next sample at the moment that it ends."""
        must_stop, snapshot = stacks.snapshot_after(wait, self._owner, self._read_phases)
        self._snapshot = None if must_stop else (self._now(), snapshot)
        return must_stop

    def sample(self) -> None:
        """Takes one sample. The sampling thread calls it."""
        with self._lock:
            taken, self._snapshot = self._snapshot, None
            if self._has_ended or (self._due_at is not None and self._now() < self._due_at - _LATE_S):
                return
            self._due_at = None
            if self.has_short_slices is None and threading.get_ident() != self._owner:
                self.has_short_slices = scheduling.shorten_time_slice()
            taken_at, snapshot = taken or (self._now(), stacks.snapshot_after(bool, self._owner, self._read_phases)[1])
            if not snapshot.stack:
                return
            phase, now = leading_phase(snapshot.state), self._now()
            self._sample_other_threads(snapshot.frames, now - self._sampled_at)
            snapshot.frames.clear()  # they keep the threads' variables alive
            stack, block = self._completed(snapshot.stack)
            path, lines = self._path(stack, block)
            # On average the stack changed halfway. Any delay was a call that kept the GIL, and is the new stack's.
            resumed_at = self._sampled_at + self._pause_s
            changed_at = resumed_at + min(now - resumed_at, self._planned_s) / 2
            now = max(self._on_schedule(now), changed_at)
            self._credit(Sample(self._node_of(self.root, path), phase, lines), changed_at, now)
            if self.lines:
                self.lines.add_sample(block, taken_at, changed_at, self._reading_s)

    def _completed(self, stack: list[Call]) -> tuple[list[Call], Call | None]:
        """Gives the stack with the coroutines that wait for it, and the call in it that runs the block's lines."""
        waiting: list[FrameType] = []
        stack = self._awaits.completed(stack, self.count, waiting) if self._awaits else stack
        if self.lines is None:
            return stack, None
        self.lines.follow(block := self.lines.call_in(stack), waiting)
        return stack, block

    def _on_schedule(self, now: float) -> float:
        """Gives the last moment at which a sample was due, and notes how long this one has waited for a core.

        If a late sample set the time of the next, samples would fall into step with the calls that keep the GIL.
        """
        late_s = now - self._sampled_at - self._planned_s
        behind_s = self._delay_s = 0.0
        if late_s > _LATE_S and self._planned_s:
            behind_s, queued_s = late_s % self._planned_s, queued_s_of(threading.get_native_id())
            self._delay_s = min(late_s, self._planned_s if queued_s is None else queued_s - self._queued_s)
            self._queued_s = queued_s or 0.0
        return now - behind_s

    def _sample_other_threads(self, frames: dict[int, FrameType], elapsed_s: float) -> None:
        """Adds the busy threads' stacks. Of a large pool, a few stand for all, so that a sample stays cheap."""
        busy = self._threads.busy(frames, elapsed_s)
        stride = -(-len(busy) // _MOST_THREADS_AT_ONCE) or 1
        for name, frame in busy[self.count % stride :: stride]:
            if name not in self.thread_roots and len(self.thread_roots) >= _MOST_THREAD_NAMES:
                name = "other threads"
            root = self.thread_roots.get(name) or self.thread_roots.setdefault(name, StackNode(self.root.function))
            path = self._path_to(frame)
            phase: PhaseName = "forward" if any(is_ours(function.file) for function in path) else "other"
            self._add(Sample(self._node_of(root, path), phase, ()), stride * elapsed_s)
        # Switches slow threads that compete for the GIL, so they get the usual switch interval back.
        self._contention = _SMOOTHING * self._contention + (1 - _SMOOTHING) * self._threads.has_moved
        if self._contention > 0.3:
            scheduling.restore_switch_interval(self)
        elif self._contention < 0.05:
            scheduling.shorten_switch_interval(self)

    def end(self, now: float) -> None:
        with self._lock:
            scheduling.restore_switch_interval(self)
            if not self._has_ended and self._latest is not None:
                self._add(self._latest, now - self._sampled_at)
            self._functions, self._read_phases, self._has_ended = {}, int, True
            self.lines = self._awaits = self._snapshot = None

    def _credit(self, latest: Sample, changed_at: float, now: float) -> None:
        """Splits the time since the last sample between the two stacks."""
        elapsed_s = now - self._sampled_at
        earlier_s = changed_at - self._sampled_at if self._latest else 0.0
        self._add(self._latest or latest, earlier_s)
        self._add(latest, elapsed_s - earlier_s)
        self.history.append(PastSample(now, latest, elapsed_s, self._planned_s, self._delay_s))
        if len(self.history) > _LONGEST_HISTORY:  # every second sample then stands for its neighbour too
            self.history = [
                PastSample(one.at, one.sample, *map(operator.add, before[2:], one[2:]))
                for before, one in zip(self.history[::2], self.history[1::2], strict=False)
            ]
        self.count += 1
        has_changed = self._latest is not None and latest != self._latest
        self._changes = (self._changes << 1 | has_changed) % (1 << _RECENT_SAMPLES)
        self._in_models = (self._in_models << 1 | (latest.phase != "other")) % (1 << _RECENT_SAMPLES)
        self._latest, self._sampled_at = latest, now

    def _add(self, sample: Sample, time_s: float) -> None:
        phases_s = sample.node.phases_s
        phases_s[sample.phase] = phases_s.get(sample.phase, 0.0) + time_s
        for line in sample.lines:
            self.lines_s[line] += time_s

    def _node_of(self, root: StackNode, path: list[Function]) -> StackNode:
        node = root
        for function in path[:_DEEPEST]:
            child = node.children.get(function)
            if child is None:
                if self._nodes >= _MOST_NODES:  # the time stays with the nearest caller that is known
                    break
                self._nodes += 1
                child = node.children[function] = StackNode(function)
            node = child
        return node

    def _path_to(self, frame: FrameType) -> list[Function]:
        return self._path([(one.f_code, None, 0) for one in stacks.outward_from(frame)], None)[0]

    def _path(self, stack: list[Call], block: Call | None) -> tuple[list[Function], tuple[tuple[Function, int], ...]]:
        """Lists a stack's functions from the outermost, and the lines of the user's functions that `block` calls.

        A function that calls itself appears once. The block's own line follows it as a node.
        """
        lines: dict[tuple[Function, int], None] = {}
        path, functions, inner, is_inside = [], self._functions, None, block is not None
        for call in stack:
            code, line, _ = call
            function, is_own, _ = functions.get(id(code)) or self._describe(code)
            if call is block:
                path.append(Function(LINE, function.file, line or 0))
                inner, is_inside = None, False
            elif is_own and is_inside:
                lines[function, line or 0] = None
            if code is not inner:
                path.append(function)
            inner = code
        path.reverse()
        return path, tuple(lines)

    def _describe(self, code: CodeType) -> tuple[Function, bool, CodeType]:
        if len(self._functions) > _MOST_NODES:
            self._functions.clear()
        # A cell's statements are compiled one by one, and are all the same function here.
        line = 1 if code.co_name == "<module>" else code.co_firstlineno
        function = Function(code.co_qualname, code.co_filename, line)
        known = self._functions[id(code)] = function, is_users(function.file), code
        return known
