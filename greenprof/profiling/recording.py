"""Takes one profile from its start to its `Run`, and saves it on the way if asked to."""

import atexit
import contextlib
import itertools
import mmap
import os
import threading
import time
from collections.abc import Callable
from typing import Literal

from greenprof._util import clocks
from greenprof._util.files import Destination, PathLike, as_path
from greenprof._util.interrupts import HeldInterrupts
from greenprof.energy import summary
from greenprof.errors import ArgumentError, FileError, describe
from greenprof.memory.locations import Location
from greenprof.profiling import assembly
from greenprof.profiling.children import Report
from greenprof.profiling.instruments import Instruments, ProfileOptions
from greenprof.profiling.window import EnergyOptions, Progress, Window
from greenprof.results.history import remember
from greenprof.results.records.memory import Place
from greenprof.results.records.notes import Failures, warning
from greenprof.results.records.usage import Usage
from greenprof.results.result import add_notes
from greenprof.results.run import Run, finish_run, unfinished_run
from greenprof.system.sampling import SamplingJob
from greenprof.torch_utils import devices
from greenprof.totals import ledger
from greenprof.totals.spending import spendings_of
from greenprof.tracing.layer_table import name_without_table
from greenprof.tracing.stacks.functions import stacks_as_a_worker, thread_stacks
from greenprof.tracing.stacks.source import Source

_RESERVE_BYTES = 32 << 20
_BETWEEN_A_CHILDS_SAMPLES_S = 0.025
_TOTAL = "Adding the run to the total"
FIRST_AFTER_S, EVERY_S = 0.5, 2.0  # when a run is autosaved
_LONGEST_S = 10.0
_SHARE_OF_TIME = 0.02  # that saving may take
_AGAIN_AFTER_S = 0.2  # after a save that failed
_OF_OTHER_FORMATS = (".csv", ".html", ".md", ".ipynb", ".py")

_numbers = itertools.count(1)
_open: list["Recording"] = []


class Recording:
    """Measures from `start` until `stop`. `finish` fills `run` in, and is safe to call at any time and again."""

    _is_kept = True  # in the history and the total

    def __init__(self, name: str | None, options: ProfileOptions) -> None:
        self._autosave = None if options.autosave is None else Autosave(options.autosave)
        self.run = unfinished_run(f"run {next(_numbers)}" if name is None else str(name))
        self._options, self._clock, self._pid = options, clocks.current, os.getpid()
        self._home = threading.get_ident()
        self._instruments: Instruments | None = None
        self._window: Window | None = None
        self._is_stopped = False
        self.failures = Failures()
        self._reserve: mmap.mmap | None = None

    def start(self, on_progress: Callable[[Progress], None] | None = None, source: Source | None = None) -> None:
        """Starts measuring. If an interrupt comes out of this, the caller must still call `finish`."""
        options, failures = self._options, self.failures
        idle_w = failures.attempt("Measuring idle power", summary.measure, self._clock) if options.idle else None
        self._instruments = parts = Instruments(options, self._clock, source, failures)
        # This can be long, so it comes before interrupts are held.
        failures.attempt("Waiting for the GPU", devices.synchronize)
        with HeldInterrupts():
            _open.append(self)
            with contextlib.suppress(Exception):
                # Address space that is never touched. Giving it back leaves room to finish after a MemoryError.
                self._reserve = mmap.mmap(-1, _RESERVE_BYTES, access=mmap.ACCESS_COPY)
            try:
                parts.attach()
                self._window = Window(
                    self._clock,
                    EnergyOptions(options.estimate, idle_w) if options.energy else None,
                    failures,
                    resets_marks=options.memory,
                    on_progress=on_progress,
                    source=source,
                    gpu=parts.gpu,
                    stacks=parts.stacks,
                    other_jobs=[self._autosave.job(self._so_far)] if self._autosave else [],
                    frames_lock=parts.tensors.lock if parts.tensors else None,
                )
                parts.steps.begin(self._window.started_at)
                if self._is_kept:
                    failures.attempt(_TOTAL, ledger.opened, self, self._window.start_date)
            except BaseException:
                parts.detach()
                raise
            if self._autosave:  # or a process that dies at once would leave an earlier run in the file
                self._autosave.save_first(self._so_far)
            if parts.tracer and self._window.lines:
                parts.tracer.on_gpu_work = self._window.lines.gpu_work

    def statement_begins(self, line: int) -> None:
        """Notes that a cell's next top-level statement begins on this line."""
        if self._window and self._window.lines:
            self.failures.attempt("Timing lines", self._window.lines.statement_begins, line)

    def end_step(self) -> None:
        if self._window and self._instruments and not self._is_stopped and os.getpid() == self._pid:
            try:
                self._instruments.steps.mark()
            except Exception as error:
                self.failures.add("Marking a step", error)

    def current_place(self) -> Place:
        """Gives the phase, the layer and the lines that the block is in now. Any thread may ask."""
        parts = self._instruments
        phase, site = parts.tracer.home.at_work() if parts and parts.tracer else ("other", None)
        lines = parts.line_finder.lines_in_thread(self._home) if parts else []
        return Location(phase, site, lines).as_place(name_without_table)

    def usage_so_far(self) -> Usage | None:
        """Gives the usage as of the latest sample. It waits for no sensor or GPU."""
        return self._window.usage(self._clock.now()) if self._window and not self._is_stopped else None

    def _so_far(self) -> Run | None:
        if not self._window or not self._instruments:
            return None
        return assembly.so_far(self.run, self._instruments, self._window, self.current_place())

    def stop(self) -> None:
        """Ends the measurement. Later calls do nothing."""
        self._reserve = None  # this gives it back, and needs no memory to do so
        if self._is_stopped or os.getpid() != self._pid:
            return
        try:
            if self._window:
                self._window.wait_for_gpus()
        finally:
            with HeldInterrupts():
                self._is_stopped = True
                try:
                    if self._window:
                        self._window.stop()
                finally:
                    if self._instruments:
                        self._instruments.detach()

    def finish(self, error: BaseException | None = None) -> Run:
        """Stops, fills in the run, and adds it to the history and the total. `error` is what ended the block."""
        if os.getpid() != self._pid:  # a forked child left the block; the run is its parent's
            return self.run
        self.stop()
        with HeldInterrupts():
            if self in _open:
                _open.remove(self)
                ledger.closed(self)
                if self._window and self._instruments:
                    finish_run(self.run, assembly.finished(self.run, self._instruments, self._window, error))
                    noted = len(self.failures.notes)
                    if self._is_kept:
                        remember(self.run)
                        self.failures.attempt(_TOTAL, lambda: ledger.enter(spendings_of(self.run)))
                    if self._autosave:
                        self.failures.attempt("Saving the run", self._autosave.save_last, self.run)
                    add_notes(self.run, self.failures.notes[noted:])
                # Freeing these runs finalizers, in which Python would drop an interrupt.
                self._window = self._instruments = None
        return self.run


