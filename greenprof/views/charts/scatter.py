"""Draws scatter plots: candidates' trade-offs, and layers under a roofline."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from greenprof.analysis.ranking import pareto_front
from greenprof.results.metrics import METRICS
from greenprof.results.result import PlainRow as Row
from greenprof.results.units import quantity
from greenprof.views.charts.base import WIDTH, altair, axis_unit, colours, data, shortened, text_px, tips
from greenprof.views.page import AMBER, GREEN, INK, RED

_MOST_LABELS = 6
_FRONT, _REST = "best trade-offs", "the rest"
_HEIGHT = 230
_LINE_PX = 12
_RADIUS_PX = 6
_DISTANCES_PX = (9, 26, 48, 76)  # a label that is not at the first has a line to its point


class Point(NamedTuple):
    """Describes one candidate or trial in a chart of trade-offs."""

    name: str
    x: float
    y: float
    is_on_front: bool
    flaw: str = ""  # why it cannot win
    is_winner: bool = False


class LimitLine(NamedTuple):
    """Describes a constraint that is drawn across a chart of trade-offs."""

    metric: str
    value: float
    text: str


class RooflineLayer(NamedTuple):
    """Describes one layer under the roofline."""

    name: str
    bound: str
    flops_per_byte: float
    flops_per_s: float
    time_s: float


def points_of(rows: Sequence[Row], x: str, y: str, most: int | None = None) -> list[Point]:
    """Gives a point for each row that has both metrics. A row also has its `name`, its `flaw`, and `wins`."""
    known = [row for row in rows if row.get(x) is not None and row.get(y) is not None][:most]
    front = pareto_front([row for row in known if not row["flaw"]], [x, y])
    return [Point(row["name"], row[x], row[y], row in front, row["flaw"], row["wins"]) for row in known]


def trade_offs(
    points: Sequence[Point], x: str, y: str, limits: Sequence[LimitLine] = (), front_name: str = _FRONT
) -> Any:
    """Plots one metric against another. A line joins the points on the front, and the winner is ringed."""
    alt = altair()
    is_a_series, front = front_name != _FRONT, [point for point in points if point.is_on_front]
    points = sorted(points, key=lambda point: (not point.is_winner, not point.is_on_front))
    left, right = _padded([point.x for point in points], [one.value for one in limits if one.metric == x])
    bottom, top = _padded([point.y for point in points], [one.value for one in limits if one.metric == y])
    x_divisor, x_title = axis_unit(x, max(abs(left), abs(right)))
    y_divisor, y_title = axis_unit(y, max(abs(bottom), abs(top)))
    x_scale = alt.Scale(domain=[left / x_divisor, right / x_divisor], nice=False, zero=False)
    y_scale = alt.Scale(domain=[bottom / y_divisor, top / y_divisor], nice=False, zero=False)
    across, up = alt.X("x:Q", title=x_title, scale=x_scale), alt.Y("y:Q", title=y_title, scale=y_scale)

    def kind_of(point: Point) -> str:
        return point.flaw or (front_name if point.is_on_front else _REST)

    def row(point: Point) -> dict[str, Any]:
        tip = f"{point.name}: {quantity(point.x, METRICS[x].unit)}, {quantity(point.y, METRICS[y].unit)}"
        return {"x": point.x / x_divisor, "y": point.y / y_divisor, "kind": kind_of(point), "tip": tip}

    def chart_of(chosen: Sequence[Point]) -> Any:
        return alt.Chart(data(list(map(row, chosen)))).encode(x=across, y=up)

    layers = []
    if front:  # a series is joined in its own order, and a Pareto front from left to right
        layers.append(chart_of(front).mark_line(color=GREEN, opacity=0.5, aria=False, order=not is_a_series))
    for limit in limits:
        if limit.metric == x and left <= limit.value <= right:
            layers += _limit_line(limit.text, {"x": limit.value / x_divisor}, x=across)
        elif limit.metric == y and bottom <= limit.value <= top:
            layers += _limit_line(limit.text, {"y": limit.value / y_divisor}, y=up)
    if points[0].is_winner:
        layers.append(chart_of(points[:1]).mark_point(size=230, color=AMBER, strokeWidth=2, opacity=1, aria=False))
    colour = colours(map(kind_of, points), [front_name, _REST])
    layers.append(chart_of(points).mark_circle(size=70, opacity=1).encode(color=colour, **tips()))
    pixels = [(WIDTH * (p.x - left) / (right - left), _HEIGHT * (top - p.y) / (top - bottom)) for p in points]
    return _with_labels(alt.layer(*layers), pixels, [point.name for point in points[:_MOST_LABELS]])


def _padded(values: Sequence[float], limits: Sequence[float]) -> tuple[float, float]:
    """Gives an axis's ends. It takes in a limit that is near enough, and goes below zero only where a value does."""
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
    """Plots layers under the machine's ceilings. The first few get labels, so the slowest should come first."""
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
        (WIDTH * math.log(row["x"] / left, right / left), _HEIGHT * math.log(top / row["y"], top / bottom))
        for row in rows
    ]
    chart = alt.layer(
        alt.Chart(data(roof)).mark_line(color=INK, aria=False).encode(x=x, y=y),
        alt.Chart(data(rows)).mark_circle(opacity=0.65).encode(x=x, y=y, color=colour, size=size, **tips()),
    )
    return _with_labels(chart, pixels, [layer.name for layer in layers[:_MOST_LABELS]])


