"""Lays out the page of a `ServerBenchmark`."""

import dataclasses
from functools import partial

from greenprof.analysis.limits import readable
from greenprof.results.metrics import METRICS, label_of
from greenprof.results.result import PlainRow as Row
from greenprof.results.result import notes_of
from greenprof.results.server_benchmark import LoadRow, ServerBenchmark, best_load, knee_of
from greenprof.results.units import quantity, shown
from greenprof.views.charts import scatter
from greenprof.views.page import (
    BLUE,
    GREEN,
    GREY,
    MOST_BARS,
    Block,
    Chart,
    Figure,
    Page,
    Rank,
    Ranking,
    Tab,
    Table,
    known_columns,
    metric_figure,
    paragraphs_of,
)
from greenprof.views.sections import machine

_SUBJECTS = {
    "median_s": "the median answer",
    "p95_s": "95% of answers",
    "p99_s": "99% of answers",
    "first_token_s": "the first token",
    "first_token_p99_s": "99% of first tokens",
    "inter_token_s": "the time between tokens",
    "inter_token_p99_s": "the time between tokens, in 99% of answers,",
}
_CHECK_A_RATE = "Real requests also arrive in bursts, so try the traffic that you expect, as in `rate=[5, 10]`."
_ENERGIES = ("energy_per_token_j", "energy_per_call_j", "energy_estimate_per_token_j")
_COLUMNS = ["load", "requests_per_s", "tokens_per_s", "first_token_s", "inter_token_s", "median_s", "p99_s"]


def server_page(result: ServerBenchmark) -> Page:
    loads, best = result.records.table, best_load(result)
    shown_load = best or next((row for row in loads if row.median_s), None)
    sentences, charts, tables = _sentences(result, best), _charts(result, best), [_table(result)] * bool(loads)
    if result.counts_chunks:
        sentences = [one.replace("tokens/s", "chunks/s").replace("per token", "per chunk") for one in sentences]
    return Page(
        title=result.name,
        subtitle=machine.subtitle(result.system, result.created),
        answer=sentences[0],
        reasons=sentences[1:],
        figures=_figures(result, shown_load) if shown_load else [],
        picture=_ranking(result, best),
        next_step=_CHECK_A_RATE if best and best.concurrency else "",
        notes=paragraphs_of(notes_of(result)),
        tabs=[Tab("Loads", lambda: [*charts, *tables])] * bool(loads),
        tables=tables,
    )


def _ranking(result: ServerBenchmark, best: LoadRow | None) -> Ranking:
    """Gives a bar for each of the largest loads."""
    unit = "chunks/s" if result.counts_chunks else METRICS[_throughput(result)].unit
    bars = [
        Rank(
            row.label,
            row.throughput,
            f"{quantity(row.throughput, unit)}, answers in {quantity(row.median_s, 's')}",
            GREEN if row is best else BLUE if row.feasible else GREY,
        )
        for row in result.records.table
        if row.median_s
    ]
    return Ranking("Throughput at each load", bars[-MOST_BARS:])


def _sentences(result: ServerBenchmark, best: LoadRow | None) -> list[str]:
    loads = result.records.table
    if not loads:
        return ["No request had been answered when it stopped."]
    if best is None:
        return ["No load is feasible.", f"At {loads[0].label}, it fails on this: {loads[0].reason}."]
    gives = shown(tag := _throughput(result), getattr(best, tag))
    if energy := _energy_of(best):
        about = "an estimated " * ("estimate" in energy) or "at least " * (result.energy_status == "partial")
        gives += f" and {about}{shown(energy, getattr(best, energy))} per {'token' if 'token' in energy else 'request'}"
    larger = next((row for row in loads if row.load > best.load), None)
    if result.constraints:
        keeps = f"{best.label} keeps" if best.load == 1 else f"Up to {best.label} keep"
        beyond = f"At {larger.label}, it breaks a limit: {larger.reason}." if larger else "No larger load was tried."
        return [f"{keeps} {' and '.join(_terms(result))}, at {gives}.", beyond]
    if larger is None:
        return [f"The server gives {gives} at {best.label}, the largest load that was tried."]
    if not larger.feasible:
        return [f"The server gives {gives} at {best.label}.", f"At {larger.label}, {larger.reason}."]
    slower = f"{shown('median_s', larger.median_s)} instead of {shown('median_s', best.median_s)}"
    return [
        f"Throughput stops growing at {best.label}, with {gives}.",
        f"At {larger.label}, the median answer takes {slower}.",
    ]


