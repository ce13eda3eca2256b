"""One profile from its start to its `Run`."""

import atexit
import contextlib
import dataclasses
import functools
import itertools
import mmap
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from greenprof import clocks
from greenprof.advice.forecast import energy_per_token_j
from greenprof.arguments import check_flag, check_idle, check_positive
from greenprof.energy import idle
from greenprof.errors import ArgumentError, describe
from greenprof.interrupts import HeldInterrupts
from greenprof.profiling.hardware_use import HardwareUse, hardware_use
from greenprof.profiling.window import EnergyOptions, Progress, Window
from greenprof.results import step_summary
from greenprof.results.history import remember
from greenprof.results.metered import metered_fields, sampled_metrics
from greenprof.results.records.deferred import Deferred
from greenprof.results.records.layers import LayerRow, with_attributed_energy
from greenprof.results.records.notes import Note, warning
from greenprof.results.records.steps import Generation, StepRow, Symptoms
from greenprof.results.records.usage import Usage
from greenprof.results.run import Run, RunRecords, RunStatus, finish_run, unfinished_run
from greenprof.system import torch_devices
from greenprof.system.ceilings import with_bounds
from greenprof.tracing.functions.sampler import StackSampler
from greenprof.tracing.functions.tables import tables_of
from greenprof.tracing.gpu_timeline import GpuTimeline
from greenprof.tracing.layers import LayerTracer
from greenprof.tracing.operators import OperatorTracer
from greenprof.tracing.source import Source
from greenprof.tracing.steps.finder import StepFinder
from greenprof.tracing.steps.generated import GenerationTracer
from greenprof.tracing.steps.recorder import StepRecorder
from greenprof.tracing.trace import Trace

_RESERVE_BYTES = 32 << 20

_numbers = itertools.count(1)
_open: list["Recording"] = []


@dataclass(frozen=True)
class ProfileOptions:
    layers: bool | Literal["exact"] = True
    energy: bool = True
    estimate: bool = True
    items: float | None = None
    ops: bool = False
    idle: bool = False
    roofline: bool = False

    def __post_init__(self) -> None:
        check_flag("layers", self.layers, also=("exact",))
        check_flag("ops", self.ops)
        check_flag("energy", self.energy)
        check_flag("estimate", self.estimate)
        check_idle(self.idle, self.energy)
        check_flag("roofline", self.roofline)
        if self.roofline and not self.layers:
            raise ArgumentError("roofline=True follows the calls of models, so layers cannot be False.")
        if self.items is not None:
            check_positive("items", self.items)


def _status_of(error: BaseException | None) -> RunStatus:
    if error is None or isinstance(error, GeneratorExit):
        return "ok"
    if isinstance(error, SystemExit):
        return "ok" if error.code in (None, 0) else "error"
    return "error" if isinstance(error, Exception) else "interrupted"


