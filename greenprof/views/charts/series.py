"""Draws charts of many values in a row: over time, along a graph or a step, or from repeated calls."""

import bisect
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from greenprof.analysis.statistics import quantile
from greenprof.results.metrics import METRICS
from greenprof.results.records.memory import KINDS, MemoryKind, MemoryPoint
from greenprof.results.units import quantity, scale_for
from greenprof.views.charts.base import WIDTH, altair, axis_unit, colours, data, shortened, text_px, tips
from greenprof.views.page import AMBER, BLUE, GREEN, GREY, INK, PALETTE, PINK, VIOLET

_HEIGHT = 130
_BINS = 50
_MOST_POINTS = 300
_MOST_TIPS = 50  # each adds some 200 bytes to a saved notebook
MEMORY_STYLES = {
    "weights": ("Weights", VIOLET),
    "gradients": ("Gradients", BLUE),
    "optimizer": ("Optimizer state", AMBER),
    "activations": ("Activations", GREEN),
    "cache": ("KV cache", PINK),
    "other": ("Other", GREY),
}
# The steadiest are at the bottom.
_STACKED: tuple[MemoryKind, ...] = ("weights", "optimizer", "gradients", "cache", "activations", "other")
_STRIPS = 20


class Reading(NamedTuple):
    """Holds a metric's mean and peak over the interval that ends at `time_s`."""

    time_s: float
    value: float
    peak: float


def timeline(series: Mapping[str, Sequence[Reading]], metric: str, end_s: float, colour: str) -> Any:
    """Plots one metric over time, as a line for each series with its peaks as a shade."""
    alt = altair()
    unit = METRICS[metric].unit
    time_divisor, time_title = axis_unit("time_s", end_s)
    divisor, unit_name = scale_for(max(one.peak for readings in series.values() for one in readings), unit)
    rows = [
        {"time": one.time_s / time_divisor, "kind": name, "value": one.value / divisor, "peak": one.peak / divisor}
        for name, readings in series.items()
        for one in readings
    ]

    def tip(start_s: float, stop_s: float) -> str:
        parts = []
        for name, readings in series.items():
            inside = [one for one in readings if start_s < one.time_s <= stop_s]
            if inside:
                peak = quantity(max(one.peak for one in inside), unit)
                parts.append(f"{name} {peak}" if len(series) > 1 else peak)
        return f"{quantity(start_s, 's')} to {quantity(stop_s, 's')}: at most {', '.join(parts)}"

    times_s = sorted({0.0, *(one.time_s for readings in series.values() for one in readings)})
    edges_s = [*times_s[: -1 : _step(times_s, _MOST_TIPS)], times_s[-1]]
    strips = [
        {"from": start_s / time_divisor, "to": stop_s / time_divisor, "tip": tip(start_s, stop_s)}
        for start_s, stop_s in itertools.pairwise(edges_s)
    ]
    scale = alt.Scale(domain=[0, end_s / time_divisor], nice=False)
    base = alt.Chart(data(rows)).encode(
        x=alt.X("time:Q", title=time_title, scale=scale),
        color=colours(series, list(series)) if len(series) > 1 else alt.ColorValue(colour),
    )
    return alt.layer(
        base.mark_area(opacity=0.16, interpolate="step-before", aria=False).encode(
            y=alt.Y("peak:Q", title=unit_name, stack=None)
        ),
        base.mark_line(strokeWidth=1.8, interpolate="step-before", aria=False).encode(y=alt.Y("value:Q")),
        *_hover_strips(strips),
    ).properties(width=WIDTH, height=_HEIGHT)


def along(points: Sequence[tuple[int, str, float]], metric: str) -> Any:
    """Plots a level at each (position, name, value) in a graph."""
    alt = altair()
    divisor, title = axis_unit(metric, max(value for _, _, value in points))
    rows = [{"position": position, "value": value / divisor} for position, _, value in points]
    strips = []
    for group in _groups(points, _MOST_TIPS):
        _, name, value = max(group, key=lambda point: point[2])
        tip = f"{name}: {quantity(value, METRICS[metric].unit)}"
        strips.append({"from": group[0][0] - 0.5, "to": group[-1][0] + 0.5, "tip": tip})
    scale = alt.Scale(domain=[points[0][0] - 0.5, points[-1][0] + 0.5], nice=False, zero=False)
    base = alt.Chart(data(rows)).encode(
        x=alt.X("position:Q", title="Layer, in running order", scale=scale, axis=alt.Axis(tickMinStep=1)),
        y=alt.Y("value:Q", title=title),
    )
    return alt.layer(
        base.mark_area(opacity=0.2, interpolate="step", color=BLUE, aria=False),
        base.mark_line(strokeWidth=1.4, interpolate="step", color=BLUE, aria=False),
        *_hover_strips(strips),
    ).properties(width=WIDTH, height=170)


