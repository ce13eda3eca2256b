"""The parts of a page that go deeper than layers: phases, lines, operators, ranks and the roofline."""

import math
from collections import Counter
from typing import Any

from greenprof.results.frames import PlainRow as Row
from greenprof.results.metrics import label_of
from greenprof.results.result import plain_rows
from greenprof.results.run import Run
from greenprof.results.units import quantity
from greenprof.views import charts
from greenprof.views.layer_blocks import grouped, name_of
from greenprof.views.page import Block, Chart, Explorer, Grid, known_columns

_PHASES = ("forward_s", "backward_s", "optimizer_s", "data_s", "other_s")
_MOST_LINES = 60


def phases(run: Any) -> list[Grid]:
    if not (run.backward_s or run.optimizer_s or run.data_s):
        return []
    rows = [
        {"phase": label_of(tag), "time_s": getattr(run, tag), "share": getattr(run, tag) / run.wall_s}
        for tag in _PHASES
    ]
    return [Grid("Where the time went", ["phase", "time_s", "share"], [row for row in rows if row["time_s"]])]


def ranks(run: Any) -> list[Grid]:
    rows = plain_rows(run, "ranks")
    columns = [column for column in known_columns(list(Run.ranks.fields), rows) if any(row[column] for row in rows)]
    footer = "Above, times are the slowest rank's and memory the largest; CPU time is summed; a sensor counts once."
    labels = {"optimizer_s": "Optimizer", "data_s": "Data", "other_s": "Other"}
    return [Grid("Ranks", list(dict.fromkeys(["rank", *columns])), rows, labels, footer)] if rows else []


def line_blocks(lines: list[Row]) -> list[Block]:
    kept = sorted(sorted(lines, key=lambda row: -row["wall_s"])[:_MOST_LINES], key=lambda row: row["line"])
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
    columns = ["time_s", "share", "rss_growth_bytes", "line", "source"]
    return [Grid("", columns, rows, {"rss_growth_bytes": "Memory growth"}, footer, code="source")]


def operator_blocks(ops: list[Row], has_several_models: bool) -> list[Block]:
    rows = [
        row | {"name": name_of(row, has_several_models) if row["model"] else "(no layer)", "type": row["op"]}
        for row in ops
    ]
    totals = sorted(grouped(rows, "type", ["calls", "self_s"]), key=lambda row: -row["self_s"])
    kinds = {row["op"]: row["kind"] for row in ops}
    bars = [(row["type"], row["self_s"], kinds[row["type"]]) for row in totals[:10]]
    labels = {"name": "Layer", "type": "Operator"}
    return [
        Chart("Top operators by self time", lambda: charts.bars(bars, "self_s", ["operator", "kernel"])),
        Explorer(
            Grid("Operators by layer", ["name", "type", "phase", "calls", "self_s", "total_s"], rows, labels),
            Grid("By operator", ["type", "calls", "self_s"], totals, labels),
        ),
    ]


def roofline_blocks(result: Any, layers: list[Row]) -> list[Block]:
    times: Counter[str] = Counter()
    for row in layers:
        times[row["bound"] or "no work of its own that was counted"] += row["self_s"]
    whole_s = times.total() or 1
    rows = [{"bound": bound, "self_s": time_s, "share": time_s / whole_s} for bound, time_s in times.most_common()]
    ceilings = f"{quantity(result.peak_flops_per_s, 'FLOP/s')}, {quantity(result.peak_bytes_per_s, 'B/s')}"
    caption = f"Ceilings: {ceilings}. A layer whose data stays in cache can lie above the slope."
    points = [row for row in layers if row["bound"] and row["flops"] and row["self_s"]]
    chart = [Chart("Roofline", lambda: _roofline(result, points), caption)] if points else []
    return [*chart, Grid("Time by what bounds it", ["bound", "self_s", "share"], rows, {"bound": "Bound by"})]


def _roofline(result: Any, layers: list[Row]) -> Any:
    alt = charts.altair()
    points = [
        (
            row["name"],
            row["bound"],
            row["flops"] / row["moved_bytes"],
            row["flops"] / row["self_s"] / 1e9,
            row["self_s"],
        )
        for row in sorted(layers, key=lambda row: -row["self_s"])[:400]
    ]
    top, slope = result.peak_flops_per_s / 1e9, result.peak_bytes_per_s / 1e9
    intensities = [top / slope, *(point[2] for point in points)]
    left, right = 10 ** math.floor(math.log10(min(intensities))), 10 ** math.ceil(math.log10(max(intensities) * 1.2))
    roof = [(float(x), min(top, slope * x)) for x in (left, top / slope, right)]
    axis = alt.Axis(format="~g", values=[10.0**power for power in range(-6, 8)])
    x = alt.X("x:Q", title="FLOPs per byte moved", scale=alt.Scale(type="log", domain=[left, right]), axis=axis)
    y = alt.Y("y:Q", title="GFLOP/s", scale=alt.Scale(type="log"), axis=axis)
    columns = {"name": "string", "kind": "string", "x": "number", "y": "number", "seconds": "number"}
    return alt.layer(
        alt.Chart(charts.data({"x": "number", "y": "number"}, roof)).mark_line(color=charts.INK).encode(x=x, y=y),
        alt.Chart(charts.data(columns, points))
        .mark_circle(opacity=0.65)
        .encode(
            x=x,
            y=y,
            color=charts.colours((point[1] for point in points), ["compute", "memory", "python"]),
            size=alt.Size("seconds:Q", legend=None, scale=alt.Scale(range=[15, 220])),
            tooltip=["name:N", "kind:N", "seconds:Q", alt.Tooltip("y:Q", title="GFLOP/s")],
        ),
    ).properties(width=charts.WIDTH - 60, height=280)