class ChildRecording(Recording):
    """Profiles a child process for its parent, whose own profile has the machine's energy."""

    _is_kept = False
    tick_s = 0.06

    def __init__(self, layers: bool | Literal["exact"], name: str) -> None:
        super().__init__(name, ProfileOptions(layers=layers, energy=False))
        self.start()
        if self._instruments:  # ranks often fill the cores, and each waits for whichever of them a sample held up
            self._instruments.stacks.shortest_s = _BETWEEN_A_CHILDS_SAMPLES_S

    def tick(self) -> None:
        """Does nothing, since a recording has a sampling thread of its own."""

    def so_far(self, *, with_run: bool) -> Report:
        return self._report(self._instruments, self._so_far if with_run else lambda: None)

    def finished(self, error: BaseException | None) -> Report:
        parts = self._instruments
        run = self.finish(error)
        return self._report(parts, lambda: run)

    def _report(self, parts: Instruments | None, run: Callable[[], Run | None]) -> Report:
        if parts is None:
            return Report([])
        own = [stacks_as_a_worker(parts.stacks, self.run.name), *thread_stacks(parts.stacks), *parts.children.stacks]
        has_worked = (parts.tracer and parts.tracer.calls.sites) or parts.steps.has_marks
        return Report(own, run() if has_worked else None)


def step() -> None:
    """Ends a step in every open profile, for a loop whose steps greenprof cannot see.

    Marked steps replace those that were found inside them. A loop needs marks if it has no torch model, if it runs
    under `layers=False`, or if it accumulates gradients for an update that is compiled or written by hand.

    >>> with gp.profile() as run:
    ...     for _ in range(3):
    ...         numbers = sorted(range(1000))
    ...         gp.step()
    >>> len(run.steps)
    3
    """
    for recording in _open[:]:
        recording.end_step()


@atexit.register
def _finish_before_exit() -> None:
    """Ends the open profiles while Python is still whole.

    A generator that is still inside its block is closed later, when the threads that we wait for are frozen.
    """
    for recording in _open[::-1]:
        recording.finish(KeyboardInterrupt("Python exited inside the block"))


class Autosave:
    """Rewrites a run's file while its block runs, so that a process that is killed loses only its last seconds."""

    def __init__(self, path: PathLike) -> None:
        self._path = as_path(path).absolute()  # the block may change the working folder
        if self._path.suffix.lower() in _OF_OTHER_FORMATS:
            raise ArgumentError(f"autosave writes JSON, so give it a name such as run.json, not {self._path.name}.")
        Destination(as_path(path)).check()
        self._wait_s = FIRST_AFTER_S
        self._failure: str | None = None

    def job(self, so_far: Callable[[], Run | None]) -> SamplingJob:
        """Makes the sampling job that saves what `so_far` gives. The longer a save takes, the less often it runs."""

        def save(_: float) -> None:
            began_s = time.thread_time()
            try:
                if run := so_far():
                    run.save(self._path)
            except Exception as error:  # a disk may be full, or the work may have changed a table that was being read
                self._wait_s = EVERY_S if self._failure else _AGAIN_AFTER_S
                self._failure = describe(error)
            else:
                self._wait_s = min(max(EVERY_S, (time.thread_time() - began_s) / _SHARE_OF_TIME), _LONGEST_S)
                self._failure = None

        return SamplingJob("Saving the run", save, lambda _: self._wait_s)

    def save_first(self, so_far: Callable[[], Run | None]) -> None:
        with contextlib.suppress(Exception):  # the next save tries again
            if self._path.exists() and (run := so_far()):
                run.save(self._path)

    def save_last(self, run: Run) -> None:
        try:
            run.save(self._path)
        except FileError as error:
            add_notes(run, [warning("autosave_failed", f"The run was not saved. {error}")])
