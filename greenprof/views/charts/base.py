"""Holds what the charts share: their size, their colours, and the way that they hold data."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

from greenprof.errors import require
from greenprof.results.metrics import METRICS
from greenprof.results.units import scale_for
from greenprof.views.page import GREY, PALETTE, printable

# The plot inside its axes. It is narrow enough to be read on a phone, and a wider page shows two side by side.
WIDTH = 350
_CHARACTER_PX = 5.8

# Vega looks values up in JavaScript objects, which already have these keys.
_RESERVED_BY_JAVASCRIPT = {
    *("constructor", "hasOwnProperty", "isPrototypeOf", "propertyIsEnumerable", "toLocaleString", "toString"),
    *("valueOf", "__proto__", "__defineGetter__", "__defineSetter__", "__lookupGetter__", "__lookupSetter__"),
}
_ZERO_WIDTH_SPACE = "\u200b"


def altair() -> Any:
    """Imports Altair, or says how to install it."""
    return require("altair", "altair")


def safe(text: str) -> str:
    """Gives a user's name in a form that Vega can draw."""
    return printable(text) + _ZERO_WIDTH_SPACE * (text in _RESERVED_BY_JAVASCRIPT)


def data(rows: Sequence[dict[str, Any]]) -> Any:
    """Gives rows as a chart's inline CSV, which is a third of the size of JSON records."""

    def written(value: Any) -> Any:
        if isinstance(value, str):
            return safe(value)
        return f"{value:.6g}" if isinstance(value, float) else value

    kinds = {column: "string" if isinstance(value, str) else "number" for column, value in rows[0].items()}
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(kinds)
    writer.writerows(map(written, row.values()) for row in rows)
    return {"values": text.getvalue(), "format": {"type": "csv", "parse": kinds}}


def tips() -> dict[str, Any]:
    """Gives the encodings that show a row's `tip`. In a static image, the description becomes the tooltip."""
    alt = altair()  # it takes 10 ms to turn a bare "tip:N" into a channel, so every chart names its channels
    return {"tooltip": alt.Tooltip("tip:N"), "description": alt.Description("tip:N")}


def axis_unit(metric: str, largest: float) -> tuple[float, str]:
    """Gives the divisor for a metric's values, and the axis title that goes with it."""
    divisor, unit = scale_for(largest, METRICS[metric].unit)
    return divisor, f"{METRICS[metric].label} ({unit})" if unit else METRICS[metric].label


def shortened(text: str, length: int) -> str:
    """Shortens a name by its start, since the end of a layer's path says most."""
    text = printable(text)
    return text if len(text) <= length else "…" + text[-(length - 1) :].lstrip(".")


def text_px(text: str) -> float:
    """Estimates the width of a label in pixels."""
    return len(text) * _CHARACTER_PX


def colours(shown: Iterable[str], ranked: Sequence[str]) -> Any:
    """Encodes a row's `kind` as a colour. The first of the `ranked` kinds get one each, and the rest are grey."""
    alt = altair()
    kinds = list(dict.fromkeys(shown))
    palette = {kind: colour for kind, colour in zip(ranked, PALETTE, strict=False) if kind in kinds}
    palette |= {kind: GREY for kind in kinds if kind not in palette}
    legend = alt.Legend(title=None, orient="top", columns=3, labelLimit=110) if len(palette) > 1 else None
    scale = alt.Scale(domain=list(map(safe, palette)), range=list(palette.values()))
    return alt.Color("kind:N", scale=scale, legend=legend)
