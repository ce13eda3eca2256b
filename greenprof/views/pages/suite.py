"""Lays out the page of a `Suite`."""

import statistics
from collections import Counter, defaultdict
from functools import partial

from greenprof.analysis.ranking import rank_backends
from greenprof.results.result import PlainRow as Row
from greenprof.results.result import notes_of, plain_rows
from greenprof.results.suite import Suite
from greenprof.results.units import UNKNOWN, shown, speed_in_words
from greenprof.views.charts import bars
from greenprof.views.page import (
    BLUE,
    MOST_BARS,
    Block,
    Chart,
    Code,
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

_NOTHING_SHARED = "No row is in both runs at the same size."
_LABELS = {"name": "Case", "mode": "Precision", "energy_per_call_j": "Energy", "flops_per_s": "Arithmetic"}


def suite_page(suite: Suite) -> Page:
    rows = _labelled(suite)
    ran = [row for row in rows if row["status"] == "ok" and row["median_s"]]
    ranking, missed = _ranking(ran), Counter((r["status"], r["reason"]) for r in rows if r["status"] != "ok")
    notes = paragraphs_of(notes_of(suite))
    notes += [Paragraph(f"{n} {status}: {reason}", status == "failed") for (status, reason), n in missed.most_common(6)]
    if any(row["simulated"] for row in ran):
        notes.append(Paragraph("int8_sim and shift_only simulate error, not speed. They are left out of the ranking."))
    if any(row["energy_status"] == "partial" for row in ran):
        notes.append(Paragraph("Energy is partial: `greenprof system-info` shows each sensor's state."))
    figures = [
        Figure("Rows", f"{len(ran):,}", "measured", f"{len(rows) - len(ran):,} more did not run" * (ran != rows))
    ]
    if suite.baseline is not None:
        changed = [row for row in ran if row["speedup"] and not row["simulated"]]
        mean = statistics.geometric_mean(row["speedup"] for row in changed) if changed else None
        figures.append(metric_figure("speedup", mean, "geometric mean"))
        sentences = (
            [f"On average, this run is {speed_in_words(mean)} than the baseline."] if mean else [_NOTHING_SHARED]
        )
        changed.sort(key=lambda row: -max(row["speedup"], 1 / row["speedup"]))
        changes = ["name", "mode", "backend", "baseline_median_s", "median_s", "speedup"]
        lead = [Table("Largest changes", changes, changed[:8], _LABELS)]
    else:
        fastest = ranking.rows[0]["backend"] if ranking.rows else UNKNOWN
        figures.append(Figure("Fastest backend", fastest, "measured" if ranking.rows else "unknown"))
        lead = [ranking, _bottlenecks(ran)]
        sentences = _sentences(ranking, ran)
    lead = [one for one in lead if one.rows]
    columns = """name inputs mode backend baseline_median_s median_s p90_s speedup flops_per_s
    mean_abs_error max_abs_error energy_per_call_j reason"""
    table = Table("All rows", known_columns(columns.split(), rows), rows, _LABELS)
    return Page(
        title=suite.name,
        subtitle=machine.subtitle(suite.system, suite.created),
        answer=sentences[0] if sentences else "No row ran.",
        reasons=sentences[1:],
        picture=Ranking(
            "The slowest rows",
            [Rank(_case(row), row["median_s"], shown("median_s", row["median_s"]), BLUE) for row in _slowest(ran)],
        ),
        figures=figures,
        notes=notes,
        tables=lead,
        tabs=[
            *[Tab("Result", lambda: [*lead, *_charts(suite)])] * bool(ran),
            Tab("Rows", lambda: [Explorer(table)]),
            Tab("System", lambda: _setting(suite)),
        ],
    )


def _labelled(suite: Suite) -> list[Row]:
    return [row | {"mode": row["precision"] + " (simulated)" * row["simulated"]} for row in plain_rows(suite, "table")]


def _slowest(ran: list[Row]) -> list[Row]:
    """Gives the slowest rows. A simulated precision simulates no speed, so it counts only where there is no other."""
    return sorted([row for row in ran if not row["simulated"]] or ran, key=lambda row: -row["median_s"])[:MOST_BARS]


def _case(row: Row) -> str:
    return f"{row['name']} in {row['mode']} on {row['backend']}"


def _sentences(ranking: Table, ran: list[Row]) -> list[str]:
    sentences = []
    if len(ranking.rows) > 1:
        first, second = ranking.rows[:2]
        speed = speed_in_words(second["median_s"] / first["median_s"])
        sentences.append(f"The fastest backend is {first['backend']}, which is {speed} than {second['backend']}.")
    for row in _slowest(ran)[:1]:
        sentences.append(f"The slowest row is {_case(row)}, at {shown('median_s', row['median_s'])}.")
    return sentences


def _ranking(rows: list[Row]) -> Table:
    backends = rank_backends(rows)
    ranked = [
        {
            "backend": one.backend,
            "median_s": one.time_s,
            "against_the_fastest": f"{one.time_s / backends[0].time_s:.2f}×",
            "fastest_in": f"{one.wins} of {one.cases}",
        }
        for one in backends
    ]
    columns = ["backend", "median_s", "against_the_fastest", "fastest_in"]
    footer = "The geometric mean of the medians, over the cases that all of them ran."
    return Table("Backend ranking", columns, ranked, {"median_s": "Time"}, footer)


def _bottlenecks(rows: list[Row]) -> Table:
    """Lists the slowest cases of each backend."""
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in [row for row in rows if not row["simulated"]] or rows:
        groups[row["backend"]].append(row)
    slowest = [
        row | {"share": row["median_s"] / (sum(other["median_s"] for other in group) or 1)}
        for group in groups.values()
        for row in sorted(group, key=lambda row: -row["median_s"])[: max(2, 5 // len(groups))]
    ]
    labels = _LABELS | {"share": "Share of its backend's time"}
    return Table("Bottlenecks", ["backend", "name", "mode", "median_s", "share"], slowest, labels)


def bar_chart(suite: Suite, tag: str, most: int) -> Chart:
    """Charts the `most` rows of a suite that are largest in one metric."""
    rows = [row for row in _labelled(suite) if row[tag] is not None]
    items = [
        bars.Bar(f"{row['name']}, {row['precision']}", row[tag], shown(tag, row[tag]), kind=row["backend"])
        for row in sorted(rows, key=lambda row: -row[tag])[:most]
    ]
    title = {"median_s": "Median time", "mean_abs_error": "Mean absolute error against fp32 in NumPy"}[tag]
    caption = f"The largest {most} of {len(rows):,} rows." if len(rows) > most else ""
    return Chart(title, partial(bars.bars, items or [bars.Bar("No row", 0.0, "nothing was measured")], tag), caption)


def _charts(suite: Suite) -> list[Block]:
    return [bar_chart(suite, tag, 10) for tag in ("median_s", "mean_abs_error")]


def _setting(suite: Suite) -> list[Block]:
    command = [Code("To repeat it", suite.command)] if suite.command else []
    return [*command, machine.facts(suite.system)]
