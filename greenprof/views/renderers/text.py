"""Renders a page as text for a terminal, and as Markdown."""

import re
import sys
import textwrap

from tabulate import tabulate

from greenprof.views.page import Block, Code, Explorer, Page, Paragraph, Table, printable

_WIDTH = 100
_PLAINER = dict(zip("≈µ×–−·“”⚠", '~ux---""!', strict=True)) | {"…": "...", "±": "+/-", "→": "->", "≤": "<=", "≥": ">="}
_IN_NO_CODE_PAGE = "≈−≤≥→⚠"  # always replaced, since the text may go on to a log file


def for_stream(words: str, stream: object) -> str:
    """Replaces the characters that a stream cannot write. Windows redirects output in code pages such as cp1252."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    missing = (one for one in set(words) if one in _IN_NO_CODE_PAGE or not one.encode(encoding, "ignore"))
    return words.translate({ord(character): _PLAINER.get(character, ascii(character)[1:-1]) for character in missing})


def as_text(page: Page) -> str:
    """Renders a page's headline, without its tabs."""
    figures = [[figure.label, figure.value, figure.badge, figure.detail] for figure in page.figures]
    parts = [printable(page.title + (f"  ({page.subtitle})" if page.subtitle else "")), _paragraph(page.sentences())]
    parts.append(_aligned(figures, [False, True, False, False]))
    parts += (_paragraph(note.whole) for note in page.notes if note.is_warning)
    parts += map(table, page.all_tables())
    parts += (_paragraph(note.whole) for note in page.notes if not note.is_warning)
    parts.append(_paragraph(page.missing_sensor))
    return for_stream("\n\n".join(filter(None, parts)), sys.stdout)


def _paragraph(words: str) -> str:
    return textwrap.fill(printable(words), _WIDTH, break_on_hyphens=False)


def table(table: Table) -> str:
    """Renders a table with aligned columns."""
    body = _aligned([table.headings(), *map(table.cells, table.rows)], table.is_numeric())
    parts = [printable(table.title), body, printable(table.footer and f"  {table.footer}")]
    return for_stream("\n".join(filter(None, parts)), sys.stdout)


def _aligned(rows: list[list[str]], to_the_right: list[bool]) -> str:
    cells = [[for_stream(printable(cell), sys.stdout) for cell in row] for row in rows]
    sides = ["right" if is_right else "left" for is_right in to_the_right]
    text = tabulate(cells, tablefmt="plain", colalign=sides if cells else None, disable_numparse=True)
    return textwrap.indent(text, "  ")


def as_markdown(page: Page) -> str:
    """Renders a page's headline, and then the tables of its tabs."""
    figures = [
        {"figure": figure.label, "value": figure.value, "source": figure.badge, "detail": figure.detail}
        for figure in page.figures
    ]
    answer = (_with_code if page.quotes_code else _escaped)(page.sentences())
    parts = [f"# {_escaped(page.title)}", _escaped(page.subtitle), answer]
    parts.append(_markdown_block(Table("", ["figure", "value", "source", "detail"], figures)))
    headline: list[Block] = [*page.all_tables(), *page.notes]
    parts += map(_markdown_block, headline)
    for tab in page.tabs:
        if blocks := [text for text in map(_markdown_block, tab.build()) if text and text not in parts]:
            parts += [f"## {tab.title}", *blocks]
    return "\n\n".join(filter(None, parts)) + "\n"


def _escaped(value: str) -> str:
    value = printable(value).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", value)


def _with_code(value: str) -> str:
    parts = re.split(r"(`[^`<]+`)", printable(value))
    parts[::2] = map(_escaped, parts[::2])
    return "".join(parts)


def _markdown_block(block: Block) -> str:
    if isinstance(block, Paragraph):
        return f"> {_escaped(block.whole)}"
    if isinstance(block, Code):
        return f"**{_escaped(block.title)}**\n\n" + "\n".join(
            f"    {printable(line)}" for line in block.source.splitlines()
        )
    if isinstance(block, Explorer):
        return _markdown_block(block.grouped or block.table)
    if not isinstance(block, Table):
        return ""
    sides = ["right" if is_numeric else "left" for is_numeric in block.is_numeric()]
    head, *body = ([_escaped(cell) for cell in row] for row in [block.headings(), *map(block.cells, block.rows)])
    lines = tabulate(body, head, tablefmt="pipe", colalign=sides if body else None, disable_numparse=True)
    return "\n\n".join(filter(None, [block.title and f"**{_escaped(block.title)}**", lines, _escaped(block.footer)]))
