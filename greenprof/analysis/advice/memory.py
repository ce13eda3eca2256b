"""Rules about memory."""

import itertools

from greenprof.analysis.advice.registry import WORTH_BYTES, ProfiledWork, graph_rule, rule
from greenprof.results.benchmark import Benchmark
from greenprof.results.graph_analysis import Analysis
from greenprof.results.records.advice import Finding
from greenprof.results.run import Run
from greenprof.results.units import quantity


@rule
def growing_memory(work: ProfiledWork) -> Finding | None:
    """Loading a model grows memory too, so the work must have been repeated."""
    if isinstance(work.result, Run) and work.result.records.ops:  # torch.profiler's own records grow
        return None
    levels = [(point.time_s, point.rss_bytes) for point in work.result.records.timeline if point.rss_bytes]
    kept = work.result.rss_growth_bytes or 0
    is_repeated = work.is_repeated or not work.layers or max(row.calls for row in work.layers) >= 8
    if kept < 2 * WORTH_BYTES or len(levels) < 6 or not is_repeated:
        return None
    end_s = levels[-1][0]
    peaks = [max((size for time_s, size in levels if time_s <= end_s * n / 4), default=0) for n in range(5)]
    if not all(later - earlier > kept / 10 for earlier, later in itertools.pairwise(peaks)):
        return None
    return Finding(
        finding="Memory keeps growing",
        evidence=f"It rose in every quarter of the run, and {quantity(kept, 'B')} were still held at the end.",
        saving_bytes=kept,
        action="Look for a list or a running sum that holds tensors, and store their `.item()` or `.detach()` instead.",
    )


@rule
def wide_weights(work: ProfiledWork) -> Finding | None:
    return _if_fp32(work.result.params, work.result.model_bytes) if isinstance(work.result, Benchmark) else None


@graph_rule
def wide_weights_in_a_graph(analysis: Analysis) -> Finding | None:
    return _if_fp32(analysis.params, analysis.param_bytes)


def _if_fp32(params: int | None, size: int | None) -> Finding | None:
    if not params or not size or size < WORTH_BYTES or size / params <= 3.5:
        return None
    return Finding(
        finding="The weights are fp32",
        evidence=f"{quantity(params, 'count')} parameters take {quantity(size, 'B')}.",
        saving_bytes=size - params,
        action="16-bit weights take half of that, and INT8 a quarter. gp.optimize measures their speed and error.",
    )
