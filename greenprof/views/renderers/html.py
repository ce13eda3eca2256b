"""Renders the parts of a page that need no script. Their layout is in inline styles, which any notebook keeps."""

import functools
import re
from html import escape
from importlib import resources

from greenprof.results.metrics import METRICS
from greenprof.results.result import PlainRow as Row
from greenprof.results.units import quantity
from greenprof.views.page import Code, Figure, Page, Paragraph, Split, Table

_BADGE_COLOURS = {
    "measured": "46,158,107",
    "counted": "74,143,219",
    "unknown": "128,136,146",
    "off": "128,136,146",
}
_CAUTION_COLOUR = "227,154,45"
_UNBROKEN_LENGTH = 24
_SHORT = ' class="gp-short"'
_SURROGATE = re.compile(r"[\ud800-\udfff]")


@functools.cache
def asset(name: str) -> str:
    """Reads a file in `views/assets`."""
    return resources.files("greenprof.views").joinpath("assets", name).read_text(encoding="utf-8")


def css(name: str) -> str:
    """Gives a style sheet without comments or line breaks, since every output in a notebook holds a copy."""
    return re.sub(r"\s*\n\s*|/\*.*?\*/", "", asset(name), flags=re.DOTALL)


def style() -> str:
    """Gives the <style> element that a headline needs."""
    return f"<style>{css('panel.css')}</style>"


def encodable(value: str) -> str:
    """Replaces lone surrogates, which UTF-8 cannot hold."""
    return _SURROGATE.sub("\ufffd", value)


def text(value: str) -> str:
    """Escapes text. JupyterLab would read two dollar signs as a formula unless each stands alone."""
    return escape(encodable(value)).replace("$", "<span>$</span>")


def prose(value: str) -> str:
    """Escapes text, and shows what is between backticks as code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", text(value))


def wrap(content: str) -> str:
    """Puts markup in the element that greenprof's styles apply to, and that MathJax leaves alone."""
    return f'<div class="gp tex2jax_ignore mathjax_ignore">{content}</div>'


def summary(page: Page) -> str:
    """Renders a page's headline, which is all of it but the tabs."""
    title = f'<b style="font-size:1.15em">{text(page.title)}</b> <span class="gp-dim">{text(page.subtitle)}</span>'
    parts = [f'<div class="gp-head">{title}</div>']
    if page.answer:
        answer = prose(page.answer) if page.answer_quotes_code else text(page.answer)
        parts.append(f'<div class="gp-answer" style="margin:4px 0 10px">{answer}</div>')
    figures = "".join(map(_figure, page.figures))
    parts.append(f'<div class="gp-figures" style="display:flex;flex-wrap:wrap;gap:8px">{figures}</div>')
    if page.split:
        parts.append(_split(page.split))
    return wrap("".join([*parts, *map(table_html, page.lead), *map(note, page.notes)]))


def _figure(figure: Figure) -> str:
    colour = _BADGE_COLOURS.get(figure.badge, _CAUTION_COLOUR)
    size = "1.6em" if len(figure.value) <= 14 else "1.2em"
    content = (
        f'<div class="gp-label"><span class="gp-dim">{text(figure.label)}</span> '
        f'<span class="gp-badge" style="background-color:rgba({colour},.22)">{text(figure.badge)}</span></div>'
        f'<div class="gp-value" style="font-size:{size};font-weight:600">{text(figure.value)}</div>'
        f'<div class="gp-dim">{text(figure.detail)}</div>'
    )
    room, border = "1 1 150px", "128,136,146,.3"
    if figure.warnings:
        is_long = len(" ".join(figure.warnings)) > 100
        room, border = "4 1 460px" if is_long else "2 1 330px", f"{_CAUTION_COLOUR},.8"
        warnings = "".join(f"<div>⚠ {prose(warning)}</div>" for warning in figure.warnings)
        content = f'<div class="gp-warned"><div>{content}</div><div class="gp-warnings">{warnings}</div></div>'
    frame = f"flex:{room};border:1px solid rgba({border});border-radius:8px;padding:8px 11px"
    return f'<div class="gp-figure" style="{frame}">{content}</div>'


def _split(split: Split) -> str:
    whole = sum(part.value for part in split.parts)
    segments, keys = [], []
    for part in split.parts:
        share, amount = quantity(part.value / whole, "share"), quantity(part.value, METRICS[split.metric].unit)
        size = f"width:{100 * part.value / whole:.2f}%;height:16px"
        name = escape(encodable(f"{part.name}: {share}"))
        segments.append(f'<div style="{size};background-color:{part.colour}" title="{name}"></div>')
        keys.append(
            f'<span class="gp-key"><span style="color:{part.colour}">■</span> {text(part.name)} '
            f'<b>{text(share)}</b> <span class="gp-dim">{amount}</span></span>'
        )
    bar = f'<div class="gp-split" style="display:flex">{"".join(segments)}</div>'
    return f"{heading(split.title)}{bar}<div>{' '.join(keys)}</div>"


def note(item: Paragraph) -> str:
    if item.lead:
        return f'<div class="gp-note gp-advice"><b>{text(item.lead)}.</b> {prose(item.text)}</div>'
    return f'<div class="gp-note {"gp-warning" if item.is_warning else "gp-dim"}">{prose(item.text)}</div>'


def plain_block(block: Paragraph | Code | Table) -> str:
    if isinstance(block, Code):
        return f"{heading(block.title)}<pre>{escape(encodable(block.source))}</pre>"
    return note(block) if isinstance(block, Paragraph) else table_html(block)


def heading(title: str, caption: str = "") -> str:
    if not title and not caption:
        return ""
    return f'<div class="gp-heading"><b>{text(title)}</b> <span class="gp-dim">{text(caption)}</span></div>'


def table_html(table: Table) -> str:
    """Renders a short table in a headline. The viewer draws those in tabs."""
    kinds = [' class="gp-n"' if is_numeric else "" for is_numeric in table.is_numeric()]
    head = "".join(f"<th{kind}>{text(title)}</th>" for kind, title in zip(kinds, table.headings(), strict=True))

    def line(row: Row) -> str:
        cells = []
        for kind, column in zip(kinds, table.columns, strict=True):
            is_short = column != "name" and len(table.cell(row, column)) <= _UNBROKEN_LENGTH
            cells.append(f"<td{kind or _SHORT * is_short}>{_cell(table, row, column)}</td>")
        return f"<tr>{''.join(cells)}</tr>"

    footer = f'<div class="gp-dim gp-foot">{prose(table.footer)}</div>' if table.footer else ""
    return (
        f'{heading(table.title)}<div class="gp-scroll"><table><thead><tr>{head}</tr></thead>'
        f"<tbody>{''.join(map(line, table.rows))}</tbody></table></div>{footer}"
    )


def _cell(table: Table, row: Row, column: str) -> str:
    content, value = text(table.cell(row, column)), row.get(column)
    if column == table.code:
        return f"<code>{content}</code>"
    if column == "name":
        return content.replace(".", ".<wbr>")
    if column in METRICS and METRICS[column].unit == "share" and isinstance(value, int | float):
        return f'{content}<span class="gp-bar"><i style="width:{100 * min(value, 1):.1f}%"></i></span>'
    return content
