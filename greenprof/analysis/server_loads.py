"""Sets server benchmarks side by side, as benchmarks of the largest load that they share."""

from collections.abc import Mapping

from greenprof.analysis import latency, verdicts
from greenprof.errors import ArgumentError
from greenprof.results.benchmark import Benchmark, BenchmarkRecords
from greenprof.results.comparison import Comparison
from greenprof.results.records.notes import info, warning
from greenprof.results.result import add_notes
from greenprof.results.server_benchmark import LoadRow, ServerBenchmark


def compare_servers(results: Mapping[str, ServerBenchmark], name: str | None) -> Comparison:
    """Compares the latency of requests. With equal numbers of users, that is also the ratio of throughputs."""
    loads = {label: {row.label: row for row in one.records.table if row.median_s} for label, one in results.items()}
    first = next(iter(loads.values()))
    shared = [row for row in first.values() if all(row.label in rows for rows in loads.values())]
    if not shared:
        raise ArgumentError("These were not measured at any one load. Give each the same concurrency= or rate=.")
    load = max(shared, key=lambda row: row.load).label
    members = {label: _as_benchmark(one, loads[label][load]) for label, one in results.items()}
    comparison = verdicts.compare_results(members, name)
    add_notes(comparison, [info("at_one_load", f"These are their requests at {load}, the largest load they share.")])
    return comparison


def _as_benchmark(result: ServerBenchmark, row: LoadRow) -> Benchmark:
    at_load = (one for one in result.records.requests if (one.concurrency, one.rate) == (row.concurrency, row.rate))
    latencies = latency.summarised(
        [latency.Timing(one.start_s, one.latency_s, 1) for one in at_load if not one.error], 1
    )
    rejection = (
        [] if row.feasible else [warning(verdicts.REJECTED, f"At {row.label}, it is not feasible: {row.reason}.")]
    )
    return Benchmark(
        name=result.name,
        created=result.created,
        calls=latencies.calls,
        items=1.0,
        items_per_s=row.requests_per_s or latencies.items_per_s,
        first_token_s=row.first_token_s,
        inter_token_s=row.inter_token_s,
        tokens_per_s=row.tokens_per_s,
        energy_per_call_j=row.energy_per_call_j,
        energy_per_token_j=row.energy_per_token_j,
        energy_status=result.energy_status,
        system=result.system,
        records=BenchmarkRecords(samples=latencies.samples, spent=result.records.spent, note_details=rejection),
        **latencies.distribution,
    )
