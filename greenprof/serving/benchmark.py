"""Defines `benchmark_server()`, which raises the load on a server and measures it at each step."""

import contextlib
import dataclasses
import itertools
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import psutil

from greenprof._util import clocks, event_loop
from greenprof._util.arguments import check_count, check_name, check_positive
from greenprof._util.interrupts import explain_interrupt
from greenprof._util.names import default_name
from greenprof._util.progress_bar import Report, progress
from greenprof.analysis.limits import Limit, parse_constraints
from greenprof.errors import ArgumentError, suggestion
from greenprof.profiling.window import EnergyOptions, open_window
from greenprof.results.history import remember
from greenprof.results.metrics import METRICS
from greenprof.results.records.notes import Note, info, warning
from greenprof.results.records.usage import Usage
from greenprof.results.server_benchmark import LEAST_GAIN, LoadRow, RequestRow, ServerBenchmark, ServerRecords
from greenprof.serving import figures
from greenprof.serving.loads import Arrivals, Load, Users
from greenprof.serving.sender import Sender, now
from greenprof.totals.job_meter import JobMeter
from greenprof.tracing.streams import CHUNKS_NOT_TOKENS
from greenprof.views.display import Live

_SECONDS = 10.0
_DOUBLING = (1, 2, 4, 8, 16, 32, 64, 128)
_MOST_REQUESTS = 400  # at each load of the doubling
_MOST_USERS, _MOST_ARRIVALS, _MOST_GIVEN = 4096, 1_000_000, 100_000
_FEW_REQUESTS = 20
_FIGURES = [field.name for field in dataclasses.fields(LoadRow) if field.name in METRICS]


def benchmark_server(
    send: Callable[[Any], object],
    requests: Iterable[object],
    *,
    concurrency: Sequence[int] | int | None = None,
    rate: Sequence[float] | float | None = None,
    seconds: float | None = None,
    timeout_s: float = 120,
    constraints: Sequence[str] = (),
    server: int | None = None,
    name: str | None = None,
) -> ServerBenchmark:
    """Measures a served model's latency, throughput and energy under load, as a `ServerBenchmark`.

    With neither `concurrency` nor `rate`, it doubles the users until throughput stops growing. Since an endpoint may
    charge, that search stops at 128 users, and sends at most 400 requests at each of its 8 loads.

    send: your function or coroutine. It takes one of `requests`, and gives an answer or a stream of chunks.
    requests: what to send, in turn. Give many, or a server may answer from its prefix cache.
    concurrency: the numbers of users to try. Each user waits for an answer before sending again.
    rate: the requests per second to try. They arrive at random, and each is timed from when it was due.
    seconds: the time at each load, by default 10. Requests that are under way are then waited for.
    timeout_s: how long to wait for one whole answer before counting it as an error.
    constraints: limits on the columns of `table`, such as "first_token_p99_s < 500 ms".
    server: the id of the server's process, where it cannot be found, as with a gRPC client.
    name: the result's name.

    >>> gp.benchmark_server(time.sleep, [0.01], concurrency=[1, 4], seconds=0.2, constraints=["p99_s < 10 s"]).best
    {'concurrency': 4}
    """
    check_name(name)
    if not callable(send):
        raise ArgumentError(f"send must be a function that takes one request, not {send!r:.60}.")
    check_positive("timeout_s", timeout_s)
    check_positive("seconds", _SECONDS if seconds is None else seconds)
    _check_server(server)
    given, limits = _listed(requests), _limits(constraints)
    sender = Sender(send, given, float(timeout_s))
    loads = _loads(sender, concurrency, rate, float(seconds or _SECONDS))
    job = _Job(name or default_name(send), sender, len(given), limits, server, concurrency is None and rate is None)
    with JobMeter(job.name, ServerBenchmark.kind, energy=True, server=server) as meter, Live() as live:
        try:
            with contextlib.closing(sender), progress(job.name) as report:
                job.run(loads, report)
        except KeyboardInterrupt as interrupt:
            explain_interrupt(interrupt, "It was stopped. What it had measured is the last of greenprof's runs().")
            raise
        finally:
            meter.stop_for(result := job.result())
            remember(result)
            live.result = result
    return result


