"""The tracers and samplers that a profile's options call for."""

from greenprof._util.clocks import Clock
from greenprof.memory.locations import LineFinder
from greenprof.memory.tracker import MemoryTracker
from greenprof.profiling.options import ProfileOptions
from greenprof.results.records.notes import Failures
from greenprof.tracing.gpu.timeline import GpuTimeline
from greenprof.tracing.operators import OperatorTracer
from greenprof.tracing.stacks.sampler import StackSampler
from greenprof.tracing.stacks.source import Source
from greenprof.tracing.steps.recorder import StepRecorder
from greenprof.tracing.steps.tokens import GenerationTracer
from greenprof.tracing.tracer import LayerTracer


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
