"""Samples one thread's stack into a tree of calls. It sets no trace function and no signal handler."""

import operator
import os
import sys
import threading
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import NamedTuple

from greenprof._util import stacks
from greenprof._util.clocks import Clock
from greenprof.results.records.memory import PhaseName
from greenprof.tracing.stacks.lines import LineTimes

_SHORTEST_S, _LONGEST_S = 0.003, 0.1
_SHORTEST_IN_MODELS_S = 0.012  # their stacks are deep, so a sample costs more, and their layers are timed anyway
_STEADY_S = 0.03  # the interval while the stack stays the same
_WAITING_S = (0.001, 0.02)  # the shortest and the longest interval while the process waits
_LOAD_S, _LONGEST_LOAD_S = 0.05, 0.5  # how often the process is judged busy or not, early and late
_WANTED_SAMPLES = 400  # the interval grows with the run, since a longer one needs no more of them
_RECENT_SAMPLES = 16
_LATE_S = 5e-4  # a sample that comes this long after its time is late
_SMOOTHING = 0.8  # of the average over recent samples
_MOST_NODES = 30_000
_LONGEST_HISTORY = 20_000
_DEEPEST = 400
_SWITCH_INTERVAL_S = 2e-5
_CODE = operator.attrgetter("f_code")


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


Sample = tuple[StackNode, PhaseName]


