"""The Green Score: a heuristic that places a benchmark on log scales of time, energy, memory and size."""

import math

from greenprof.results.benchmark import Benchmark
from greenprof.results.schema import Row

COLUMNS = {
    "part": str,
    "value": float | None,
    "unit": str,
    "best": float,
    "worst": float,
    "points": float,
    "most": float,
}


def parts(benchmark: Benchmark) -> list[Row]:
    """What is unknown, or known only in part, earns nothing: so not measuring never raises the score."""
    energy_j = benchmark.energy_per_item_j if benchmark.energy_status == "measured" else None
    memory = benchmark.peak_rss_delta_bytes
    if memory is not None:
        memory += sum(gpu["peak_allocated_bytes"] or 0 for gpu in benchmark._rows("gpus"))
    rows = []
    for part, value, unit, best, worst, most in [
        ("Time per item", benchmark.median_s / benchmark.items, "s", 1e-4, 10, 30),
        ("Energy per item", energy_j, "J", 1e-3, 1e3, 30),
        ("Working memory", memory, "B", 2**20, 2**34, 20),
        ("Model size", benchmark.model_bytes, "B", 2**20, 2**34, 20),
    ]:
        share = 0.0 if value is None else math.log(worst / min(max(value, best), worst)) / math.log(worst / best)
        rows.append(dict(zip(COLUMNS, (part, value, unit, best, worst, round(most * share, 1), most), strict=True)))
    return rows


def total(benchmark: Benchmark) -> float:
    return round(sum(row["points"] for row in parts(benchmark)), 1)
