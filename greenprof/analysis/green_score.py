"""Computes the Green Score, a heuristic that places a benchmark on log scales of time, energy, memory and size."""

import math

from greenprof.results.benchmark import Benchmark, ScorePart


def score_parts(benchmark: Benchmark) -> list[ScorePart]:
    """Gives the points of each part. What is not fully known earns none, so not measuring never raises the score."""
    energy_j = benchmark.energy_per_item_j if benchmark.energy_status == "measured" else None
    memory = benchmark.peak_rss_delta_bytes
    if memory is not None:
        memory += sum(gpu.peak_allocated_bytes or 0 for gpu in benchmark.records.gpus)
    return [
        _part("Time per item", benchmark.median_s / benchmark.items, "s", best=1e-4, worst=10, most=30),
        _part("Energy per item", energy_j, "J", best=1e-3, worst=1e3, most=30),
        _part("Working memory", memory, "B", best=2**20, worst=2**34, most=20),
        _part("Model size", benchmark.model_bytes, "B", best=2**20, worst=2**34, most=20),
    ]


def _part(name: str, value: float | None, unit: str, *, best: float, worst: float, most: float) -> ScorePart:
    share = 0.0 if value is None else math.log(worst / min(max(value, best), worst)) / math.log(worst / best)
    return ScorePart(
        part=name, value=value, unit=unit, best=best, worst=worst, points=round(most * share, 1), most=most
    )