class StackSampler:
    """Samples the stack of the thread that makes it, for the times of functions and of `lines`.

    Each sample stands for the time around it, so the rate may vary freely.
    """

    def __init__(self, clock: Clock, phase_now: Callable[[], PhaseName]) -> None:
        self.root = StackNode(Function("", "", 0))
        self.lines: LineTimes | None = None
        self.count = 0
        self.history: list[tuple[float, StackNode, float]] = []  # when each stack was met, and for how long
        self.squares = self.squares_at_changes = 0.0  # of the intervals, which the sampling error follows from
        self.late_s = 0.0  # the time of the samples that came so late that they may have met other code
        self._now, self._owner = clock.now, threading.get_ident()
        self._phase_now: Callable[[], PhaseName] | None = phase_now
        self._functions: dict[int, tuple[Function, CodeType]] = {}  # the code is kept so that its id stays its own
        self._nodes = 0
        self._latest: Sample | None = None
        self._changes = 0  # a bit for each recent sample, set if the stack had changed
        self._in_models = 0  # likewise, set if it was in a model or another phase
        self._contention = self._jitter = self._planned_s = 0.0
        self._other_threads: dict[int, tuple[int, int]] = {}
        self._load = (0.0, time.process_time(), False)  # when it was last judged, the CPU time then, and the verdict
        self._lock = threading.Lock()
        self._sampled_at = self._now()
        self.entry = self._path(stacks.outward_from(sys._getframe()))

    def begin(self, now: float) -> None:
        self._sampled_at = now
        _shorten_switch_interval(self)

    def interval_s(self, elapsed_s: float) -> float:
        """Chooses the time to the next sample, which is short while the stack keeps changing.

        It is jittered, or it could fall into step with a loop.
        """
        self._jitter = (self._jitter + 0.618) % 1
        is_in_models = self._in_models.bit_count() > 0.75 * min(self.count, _RECENT_SAMPLES)
        shortest_s = _SHORTEST_IN_MODELS_S if is_in_models else _SHORTEST_S
        busy_s = min(max(elapsed_s / _WANTED_SAMPLES, shortest_s), _LONGEST_S)
        is_steady = self._changes.bit_count() < 2  # one change is a new stretch of work, and no reason to hurry
        usual_s = max(busy_s, min(_STEADY_S, _SHORTEST_S + elapsed_s / 5)) if is_steady else busy_s
        if self.lines and self.lines.is_growing:  # so that little of a statement's memory falls after its last sample
            usual_s = _SHORTEST_S
        elif self.lines and not self._is_process_busy(elapsed_s):  # a sample then costs the work nothing
            usual_s = min(max(elapsed_s / 100, _WAITING_S[0]), _WAITING_S[1])
        self._planned_s = usual_s * (0.5 + self._jitter)
        return self._planned_s

    def _is_process_busy(self, elapsed_s: float) -> bool:
        """Says whether the process has lately used at least half a core."""
        since_s, cpu_s, is_busy = self._load
        if elapsed_s - since_s > min(since_s, max(_LOAD_S, since_s / 5), _LONGEST_LOAD_S):
            now_cpu_s = time.process_time()
            self._load = (elapsed_s, now_cpu_s, is_busy := now_cpu_s - cpu_s >= (elapsed_s - since_s) / 2)
        return is_busy

    def sample(self) -> None:
        """Takes one sample. The sampling thread calls it."""
        with self._lock:
            if self._phase_now is None:
                return
            taken_at = self._now()
            frames, phase, now = stacks.other_threads(), self._phase_now(), self._now()
            if (frame := frames.pop(self._owner, None)) is None:
                return
            stack = stacks.outward_from(frame)
            # On average the stack changed halfway. Any delay was a call that kept the GIL, and is the new stack's.
            changed_at = self._sampled_at + min(now - self._sampled_at, self._planned_s) / 2
            self._credit((self._node_of(stack), phase), changed_at, now)
            if self.count % 4 == 0:
                self._yield_to_busy_threads(frames)
            if self.lines:
                frame = self.lines.frame_in(stack)
                del frames, stack  # the work goes on while memory is read, and these would keep its variables alive
                self.lines.add_sample(frame, taken_at, changed_at)

    def end(self, now: float) -> None:
        with self._lock:
            _restore_switch_interval(self)
            if self._phase_now is not None and self._latest is not None:
                self._add(self._latest, now - self._sampled_at)
            self._phase_now, self._functions, self.lines = None, {}, None

    def _credit(self, latest: Sample, changed_at: float, now: float) -> None:
        """Splits the time since the last sample between the two stacks, and updates the sums for the error."""
        elapsed_s = now - self._sampled_at
        interval_s, has_changed = min(elapsed_s, self._planned_s), latest != self._latest
        earlier_s = changed_at - self._sampled_at if self._latest else 0.0
        self._add(self._latest or latest, earlier_s)
        self._add(latest, elapsed_s - earlier_s)
        self.history.append((now, latest[0], elapsed_s))
        if len(self.history) > _LONGEST_HISTORY:  # every second sample then stands for its neighbour too
            pairs = zip(self.history[::2], self.history[1::2], strict=False)
            self.history = [(at, node, first[2] + time_s) for first, (at, node, time_s) in pairs]
        self.count += 1
        self.squares += interval_s**2
        self.squares_at_changes += interval_s**2 if has_changed else 0.0
        self.late_s += interval_s if has_changed and elapsed_s > self._planned_s + _LATE_S else 0.0
        self._changes = (self._changes << 1 | (has_changed and self._latest is not None)) % (1 << _RECENT_SAMPLES)
        self._in_models = (self._in_models << 1 | (latest[1] != "other")) % (1 << _RECENT_SAMPLES)
        self._latest, self._sampled_at = latest, now

    @staticmethod
    def _add(sample: Sample, time_s: float) -> None:
        node, phase = sample
        node.phases_s[phase] = node.phases_s.get(phase, 0.0) + time_s

    def _node_of(self, stack: list[FrameType]) -> StackNode:
        node = self.root
        for function in self._path(stack)[:_DEEPEST]:
            child = node.children.get(function)
            if child is None:
                if self._nodes >= _MOST_NODES:  # the time stays with the nearest caller that is known
                    break
                self._nodes += 1
                child = node.children[function] = StackNode(function)
            node = child
        return node

    def _path(self, stack: list[FrameType]) -> list[Function]:
        """Lists a stack's functions from the outermost. A function that calls itself appears once."""
        path, functions, inner = [], self._functions, None
        for code in map(_CODE, stack):
            if code is not inner:
                known = functions.get(id(code)) or self._describe(code)
                path.append(known[0])
            inner = code
        path.reverse()
        return path

    def _describe(self, code: CodeType) -> tuple[Function, CodeType]:
        if len(self._functions) > _MOST_NODES:
            self._functions.clear()
        # A cell's statements are compiled one by one, and are all the same function here.
        line = 1 if code.co_name == "<module>" else code.co_firstlineno
        known = self._functions[id(code)] = Function(code.co_qualname, code.co_filename, line), code
        return known

    def _yield_to_busy_threads(self, frames: dict[int, FrameType]) -> None:
        """Restores the usual switch interval while other threads compete for the GIL, since switches slow them."""
        before = self._other_threads
        self._other_threads = positions = {
            thread: (id(frame.f_code), frame.f_lasti)
            for thread, frame in frames.items()
            if not str(frame.f_globals.get("__name__")).startswith("greenprof.")
        }
        has_moved = any(before.get(thread) != position for thread, position in positions.items()) and self.count > 4
        self._contention = _SMOOTHING * self._contention + (1 - _SMOOTHING) * has_moved
        if self._contention > 0.3:
            _restore_switch_interval(self)
        elif self._contention < 0.05:
            _shorten_switch_interval(self)


_samplers: set[object] = set()  # those that want the short interval
_usual_s = _ours_s = sys.getswitchinterval()


def _shorten_switch_interval(sampler: object) -> None:
    """Shortens the time for which a thread may keep the GIL from another, while a stack is being sampled.

    At Python's 5 ms, a sample that falls due in pure Python is mostly taken later, in the next call that releases the
    GIL. A helper that runs for 3 ms before each matrix product would get no time at all.
    """
    global _usual_s, _ours_s
    if not _samplers:
        _usual_s = sys.getswitchinterval()
        sys.setswitchinterval(min(_SWITCH_INTERVAL_S, _usual_s))
        _ours_s = sys.getswitchinterval()
    _samplers.add(sampler)


def _restore_switch_interval(sampler: object) -> None:
    if sampler in _samplers:
        _samplers.discard(sampler)
        if not _samplers and sys.getswitchinterval() == _ours_s:  # otherwise the user has set their own
            sys.setswitchinterval(_usual_s + 1e-7)  # Python cuts it down to whole microseconds


def _forget_parent() -> None:
    for sampler in list(_samplers):
        _restore_switch_interval(sampler)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
