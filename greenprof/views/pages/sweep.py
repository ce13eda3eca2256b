"""Lays out the page of a `Sweep`."""

from functools import partial

from greenprof.analysis import limits
from greenprof.results.metrics import METRICS, is_energy, label_of
from greenprof.results.result import PlainRow as Row
from greenprof.results.result import notes_of, plain_rows
from greenprof.results.sweep import Sweep, label_at
from greenprof.results.units import UNKNOWN, shown
from greenprof.views.charts import scatter
from greenprof.views.page import (
    BLUE,
    GREEN,
    MOST_BARS,
    Block,
    Chart,
    Explorer,
    Figure,
    Page,
    Paragraph,
    Rank,
    Ranking,
    Tab,
    Table,
    known_columns,
    metric_figure,
    paragraphs_of,
)
from greenprof.views.sections import machine

_USUAL = ("items_per_s", "median_s", "p95_s", "energy_per_item_j", "accuracy", "relative_error", "peak_rss_delta_bytes")
_LABELS = {"name": "Configuration", "peak_rss_delta_bytes": "Memory", "relative_error": "Error", "state": "Outcome"}
_LATEST, _MOST_POINTS = 8, 400


def sweep_page(sweep: Sweep) -> Page:
    trials = plain_rows(sweep, "trials")
    has_machines = len({row["machine"] for row in trials if row["machine"]}) > 1
    rows: list[Row] = [
        row | {"name": label_at(sweep.space, row["position"]), "state": _state(row), "reason": row["reason"] or ""}
        for row in trials
    ]
    constrained = [line.metric for line in _limits(sweep)]
    metrics = known_columns(list(dict.fromkeys([*sweep.objective, *constrained, *_USUAL])), rows)
    columns = ["name", "state", *metrics[:6], *["machine"] * has_machines]
    ranked = sorted((row for row in rows if row["rank"]), key=lambda row: (row["verdict"] != "best", row["rank"]))
    lead = [Table("The best three" + " so far" * (not sweep.complete), columns, ranked[:3], _LABELS)] if ranked else []
    if rows and not (sweep.complete and ranked):
        lead.append(Table("Latest trials" if rows[_LATEST:] else "Trials", columns, rows[-_LATEST:], _LABELS))
    failed = [row for row in rows if row["status"] != "ok"]
    notes = paragraphs_of(notes_of(sweep))
    notes += [Paragraph(f"{row['name']} ({row['status']}): {row['reason']}") for row in failed[:3]]
    aim = " and ".join(label_of(tag).lower() for tag in sweep.objective)
    terms = "; ".join([f"best {aim}", *sweep.constraints])
    answer, *reasons = _sentences(sweep, ranked, aim)
    first = next(iter(sweep.objective))
    bars = [
        Rank(row["name"], abs(row[first]), shown(first, row[first]), GREEN if row["verdict"] else BLUE)
        for row in ranked[:MOST_BARS]
        if row.get(first) is not None
    ]
    tabs = [Tab("Trade-offs", lambda: _charts(sweep, rows, metrics))] * any(row["status"] == "ok" for row in rows)
    return Page(
        title=sweep.name,
        subtitle=f"{terms} · {sweep.strategy} · {machine.subtitle({}, sweep.created)}",
        answer=answer,
        reasons=reasons,
        figures=_figures(sweep, rows, ranked),
        picture=Ranking(f"{label_of(first)} of the best", bars),
        notes=notes,
        tabs=tabs + [Tab("Trials", lambda: _all_trials(columns, rows))] * bool(rows),
        tables=lead,
    )


def _sentences(sweep: Sweep, ranked: list[Row], aim: str) -> list[str]:
    sentences = ["No configuration has met the constraints." if sweep.constraints else "No trial has been measured."]
    if ranked:
        values = " and ".join(shown(tag, ranked[0].get(tag)) for tag in sweep.objective)
        terms = " within the constraints" * bool(sweep.constraints) + " so far" * (not sweep.complete)
        sentences = [f"The best {aim}{terms} is {values}, with {ranked[0]['name']}."]
    if sweep.ties:
        sentences.append(
            f"The measurements cannot tell it from {len(sweep.ties)} more, which its ties attribute lists."
        )
    return sentences


def _state(row: Row) -> str:
    if row["status"] != "ok":
        return "out of memory" if row["out_of_memory"] else str(row["status"])
    return row["verdict"] or (f"no. {row['rank']}" if row["rank"] else "unranked" if row["feasible"] else "infeasible")


def _figures(sweep: Sweep, rows: list[Row], ranked: list[Row]) -> list[Figure]:
    lost = sum(row["status"] != "ok" for row in rows)
    counts = f"{sum(row['feasible'] for row in rows)} feasible" + f", {lost} failed or skipped" * bool(lost)
    count = Figure("Trials", f"{len(rows):,}", "counted" if sweep.complete else "unfinished", counts)
    if not ranked:
        return [Figure("Best", UNKNOWN, "unknown"), count]
    best, ties = ranked[0], len(sweep.ties)
    detail = f"tied with {ties} more" if ties else ""
    aims = [metric_figure(tag, best.get(tag), "", _badge(best, tag)) for tag in list(sweep.objective)[:2]]
    return [Figure("Best", best["name"], "measured", detail), *aims, count]


def _badge(row: Row, tag: str) -> str:
    return "partial" if is_energy(tag) and row["energy_status"] != "measured" else METRICS[tag].source


def _charts(sweep: Sweep, rows: list[Row], metrics: list[str]) -> list[Block]:
    """Plots throughput against latency, and the objective against another metric and each constrained one."""
    first = next(iter(sweep.objective))
    latency = next((tag for tag in metrics if tag in ("p90_s", "p95_s", "p99_s")), "median_s")
    rivals = [tag for tag in metrics if tag != first and METRICS[tag].better and tag not in (latency, "median_s")]
    rivals = [tag for tag in rivals if tag != "items_per_s" and len({row[tag] for row in rows}) > 1]
    lines = _limits(sweep)
    pairs = [(latency, "items_per_s"), *((tag, first) for tag in rivals[:1])]
    drawn = {tag for pair in pairs for tag in pair}
    pairs += [(line.metric, first) for line in lines if line.metric not in drawn | {first}]
    ranked = [
        row | {"flaw": "" if row["feasible"] else "infeasible", "wins": row["verdict"] == "best"}
        for row in sorted(rows, key=lambda row: row["rank"] or len(rows))
    ]
    blocks: list[Block] = []
    for x, y in dict.fromkeys(pairs):
        points = scatter.points_of(ranked, x, y, _MOST_POINTS)
        title = f"{label_of(y)} against {label_of(x).lower()}"
        caption = "The winner is ringed." * any(point.is_winner for point in points)
        blocks += [Chart(title, partial(scatter.trade_offs, points, x, y, lines), caption)] if points else []
    return blocks or [Paragraph("No trial has been measured.")]


def _limits(sweep: Sweep) -> list[scatter.LimitLine]:
    return [scatter.LimitLine(limit.tag, limit.value, limit.text) for limit in limits.readable(sweep.constraints)]


def _all_trials(columns: list[str], rows: list[Row]) -> list[Block]:
    table = Table("All trials", known_columns([*columns, "reason"], rows), rows, _LABELS)
    machines = dict.fromkeys(f"{row['machine']}: {row['hardware']}" for row in rows if row["hardware"])
    return [*([Explorer(table)] if rows else []), *(Paragraph(f"Measured on {one}.") for one in machines)]
