"""Renders the parts of a page that need no script. Their layout is in inline styles, which any notebook keeps."""

import functools
import re
from html import escape
from importlib import resources

from greenprof.results.metrics import METRICS
from greenprof.results.result import PlainRow as Row
from greenprof.results.units import quantity
from greenprof.views.page import Code, Figure, Page, Paragraph, Ranking, Split, Table

_PLAIN_SOURCES = ("measured", "counted", "unknown")  # the others are marked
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


def summary(page: Page, *, has_tabs: bool = True) -> str:
    """Renders a page's headline. Where no tabs follow, its main tables do."""
    words = prose if page.quotes_code else text
    reasons = [reason for reason in page.reasons if reason]
    title = f'<b>{text(page.title)}</b> <span class="gp-dim">{text(page.subtitle)}</span>'
    parts = [f'<div class="gp-head">{title}</div>']
    if page.answer:
        parts.append(f'<div class="gp-answer" style="font-size:16px;font-weight:600">{words(page.answer)}</div>')
    parts += (f'<div class="gp-reason">{words(reason)}</div>' for reason in reasons[:1])
    parts += (note(one) for one in page.notes if one.is_warning)
    if figures := "".join(map(_figure, page.main_figures())):
        parts.append(f'<div class="gp-figures" style="display:flex;flex-wrap:wrap;gap:8px">{figures}</div>')
    if page.picture:
        parts.append(_split(page.picture) if isinstance(page.picture, Split) else _ranking(page.picture))
    if page.next_step:
        parts.append(f'<div class="gp-next"><b>Next step.</b> {prose(page.next_step)}</div>')
    if not (has_tabs and page.tabs):
        parts += map(table_html, page.tables)
    more = [f'<div class="gp-note">{words(reason)}</div>' for reason in reasons[1:]]
    return wrap("".join(parts) + _folded(more, [one for one in page.notes if not one.is_warning]))


def _folded(reasons: list[str], notes: list[Paragraph]) -> str:
    """Puts the further findings and the quiet notes behind one line."""
    findings = reasons + [note(one) for one in notes if one.lead]
    plain = [note(one) for one in notes if not one.lead]
    counts = [
        f"{len(some)} {noun}{'s' * (len(some) > 1)}" for some, noun in [(findings, "finding"), (plain, "note")] if some
    ]
    if not counts:
        return ""
    return f'<details class="gp-notes"><summary>{" and ".join(counts)}</summary>{"".join(findings + plain)}</details>'


def _figure(figure: Figure) -> str:
    badge = "" if figure.badge in _PLAIN_SOURCES else f' <span class="gp-badge">{text(figure.badge)}</span>'
    size = "1.55em" if len(figure.value) <= 12 else "1.15em"
    return (
        '<div class="gp-figure" style="flex:1 1 140px">'
        f'<div class="gp-label"><span class="gp-dim">{text(figure.label)}</span>{badge}</div>'
        f'<div class="gp-value" style="font-size:{size};font-weight:600">{text(figure.value)}</div>'
        f'<div class="gp-dim">{text(figure.detail)}</div></div>'
    )


def _ranking(ranking: Ranking) -> str:
    longest = max((bar.value for bar in ranking.bars), default=0) or 1
    rows = "".join(
        f'<div class="gp-rank"><span>{text(bar.name)}</span> <span><i style="display:block;height:10px;'
        f'width:{100 * bar.value / longest:.1f}%;background-color:{bar.colour}"></i></span> '
        f"<span>{text(bar.label)}</span></div>"
        for bar in ranking.bars
    )
    return rows and f'{heading(ranking.title)}<div class="gp-ranking">{rows}</div>'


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
    """Renders a short table. The viewer draws those in tabs."""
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
