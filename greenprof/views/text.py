"""A page's summary for a terminal."""

import re
import textwrap

from tabulate import tabulate

from greenprof.views.page import Grid, Page

_WIDTH = 100
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(value: str) -> str:
    """With control characters spelt out, so that a name cannot break a line or drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], value)


def render(page: Page) -> str:
    figures = [[figure.label, figure.value, figure.badge, figure.detail] for figure in page.figures]
    parts = [printable(page.title + (f"  ({page.subtitle})" if page.subtitle else "")), _paragraph(page.answer)]
    parts.append(_aligned(figures, [False, True, False, False]))
    parts += (_paragraph(note.whole) for note in page.figure_warnings())
    parts += map(table, page.tables())
    parts += (_paragraph(note.whole) for note in page.notes)
    parts.append(_paragraph(page.without_tabs))
    return "\n\n".join(filter(None, parts))


def _paragraph(words: str) -> str:
    return textwrap.fill(printable(words), _WIDTH, break_on_hyphens=False)


def table(grid: Grid) -> str:
    body = _aligned([grid.headings(), *map(grid.cells, grid.rows)], grid.is_numeric())
    return "\n".join(filter(None, [printable(grid.title), body, printable(grid.footer and f"  {grid.footer}")]))


def _aligned(rows: list[list[str]], to_the_right: list[bool]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    sides = ["right" if is_right else "left" for is_right in to_the_right]
    text = tabulate(cells, tablefmt="plain", colalign=sides if cells else None, disable_numparse=True)
    return textwrap.indent(text, "  ")
