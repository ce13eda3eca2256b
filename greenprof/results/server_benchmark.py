"""Defines `ServerBenchmark`, the result of putting a served model under load."""

from collections.abc import Sequence

from greenprof.results.metrics import under_names
from greenprof.results.records import Facts, record
from greenprof.results.records.energy import EnergyStatus
from greenprof.results.result import Frame, Records, SummaryRow, Tabular, result_class, with_sources

LEAST_GAIN = 1.1  # in throughput, for a larger load to count as giving more


@record
class RequestRow:
    """Holds one request. Its times count from when it was due, and `lag_s` is how late the client sent it."""

    concurrency: int | None = None
    rate: float | None = None
    request: int  # its position among the given ones
    start_s: float  # since its load began
    lag_s: float
    latency_s: float
    first_token_s: float | None = None
    inter_token_s: float | None = None
    tokens: int | None = None
    error: str | None = None  # the exception's type, "timeout", or a status such as "HTTP 429"


@record
class LoadRow:
    """Holds one load: a number of users, or a rate. Its rates and latencies are of the requests that succeeded."""

    concurrency: int | None = None
    rate: float | None = None
    requests_per_s: float | None = None
    tokens_per_s: float | None = None
    goodput_per_s: float | None = None
    errors: int
    median_s: float | None = None
    p95_s: float | None = None
    p99_s: float | None = None
    first_token_s: float | None = None
    first_token_p99_s: float | None = None
    inter_token_s: float | None = None
    inter_token_p99_s: float | None = None
    energy_per_token_j: float | None = None
    energy_per_call_j: float | None = None
    energy_estimate_per_token_j: float | None = None
    calls: int  # measured requests, failed ones too
    server_cpu_s: float | None = None
    is_client_limited: bool = False
    feasible: bool = False
    reason: str | None = None  # why it is not feasible

    @property
    def load(self) -> float:
        return self.concurrency or self.rate or 0

    @property
    def label(self) -> str:
        if self.concurrency:
            return f"{self.concurrency:,} user{'s' * (self.concurrency != 1)}"
        return f"{self.load:g} requests a second"

    @property
    def throughput(self) -> float:
        return self.tokens_per_s or self.requests_per_s or 0.0


@record
class ServerRecords(Records):
    """Holds a server benchmark's tables."""

    table: Sequence[LoadRow]
    requests: Sequence[RequestRow]


@result_class
class ServerBenchmark(Tabular):
    """Holds a server's latency, throughput and energy at several loads. `benchmark_server()` makes it.

    best: the largest load that keeps the constraints, such as `{"concurrency": 8}`, or None. Without constraints, it is
        the smallest load whose throughput is within 10% of the highest.
    constraints, complete, counts_chunks, energy_status, system: what was asked; False if it was stopped; whether its
        tokens are really chunks; and how and where it was measured.
    requests: a row per request, with its load, its position `request`, `start_s`, the client's `lag_s`, `latency_s`,
        `first_token_s`, `inter_token_s`, `tokens`, and the kind of `error`.
    table: a row per load, with the columns below. Rates and latencies are those of the requests that succeeded.

    The table's columns:

    concurrency, rate, calls, errors: the load, its measured requests, and how many of those failed.
    requests_per_s, tokens_per_s, goodput_per_s: the throughput. Goodput counts the requests that kept every limit on
        time.
    median_s, p95_s, p99_s: the time of a whole answer.
    first_token_s, first_token_p99_s, inter_token_s, inter_token_p99_s: the median and the p99 over requests.
    energy_per_token_j, energy_per_call_j, energy_estimate_per_token_j, server_cpu_s: this machine's energy, measured or
        else estimated, and the server's CPU time. They are unknown for a remote server.
    is_client_limited: whether the client sent late, or kept a core busy.
    feasible, reason: whether it keeps the constraints, and unless one is on `errors`, fails at most 1% of the time.
    """

    kind = "server_benchmark"

    constraints: list[str]
    complete: bool
    counts_chunks: bool  # in place of tokens, since the server gave no count
    energy_status: EnergyStatus
    system: Facts
    records: ServerRecords

    table = Frame(LoadRow)
    requests = Frame(RequestRow)

    @property
    def best(self) -> dict[str, float] | None:
        """Gives the largest load that keeps the constraints. Without any, it is where throughput stops growing."""
        row = best_load(self)
        return {"concurrency" if row.concurrency else "rate": row.load} if row else None

    def metrics(self) -> dict[str, int | float]:
        """Gives the best load's figures, and every load's as `8_users/metric`, for any tracker."""
        return super().metrics() | under_names(([row.label], vars(row)) for row in self.records.table)

    def _caveat(self, tag: str) -> str | None:
        if tag == "energy_per_token_j":
            return self._note_text("server_energy_unknown", "remote_server", "server_not_seen")
        return self._note_text("chunks_not_tokens") if tag == "tokens_per_s" else None

    def _summary_rows(self) -> list[SummaryRow]:
        """Gives the best load's figures."""
        rows = self._metric_rows(vars(row) if (row := best_load(self)) else {})
        return with_sources(rows, dict.fromkeys(("energy_per_token_j", "energy_per_call_j"), self.energy_status))


def best_load(result: ServerBenchmark) -> LoadRow | None:
    feasible = [row for row in result.records.table if row.feasible]
    return max(feasible, key=lambda row: row.load, default=None) if result.constraints else knee_of(feasible)


def knee_of(rows: Sequence[LoadRow]) -> LoadRow | None:
    """Gives the smallest load whose throughput is nearly the highest. More load than that only adds waiting."""
    most = max((row.throughput for row in rows), default=0.0)
    return min((row for row in rows if most and row.throughput * LEAST_GAIN >= most), key=_load_of, default=None)


def _load_of(row: LoadRow) -> float:
    return row.load
