"""Turns raw timings into a benchmark's latency figures, token figures and warnings."""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from greenprof.analysis.statistics import median_interval, quantile
from greenprof.results.benchmark import Sample
from greenprof.results.records import record
from greenprof.results.records.notes import Note, warning
from greenprof.results.units import quantity

# Interleaving cancels both of these, so a comparison leaves their notes out.
NOISY, DRIFTING = "noisy_times", "drifting_times"


class Timing(NamedTuple):
    """Holds one timed sample of a benchmark."""

    began_at: float
    latency_s: float  # the mean over `calls` calls in a row
    calls: int


class Distribution(TypedDict):
    """Lists the fields of a `Benchmark` that describe the spread of its times."""

    median_s: float
    median_low_s: float | None
    median_high_s: float | None
    mean_s: float
    std_s: float | None
    min_s: float
    p90_s: float
    p95_s: float
    p99_s: float
    max_s: float


@record
class Latencies:
    """Holds all that follows from a benchmark's timings."""

    distribution: Distribution
    calls: int
    items_per_s: float
    samples: Sequence[Sample]


@record
class TokenRates:
    """Holds the times and rates of a benchmark that generates tokens."""

    first_token_s: float
    inter_token_s: float | None
    inter_token_p99_s: float | None
    tokens_per_s: float
    tokens_per_call: float
    prefill_per_call_s: float
    decode_per_call_s: float


def summarised(timings: Sequence[Timing], items: float) -> Latencies:
    """Gives the distribution and the throughput of timed calls, each of which handles this many `items`."""
    times = [timing.latency_s for timing in timings]
    low, high = median_interval(times) or (None, None)
    distribution = Distribution(
        median_s=quantile(times, 0.5),
        median_low_s=low,
        median_high_s=high,
        mean_s=statistics.fmean(times),
        std_s=statistics.stdev(times) if len(times) > 1 else None,
        min_s=min(times),
        p90_s=quantile(times, 0.9),
        p95_s=quantile(times, 0.95),
        p99_s=quantile(times, 0.99),
        max_s=max(times),
    )
    samples = [
        Sample(time_s=round(timing.began_at - timings[0].began_at, 6), latency_s=timing.latency_s, calls=timing.calls)
        for timing in timings
    ]
    return Latencies(
        distribution=distribution,
        calls=sum(timing.calls for timing in timings),
        items_per_s=float(items) / distribution["mean_s"],
        samples=samples,
    )


def one_after_another(times_s: Sequence[float]) -> list[Timing]:
    """Gives timings for calls that were timed elsewhere, as if each began when the one before ended."""
    return [Timing(at, time_s, 1) for at, time_s in zip(itertools.accumulate([0.0, *times_s]), times_s, strict=False)]


def token_rates(generations: Sequence[Sequence[float]], tokens: int, calls: int) -> TokenRates | None:
    """Sums up generations. Each is the time at which it began, and then those at which its tokens came."""
    generations = [times for times in generations if len(times) > 1]
    if not generations or not tokens or not calls:
        return None
    gaps = [later - earlier for times in generations for earlier, later in itertools.pairwise(times[1:])]
    return TokenRates(
        first_token_s=statistics.median(times[1] - times[0] for times in generations),
        inter_token_s=statistics.fmean(gaps) if gaps else None,
        inter_token_p99_s=quantile(gaps, 0.99) if gaps else None,
        tokens_per_s=tokens / max(1e-9, sum(times[-1] - times[0] for times in generations)),
        tokens_per_call=tokens / calls,
        prefill_per_call_s=sum(times[1] - times[0] for times in generations) / calls,
        decode_per_call_s=sum(gaps) / calls,
    )


def warnings(times: Sequence[float]) -> list[Note]:
    """Gives notes on times that are too few, noisy or drifting."""
    if len(times) < 6:
        text = f"Only {len(times)} samples were taken, which is too few for a confidence interval."
        return [warning("few_samples", text)]
    notes, third = [], len(times) // 3
    if (spread := (quantile(times, 0.75) - quantile(times, 0.25)) / quantile(times, 0.5)) > 0.15:
        text = (
            f"The times are noisy: their interquartile range is {spread:.0%} of the median. "
            "Check whether something else is running on this machine."
        )
        notes.append(warning(NOISY, text))
    early, late = median_interval(times[:third]), median_interval(times[-third:])
    if early and late and (late[0] > 1.05 * early[1] or early[0] > 1.05 * late[1]):
        first, last = (quantity(statistics.median(part), "s") for part in (times[:third], times[-third:]))
        notes.append(warning(DRIFTING, f"The times drift, from {first} at the start to {last} at the end."))
    return notes