def _terms(result: ServerBenchmark) -> list[str]:
    return [
        f"{_SUBJECTS[one.tag]} under {quantity(one.value, 's')}" if one.tag in _SUBJECTS and one.is_upper else one.text
        for one in readable(result.constraints)
    ]


def _energy_of(row: LoadRow) -> str | None:
    """Names the figure of energy to show for a load: a measured one where there is one."""
    return next((tag for tag in _ENERGIES if getattr(row, tag)), None)


def _throughput(result: ServerBenchmark) -> str:
    return "tokens_per_s" if any(row.tokens_per_s for row in result.records.table) else "requests_per_s"


def _figures(result: ServerBenchmark, row: LoadRow) -> list[Figure]:
    tag = _throughput(result)
    figures = [metric_figure(tag, getattr(row, tag), f"at {row.label}", label="Throughput")]
    if result.counts_chunks:
        figures = [dataclasses.replace(figures[0], value=figures[0].value.replace("tokens", "chunks"))]
    if row.first_token_s is not None:
        figures.append(metric_figure("first_token_s", row.first_token_s, f"p99 {quantity(row.first_token_p99_s, 's')}"))
    figures.append(metric_figure("median_s", row.median_s, f"p99 {quantity(row.p99_s, 's')}", label="Whole answer"))
    if energy := _energy_of(row):
        label = "Energy per token" if "token" in energy else "Energy per request"
        badge = "estimated" if "estimate" in energy else result.energy_status
        figures.append(metric_figure(energy, getattr(row, energy), "idle power included", badge, label))
    return figures


def _table(result: ServerBenchmark) -> Table:
    rows: list[Row] = [
        vars(row) | {"load": row.label, "errors": row.errors or None, "reason": row.reason and f"no: {row.reason}"}
        for row in result.records.table
    ]
    limited = [limit.tag for limit in readable(result.constraints)] + ["goodput_per_s"] * bool(result.constraints)
    energy = known_columns(list(_ENERGIES), rows)[:1]
    columns = known_columns(list(dict.fromkeys([*_COLUMNS, *limited, *energy, "errors", "reason"])), rows)
    rows = [row | {"errors": row["errors"] or 0, "reason": row["reason"] or "yes"} for row in rows]
    labels = {"median_s": "Median answer", "reason": "Feasible"} | (
        {"tokens_per_s": "Chunks"} if result.counts_chunks else {}
    )
    formats = {"tokens_per_s": lambda value: quantity(value, "chunks/s")} if result.counts_chunks else {}
    return Table("Each load", columns, rows, labels, formats=formats)


def _charts(result: ServerBenchmark, best: LoadRow | None) -> list[Block]:
    """Plots latency, and energy, against throughput. A line joins the loads in order."""
    loads, across = result.records.table, _throughput(result)
    lines = [scatter.LimitLine(limit.tag, limit.value, limit.text) for limit in readable(result.constraints)]
    knee = knee_of(loads)
    knee = None if knee and knee is loads[-1] else knee  # throughput was still growing
    rows = [vars(row) for row in loads]
    latencies = [line.metric for line in lines if line.metric in _SUBJECTS] or ["first_token_s", "median_s"]
    charts: list[Block] = []
    for tag in known_columns(list(dict.fromkeys(latencies)), rows) + known_columns(list(_ENERGIES), rows)[:1]:
        points = [
            scatter.Point(
                row.label + " (the knee)" * (row is knee),
                getattr(row, across),
                getattr(row, tag),
                is_on_front=True,
                flaw="" if row.feasible else "not feasible",
                is_winner=row is best,
            )
            for row in loads
            if getattr(row, tag) is not None and getattr(row, across)
        ]
        if not points:
            continue
        title = f"{'Median answer' if tag == 'median_s' else label_of(tag)} against throughput"
        caption = "The best load is ringed." if best else ""
        caption += " Beyond the knee, more load only adds waiting." if knee else ""
        charts.append(Chart(title, partial(scatter.trade_offs, points, across, tag, lines, "feasible"), caption))
    return charts
