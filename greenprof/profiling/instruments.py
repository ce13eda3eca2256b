"""The tracers and samplers that a profile's options call for."""

from dataclasses import dataclass
from typing import Literal

from greenprof._util.arguments import check_flag, check_idle, check_positive
from greenprof._util.clocks import Clock
from greenprof._util.files import PathLike, as_path
from greenprof.errors import ArgumentError
from greenprof.memory.locations import LineFinder
from greenprof.memory.tracker import MemoryTracker
from greenprof.results.records.notes import Failures
from greenprof.tracing.gpu.timeline import GpuTimeline
from greenprof.tracing.operators import OperatorTracer
from greenprof.tracing.stacks.sampler import StackSampler
from greenprof.tracing.stacks.source import Source
from greenprof.tracing.steps.recorder import StepRecorder
from greenprof.tracing.steps.tokens import GenerationTracer
from greenprof.tracing.tracer import LayerTracer

# The options of a profile.


@dataclass(frozen=True)
class ProfileOptions:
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


# The tracers and samplers that a profile's options call for.


class Instruments:
    """Made in the thread that runs the block."""

    def __init__(self, options: ProfileOptions, clock: Clock, source: Source | None, failures: Failures) -> None:
        self.options, self.clock, self.failures = options, clock, failures
        self.entered_at = clock.now()
        self.gpu = GpuTimeline(clock)
        self.steps = StepRecorder(clock, self.gpu)
        self.generation = GenerationTracer(self.steps)
        self.line_finder = LineFinder(source)
        self.tracer: LayerTracer | None = None
        if options.layers:
            is_exact = options.layers == "exact" or options.ops or options.roofline or options.memory
            self.tracer = LayerTracer(clock, self.gpu, self.steps, is_exact=is_exact, counts_flops=options.roofline)
        tracer = self.tracer
        self.operators = OperatorTracer(tracer.current_site if tracer else None) if options.ops else None
        self.follower = MemoryTracker(tracer, self.line_finder) if tracer and options.memory else None
        self.stacks = StackSampler(clock, tracer.is_home_in_a_phase if tracer else bool)

    def attach(self) -> None:
        """The layer tracer's wrapper goes round the others, so it knows the current layer when they ask."""
        for part in filter(None, (self.tracer and self.generation, self.follower, self.operators, self.tracer)):
            self.failures.attempt("Tracing", part.attach)

    def detach(self) -> None:
        for part in (self.tracer, self.operators, self.follower, self.generation):
            if part:
                self.failures.attempt("Tracing", part.detach)
