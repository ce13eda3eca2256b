"""A page's parts as HTML, in colours that follow the page they stand on."""

import functools
import re
from html import escape
from importlib import resources

from greenprof.results.frames import PlainRow as Row
from greenprof.results.metrics import METRICS
from greenprof.views.page import Code, Figure, Grid, Note, Page

_BADGE_COLOURS = {
    "measured": "46,158,107",
    "counted": "74,143,219",
    "unknown": "128,136,146",
    "off": "128,136,146",
}
_CAUTION_COLOUR = "227,154,45"


@functools.cache
def asset(name: str) -> str:
    return resources.files("greenprof.views").joinpath("assets", name).read_text(encoding="utf-8")


def style() -> str:
    return "<style>" + re.sub(r"\s*\n\s*", "", asset("panel.css")) + "</style>"


def text(value: str) -> str:
    """Escaped. JupyterLab would read two dollar signs as a formula unless each stands alone."""
    return escape(value.encode("utf-8", "replace").decode()).replace("$", "<span>$</span>")


def wrap(content: str) -> str:
    return f'<div class="gp tex2jax_ignore mathjax_ignore">{content}</div>'


def summary(page: Page) -> str:
    """The figures' styles are inline, since an untrusted notebook drops style sheets."""
    title = f'<b style="font-size:1.15em">{text(page.title)}</b> <span class="gp-dim">{text(page.subtitle)}</span>'
    figures = "".join(map(_figure, page.figures))
    return wrap(
        f'<div class="gp-head">{title}</div><div style="display:flex;flex-wrap:wrap;gap:8px">{figures}</div>'
        + "".join(map(table, page.lead))
        + "".join(map(note, page.notes))
    )


def _figure(figure: Figure) -> str:
    colour = _BADGE_COLOURS.get(figure.badge, _CAUTION_COLOUR)
    return (
        '<div style="flex:1 1 135px;border:1px solid rgba(128,136,146,.3);border-radius:8px;padding:8px 11px">'
        f'<div class="gp-label"><span class="gp-dim">{text(figure.label)}</span> '
        f'<span class="gp-badge" style="background-color:rgba({colour},.22)">{text(figure.badge)}</span></div>'
        f'<div style="font-size:1.6em;font-weight:600;overflow-wrap:anywhere">{text(figure.value)}</div>'
        f'<div class="gp-dim">{text(figure.detail)}</div></div>'
    )


def note(item: Note) -> str:
    body = re.sub(r"`([^`]+)`", r"<code>\1</code>", text(item.text))
    if item.lead:
        return f'<div class="gp-note gp-advice"><b>{text(item.lead)}.</b> {body}</div>'
    return f'<div class="gp-note {"gp-warning" if item.is_warning else "gp-dim"}">{body}</div>'


def plain_block(block: Note | Code | Grid) -> str:
    if isinstance(block, Code):
        return f"{heading(block.title)}<pre>{escape(block.source)}</pre>"
    return note(block) if isinstance(block, Note) else table(block)


def heading(title: str, caption: str = "") -> str:
    if not title and not caption:
        return ""
    return f'<div class="gp-heading"><b>{text(title)}</b> <span class="gp-dim">{text(caption)}</span></div>'


def table(grid: Grid, *, sortable: bool = False) -> str:
    """`sortable` adds each number's raw value, for the script that sorts."""
    under = {top: low for top, low in grid.stacked.items() if top in grid.columns and low in grid.columns}
    kinds = {
        column: ' class="gp-n"'
        if is_numeric
        else ' class="gp-w"'
        if column == "label" or (column == "name" and under)
        else ""
        for column, is_numeric in zip(grid.columns, grid.is_numeric(), strict=True)
        if column not in under.values()
    }
    shares = [column for column in kinds if column in METRICS and METRICS[column].unit == "share"]
    largest = {column: max((row.get(column) or 0 for row in grid.rows), default=0) for column in shares}

    def line(tag: str, texts: list[str], row: Row) -> str:
        contents, parts = dict(zip(grid.columns, map(text, texts), strict=True)), []
        for column, kind in kinds.items():
            value, content = row.get(column), contents[column]
            if column == "name":
                content = content.replace(".", ".<wbr>")
            if column == grid.code and row:
                content = f'<span class="gp-source">{content}</span>'
            if largest.get(column) and isinstance(value, int | float):
                content += f'<span class="gp-bar"><i style="width:{100 * value / largest[column]:.0f}%"></i></span>'
            if column in under:
                content += f"<small>{contents[under[column]]}</small>"
            order = f' data-v="{value:.6g}"' if sortable and isinstance(value, int | float) else ""
            parts.append(f"<{tag}{kind}{order}>{content}</{tag}>")
        return f"<tr>{''.join(parts)}</tr>"

    body = "".join(line("td", grid.cells(row), row) for row in grid.rows)
    footer = f'<div class="gp-dim gp-foot">{text(grid.footer)}</div>' if grid.footer else ""
    return (
        f'{heading(grid.title)}<div class="gp-scroll"><table><thead>{line("th", grid.headings(), {})}</thead>'
        f"<tbody>{body}</tbody></table></div>{footer}"
    )


def standalone_table(grid: Grid) -> str:
    return style() + wrap(table(grid))
