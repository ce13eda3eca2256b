"""A sampler's raw times as a benchmark's figures and warnings."""

import itertools
import statistics
from typing import Any

from greenprof.benchmarking.statistics import median_interval, quantile
from greenprof.results.units import quantity


def latency_figures(samples: list[tuple[float, float, int]], items: float) -> dict[str, Any]:
    times = sorted(time_s for _, time_s, _ in samples)
    low, high = median_interval(times) or (None, None)
    return {
        "median_s": quantile(times, 0.5),
        "median_low_s": low,
        "median_high_s": high,
        "mean_s": statistics.fmean(times),
        "std_s": statistics.stdev(times) if len(times) > 1 else None,
        "min_s": times[0],
        "max_s": times[-1],
        **{f"p{percent}_s": quantile(times, percent / 100) for percent in (90, 95, 99)},
        "calls": sum(calls for _, _, calls in samples),
        "items": float(items),
        "items_per_s": items / statistics.fmean(times),
        "samples": [{"time_s": round(at - samples[0][0], 6), "latency_s": s, "calls": n} for at, s, n in samples],
    }


def token_figures(calls: list[list[tuple[float, int]]]) -> dict[str, Any]:
    calls = [times for times in calls if len(times) > 1]
    if not calls:
        return {}
    gaps = sorted(later - earlier for times in calls for (earlier, _), (later, _) in itertools.pairwise(times[1:]))
    tokens = sum(count for times in calls for _, count in times)
    return {
        "first_token_s": statistics.median(times[1][0] - times[0][0] for times in calls),
        "inter_token_s": statistics.fmean(gaps) if gaps else None,
        "inter_token_p99_s": quantile(gaps, 0.99) if gaps else None,
        "tokens_per_s": tokens / sum(times[-1][0] - times[0][0] for times in calls),
        "tokens_per_call": tokens / len(calls),
    }


def warnings(times: list[float]) -> list[str]:
    if len(times) < 6:
        return [f"Only {len(times)} samples were taken, too few for an interval."]
    notes, ordered, third = [], sorted(times), len(times) // 3
    if (spread := (quantile(ordered, 0.75) - quantile(ordered, 0.25)) / quantile(ordered, 0.5)) > 0.15:
        notes.append(f"The times are noisy: their middle half spans {spread:.0%} of the median. Is the machine busy?")
    early, late = median_interval(times[:third]), median_interval(times[-third:])
    if early and late and (late[0] > 1.05 * early[1] or early[0] > 1.05 * late[1]):
        first, last = (quantity(statistics.median(part), "s") for part in (times[:third], times[-third:]))
        notes.append(f"The times drift, from {first} at the start to {last} at the end.")
    return notes
