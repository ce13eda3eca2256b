"""Charts of repeated measurements, and of candidates side by side."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from greenprof.benchmarking.statistics import quantile
from greenprof.results.metrics import METRICS
from greenprof.results.units import quantity
from greenprof.views import charts
from greenprof.views.charts import GREY, INK, PALETTE, WIDTH

_BINS, _MOST_POINTS = 70, 300


class Bar(NamedTuple):
    name: str
    value: float
    low: float | None
    high: float | None
    label: str
    colour: str


class Point(NamedTuple):
    name: str
    x: float
    y: float
    is_on_front: bool
    is_feasible: bool = True

    @property
    def kind(self) -> str:
        return "best trade-offs" if self.is_on_front else "the rest" if self.is_feasible else "infeasible"


def _span(samples: Sequence[Sequence[float]]) -> tuple[float, float]:
    """Far outliers would squeeze everything else into one bin."""
    ordered = [sorted(times) for times in samples]
    fences = (min(t[-1], quantile(t, 0.75) + max(4 * (quantile(t, 0.75) - t[0]), 0.1 * t[0])) for t in ordered)
    return min(times[0] for times in ordered), max(fences) * (1 + 1e-6)


def caption(samples: Sequence[Sequence[float]]) -> str:
    end = _span(samples)[1]
    beyond = sum(time > end for times in samples for time in times)
    return f"Slower samples beyond the right edge: {beyond:,}." if beyond else ""


def distributions(samples: dict[str, Sequence[float]]) -> Any:
    """A histogram for each name, on one axis."""
    alt = charts.altair()
    start, end = _span(list(samples.values()))
    (divisor, title), width = charts.axis_unit("latency_s", end), (end - start) / _BINS
    scale = alt.Scale(domain=[start / divisor, end / divisor], nice=False, zero=False)
    drawn = []
    for number, (name, times) in enumerate(samples.items()):
        counts = Counter(int((time - start) / width) for time in times if time < end)
        rows = [((start + n * width) / divisor, (start + (n + 0.9) * width) / divisor, c) for n, c in counts.items()]
        axis = alt.Axis(tickCount=8, labels=number == len(samples) - 1, ticks=False)
        drawn.append(
            alt.Chart(charts.data(dict.fromkeys(["from", "to", "samples"], "number"), rows))
            .mark_rect(color=PALETTE[number % len(PALETTE)])
            .encode(
                x=alt.X("from:Q", scale=scale, axis=axis, title=title if number == len(samples) - 1 else None),
                x2="to:Q",
                y=alt.Y("samples:Q", axis=None),
                y2=alt.datum(0),
                tooltip=[alt.Tooltip("from:Q", title=title), "samples:Q"],
            )
            .properties(title=charts.shortened(name, 90), width=WIDTH - 20, height=max(26, 110 // len(samples)))
        )
    return alt.vconcat(*drawn, spacing=4)


def in_order(times: Sequence[float]) -> Any:
    alt, step = charts.altair(), -(-len(times) // _MOST_POINTS)
    divisor, title = charts.axis_unit("latency_s", max(times))
    groups = ((n + 1, sorted(times[n : n + step])) for n in range(0, len(times), step))
    rows = [(n, group[len(group) // 2] / divisor, group[0] / divisor, group[-1] / divisor) for n, group in groups]
    base = alt.Chart().encode(
        x=alt.X("sample:Q", title="Sample", scale=alt.Scale(nice=False), axis=alt.Axis(tickCount=8))
    )
    return alt.layer(
        base.mark_area(color=PALETTE[0], opacity=0.2).encode(y=alt.Y("low:Q", title=title), y2="high:Q"),
        base.mark_line(color=PALETTE[0], strokeWidth=1.4).encode(y="time:Q", tooltip=["sample:Q", "time:Q"]),
        data=charts.data(dict.fromkeys(["sample", "time", "low", "high"], "number"), rows),
    ).properties(width=WIDTH - 60, height=120)


def intervals(bars: Sequence[Bar], *, reference: float = 0) -> Any:
    """Bars from zero, which may be negative, each with its interval as a line."""
    alt = charts.altair()
    columns = dict.fromkeys(["name", "short", "label", "colour"], "string")
    columns |= dict.fromkeys(["row", "value", "low", "high", "end"], "number")
    rows = [
        (
            name,
            charts.shortened(name, 44),
            label,
            colour,
            row,
            value,
            low or value,
            high or value,
            max(high or value, 0),
        )
        for row, (name, value, low, high, label, colour) in enumerate(bars)
    ]
    margin = charts.text_px(row[1] for row in rows) + charts.text_px(bar.label for bar in bars)
    base = alt.Chart().encode(y=alt.Y("row:O", axis=None), tooltip=["name:N", alt.Tooltip("label:N", title="value")])
    x = alt.X("value:Q", axis=None, scale=alt.Scale(nice=False))
    marks = [
        base.mark_bar(cornerRadius=2, height=16).encode(x=x, color=alt.Color("colour:N", scale=None)),
        alt.Chart().mark_rule(color=GREY, strokeDash=[3, 3] if reference else []).encode(x=alt.datum(reference)),
        base.mark_rule(color=INK, strokeWidth=2.5).encode(x="low:Q", x2="high:Q"),
        base.mark_text(align="left", dx=6).encode(x="end:Q", text="label:N"),
        base.mark_text(align="right", dx=-8).encode(x=alt.value(0), text="short:N"),
    ]
    return alt.layer(*marks, data=charts.data(columns, rows)).properties(
        width=WIDTH - margin - 20, height=24 * len(rows)
    )


def pareto(points: Sequence[Point], x: str, y: str) -> Any:
    """The points that nothing beats on both metrics are joined by a line."""
    alt = charts.altair()
    (x_divisor, x_title), (y_divisor, y_title) = (
        charts.axis_unit(tag, max(abs(getattr(p, axis)) for p in points)) for axis, tag in (("x", x), ("y", y))
    )
    labels = _spaced_labels(points)
    rows = [
        (p.name, label, p.x / x_divisor, p.y / y_divisor, p.kind, values)
        for p, label in zip(points, labels, strict=True)
        for values in [f"{quantity(p.x, METRICS[x].unit)}, {quantity(p.y, METRICS[y].unit)}"]
    ]
    scale = alt.Scale(zero=False, padding=24)
    base = alt.Chart().encode(
        x=alt.X("x:Q", title=x_title, scale=scale, axis=alt.Axis(tickCount=7)),
        y=alt.Y("y:Q", title=y_title, scale=scale, axis=alt.Axis(tickCount=5)),
    )
    colour = charts.colours((row[4] for row in rows), ["best trade-offs", "the rest"])
    columns = {"name": "string", "label": "string", "x": "number", "y": "number", "kind": "string", "values": "string"}
    return alt.layer(
        base.transform_filter("datum.kind == 'best trade-offs'").mark_line(color=PALETTE[0], opacity=0.5),
        base.mark_circle(size=80, opacity=1).encode(color=colour, tooltip=["name:N", "values:N"]),
        base.transform_filter("datum.label").mark_text(align="left", dx=7, dy=-7).encode(text="label:N"),
        data=charts.data(columns, rows),
    ).properties(width=WIDTH - 60 - charts.text_px(labels) // 2, height=230)


def _spaced_labels(points: Sequence[Point]) -> list[str]:
    """The front is labelled first. A label that would lie on another is left to the tooltip."""
    spans = [max(values) - min(values) or 1 for values in ([p.x for p in points], [p.y for p in points])]
    placed: dict[Point, str] = {}
    for point in sorted(points, key=lambda point: not point.is_on_front):
        label = charts.shortened(point.name, 34)
        gaps = (
            ((point.x - p.x) / spans[0] * 560, (point.y - p.y) / spans[1] * 182, text) for p, text in placed.items()
        )
        if not any(abs(dy) < 13 and -charts.text_px([label]) < dx < charts.text_px([text]) for dx, dy, text in gaps):
            placed[point] = label
    return [placed.get(point, "") for point in points]
