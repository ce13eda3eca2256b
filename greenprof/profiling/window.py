"""Measures one window of time: it starts and stops every reader, and gathers what they read into a `Usage`."""

import contextlib
import dataclasses
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from greenprof._util.clocks import Clock
from greenprof._util.interrupts import HeldInterrupts
from greenprof._util.stacks import has_gil
from greenprof.energy.meter import EnergyMeter, Steady
from greenprof.energy.summary import IdlePowers, attributed, energy_use
from greenprof.results.records import Facts
from greenprof.results.records.energy import EnergyUse
from greenprof.results.records.notes import Failures, Note, warning
from greenprof.results.records.usage import GpuRow, Usage
from greenprof.system.cpu_time import CpuTime
from greenprof.system.gpus import Gpus
from greenprof.system.machine import describe_system
from greenprof.system.peaks import PeakMemory
from greenprof.system.sampling import SamplingJob, SamplingThread, Timeline
from greenprof.torch_utils import devices
from greenprof.tracing.gpu.timeline import GpuTimeline
from greenprof.tracing.stacks.lines import LineTimes
from greenprof.tracing.stacks.sampler import StackSampler
from greenprof.tracing.stacks.source import Source

_ENERGY, _MEMORY, _LINES, _FUNCTIONS = "Reading energy", "Reading memory", "Timing lines", "Sampling functions"
_FASTEST_INTERVAL_S, _SLOWEST_INTERVAL_S = 0.025, 0.2


@dataclass(frozen=True)
class Progress:
    """The latest readings of an open window, for a live display."""

    elapsed_s: float
    rss_bytes: float | None
    power_w: float | None
    gpus: dict[str, tuple[int, int]]  # the used and the total bytes of each


@dataclass(frozen=True)
class EnergyOptions:
    """How a window measures energy: whether it may estimate, and what is known of idle power and the load."""

    estimate: bool
    idle_w: IdlePowers | None = None
    steady: Steady | None = None


