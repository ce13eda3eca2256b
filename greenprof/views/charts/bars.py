"""Bars on an axis. Each one's name stands above it, so that a long name costs no width."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from greenprof.views.charts.base import WIDTH, altair, axis_unit, colours, data, shortened, tips
from greenprof.views.page import BLUE, GREY, INK

_ROW_PX = 34
_LINE_LENGTH = 60


class Bar(NamedTuple):
    name: str
    value: float
    label: str  # the value in words
    low: float | None = None
    high: float | None = None
    colour: str = BLUE
    kind: str = ""


def bars(items: Sequence[Bar], metric: str, *, reference: float | None = None, title: str | None = None) -> Any:
    """Bars from zero, each with its interval as a line. Bars that have a `kind` are coloured by it."""
    alt = altair()
    divisor, axis_title = axis_unit(metric, max(abs(bar.value) for bar in items))
    rows = [
        {
            "row": row,
            "text": f"{shortened(bar.name, max(20, _LINE_LENGTH - len(bar.label)))}: {bar.label}",
            "value": bar.value / divisor,
            "low": (bar.low or bar.value) / divisor,
            "high": (bar.high or bar.value) / divisor,
            "colour": bar.colour,
            "kind": bar.kind,
            "tip": f"{bar.name}: {bar.label}",
        }
        for row, bar in enumerate(items)
    ]
    kinds = list(dict.fromkeys(bar.kind for bar in items))
    colour = colours(kinds, kinds) if any(kinds) else alt.Color("colour:N", scale=None)
    base = alt.Chart(data(rows)).encode(y=alt.Y("row:O", axis=None))
    x = alt.X("value:Q", title=title or axis_title, axis=alt.Axis(grid=False))
    layers = [
        base.mark_bar(cornerRadius=2, height=12, yOffset=7).encode(x=x, color=colour, **tips()),
        base.mark_rule(color=INK, strokeWidth=2.5, yOffset=7, aria=False).encode(x=alt.X("low:Q"), x2=alt.X2("high:Q")),
        base.mark_text(align="left", dy=-7, aria=False).encode(x=alt.XValue(0), text=alt.Text("text:N")),
    ]
    if reference is not None:
        rule = alt.Chart(data([{"value": reference / divisor}])).mark_rule(color=GREY, strokeDash=[3, 3], aria=False)
        layers.insert(0, rule.encode(x=x))
    return alt.layer(*layers).properties(width=WIDTH + 30, height=_ROW_PX * len(rows))
