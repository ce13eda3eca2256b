"""The parts of a page that go deeper than layers: lines, operators and ranks."""

from typing import Any

from greenprof.results.frames import PlainRow as Row
from greenprof.results.result import plain_rows
from greenprof.results.run import Run
from greenprof.views.page import Block, Explorer, Table, known_columns
from greenprof.views.sections.layers import grouped, name_of

_MOST_LINES = 60


def ranks(run: Any) -> list[Table]:
    rows = plain_rows(run, "ranks")
    columns = [column for column in known_columns(list(Run.ranks.fields), rows) if any(row[column] for row in rows)]
    footer = "Above, times are the slowest rank's and memory the largest; CPU time is summed; a sensor counts once."
    labels = {"optimizer_s": "Optimizer", "data_s": "Data", "other_s": "Other"}
    return [Table("Ranks", list(dict.fromkeys(["rank", *columns])), rows, labels, footer)] if rows else []


def line_blocks(lines: list[Row]) -> list[Block]:
    kept = sorted(sorted(lines, key=lambda row: -(row["wall_s"] or 0))[:_MOST_LINES], key=lambda row: row["line"])
    rows = [
        row
        | {"time_s": row["wall_s"] or "", "share": row["share"] or ""}
        | {"rss_growth_bytes": row["rss_growth_bytes"] if abs(row["rss_growth_bytes"] or 0) >= 1 << 18 else ""}
        for row in kept
    ]
    footer = (
        "A line includes what it calls. Inside a statement, lines are sampled, so a very short one may show nothing. "
        "A loop's memory growth is on its first line. Growth that could belong to either of two lines is left out."
    )
    footer += f" These are the {_MOST_LINES} costliest of {len(lines):,}." if len(lines) > _MOST_LINES else ""
    columns = ["line", "time_s", "share", "rss_growth_bytes", "source"]
    return [Table("", columns, rows, {"rss_growth_bytes": "Memory growth"}, footer, code="source")]


def operator_blocks(ops: list[Row], has_several_models: bool) -> list[Block]:
    wholes_s = {row["kind"]: row["self_s"] for row in grouped(ops, "kind", ["self_s"])}
    rows = [
        row
        | {"name": name_of(row, has_several_models) if row["model"] else "(no layer)"}
        | {"share": row["self_s"] / wholes_s[row["kind"]] if wholes_s[row["kind"]] else None}
        for row in ops
    ]
    totals = sorted(grouped(rows, "op", ["calls", "self_s", "share"]), key=lambda row: -row["self_s"])
    labels = {"name": "Layer", "op": "Operator"}
    footer = "A share is of all operators' self time" + (", or of all GPU kernels'." if len(wholes_s) > 1 else ".")
    by_operator = Table("By operator", ["op", "calls", "self_s", "share"], totals, labels, footer)
    columns = ["name", "op", "phase", "calls", "self_s", "share", "total_s"]
    return [
        Table("Top operators by self time", by_operator.columns, totals[:8], labels),
        Explorer(Table("Operators by layer", columns, rows, labels, footer), by_operator, order="self_s"),
    ]