class Window:
    """Measures time, CPU, memory, GPUs and energy, from when it is made until `stop`.

    Its edges are exact, and a thread samples in between. `resets_marks` makes the peaks of memory exact, by resetting
    the marks that the user may also read. `frames_lock` is held while a sample holds the work's frames, which keeps
    their variables alive.
    """

    def __init__(
        self,
        clock: Clock,
        energy: EnergyOptions | None,
        failures: Failures,
        *,
        resets_marks: bool,
        on_progress: Callable[[Progress], None] | None = None,
        source: Source | None = None,
        gpu: GpuTimeline | None = None,
        stacks: StackSampler | None = None,
        other_jobs: Sequence[SamplingJob] = (),
        frames_lock: AbstractContextManager[object] | None = None,
        server: int | None = None,
    ) -> None:
        self._clock, self._energy_options, self._on_progress = clock, energy, on_progress
        self.failures = failures
        self._timeline = Timeline()
        self._last_cpu_sample = (0.0, 0.0)
        self._meter: EnergyMeter | None = None
        self.lines: LineTimes | None = None
        self._stacks = stacks
        self._frames_lock = frames_lock or threading.RLock()

        self._gpus = Gpus(clock, failures)
        self._gpus.start(resets_marks=resets_marks)
        if energy:
            self._meter = failures.attempt(_ENERGY, EnergyMeter, clock, energy.steady)
        self._cpu = CpuTime(self._profiler_cpu_s, failures, server)
        self.sampler = SamplingThread(clock, failures)
        self._memory = failures.attempt(_MEMORY, lambda: PeakMemory(resets_mark=resets_marks))
        if source and gpu:
            self.lines = failures.attempt(_LINES, LineTimes, source, self._resident_bytes, clock, gpu)
        self._timeline.add(0.0, self._levels())
        if self._meter:
            failures.attempt(_ENERGY, self._meter.start)
        self._cpu.start()
        self.started_at = clock.now()
        self.start_date = clock.date_of(self.started_at)

        jobs = [SamplingJob("Sampling", self._sample, _interval_s), *other_jobs]
        if self._memory and not resets_marks:
            jobs.append(SamplingJob(_MEMORY, self._resident_bytes, self._memory.interval_s, is_punctual=True))
        if self.lines:
            self.lines.begin(self.started_at)
        if stacks and not has_gil():
            text = "Functions and lines were not sampled: without the GIL, reading another thread's stack is unsafe."
            failures.notes.append(warning("no_gil", f"{text} Run Python with PYTHON_GIL=1 to get them."))
        elif stacks:
            stacks.lines = self.lines
            failures.attempt(_FUNCTIONS, stacks.begin, self.started_at)
            # Where tensors are followed, frames may be held only under the lock.
            after_wait = operator.call if frames_lock else stacks.snapshot_after
            jobs.insert(0, SamplingJob(_FUNCTIONS, self._sample_stack, stacks.interval_s, after_wait=after_wait))
        self.sampler.begin(jobs, self.started_at)

    def wait_for_gpus(self) -> None:
        with self.failures.contained("Waiting for the GPU"):
            devices.synchronize()

    def stop(self) -> None:
        """Ends the window. Everything that can wait is left to `usage`."""
        try:
            self.wait_for_gpus()
        finally:
            with self._frames_lock:  # or a sample could charge a line with time from after the end
                self.stopped_at = self._clock.now()
                self._cpu.stop()
                if self._stacks:
                    self.failures.attempt(_FUNCTIONS, self._stacks.end, self.stopped_at)
                if self.lines:
                    self.failures.attempt(_LINES, self.lines.end, self.stopped_at)
            self.sampler.stop()
            self._close_readers()

    def usage(self, until: float | None = None) -> Usage:
        """Gathers what was read. With `until`, it gives the figures so far of a window that is still open."""
        wall_s, notes = (until or self.stopped_at) - self.started_at, list[Note]()
        system: Facts = {}
        gpus: list[GpuRow] = []
        with self.failures.contained("Describing the machine"):
            system = describe_system([watch.gpu for watch in self._gpus.watches])
        with self.failures.contained("Reading the GPUs"):
            gpus, notes = self._gpus.report(self._cpu.servers.process_ids())
        energy = EnergyUse(status="unavailable" if self._energy_options else "off")
        is_cpu_measured, children = False, self._cpu.children
        with self.failures.contained(_ENERGY):
            if self._meter and (options := self._energy_options):
                energy, energy_notes = energy_use(
                    self._meter, wall_s, self._cpu.with_servers_s, estimate=options.estimate, idle_w=options.idle_w
                )
                notes += energy_notes
                energy = self._shared_out(energy, self._meter)
                is_cpu_measured = self._meter.covers_cpu(wall_s)
        notes = [*self._cpu.notes(wall_s, is_cpu_measured=is_cpu_measured), *self._cpu.servers.notes(), *notes]
        powers_w = {row.domain: row.power_w for row in energy.domains}
        return Usage(
            wall_s=wall_s,
            cpu_s=self._cpu.seconds,
            children_cpu_s=self._cpu.children_s,
            server_cpu_s=self._cpu.servers_s,
            servers=[server.name for server in list(self._cpu.servers.local.values())],
            children_peak_rss_bytes=children.peak_rss_bytes if children else None,
            cpu_share=self._cpu.share(),
            memory=self._memory.use() if self._memory else None,
            energy=energy,
            gpus=[dataclasses.replace(row, power_w=powers_w.get(row.gpu)) for row in gpus],
            timeline=self._timeline.points(),
            system=system,
            notes=self.failures.notes + notes,
        )

    def _shared_out(self, energy: EnergyUse, meter: EnergyMeter) -> EnergyUse:
        """Adds this process's share of the measured energy, and that of the local servers."""
        servers, on_gpus = self._cpu.servers, self._gpus.shares()
        if servers.local:
            theirs = self._gpus.shares_of(servers.process_ids())
            server_j = attributed(energy, meter, self._cpu.share_of(servers.cpu_s()), theirs).process_j
            energy = dataclasses.replace(energy, server_j=server_j)
            as_ours = self._gpus.shares_of(servers.process_ids(only_children=True))  # a child counts as this process
            on_gpus = {gpu: share and max(0.0, share - (as_ours[gpu] or 0.0)) for gpu, share in on_gpus.items()}
        return attributed(energy, meter, self._cpu.share(), on_gpus)

    def _profiler_cpu_s(self) -> float:
        return self.sampler.cpu_s + self._gpus.cpu_s + (self._meter.cpu_s if self._meter else 0.0)

    def _close_readers(self) -> None:
        wall_s = self.stopped_at - self.started_at
        self._cpu.read_machine(wall_s)
        if self._meter:
            self.failures.attempt(_ENERGY, self._meter.close)
        self._gpus.close()
        self._cpu.read_children(final=True)
        self.failures.attempt("Sampling", self._add_to_timeline, wall_s)
        if self._memory:
            self.failures.attempt(_MEMORY, self._memory.close)

    def _sample(self, elapsed_s: float) -> None:
        if self._meter:
            self.failures.attempt(_ENERGY, self._meter.poll)
        self._gpus.poll()
        self._cpu.read_children()
        progress = self._add_to_timeline(elapsed_s)
        if self._on_progress:
            self.failures.attempt("Showing progress", self._on_progress, progress)

    def _sample_stack(self, elapsed_s: float) -> None:
        assert self._stacks is not None
        with self._frames_lock:
            self._stacks.sample()

    def _resident_bytes(self, *_: float) -> int | None:
        return self.failures.attempt(_MEMORY, self._memory.resident_bytes) if self._memory else None

    def _levels(self) -> dict[str, float]:
        """Reads the memory and the GPUs' use, under their columns in the timeline."""
        values = self._gpus.levels()
        if children := self._cpu.children:
            values["children_rss_bytes"] = children.rss_bytes
        if self._memory:
            values["rss_bytes"] = self.failures.attempt(_MEMORY, self._memory.sample)
        return {column: value for column, value in values.items() if value is not None}

    def _add_to_timeline(self, elapsed_s: float) -> Progress:
        values, total_w, cpu_s = self._levels(), None, self._cpu.seconds
        last_elapsed_s, last_cpu_s = self._last_cpu_sample
        if elapsed_s - last_elapsed_s > _FASTEST_INTERVAL_S / 2:  # CPU clocks are too coarse for less
            values["cpu_percent"] = max(0.0, 100 * (cpu_s - last_cpu_s) / (elapsed_s - last_elapsed_s))
            self._last_cpu_sample = (elapsed_s, cpu_s)
        if self._meter:
            powers_w, total_w = self._meter.powers_w()
            values |= {f"{domain}:power_w": watts for domain, watts in powers_w.items()}
        self._timeline.add(elapsed_s, values)
        return Progress(elapsed_s, values.get("rss_bytes"), total_w, self._gpus.memory())


@contextlib.contextmanager
def open_window(clock: Clock, energy: EnergyOptions | None, *, server: int | None = None) -> Iterator[Window]:
    """Measures the body of a `with` statement, with exact peaks of memory and without any tracing."""
    window = None
    try:
        with HeldInterrupts():
            window = Window(clock, energy, Failures(), resets_marks=True, server=server)
        yield window
    finally:
        with HeldInterrupts():
            if window:
                window.stop()


def _interval_s(elapsed_s: float) -> float:
    """Gives the time between points of the timeline, which grows with the run."""
    return min(max(elapsed_s / 5, _FASTEST_INTERVAL_S), _SLOWEST_INTERVAL_S)
