"""A page as one HTML file that needs no network and no Python."""

import contextlib
import functools
import json
from collections.abc import Iterable
from html import escape
from typing import Any

from greenprof.views.charts import drawing, rendering
from greenprof.views.page import Code, Page, Paragraph, Table
from greenprof.views.renderers import html, viewer


def render(page: Page) -> str:
    return whole(page.title, html.summary(page) + (viewer.holder(viewer.pack(page.tabs)) if page.tabs else ""))


def whole(title: str, body: str, style: str = "", *, with_chart_library: bool = False) -> str:
    library = ""
    if with_chart_library and ('class="gp-chart"' in body or 'class="gp-viewer"' in body):
        with contextlib.suppress(drawing.DrawingError):  # then the viewer says that a chart cannot be drawn
            library = f"<script>{_chart_library()}</script>"
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>{escape(html.encodable(title))} · greenprof</title>"
        f"<style>{viewer.style()}{html.css('document.css')}{style}</style>"
        f"</head><body>{body}{library}{viewer.starter()}</body></html>\n"
    )


@functools.cache
def _chart_library() -> str:
    return drawing.worker().call(rendering.library).replace("</script", "<\\/script")


def blocks(items: Iterable[Paragraph | Code | Table]) -> str:
    return "".join(map(html.plain_block, items))


def chart_holder(spec: dict[str, Any]) -> str:
    """A place for a chart from the user's notebook."""
    return f'<div class="gp-chart" data-spec="{escape(json.dumps(spec))}"></div>'
