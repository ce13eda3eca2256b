"""Memory by kind over one step, stacked."""

import itertools
from collections.abc import Sequence
from typing import Any

from greenprof.results.records.memory import KINDS, MemoryKind, MemoryPoint
from greenprof.results.units import quantity
from greenprof.views.charts.base import WIDTH, altair, axis_unit, data, text_px, tips
from greenprof.views.colours import AMBER, BLUE, GREEN, GREY, INK, PINK, VIOLET

LOOKS = {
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


def by_kind(points: Sequence[MemoryPoint]) -> Any:
    alt, top = altair(), max(points, key=lambda point: sum(point.bytes))
    divisor, title = axis_unit("bytes", sum(top.bytes))
    kinds = [kind for kind in _STACKED if any(point.bytes[KINDS.index(kind)] for point in points)]
    levels = [
        {"x": point.position, "kind": LOOKS[kind][0], "order": order, "size": point.bytes[KINDS.index(kind)] / divisor}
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
    colours = alt.Scale(domain=[LOOKS[kind][0] for kind in kinds], range=[LOOKS[kind][1] for kind in kinds])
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
    """Where each begins, if there is room for its name."""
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