def in_order(times_s: Sequence[float]) -> Any:
    """Plots each sample's time. Of many, the line is the median of neighbours and the shade their range."""
    alt = altair()
    divisor, title = axis_unit("latency_s", max(times_s))
    samples = list(enumerate(times_s, 1))
    rows, strips = [], []
    for group in _groups(samples, _MOST_POINTS):
        times = sorted(time_s / divisor for _, time_s in group)
        rows.append({"sample": group[0][0], "time": times[len(times) // 2], "low": times[0], "high": times[-1]})
    for group in _groups(samples, _MOST_TIPS):
        (first, _), (last, _) = group[0], group[-1]
        slowest = quantity(max(time_s for _, time_s in group), "s")
        tip = f"Sample {first}: {slowest}" if first == last else f"Samples {first} to {last}: at most {slowest}"
        strips.append({"from": first - 0.5, "to": last + 0.5, "tip": tip})
    scale = alt.Scale(nice=False, zero=False)
    base = alt.Chart(data(rows)).encode(x=alt.X("sample:Q", title="Sample", scale=scale, axis=alt.Axis(tickMinStep=1)))
    return alt.layer(
        base.mark_area(color=GREEN, opacity=0.2, aria=False).encode(y=alt.Y("low:Q", title=title), y2=alt.Y2("high:Q")),
        base.mark_line(color=GREEN, strokeWidth=1.4, aria=False).encode(y=alt.Y("time:Q")),
        *_hover_strips(strips),
    ).properties(width=WIDTH, height=_HEIGHT)


def distributions(samples: Mapping[str, Sequence[float]]) -> Any:
    """Draws a histogram for each name, scaled to its own tallest bin. Times far apart share a logarithmic axis."""
    alt = altair()
    start, end = _span(list(samples.values()))
    divisor, title = axis_unit("latency_s", end)
    is_logarithmic = 0 < 5 * start < end

    def time_at(place: float) -> float:
        return float(
            start * (end / start) ** (place / _BINS) if is_logarithmic else start + (end - start) * place / _BINS
        )

    edges_s = [time_at(number) for number in range(1, _BINS)]
    room = 0.62 if any(samples) else 1.0  # the rest of each band holds the name
    bins = []
    for band, times_s in enumerate(samples.values()):
        counts = Counter(bisect.bisect(edges_s, time_s) for time_s in times_s if time_s < end)
        for number, count in counts.items():
            sides = {"from": time_at(number) / divisor, "to": time_at(number + 0.9) / divisor}
            heights = {"top": band + 1 - room * count / max(counts.values()), "bottom": band + 1}
            tip = f"{count:,} of {len(times_s):,} samples took about {quantity(time_at(number + 0.5), 's')}"
            bins.append(sides | heights | {"colour": PALETTE[band % len(PALETTE)], "tip": tip})
    kind = "log" if is_logarithmic else "linear"
    scale = alt.Scale(type=kind, domain=[start / divisor, end / divisor], nice=False, zero=False)
    x = alt.X("from:Q", title=title, scale=scale, axis=alt.Axis(grid=False, format=",.4~r"))
    y = alt.Y("top:Q", axis=None, scale=alt.Scale(domain=[len(samples), 0], nice=False))
    colour = alt.Color("colour:N", scale=None)
    layers = [
        alt.Chart(data(bins))
        .mark_rect()
        .encode(x=x, x2=alt.X2("to:Q"), y=y, y2=alt.Y2("bottom:Q"), color=colour, **tips())
    ]
    if names := [{"top": band, "name": shortened(name, 56)} for band, name in enumerate(samples) if name]:
        bands = alt.Chart(data(names)).encode(y=y)
        layers.append(bands.mark_rule(color=INK, opacity=0.3, aria=False))
        words = bands.mark_text(align="left", baseline="top", dy=5, aria=False)
        layers.append(words.encode(x=alt.XValue(2), text=alt.Text("name:N")))
    return alt.layer(*layers).properties(width=WIDTH + 30, height=max(_HEIGHT, 48 * len(samples)))


def outliers_caption(samples: Sequence[Sequence[float]]) -> str:
    """Says how many samples `distributions` leaves out."""
    end = _span(samples)[1]
    beyond = sum(time > end for times in samples for time in times)
    return f"Slower samples beyond the right edge: {beyond:,}." if beyond else ""


def _span(samples: Sequence[Sequence[float]]) -> tuple[float, float]:
    """Gives the ends of a histogram's axis, without far outliers, which would squeeze all else into one bin."""
    ordered = [sorted(times) for times in samples]
    fences = (min(t[-1], quantile(t, 0.75) + max(4 * (quantile(t, 0.75) - t[0]), 0.1 * t[0])) for t in ordered)
    return min(times[0] for times in ordered), max(fences) * (1 + 1e-6) or 1e-9


def _step(items: Sequence[object], most: int) -> int:
    return -(-len(items) // most)


def _groups(items: Sequence[Any], most: int) -> list[Sequence[Any]]:
    step = _step(items, most)
    return [items[start : start + step] for start in range(0, len(items), step)]


def _hover_strips(strips: list[dict[str, Any]]) -> list[Any]:
    """Gives invisible strips that carry a tooltip each, since a line has only one for its whole length."""
    if not strips:
        return []
    alt = altair()
    chart = alt.Chart(data(strips)).mark_rect(fill=INK, fillOpacity=0)
    return [chart.encode(x=alt.X("from:Q"), x2=alt.X2("to:Q"), **tips())]


def by_kind(points: Sequence[MemoryPoint]) -> Any:
    """Plots the memory of each kind of tensor over one step, stacked, and marks the peak."""
    alt, top = altair(), max(points, key=lambda point: sum(point.bytes))
    divisor, title = axis_unit("bytes", sum(top.bytes))
    kinds = [kind for kind in _STACKED if any(point.bytes[KINDS.index(kind)] for point in points)]
    levels = [
        {
            "x": point.position,
            "kind": MEMORY_STYLES[kind][0],
            "order": order,
            "size": point.bytes[KINDS.index(kind)] / divisor,
        }
        for order, kind in enumerate(kinds)
        for point in points
    ]
    x = alt.X(
        "x:Q",
        axis=alt.Axis(labels=False, ticks=False, grid=False),
        scale=alt.Scale(domain=[0, 1]),
        title="One step, in the order of its allocations",
    )
    scale = alt.Scale(domain=[0, 1.22 * sum(top.bytes) / divisor], nice=False)
    y = alt.Y("size:Q", title=title.replace("Size", "Tensors"), scale=scale)
    colours = alt.Scale(
        domain=[MEMORY_STYLES[kind][0] for kind in kinds], range=[MEMORY_STYLES[kind][1] for kind in kinds]
    )
    colour = alt.Color("kind:N", scale=colours, legend=alt.Legend(title=None, orient="top", columns=3))
    areas = alt.Chart(data(levels)).mark_area(aria=False).encode(x=x, y=y, color=colour, order=alt.Order("order:Q"))
    peak = alt.Chart(data([{"x": top.position, "size": sum(top.bytes) / divisor}])).encode(x=x, y=y)
    layers = [areas, peak.mark_point(shape="triangle-down", filled=True, color=INK, opacity=1, yOffset=-6, aria=False)]
    if phases := _phases(points):
        marks = alt.Chart(data(phases)).encode(x=x)
        layers.append(marks.mark_rule(color=INK, strokeDash=[2, 3], aria=False))
        names = marks.mark_text(align="left", baseline="top", dx=4, color=INK, aria=False)
        layers.append(names.encode(y=alt.YValue(2), text=alt.Text("phase:N")))
    strips = alt.Chart(data(_strips(points))).mark_rect(fill=INK, fillOpacity=0)
    layers.append(strips.encode(x=x, x2=alt.X2("to:Q"), **tips()))
    return alt.layer(*layers).properties(width=WIDTH + 30, height=190)


def _phases(points: Sequence[MemoryPoint]) -> list[dict[str, Any]]:
    """Gives where each phase begins, if there is room for its name."""
    starts = [next(group) for _, group in itertools.groupby(points, lambda point: point.phase)]
    ends = [*(point.position for point in starts[1:]), 1.1]
    return [
        {"x": point.position, "phase": point.phase}
        for point, end in zip(starts, ends, strict=True)
        if point.phase != "other" and (end - point.position) * WIDTH > text_px(point.phase)
    ]


def _strips(points: Sequence[MemoryPoint]) -> list[dict[str, Any]]:
    strips = []
    for number, group in itertools.groupby(points, lambda point: min(int(point.position * _STRIPS), _STRIPS - 1)):
        top = max(group, key=lambda point: sum(point.bytes))
        sizes = zip(KINDS, top.bytes, strict=True)
        parts = ", ".join(f"{kind} {quantity(size, 'B')}" for kind, size in sizes if size)
        tip = f"Up to {quantity(sum(top.bytes), 'B')}: {parts}"
        strips.append({"x": number / _STRIPS, "to": (number + 1) / _STRIPS, "tip": tip})
    return strips