class Recording:
    """Measures from `start` until `stop`. `finish` fills `run` in, and is safe to call at any time and again."""

    def __init__(self, name: str | None, options: ProfileOptions) -> None:
        self.run = unfinished_run(f"run {next(_numbers)}" if name is None else str(name))
        self._options, self._clock, self._pid = options, clocks.current, os.getpid()
        self._gpu = GpuTimeline(self._clock)
        self._tracer: LayerTracer | None = None
        self._operators: OperatorTracer | None = None
        self._steps = StepRecorder(self._clock, self._gpu)
        self._generation = GenerationTracer(self._steps)
        self._stacks: StackSampler | None = None
        self._window: Window | None = None
        self._is_stopped = False
        self._reserve: mmap.mmap | None = None

    def start(self, on_progress: Callable[[Progress], None] | None = None, source: Source | None = None) -> None:
        """If an interrupt comes out of this, the caller must still call `finish`."""
        options = self._options
        idle_w = idle.measure(self._clock) if options.idle else None
        self._entered_at = self._clock.now()
        with contextlib.suppress(RuntimeError):  # the window waits again, and reports a failure
            torch_devices.synchronize()  # this can be long, so it comes before interrupts are held
        with HeldInterrupts():
            _open.append(self)
            with contextlib.suppress(OSError):
                # Address space that is never touched. Giving it back leaves room to finish after a MemoryError.
                self._reserve = mmap.mmap(-1, _RESERVE_BYTES, access=mmap.ACCESS_COPY)
            try:
                self._attach()
                energy = EnergyOptions(options.estimate, idle_w) if options.energy else None
                self._stacks = StackSampler(self._clock, self._tracer.is_home_in_a_phase if self._tracer else bool)
                self._window = Window(self._clock, energy, on_progress, source, self._gpu, self._stacks)
                self._steps.begin(self._window.started_at)
            except BaseException:
                self._detach()
                raise
            if self._tracer and self._window.lines:
                self._tracer.on_gpu_work = self._window.lines.gpu_work

    def _attach(self) -> None:
        options = self._options
        if options.layers:
            is_exact = options.layers == "exact" or options.ops or options.roofline
            self._tracer = LayerTracer(
                self._clock, self._gpu, self._steps, is_exact=is_exact, counts_flops=options.roofline
            )
            self._generation.attach()
        if options.ops:  # its wrapper goes inside the layer tracer's, which then knows the current layer
            self._operators = OperatorTracer(self._tracer.current_site if self._tracer else None)
            self._operators.attach()
        if self._tracer:
            self._tracer.attach()

    def statement_begins(self, line: int) -> None:
        if self._window and self._window.lines:
            with self._window.failures.contained("Timing lines"):
                self._window.lines.statement_begins(line)

    def end_step(self) -> None:
        if self._window and not self._is_stopped and os.getpid() == self._pid:
            try:
                self._steps.at_this_point(StepFinder.mark)
            except Exception as error:
                self._window.failures.add("Marking a step", error)

    def stop(self) -> None:
        """End the measurement. Later calls do nothing."""
        if self._reserve is not None:
            self._reserve.close()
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
                    self._detach()

    def _detach(self) -> None:
        for tracer in (self._tracer, self._operators, self._generation):
            if tracer:
                tracer.detach()

    def finish(self, error: BaseException | None = None) -> Run:
        if os.getpid() != self._pid:  # a forked child left the block; the run is its parent's
            return self.run
        self.stop()
        with HeldInterrupts():
            if self in _open:
                _open.remove(self)
                if self._window:
                    finish_run(self.run, self._measured(self._window, error))
                    remember(self.run)
                # Freeing these runs finalizers, in which Python would drop an interrupt.
                self._window = self._tracer = self._operators = self._stacks = None
        return self.run

    def _measured(self, window: Window, error: BaseException | None) -> Run:
        began_at, status = self._clock.now(), _status_of(error)
        with window.failures.contained("Reading the GPU's times"):  # the block may have left CUDA in an error state
            self._gpu.read(wait=True)
        trace = self._tracer.report(window.started_at, window.stopped_at) if self._tracer else None
        usage, operators, lines = window.usage(), self._operators, window.lines
        phases = trace.phases if trace else {}
        energy_j = usage.energy.energy_j
        items = None if self._options.items is None else float(self._options.items)
        handled = items if status == "ok" else None  # a block that stopped early did not handle them all
        steps = self._steps.rows(has_phases=trace is not None, has_flops=self._options.roofline)
        use = hardware_use(trace, steps, may_measure=status == "ok") if trace else HardwareUse()
        generation = symptoms = None
        with window.failures.contained("Reading the counts of tokens and padding"):  # they may be on a GPU
            generation, symptoms = self._generation.totals(), self._symptoms()
        usage = dataclasses.replace(usage, notes=list(dict.fromkeys([*usage.notes, *window.failures.notes])))
        assert self._stacks
        function_tables = functools.cache(functools.partial(tables_of, self._stacks))
        records = RunRecords(
            layers=Deferred(functools.partial(_layer_rows, trace, use, usage)) if trace else (),
            steps=steps,
            functions=Deferred(lambda: function_tables()[0]),
            call_paths=Deferred(lambda: function_tables()[1]),
            stack_samples=self._stacks.count,
            generation=generation,
            symptoms=symptoms,
            flops_exactness=use.exactness,
            spans=Deferred(trace.spans) if trace else (),
            ops=operators.rows(trace.row_at if trace else lambda _: None) if operators else (),
            lines=lines.rows() if lines else (),
            energy=usage.energy.domains,
            grid=usage.energy.grid,
            gpus=usage.gpus,
            timeline=usage.timeline,
            sampled_metrics=sampled_metrics(usage),
            note_details=[
                *usage.notes,
                *(trace.notes if trace else ()),
                *(operators.notes if operators else ()),
                *(lines.notes() if lines else ()),
                *self._generation.notes,
                *use.notes,
                *self._notes_on(steps),
            ],
        )
        overhead_s = window.started_at - self._entered_at + window.sampler.cpu_s + (trace.overhead_s if trace else 0.0)
        run = Run(
            name=self.run.name,
            status=status,
            error=describe(error) if error is not None and status != "ok" else None,
            started_at=time.time() - (self._clock.now() - window.started_at),
            wall_s=usage.wall_s,
            cpu_s=usage.cpu_s,
            children_cpu_s=usage.children_cpu_s,
            children_peak_rss_bytes=usage.children_peak_rss_bytes,
            outside_s=trace.outside_s if trace else None,
            forward_s=phases.get("forward"),
            backward_s=phases.get("backward"),
            optimizer_s=phases.get("optimizer"),
            data_s=phases.get("data"),
            other_s=phases.get("other"),
            traced_share=trace.traced_share if trace else None,
            items=items,
            items_per_s=handled / usage.wall_s if handled else None,
            energy_j=energy_j,
            energy_per_item_j=energy_j / handled if handled and energy_j is not None else None,
            step_s=step_summary.mean_s(step_summary.steady_steps(steps)),
            flops=use.flops,
            mfu=use.mfu,
            peak_flops_per_s=use.ceilings.flops_per_s if use.ceilings else None,
            peak_bytes_per_s=use.ceilings.bytes_per_s if use.ceilings else None,
            overhead_s=overhead_s + self._clock.now() - began_at,
            records=records,
            **metered_fields(usage),
        )
        return self._with_token_figures(run, generation) if generation else run

    def _notes_on(self, steps: list[StepRow]) -> list[Note]:
        notes, kinds = [], {row.kind for row in steps}
        if self._steps.has_training_in_no_step and kinds and kinds.isdisjoint(("train", "marked")):
            text = (
                "The steps leave out the training, because no optimizer's step followed its backward passes. "
                "To count it, call `gp.step()` after each update of the weights."
            )
            notes.append(warning("training_in_no_step", text))
        if any(row.reason == "counted" for row in steps if row.kind in ("prefill", "decode")):
            text = "Counting FLOPs slowed the generation. For its true speed, profile it without the roofline."
            notes.append(warning("tokens_slowed", text))
        return notes

    def _with_token_figures(self, run: Run, generation: Generation) -> Run:
        has_tokens = generation.tokens and generation.wall_s
        return dataclasses.replace(
            run,
            first_token_s=self._generation.first_token_s(),
            inter_token_s=generation.decode_s / generation.decode_steps if generation.decode_steps else None,
            prefill_s=generation.prefill_s,
            decode_s=generation.decode_s,
            tokens=generation.tokens,
            tokens_per_s=generation.tokens / generation.wall_s if has_tokens else None,
            energy_per_token_j=energy_per_token_j(run)[0],
            kv_cache_bytes=self._generation.cache_bytes,
        )

    def _symptoms(self) -> Symptoms | None:
        if (tracer := self._tracer) is None:
            return None
        return Symptoms(
            positions=tracer.inputs.positions,
            padded_positions=tracer.inputs.padded_positions(),
            cached_calls=tracer.inputs.cached_calls,
            evaluations_with_graph=self._steps.evaluations_with_graph,
            evaluation_with_graph_s=self._steps.evaluation_with_graph_s,
            worker_starts=tracer.workers.count,
            worker_start_s=tracer.workers.seconds,
        )


def _layer_rows(trace: Trace, use: HardwareUse, usage: Usage) -> list[LayerRow]:
    rows = with_bounds(trace.rows, use.ceilings) if use.ceilings else trace.rows
    return with_attributed_energy(rows, usage.energy.energy_j, usage.wall_s)


def step() -> None:
    """End a step in every open profile. Call it at the end of each pass of a loop that greenprof cannot see.

    Steps of training, evaluation and `generate` are found without it. Outside a profile it does nothing.
    """
    for recording in _open[:]:
        recording.end_step()


@atexit.register
def _finish_before_exit() -> None:
    """A generator that is still inside its block is closed later, when the threads that we wait for are frozen."""
    for recording in _open[::-1]:
        recording.finish(KeyboardInterrupt("Python exited inside the block"))