class _Job:
    """One call of `benchmark_server`, which can give its result at any time."""

    def __init__(
        self, name: str, sender: Sender, given: int, limits: list[Limit], server: int | None, is_a_search: bool
    ) -> None:
        self.name = name
        self._sender, self._given, self._limits, self._server = sender, given, limits, server
        self._is_a_search, self._is_complete = is_a_search, False
        self._rows: list[LoadRow] = []
        self._requests: list[RequestRow] = []
        self._usages: list[Usage] = []

    def run(self, loads: Sequence[Load], report: Report) -> None:
        if not self._is_a_search:  # its first user's warm-up does the same
            self._wait_for(self._sender.send(now()))  # a server may load its model only now
        for number, load in enumerate(loads):
            label = LoadRow(concurrency=load.concurrency, rate=load.rate, errors=0, calls=0).label

            def show(share: float, number: int = number, label: str = label) -> None:
                report((number + share) / len(loads), label)

            self._measure(load, show)
            if self._is_a_search and not self._is_growing():
                break
        self._is_complete = True

    def result(self) -> ServerBenchmark:
        last = self._usages[-1] if self._usages else None
        notes = {note.code: note for usage in self._usages for note in usage.notes}
        return ServerBenchmark(
            name=self.name,
            constraints=[limit.text for limit in self._limits],
            complete=self._is_complete,
            counts_chunks=self._sender.counts_chunks,
            energy_status=last.energy.status if last and figures.is_counted(last) else "unavailable",
            system=last.system if last else {},
            records=ServerRecords(
                table=self._rows, requests=self._requests, note_details=[*self._notes(), *notes.values()]
            ),
        )

    def _wait_for(self, work: Any) -> None:
        event_loop.run(work, keeps_loop=lambda: self._sender.is_async)

    def _measure(self, load: Load, show: Callable[[float], None]) -> None:
        window = None
        try:
            with open_window(clocks.current, EnergyOptions(estimate=True), server=self._server) as window:
                self._wait_for(load.run_showing(show))
        finally:
            if window and load.measured:
                self._usages.append(usage := window.usage())
                self._rows.append(figures.load_row(load, usage, self._limits))
                self._requests += sorted((figures.request_row(one, load) for one in load.measured), key=_start_of)

    def _is_growing(self) -> bool:
        return self._rows[-1].throughput > LEAST_GAIN * max((row.throughput for row in self._rows[:-1]), default=0.0)

    def _notes(self) -> Iterator[Note]:
        if not self._is_complete:
            yield warning("unfinished", "It was stopped. These figures cover the requests that had been answered.")
        elif self._is_a_search and self._is_growing():
            text = f"Throughput was still growing at the search's cap of {_DOUBLING[-1]} users."
            yield warning("load_capped", f"{text} To go further, give concurrency=.")
        for kind, count in Counter(row.error for row in self._requests if row.error).most_common(5):
            text = f"{count:,} of the {len(self._requests):,} requests failed like this one"
            yield warning("requests_failed", f"{text}: {self._sender.first_errors[kind].rstrip('.')}.")
        if limited := [row.label for row in self._rows if row.is_client_limited]:
            text = (
                f"The client could not keep up at {', '.join(limited)}: it sent late, or kept a core busy. Those "
                "figures may be the client's limit, and not the server's. Use a lighter client, or an async one."
            )
            yield warning("client_limited", text)
        if self._sender.counts_chunks:
            yield CHUNKS_NOT_TOKENS
        if few := [row.label for row in self._rows if row.calls < _FEW_REQUESTS]:
            text = f"Fewer than {_FEW_REQUESTS} requests were measured at {', '.join(few)}, so a p99 there is about"
            yield info("few_requests", f"{text} the slowest one. Raise seconds= for more.")
        if self._sender.count > self._given and any(row.tokens_per_s for row in self._rows):
            text = f"The {self._given:,} given requests were sent {self._sender.count:,} times in all."
            yield info("requests_repeated", f"{text} A server with a prefix cache answers a repeated prompt sooner.")
        if self._usages and all(not _has_seen_a_server(usage) for usage in self._usages):
            text = "No server's process was seen, so any energy is that of this machine, wherever the server runs."
            yield info("server_not_seen", f"{text} If it is on this one, give its process id as server=.")
        if any(figures.is_counted(usage) and usage.energy.energy_j is None for usage in self._usages):
            text = "No energy sensor could be read, so energy is not measured. `greenprof system-info` says why."
            yield info("server_energy_unknown", text)


def _has_seen_a_server(usage: Usage) -> bool:
    return bool(usage.servers) or any(note.code in ("remote_server", "server_hidden") for note in usage.notes)


def _start_of(row: RequestRow) -> float:
    return row.start_s


def _listed(requests: object) -> list[object]:
    if not isinstance(requests, Iterable) or isinstance(requests, str | bytes | Mapping):
        raise ArgumentError(f"requests must be a list of what `send` takes, even for one, not {requests!r:.60}.")
    if not (given := list(itertools.islice(requests, _MOST_GIVEN))):  # it may be endless
        raise ArgumentError("requests is empty, so there is nothing to send.")
    return given


def _limits(constraints: object) -> list[Limit]:
    limits = parse_constraints(constraints)
    if other := next((limit.tag for limit in limits if limit.tag not in _FIGURES), None):
        raise ArgumentError(f"A server benchmark has no figure {other!r}. {suggestion(other, _FIGURES)}")
    return limits


def _check_server(server: int | None) -> None:
    if server is not None:
        check_count("server", server)
        if not psutil.pid_exists(int(server)):
            raise ArgumentError(f"server must be the id of a process on this machine, and there is no {server}.")


def _loads(sender: Sender, concurrency: object, rate: object, seconds: float) -> list[Load]:
    if concurrency is not None and rate is not None:
        raise ArgumentError("Give either concurrency or rate, not both.")
    if rate is not None:
        rates = _values("rate", rate, check_positive)
        if max(rates) * seconds > _MOST_ARRIVALS:
            raise ArgumentError(f"rate × seconds may be at most {_MOST_ARRIVALS:,} requests.")
        return [Arrivals(sender, seconds, float(one)) for one in rates]
    if concurrency is None:
        return [Users(sender, seconds, users, _MOST_REQUESTS) for users in _DOUBLING]
    if max(counts := _values("concurrency", concurrency, check_count)) > _MOST_USERS:
        raise ArgumentError(f"concurrency may be at most {_MOST_USERS:,} users.")
    return [Users(sender, seconds, int(users)) for users in counts]


def _values(name: str, given: Any, check: Callable[[str, object], None]) -> list[float]:
    """Gives the loads from the smallest up, so that one's queue does not spill into a smaller one's time."""
    is_one = isinstance(given, numbers.Number | str) or not isinstance(given, Iterable)
    if not (values := [given] if is_one else list(itertools.islice(given, _MOST_GIVEN))):
        raise ArgumentError(f"{name} is empty. Give at least one load.")
    for value in values:
        check(name, value)
    return sorted(set(values))
