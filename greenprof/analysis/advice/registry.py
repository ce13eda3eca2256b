"""Defines what a rule is given, and how it is registered. A rule gives a `Finding`, or None if all is well."""

from collections.abc import Callable

from greenprof.analysis import steps
from greenprof.analysis.breakdown import seconds_by_part
from greenprof.analysis.time_split import has_busy_neighbours, has_queue_times, slowest_rank_layers
from greenprof.results.benchmark import Benchmark
from greenprof.results.graph_analysis import Analysis
from greenprof.results.records.notes import Finding
from greenprof.results.records.steps import Symptoms
from greenprof.results.run import Run
from greenprof.results.units import quantity

WORTH_TIME_S = 0.02
WORTH_BYTES = 20 << 20


class ProfiledWork:
    """Gives the rules one view of a run, or of one call of a benchmark."""

    def __init__(self, result: Run | Benchmark) -> None:
        self.result = result
        self.layers = result.records.layers
        self.is_repeated = isinstance(result, Benchmark)
        if isinstance(result, Benchmark):
            self.time_s = result.traced_call_s or result.median_s
        else:
            self.time_s, self.layers = result.wall_s, slowest_rank_layers(result)
        self.steps = result.records.steps if isinstance(result, Run) else ()
        self.steady_steps = steps.steady_steps(self.steps)
        self.parts_s = seconds_by_part(result) if isinstance(result, Run) else {}
        self.has_busy_neighbours = has_busy_neighbours(result)  # so a slow step may not be the code's fault
        self.symptoms = result.records.symptoms or Symptoms()
        self.model_s = sum(row.time_s for row in self.layers)
        # Advice on a model is given only where one ran, and took long enough to care about.
        self.has_model = bool(self.layers) and (self.is_repeated or self.time_s >= WORTH_TIME_S)
        self.has_layer_times = not has_queue_times(result)
        self.has_model &= self.has_layer_times or getattr(result, "forward_s", None) is not None

    def share(self, time_s: float) -> str:
        """Words a time as a share of the whole."""
        return quantity(min(1.0, time_s / self.time_s), "share")


Rule = Callable[[ProfiledWork], Finding | None]
GraphRule = Callable[[Analysis], Finding | None]

RULES: list[Rule] = []
GRAPH_RULES: list[GraphRule] = []


def rule(function: Rule) -> Rule:
    """Registers a rule about runs and benchmarks."""
    RULES.append(function)
    return function


def graph_rule(function: GraphRule) -> GraphRule:
    """Registers a rule about analyses."""
    GRAPH_RULES.append(function)
    return function
