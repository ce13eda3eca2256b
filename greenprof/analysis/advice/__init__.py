"""Applies every advice rule to a result."""

# Importing a file of rules registers them.
from greenprof.analysis.advice import compilers, hardware, loops, memory, models  # noqa: F401
from greenprof.analysis.advice.registry import GRAPH_RULES, RULES, ProfiledWork
from greenprof.results.benchmark import Benchmark
from greenprof.results.graph_analysis import Analysis
from greenprof.results.records.notes import Finding
from greenprof.results.result import Result
from greenprof.results.run import Run


def findings_of(result: Result) -> list[Finding]:
    """Gives the advice on a result. The largest saving comes first."""
    found: list[Finding | None] = []
    if isinstance(result, Analysis):
        found = [rule(result) for rule in GRAPH_RULES]
    elif isinstance(result, Run) and result.records.out_of_memory:  # its speed is beside the point
        return memory.remedies(result.records.out_of_memory)
    elif isinstance(result, Run | Benchmark):
        work = ProfiledWork(result)
        found = [rule(work) for rule in RULES]
    return sorted(filter(None, found), key=largest_saving_first)


def largest_saving_first(finding: Finding) -> tuple[float, int]:
    """Gives the key that sorts findings by the time that they would save or else are about, and then by memory."""
    return -(finding.saving_s or finding.cost_s or 0), -(finding.saving_bytes or 0)
