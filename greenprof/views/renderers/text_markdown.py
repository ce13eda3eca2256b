"""A page as Markdown: its summary, then the tables of its tabs."""

import re

from tabulate import tabulate

from greenprof.views.page import Block, Code, Explorer, Page, Paragraph, Table
from greenprof.views.renderers.text import printable


def as_markdown(page: Page) -> str:
    figures = [
        {"figure": figure.label, "value": figure.value, "source": figure.badge, "detail": figure.detail}
        for figure in page.figures
    ]
    answer = _with_code(page.answer) if page.answer_quotes_code else _escaped(page.answer)
    parts = [f"# {_escaped(page.title)}", _escaped(page.subtitle), answer]
    parts.append(_block(Table("", ["figure", "value", "source", "detail"], figures)))
    headline: list[Block] = [*page.figure_warnings(), *page.tables(), *page.notes]
    parts += map(_block, headline)
    for tab in page.tabs:
        if blocks := [text for text in map(_block, tab.build()) if text]:
            parts += [f"## {tab.title}", *blocks]
    return "\n\n".join(filter(None, parts)) + "\n"


def _escaped(value: str) -> str:
    value = printable(value).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", value)


def _with_code(value: str) -> str:
    parts = re.split(r"(`[^`<]+`)", printable(value))
    parts[::2] = map(_escaped, parts[::2])
    return "".join(parts)


def _block(block: Block) -> str:
    if isinstance(block, Paragraph):
        return f"> {_escaped(block.whole)}"
    if isinstance(block, Code):
        return f"**{_escaped(block.title)}**\n\n" + "\n".join(
            f"    {printable(line)}" for line in block.source.splitlines()
        )
    if isinstance(block, Explorer):
        return _block(block.grouped or block.grid)
    if not isinstance(block, Table):
        return ""
    sides = ["right" if is_numeric else "left" for is_numeric in block.is_numeric()]
    head, *body = ([_escaped(cell) for cell in row] for row in [block.headings(), *map(block.cells, block.rows)])
    lines = tabulate(body, head, tablefmt="pipe", colalign=sides if body else None, disable_numparse=True)
    return "\n\n".join(filter(None, [block.title and f"**{_escaped(block.title)}**", lines, _escaped(block.footer)]))