def _decades(values: Sequence[float]) -> tuple[float, float]:
    return 10.0 ** math.floor(math.log10(min(values) / 1.1)), 10.0 ** math.ceil(math.log10(max(values) * 1.2))


class Box(NamedTuple):
    """Holds a rectangle, in pixels from the top left."""

    left: float
    top: float
    right: float
    bottom: float

    def meets(self, other: "Box") -> bool:
        is_beside = self.right <= other.left or other.right <= self.left
        return not is_beside and self.top < other.bottom and other.top < self.bottom


class Label(NamedTuple):
    """Holds a point's name, and the room that was found for it."""

    text: str
    box: Box
    point: tuple[float, float]


def placed_labels(points: Sequence[tuple[float, float]], texts: Sequence[str]) -> list[Label]:
    """Finds room for the names of points, in pixels. Earlier ones choose first, and one without room is left out."""
    taken = [Box(x - _RADIUS_PX, y - _RADIUS_PX, x + _RADIUS_PX, y + _RADIUS_PX) for x, y in points]
    found = []
    for point, whole_text in zip(points, texts, strict=False):
        text = shortened(whole_text, 32)
        for box in _places_round(*point, text_px(text)):
            is_inside = box.left >= 0 and box.right <= WIDTH and box.top >= 0 and box.bottom <= _HEIGHT
            if text and is_inside and not any(map(box.meets, taken)):
                taken.append(box)
                found.append(Label(text, box, point))
                break
    return found


def _with_labels(chart: Any, points: Sequence[tuple[float, float]], texts: Sequence[str]) -> Any:
    """Adds labels to a chart. They have scales of their own, so they follow their points when it is resized."""
    alt = altair()
    words, lines = [], []
    for text, box, (x, y) in placed_labels(points, texts):
        words.append({"across": (box.left + box.right) / 2, "down": (box.top + box.bottom) / 2, "text": text})
        end = min(max(x, box.left), box.right), min(max(y, box.top), box.bottom)
        if math.dist((x, y), end) > 1.5 * _DISTANCES_PX[0]:
            lines.append({"across": x, "down": y, "end_across": end[0], "end_down": end[1]})
    pixels = {
        "x": alt.X("across:Q", scale=alt.Scale(domain=[0, WIDTH], nice=False), axis=None),
        "y": alt.Y("down:Q", scale=alt.Scale(domain=[_HEIGHT, 0], nice=False), axis=None),
    }
    found = []
    if lines:
        rules = alt.Chart(data(lines)).mark_rule(color=INK, opacity=0.8, aria=False)
        found.append(rules.encode(x2=alt.X2("end_across:Q"), y2=alt.Y2("end_down:Q"), **pixels))
    if words:
        names = alt.Chart(data(words)).mark_text(baseline="middle", aria=False)
        found.append(names.encode(text=alt.Text("text:N"), **pixels))
    if found:
        chart = alt.layer(chart, alt.layer(*found)).resolve_scale(x="independent", y="independent")
    return chart.properties(width=WIDTH, height=_HEIGHT)


def _places_round(x: float, y: float, width: float) -> Iterator[Box]:
    for gap in _DISTANCES_PX:
        beside, above, below = y - _LINE_PX / 2, y - gap - _LINE_PX, y + gap
        corners = [(x + gap, beside), (x - gap - width, beside)]
        corners += [(left, top) for left in (x - width / 2, x, x - width) for top in (above, below)]
        yield from (Box(left, top, left + width, top + _LINE_PX) for left, top in corners)
