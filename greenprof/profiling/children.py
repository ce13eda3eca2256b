"""Has the child processes that a block starts profile themselves, and collects their reports.

DataLoader workers, pools and the notebook launchers of accelerate and Lightning all start through `multiprocessing`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pkgutil
import queue
import re
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from greenprof._util.clocks import Clock
from greenprof._util.patching import Function, LibraryHooks, Wrappers, hide_this_frame
from greenprof._util.threads import BackgroundThread
from greenprof.profiling.mailbox import Mailbox
from greenprof.results.records.layers import LOADER_WORKERS
from greenprof.results.records.notes import Failures
from greenprof.tracing.stacks.functions import WorkerStacks, joined_by_name, stacks_as_a_worker
from greenprof.tracing.stacks.sampler import StackSampler

if TYPE_CHECKING:
    from greenprof.results.run import Run

_LONGEST_WAIT_S = 1.0  # for the final reports of children that live on
_SHARE_OF_TIME = 0.005  # that a child spends on reports
_LONGEST_GAP_S = 0.2  # between reports of its stacks, which is what a child that is killed loses
_MOST_RUNS = 256


class Report(NamedTuple):
    """What a child has found so far: its sampled stacks, and its whole run if it has called a model."""

    stacks: list[WorkerStacks]
    run: Run | None = None


class Observer(Protocol):
    """Profiles a child process, from when it is made."""

    tick_s: float

    def tick(self) -> None:
        """Is called about every `tick_s`, by the thread that also looks whether the parent's block has ended."""

    def so_far(self, *, with_run: bool) -> Report: ...
    def finished(self, error: BaseException | None) -> Report: ...


_RECORDING = "greenprof.profiling.recording:ChildRecording"


class Children:
    """Follows the processes that are started from `attach` until `detach`."""

    def __init__(self, layers: object, failures: Failures) -> None:
        self.stacks: list[WorkerStacks] = []
        self.pids: set[int] = set()
        self.runs: list[Run] = []  # of the ranks, in the order of their starts
        self._layers, self._failures = layers, failures
        self._first_started_at = 0.0
        self._open: list[tuple[int, int, Mailbox]] = []  # each child's number, its process id and its mailbox
        self._with_runs: dict[int, Report] = {}
        self._lock = threading.Lock()

    def attach(self) -> None:
        _HOOKS.subscribe(self)

    def detach(self) -> None:
        _HOOKS.unsubscribe(self)
        for *_, mailbox in self._open:
            mailbox.ask_for_final()

    def failed(self, error: Exception) -> None:
        self._failures.add("Profiling child processes", error)

    def starting(self, process: Any, undo: contextlib.ExitStack) -> None:
        """Gives a process a `run` that profiles itself. The parent's own copy has that only while it starts."""
        with self._lock:
            self._read(lambda pid, mailbox: mailbox.is_final or not _is_running(pid))
        self._first_started_at = self._first_started_at or time.time()
        is_loader = getattr(getattr(process, "_target", None), "__name__", None) == "_worker_loop"
        name = LOADER_WORKERS if is_loader else "process " + re.sub(r"[-:]\d+", "", process.name)
        make_observer = functools.partial(_observer, name, self._layers)
        own, mailbox = vars(process), Mailbox()
        before = own.get("run")
        own["run"] = _ObservedRun(process, before, make_observer, mailbox)
        undo.callback(self._started, process, mailbox)
        undo.callback(functools.partial(own.update, run=before) if before else functools.partial(own.pop, "run", None))

    def _started(self, process: Any, mailbox: Mailbox) -> None:
        if (pid := process.pid) is None:
            mailbox.close()
            return
        mailbox.child_has_started()
        with self._lock:
            self._open.append((len(self.pids), pid, mailbox))
            self.pids.add(pid)

    def collect(self, started_at: float, wall_s: float) -> None:
        """Reads the last reports. A child that lives on has been asked for one, and then stops its profile."""
        give_up_at = time.monotonic() + _LONGEST_WAIT_S
        with self._lock:
            while self._open:
                self._read(lambda pid, box: time.monotonic() > give_up_at or not (box.is_awaited and _is_running(pid)))
                time.sleep(0.002 if self._open else 0)
        reports = [report for _, report in sorted(self._with_runs.items())]
        runs = [report.run for report in reports if report.run]
        if runs and _are_ranks(runs, self._first_started_at - started_at, started_at, wall_s):
            self.runs = runs
        else:
            self.stacks = joined_by_name([*self.stacks, *(stacks for report in reports for stacks in report.stacks)])

    def _read(self, is_ready: Callable[[int, Mailbox], bool]) -> None:
        for child in [child for child in self._open if is_ready(*child[1:])]:
            self._open.remove(child)
            number, _, mailbox = child
            with contextlib.closing(mailbox):
                report: Report | None = self._failures.attempt("Profiling child processes", mailbox.read)
            if report and report.run and len(self._with_runs) < _MOST_RUNS:
                self._with_runs[number] = report
            elif report:
                self.stacks = joined_by_name([*self.stacks, *report.stacks])


