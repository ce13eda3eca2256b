"""Sets up the tracers and samplers that a profile's options call for."""

import dataclasses
import functools
import threading
from dataclasses import dataclass
from typing import Literal

from greenprof._util.arguments import check_flag, check_idle, check_positive
from greenprof._util.clocks import Clock
from greenprof._util.files import PathLike, as_path
from greenprof.errors import ArgumentError
from greenprof.memory.locations import LineFinder
from greenprof.memory.model_state import ModelState
from greenprof.memory.tracker import MemoryTracker
from greenprof.profiling.children import Children
from greenprof.results.records.memory import PhaseName
from greenprof.results.records.notes import Failures, Note
from greenprof.tracing.compilations import CompileLog
from greenprof.tracing.flop_counter import FlopCounter
from greenprof.tracing.gpu.timeline import GpuTimeline
from greenprof.tracing.inputs import InputWatch
from greenprof.tracing.layer_table import LayerTrace
from greenprof.tracing.libraries import dynamo
from greenprof.tracing.libraries.jax import JaxWatch
from greenprof.tracing.operators import OperatorTracer
from greenprof.tracing.phases import leading_phase
from greenprof.tracing.stacks.sampler import StackSampler
from greenprof.tracing.stacks.source import Source
from greenprof.tracing.steps.recorder import StepRecorder
from greenprof.tracing.steps.tokens import TokenLog
from greenprof.tracing.tracer import LayerTracer


@dataclass(frozen=True)
class ProfileOptions:
    """The options of `profile()`, checked."""

    layers: bool | Literal["exact"] = True
    energy: bool = True
    estimate: bool = True
    items: float | None = None
    ops: bool = False
    idle: bool = False
    roofline: bool = False
    memory: bool = False
    autosave: PathLike | None = None

    def __post_init__(self) -> None:
        check_flag("layers", self.layers, also=("exact",))
        for name in ("ops", "energy", "estimate", "roofline", "memory"):
            check_flag(name, getattr(self, name))
        check_idle(self.idle, self.energy)
        for name in ("roofline", "memory"):
            if getattr(self, name) and not self.layers:
                raise ArgumentError(f"{name}=True follows the calls of models, so layers cannot be False.")
        if self.items is not None:
            check_positive("items", self.items)
        if self.autosave is not None:
            as_path(self.autosave)


class Instruments:
    """The tracers and samplers of one profile. Make it in the thread that runs the block."""

    def __init__(
        self,
        options: ProfileOptions,
        clock: Clock,
        source: Source | None,
        failures: Failures,
    ) -> None:
        self.options, self.clock, self.failures = options, clock, failures
        self.entered_at = clock.now()
        self.gpu = GpuTimeline(clock)
        self.steps = StepRecorder(clock, self.gpu)
        self.token_notes: list[Note] = []
        self.generation = TokenLog(clock, self.token_notes, self.gpu, self.steps)
        self.inputs = InputWatch(clock.now)
        self.line_finder = LineFinder(source)
        self.tracer: LayerTracer | None = None
        self.state: ModelState | None = None
        self.tensors: MemoryTracker | None = None
        self.flops: FlopCounter | None = None
        if options.layers:
            self._trace_layers()
        tracer = self.tracer
        current_site = (lambda: tracer.local.thread.site) if tracer else None
        self.operators = OperatorTracer(current_site) if options.ops else None
        self.compilations = CompileLog(clock.now, self._book_compile_time, failures)
        self._jax = JaxWatch(self.compilations)
        self.children = Children(options.layers, failures)
        self._home = threading.get_ident()
        self.stacks = StackSampler(clock, functools.partial(getattr, tracer.home, "phases") if tracer else int)

    def _trace_layers(self) -> None:
        options = self.options
        is_exact = options.layers == "exact" or options.ops or options.roofline or options.memory
        self.tracer = tracer = LayerTracer(self.clock, self.gpu, is_exact=is_exact, make_log=self.steps.finder)
        if options.memory:
            self.tensors = MemoryTracker(tracer, self.line_finder)
            self.state = self.tensors.state
        else:
            self.state = ModelState(tracer.calls.modules)
            tracer.listeners.append(self.state)
        tracer.listeners += [self.steps, self.inputs]
        # It comes last, so that the others' operators are not counted.
        self.flops = FlopCounter(tracer, self.steps.add_flops) if options.roofline else None

    def _book_compile_time(self, wall_s: float) -> PhaseName | None:
        thread = self.tracer.leave_out(wall_s) if self.tracer else None
        if thread is None and threading.get_ident() != self._home:  # it held nothing up
            return None
        self.steps.add_compile_time(wall_s, self.clock.now(), thread)
        return leading_phase(thread.phases if thread else 0)

    def attach(self) -> None:
        self.failures.attempt("Following compilations", dynamo.HOOKS.subscribe, self.compilations)
        self.failures.attempt("Following compilations", self._jax.attach)
        self.failures.attempt("Profiling child processes", self.children.attach)
        # The layer tracer's wrapper goes round the others, so it knows the current layer when they ask.
        for part in filter(None, (self.tracer and self.generation, self.tensors, self.operators, self.tracer)):
            self.failures.attempt("Tracing", part.attach)

    def detach(self) -> None:
        for part in (self.tracer, self.operators, self.tensors, self.generation, self.children, self._jax):
            if part:
                self.failures.attempt("Tracing", part.detach)
        self.failures.attempt("Following compilations", dynamo.HOOKS.unsubscribe, self.compilations)

    def trace(self, started_at: float, until: float) -> LayerTrace | None:
        """Gives what the layer tracer has found, with the FLOPs if they were counted."""
        trace = self.tracer.report(started_at, until) if self.tracer else None
        return dataclasses.replace(trace, counted=self.flops.count()) if trace and self.flops else trace
