"""Packs a page's tabs for the viewer, the script that shows them, and writes HTML files that hold it."""

import contextlib
import functools
import hashlib
import itertools
import json
import math
import re
from collections.abc import Callable
from html import escape
from typing import Any

from greenprof._util.privacy import masked
from greenprof.errors import describe
from greenprof.results.embedding import squeezed
from greenprof.results.metrics import METRICS
from greenprof.results.units import SCALES, is_rough
from greenprof.views.charts import drawing, rendering
from greenprof.views.page import Block, Chart, Code, Explorer, Page, Paragraph, Tab, Table, Tree
from greenprof.views.renderers import html

Model = dict[str, Any]
Draw = Callable[[Chart, bool], Model]  # the flag says that the chart has a row to itself

# Each needs only those before it.
_MODULES = ["dom", "units", "rows", "table", "icicle", "explorer", "charts", "tooltip", "printing", "tabs"]
_WIDE_PX = 780
_WITHOUT_SCRIPT = "The tabs need JavaScript. In Jupyter, trust this notebook to see them (Trust Notebook)."


def as_image(chart: Chart, is_alone: bool = False) -> Model:
    """Draws a chart as an SVG, which needs no library in the page. One that is alone also comes for a wide page."""
    wide = {"wideSvg": drawing.worker().call(rendering.svg, chart.build, _WIDE_PX)} if is_alone else {}
    return {"svg": drawing.worker().call(rendering.svg, chart.build)} | wide


def as_specification(chart: Chart, is_alone: bool) -> Model:
    """Gives a chart as Vega-Lite. That is quicker to make than an image, but the page must hold the library."""
    return {"spec": drawing.worker().call(rendering.specification, chart.build)}


def pack(page: Page, draw: Draw = as_image) -> str:
    """Builds the tabs, and gives them as the compressed text that the viewer reads."""
    tabs = [{"title": tab.title, "blocks": _blocks(tab, draw)} for tab in page.tabs]
    content = {"scales": SCALES, "tabs": tabs, "opens": page.opens}
    return squeezed(html.encodable(json.dumps(content, separators=(",", ":"), ensure_ascii=False)))


def mount_point(packed: str) -> str:
    """Gives the element in which `starter` will mount the viewer."""
    hint = f'<span class="gp-dim">{_WITHOUT_SCRIPT}</span>'
    return html.wrap(f'<div class="gp-viewer" data-script="{_version()}" data-packed="{packed}">{hint}</div>')


def starter() -> str:
    """Gives a script that mounts the viewers beside it. It leaves those of another release to their own script."""
    return f'<script>(() => {{\n{script()}\nmountBesideScript("{_version()}");\n}})()</script>'


def style() -> str:
    """Gives the CSS of a headline and of its tabs."""
    return html.css("panel.css") + html.css("viewer.css")


@functools.cache
def script() -> str:
    """Joins the viewer's modules into one script. Comments and indents are dropped, since every panel has a copy."""
    source = "\n".join(html.asset(f"viewer/{name}.js") for name in _MODULES)
    lines = (line.strip().removeprefix("export ") for line in source.splitlines())
    return "\n".join(line for line in lines if line and not re.match(r"//|import ", line))


@functools.cache
def _version() -> str:
    return hashlib.sha256(script().encode()).hexdigest()[:8]


def _blocks(tab: Tab, draw: Draw) -> list[Model]:
    try:
        return [
            _block(block, draw, is_alone=len(run) == 1)
            for _, neighbours in itertools.groupby(tab.build(), type)
            for run in [list(neighbours)]
            for block in run
        ]
    except Exception as error:  # a fault in one tab must not cost the user the others
        return [_block(Paragraph(f"This tab cannot be shown ({masked(describe(error))}).", is_warning=True), draw)]


def _block(block: Block, draw: Draw, *, is_alone: bool = False) -> Model:
    """Gives one block of a tab as the viewer's data."""
    if isinstance(block, Paragraph | Code):
        return {"kind": "text", "html": html.plain_block(block)}
    if isinstance(block, Table):
        return {"kind": "table"} | _table(block)
    if isinstance(block, Explorer):
        return _explorer(block)
    try:
        return {"kind": "chart", "title": block.title, "caption": block.caption} | draw(block, is_alone)
    except drawing.DrawingError as error:
        return _block(Paragraph(f"The chart “{block.title}” is left out. {masked(str(error))}"), draw)


def _explorer(explorer: Explorer) -> Model:
    grouped = explorer.grouped
    return {
        "kind": "explorer",
        "list": _table(explorer.table),
        "order": explorer.order,
        # The viewer sums the rows that pass its filter, so it needs only the columns.
        "groups": grouped and [_column(grouped, tag) | {"values": None} for tag in grouped.columns],
        "tree": explorer.tree and _tree(explorer.tree),
    }


def _tree(tree: Tree) -> Model:
    shape = {f"{key}s": [row[key] for row in tree.table.rows] for key in ("parent", "step", "colour")}
    return _table(tree.table) | shape | {"caption": tree.caption, "coloursParents": tree.colours_parents}


def _table(table: Table) -> Model:
    return {"title": table.title, "footer": table.footer, "columns": [_column(table, tag) for tag in table.columns]}


def _column(table: Table, tag: str) -> Model:
    """Gives a column's values. The viewer words a metric by its unit, and other amounts come with their `texts`."""
    place = table.columns.index(tag)
    column: Model = {"tag": tag, "label": table.headings()[place], "isNumeric": table.is_numeric()[place]}
    values = [row.get(tag) for row in table.rows]
    if tag in METRICS and tag not in table.formats and not any(is_rough(tag, row.get("source")) for row in table.rows):
        return column | {"unit": METRICS[tag].unit, "values": list(map(_brief, values))}
    texts = [table.cell(row, tag) for row in table.rows]
    if all(isinstance(value, int | float | None) and not isinstance(value, bool) for value in values):
        return column | {"isNumeric": True, "values": list(map(_brief, values)), "texts": texts}
    return column | {"values": texts, "isCode": tag == table.code}


def _brief(value: Any) -> Any:
    """Rounds a float to six digits, which is three more than the viewer shows."""
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value


def as_document(page: Page) -> str:
    """Renders a page as one HTML file that needs no network and no Python."""
    return document(page.title, html.summary(page) + (mount_point(pack(page)) if page.tabs else ""))


def document(title: str, body: str, extra_css: str = "", *, with_chart_library: bool = False) -> str:
    """Puts markup into an HTML file that has the viewer's styles and script."""
    library = ""
    if with_chart_library and ('class="gp-chart"' in body or 'class="gp-viewer"' in body):
        with contextlib.suppress(drawing.DrawingError):  # then the viewer says that a chart cannot be drawn
            library = f"<script>{_chart_library()}</script>"
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>{escape(html.encodable(title))} · greenprof</title>"
        f"<style>{style()}{html.css('document.css')}{extra_css}</style>"
        f"</head><body>{body}{library}{starter()}</body></html>\n"
    )


@functools.cache
def _chart_library() -> str:
    return drawing.worker().call(rendering.library).replace("</script", "<\\/script")


def chart_mount_point(spec: dict[str, Any]) -> str:
    """Gives the element in which the viewer will draw a chart from the user's notebook."""
    return f'<div class="gp-chart" data-spec="{escape(json.dumps(spec))}"></div>'