def _are_ranks(runs: list[Run], first_start_s: float, started_at: float, wall_s: float) -> bool:
    """Says whether children worked side by side for most of the block. Otherwise they are only its workers."""
    if any(run.status == "running" and "Pool" in run.name for run in runs):  # a pool ended them between two reports
        return False
    starts_s = [(run.started_at or 0.0) - started_at for run in runs]
    ends_s = [
        start_s + run.wall_s if run.status != "running" else wall_s for start_s, run in zip(starts_s, runs, strict=True)
    ]
    return max(starts_s) < min(ends_s) and max(ends_s) - first_start_s >= wall_s / 2


def _is_running(pid: int) -> bool:
    """Says whether a process can still report. Asking `multiprocessing` would reap it."""
    import psutil  # a spawned child imports this file too, and should start quickly

    try:
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.Error:
        return False


def _wrappers_for(module: ModuleType) -> Wrappers:
    def wrap(original: Function, is_active: Callable[[], bool]) -> Function:
        def start(process: Any) -> object:
            with contextlib.ExitStack() as undo:
                for children in _HOOKS.listeners if is_active() else ():
                    try:
                        children.starting(process, undo)
                    except Exception as error:
                        children.failed(error)
                try:
                    return original(process)
                except BaseException as error:
                    hide_this_frame(error)
                    raise

        return start

    return [(module.BaseProcess, "start", wrap)]


_HOOKS: LibraryHooks[Children] = LibraryHooks("multiprocessing.process", _wrappers_for)


# The rest runs in the child.


@dataclass
class _ObservedRun:
    """Stands in for a process's `run`, and calls it under an observer."""

    process: Any
    inner: Callable[[], object] | None  # a `run` that the process had of its own
    make_observer: Callable[[], Observer]
    mailbox: Mailbox | None

    def __deepcopy__(self, memo: object) -> _ObservedRun:
        return self  # for a process whose `__getstate__` copies its attributes

    def __call__(self) -> object:
        reporter, error = None, None
        with contextlib.suppress(Exception):
            reporter = _Reporter(self.make_observer(), self.mailbox) if self.mailbox else None
        try:
            return self.inner() if self.inner else type(self.process).run(self.process)
        except BaseException as raised:
            hide_this_frame(error := raised)
            raise
        finally:
            if reporter:
                reporter.finish(error)


class _Reporter:
    """Writes a child's report now and then, since a pool kills its workers, and at the end."""

    def __init__(self, observer: Observer, mailbox: Mailbox) -> None:
        self._observer: Observer | None = observer
        self._mailbox, self._pid, self._parent = mailbox, os.getpid(), os.getppid()
        self._lock = threading.Lock()
        self._stop: queue.SimpleQueue[bool] = queue.SimpleQueue()
        mailbox.begin()
        BackgroundThread("greenprof-reporter", self._report_until_finished).start()

    def finish(self, error: BaseException | None = None) -> None:
        if os.getpid() != self._pid:  # the child has itself forked
            return
        self._stop.put(True)
        with self._lock:
            observer, self._observer = self._observer, None
            with contextlib.suppress(Exception):
                if observer:
                    self._mailbox.write(observer.finished(error))
            self._mailbox.end()

    def _report_until_finished(self) -> None:
        clock, jitter, run = Clock(), 0.0, None
        due_at = {False: 0.0, True: 0.0}  # the next report without a new run, and the next with one, which costs more
        tick_s = self._observer.tick_s if self._observer else 0.0
        while not clock.receive(self._stop, tick_s * (0.5 + (jitter := (jitter + 0.618) % 1))):
            if self._mailbox.is_wanted_now or os.getppid() != self._parent:
                return self.finish()
            with self._lock, contextlib.suppress(Exception):  # the work may change a table while it is read
                if self._observer:
                    self._observer.tick()
                with_run = clock.now() >= due_at[True]
                if self._observer and clock.now() >= due_at[with_run]:
                    began_s = time.thread_time()
                    report = self._observer.so_far(with_run=with_run)
                    self._mailbox.write(Report(report.stacks, run := report.run or run))
                    wait_s = (time.thread_time() - began_s) / _SHARE_OF_TIME
                    due_at[with_run] = clock.now() + (wait_s if with_run else min(wait_s, _LONGEST_GAP_S))
        return None


def _observer(name: str, layers: object) -> Observer:
    """Picks an observer. A spawned child without torch is spared the imports that a whole profile needs."""
    if name == LOADER_WORKERS or not {"torch", _RECORDING.partition(":")[0]} & sys.modules.keys():
        return _StacksOnly(name)
    observer: Observer = pkgutil.resolve_name(_RECORDING)(layers, name)
    return observer


class _StacksOnly:
    """Samples a worker's stack, at the reporter's own pace."""

    tick_s = 0.02

    def __init__(self, name: str) -> None:
        self._name, self._sampler = name, StackSampler(Clock())
        self._sampler.begin(time.perf_counter())

    def tick(self) -> None:
        self._sampler.sample()

    def so_far(self, *, with_run: bool = False) -> Report:
        return Report([stacks_as_a_worker(self._sampler, self._name)])

    def finished(self, error: BaseException | None) -> Report:
        self._sampler.end(time.perf_counter())
        return self.so_far()
