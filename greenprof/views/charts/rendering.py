"""Renders a chart as a Vega-Lite specification, an SVG or a PNG. It runs in the worker, since vl-convert can abort."""

import itertools
import re
from collections.abc import Callable
from typing import Any

from greenprof.errors import require
from greenprof.views.charts.base import altair
from greenprof.views.page import INK

Build = Callable[[], Any]  # gives an Altair chart

_FONT = "Helvetica, Arial, sans-serif"  # vl-convert lays text out in a font with their widths
_GUIDE = {"labelColor": INK, "titleColor": INK, "labelFontSize": 11, "titleFontWeight": "normal", "aria": False}
_RULES = dict.fromkeys(["gridColor", "domainColor", "tickColor"], "rgba(128,136,146,0.25)")
_CONFIG = {
    "font": _FONT,
    "view": {"stroke": None},
    "axis": _GUIDE | _RULES | {"tickCount": 5},
    "axisY": {"minExtent": 34},
    "legend": _GUIDE | {"symbolType": "square", "symbolOpacity": 1, "offset": 18, "columnPadding": 16},
    "text": {"color": INK, "fontSize": 11},
    "title": {"color": INK, "anchor": "start", "fontSize": 12, "fontWeight": 600, "aria": False},
}
_LONG_DECIMAL = re.compile(r"(\d\.\d\d)\d+")
_DESCRIBED = re.compile(r'<(path|line) aria-label="([^"]*)"([^>]*)/>')
_NEEDLESS = re.compile(
    r' (class|role|aria-hidden|aria-roledescription|pointer-events|font-family)="[^"]*"'
    r'| (font-size="11px"|opacity="1"|stroke-width="1"|text-anchor="start"|transform="translate\(0,0\)")'
)


def specification(build: Build) -> dict[str, Any]:
    """Gives a chart's Vega-Lite. Checking it would take longer than drawing, so that is left to the tests."""
    with altair().utils.schemapi.debug_mode(False):
        spec = build().to_dict(validate=False)
    del spec["$schema"]  # the bundled Vega-Lite may be newer than Altair's, and would warn
    return dict(spec) | {"background": "transparent", "config": _CONFIG}


def svg(build: Build, width: int | None = None) -> str:
    """Draws a chart as an SVG, with a tooltip on each mark, and without the attributes that would double its size."""
    spec = specification(build) | ({"width": width} if width else {})
    image = str(_converter().vegalite_to_svg(spec, allowed_base_urls=[]))
    image = _DESCRIBED.sub(r"<\1\3><title>\2</title></\1>", image)
    image = re.sub(r"<[^>]*>", lambda tag: _LONG_DECIMAL.sub(r"\1", _NEEDLESS.sub("", tag[0])), image)
    image = re.sub(r'<path d="(M[-\d.,L]+Z?)"', lambda path: f'<path d="{_short_path(path[1])}"', image)
    image = re.sub(r'<path (d="M0,0h0v0h0Z"|d="" display="none")/>', "", image)
    return image.replace("<svg ", f'<svg font-family="{_FONT}" font-size="11px" ', 1)


def png(build: Build, title: str) -> bytes:
    """Draws a chart under its title, on white."""
    spec = specification(build) | {"background": "white", "padding": 12, "title": title}
    return bytes(_converter().vegalite_to_png(spec, scale=2, allowed_base_urls=[]))


def library() -> str:
    """Gives vega, Vega-Lite and Vega-Embed as one script."""
    return str(_converter().javascript_bundle())


def _converter() -> Any:
    return require("vl_convert", "vl-convert-python")


def _short_path(path: str) -> str:
    """Shortens an SVG path to tenths of a pixel, and to the one coordinate that changes in a line of steps."""
    points = [[f"{float(number):.1f}" for number in point.split(",")] for point in path.strip("MZ").split("L")]
    steps = (
        "" if [x, y] == last else f"H{x}" if y == last[1] else f"V{y}" if x == last[0] else f"L{x},{y}"
        for last, (x, y) in itertools.pairwise(points)
    )
    return f"M{','.join(points[0])}{''.join(steps)}{'Z' * path.endswith('Z')}"
