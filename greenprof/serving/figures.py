"""Turns the requests of one load into its row of figures, and judges that by the constraints."""

import dataclasses
import statistics
from collections.abc import Sequence

from greenprof.analysis.limits import Limit
from greenprof.analysis.statistics import quantile
from greenprof.results.records.usage import Usage
from greenprof.results.server_benchmark import LoadRow, RequestRow
from greenprof.results.units import shown
from greenprof.serving.loads import Load
from greenprof.serving.sender import Sent

# Each figure of latency: the column of the requests that it is a quantile of, and which quantile.
_QUANTILES = {
    "median_s": ("latency_s", 0.5),
    "p95_s": ("latency_s", 0.95),
    "p99_s": ("latency_s", 0.99),
    "first_token_s": ("first_token_s", 0.5),
    "first_token_p99_s": ("first_token_s", 0.99),
    "inter_token_s": ("inter_token_s", 0.5),
    "inter_token_p99_s": ("inter_token_s", 0.99),
}
_MOST_ERRORS = 0.01  # of the requests, unless a constraint on `errors` says otherwise
_NOTABLE_LAG, _NOTABLE_LAG_S = 0.1, 0.005  # the first is a share of the latency
_BUSY_CLIENT = 0.8  # of a core, which is all that Python's threads can use


def request_row(one: Sent, load: Load) -> RequestRow:
    due_at = one.due_at if load.rate else one.sent_at
    has_gaps = len(one.times) == 2 and (one.tokens or 0) > 1
    return RequestRow(
        concurrency=load.concurrency,
        rate=load.rate,
        request=one.request,
        start_s=due_at - load.began_at,
        lag_s=max(0.0, one.sent_at - one.due_at),
        latency_s=one.ended_at - due_at,
        first_token_s=one.times[0] - due_at if one.times else None,
        inter_token_s=(one.times[1] - one.times[0]) / ((one.tokens or 0) - 1) if has_gaps else None,
        tokens=one.tokens,
        error=one.error,
    )


def load_row(load: Load, usage: Usage, limits: Sequence[Limit]) -> LoadRow:
    good = [request_row(one, load) for one in load.measured if not one.error]
    row = LoadRow(
        concurrency=load.concurrency,
        rate=load.rate,
        calls=len(load.measured),
        errors=len(load.measured) - len(good),
        server_cpu_s=usage.server_cpu_s,
    )
    if not good:
        return dataclasses.replace(row, reason="every request failed")
    figures: dict[str, float | None] = {
        "requests_per_s": load.per_s(len(good)),
        "tokens_per_s": load.per_s(sum(request.tokens or 0 for request in good)) or None,
        "goodput_per_s": load.per_s(sum(_keeps(request, limits) for request in good)),
    }
    for tag, (column, share) in _QUANTILES.items():
        values = [value for request in good if (value := getattr(request, column)) is not None]
        figures[tag] = quantile(values, share) if values else None
    figures |= _energy(load, usage)
    is_limited = _is_client_limited(good, usage)
    row = dataclasses.replace(row, is_client_limited=is_limited, **figures)  # type: ignore[arg-type]
    broken = _broken(row, limits)
    return dataclasses.replace(row, feasible=not broken, reason="; ".join(broken) or None)


def is_counted(usage: Usage) -> bool:
    """Says whether the server's work is on this machine, as far as can be seen."""
    return usage.server_cpu_s is not None or all(note.code != "remote_server" for note in usage.notes)


def _energy(load: Load, usage: Usage) -> dict[str, float | None]:
    """Shares the energy of the whole load, warm-up and all, among all that was answered in that time."""
    answered = [one for one in load.warm_up + load.measured if not one.error]
    tokens, energy_j, estimate = sum(one.tokens or 0 for one in answered), usage.energy.energy_j, usage.energy.estimate
    if not is_counted(usage):
        return {}
    is_estimated = estimate and tokens and all(note.code != "server_hidden" for note in usage.notes)
    return {
        "energy_per_call_j": energy_j and energy_j / len(answered),
        "energy_per_token_j": energy_j / tokens if energy_j and tokens else None,
        "energy_estimate_per_token_j": estimate.energy_j.value / tokens if estimate and is_estimated else None,
    }


def _keeps(request: RequestRow, limits: Sequence[Limit]) -> bool:
    """Says whether one request keeps every limit on time. A time that it lacks, as in one token, breaks none."""
    on_time = [(limit, getattr(request, _QUANTILES[limit.tag][0])) for limit in limits if limit.tag in _QUANTILES]
    return all(value is None or limit.holds(value) for limit, value in on_time)


def _is_client_limited(requests: Sequence[RequestRow], usage: Usage) -> bool:
    lag_s = statistics.fmean(request.lag_s for request in requests)
    is_late = lag_s > max(_NOTABLE_LAG_S, _NOTABLE_LAG * min(request.latency_s for request in requests))
    return is_late or usage.cpu_s - (usage.children_cpu_s or 0.0) > _BUSY_CLIENT * usage.wall_s


def _broken(row: LoadRow, limits: Sequence[Limit]) -> list[str]:
    broken = [limit.breach(figure) for limit in limits if not limit.holds(figure := getattr(row, limit.tag))]
    if row.errors > _MOST_ERRORS * row.calls and all(limit.tag != "errors" for limit in limits):
        broken.append(f"{shown('share', row.errors / row.calls)} of the requests failed")
    return broken
