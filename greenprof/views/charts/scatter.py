"""Scatter plots: candidates' trade-offs, and layers under a roofline."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from greenprof.results.metrics import METRICS
from greenprof.results.units import quantity
from greenprof.views.charts import labels
from greenprof.views.charts.base import WIDTH, altair, axis_unit, colours, data, tips
from greenprof.views.charts.labels import HEIGHT
from greenprof.views.colours import AMBER, GREEN, INK, RED

_MOST_LABELS = 6
_FRONT, _REST = "best trade-offs", "the rest"


class Point(NamedTuple):
    name: str
    x: float
    y: float
    is_on_front: bool
    flaw: str = ""  # why it cannot win
    is_winner: bool = False

    @property
    def kind(self) -> str:
        return self.flaw or (_FRONT if self.is_on_front else _REST)


class LimitLine(NamedTuple):
    metric: str
    value: float
    text: str


class RooflineLayer(NamedTuple):
    name: str
    bound: str
    flops_per_byte: float
    flops_per_s: float
    time_s: float


def trade_offs(points: Sequence[Point], x: str, y: str, limits: Sequence[LimitLine] = ()) -> Any:
    """The points that nothing beats on both metrics are joined by a line, and the winner is ringed."""
    alt = altair()
    points = sorted(points, key=lambda point: (not point.is_winner, not point.is_on_front))
    left, right = _padded([point.x for point in points], [one.value for one in limits if one.metric == x])
    bottom, top = _padded([point.y for point in points], [one.value for one in limits if one.metric == y])
    x_divisor, x_title = axis_unit(x, max(abs(left), abs(right)))
    y_divisor, y_title = axis_unit(y, max(abs(bottom), abs(top)))
    x_scale = alt.Scale(domain=[left / x_divisor, right / x_divisor], nice=False, zero=False)
    y_scale = alt.Scale(domain=[bottom / y_divisor, top / y_divisor], nice=False, zero=False)
    across, up = alt.X("x:Q", title=x_title, scale=x_scale), alt.Y("y:Q", title=y_title, scale=y_scale)

    def row(point: Point) -> dict[str, Any]:
        tip = f"{point.name}: {quantity(point.x, METRICS[x].unit)}, {quantity(point.y, METRICS[y].unit)}"
        return {"x": point.x / x_divisor, "y": point.y / y_divisor, "kind": point.kind, "tip": tip}

    def chart_of(chosen: Sequence[Point]) -> Any:
        return alt.Chart(data(list(map(row, chosen)))).encode(x=across, y=up)

    layers = []
    if front := [point for point in points if point.is_on_front]:
        layers.append(chart_of(front).mark_line(color=GREEN, opacity=0.5, aria=False))
    for limit in limits:
        if limit.metric == x and left <= limit.value <= right:
            layers += _limit_line(limit.text, {"x": limit.value / x_divisor}, x=across)
        elif limit.metric == y and bottom <= limit.value <= top:
            layers += _limit_line(limit.text, {"y": limit.value / y_divisor}, y=up)
    if points[0].is_winner:
        layers.append(chart_of(points[:1]).mark_point(size=230, color=AMBER, strokeWidth=2, opacity=1, aria=False))
    colour = colours((point.kind for point in points), [_FRONT, _REST])
    layers.append(chart_of(points).mark_circle(size=70, opacity=1).encode(color=colour, **tips()))
    pixels = [(WIDTH * (p.x - left) / (right - left), HEIGHT * (top - p.y) / (top - bottom)) for p in points]
    return labels.over(alt.layer(*layers), pixels, [point.name for point in points[:_MOST_LABELS]])


def _padded(values: Sequence[float], limits: Sequence[float]) -> tuple[float, float]:
    """An axis's ends. It takes in a limit that is near enough, and goes below zero only where a value does."""
    reach = 3 * max(map(abs, values))
    values = [*values, *(limit for limit in limits if abs(limit) <= reach)]
    low, high = min(values), max(values)
    margin = 0.1 * (high - low) or 0.1 * abs(high) or 1.0
    return low - margin if low < 0 else max(0.0, low - margin), high + margin


def _limit_line(text: str, place: dict[str, float], **encoding: Any) -> list[Any]:
    alt = altair()
    chart = alt.Chart(data([place | {"tip": text}])).encode(**encoding)
    words = (
        chart.mark_text(baseline="bottom", dy=-2, color=RED, aria=False).encode(y=alt.YValue(0))
        if "x" in place
        else chart.mark_text(align="right", dy=-7, color=RED, aria=False).encode(x=alt.XValue("width"))
    )
    return [chart.mark_rule(color=RED, strokeDash=[4, 3]).encode(**tips()), words.encode(text=alt.Text("tip:N"))]


def roofline(layers: Sequence[RooflineLayer], peak_flops_per_s: float, peak_bytes_per_s: float) -> Any:
    """The slowest layers come first, and are the ones that get labels."""
    alt = altair()
    ridge = peak_flops_per_s / peak_bytes_per_s
    left, right = _decades([ridge, *(layer.flops_per_byte for layer in layers)])
    roof = [{"x": x, "y": min(peak_flops_per_s, peak_bytes_per_s * x) / 1e9} for x in (left, ridge, right)]
    rows: list[dict[str, Any]] = [
        {
            "x": layer.flops_per_byte,
            "y": layer.flops_per_s / 1e9,
            "kind": layer.bound,
            "seconds": layer.time_s,
            "tip": f"{layer.name}: {quantity(layer.time_s, 's')} at {quantity(layer.flops_per_s, 'FLOP/s')}, "
            f"{quantity(layer.flops_per_byte, '')} FLOPs per byte, bound by {layer.bound}",
        }
        for layer in layers
    ]
    bottom, top = _decades([row["y"] for row in [*roof, *rows]])
    axis = alt.Axis(format=",.1~r", values=[10.0**power for power in range(-6, 8)])
    x = alt.X("x:Q", title="FLOPs per byte moved", scale=alt.Scale(type="log", domain=[left, right]), axis=axis)
    y = alt.Y("y:Q", title="GFLOP/s", scale=alt.Scale(type="log", domain=[bottom, top]), axis=axis)
    colour = colours((layer.bound for layer in layers), ["compute", "memory", "python"])
    size = alt.Size("seconds:Q", legend=None, scale=alt.Scale(range=[15, 130]))
    pixels = [
        (WIDTH * math.log(row["x"] / left, right / left), HEIGHT * math.log(top / row["y"], top / bottom))
        for row in rows
    ]
    chart = alt.layer(
        alt.Chart(data(roof)).mark_line(color=INK, aria=False).encode(x=x, y=y),
        alt.Chart(data(rows)).mark_circle(opacity=0.65).encode(x=x, y=y, color=colour, size=size, **tips()),
    )
    return labels.over(chart, pixels, [layer.name for layer in layers[:_MOST_LABELS]])


def _decades(values: Sequence[float]) -> tuple[float, float]:
    return 10.0 ** math.floor(math.log10(min(values) / 1.1)), 10.0 ** math.ceil(math.log10(max(values) * 1.2))
