"""Renders a notebook as a report: its cells in order, under a summary of the results that they hold."""

import contextlib
import re
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from nbconvert.filters import Highlight2HTML
from nbconvert.preprocessors import HighlightMagicsPreprocessor
from pygments.formatters import HtmlFormatter

from greenprof._util.privacy import masked
from greenprof.errors import FileError, describe, warnings_ignored
from greenprof.reports import layout
from greenprof.reports.cleaning import placeholder
from greenprof.reports.outputs import OutputRenderer, joined_streams
from greenprof.results import embedding
from greenprof.totals import receipts
from greenprof.totals.total import total_of, work_in_notebook
from greenprof.views.page import Paragraph
from greenprof.views.renderers import html


def notebook_report(notebook: Any, source: Path, title: str | None = None, notes: Sequence[str] = ()) -> str:
    """Gives the report of the notebook that is saved as `source`. `notes` are warnings to open it with."""
    title, folder = title or _take_title(notebook) or source.stem, source.parent
    body = _Body(notebook, folder)
    with warnings_ignored():
        cells = "".join(map(body.cell, notebook.cells))
    work = work_in_notebook(notebook, title)
    total = total_of(work.spendings, title, work.notes)
    return layout.report_html(title, body.items(), total, f"<h2>Notebook</h2>{cells}", notes, _code_colours())


def _take_title(notebook: Any) -> str | None:
    """Takes a plain top heading out of the notebook's first Markdown cell, if that starts with one."""
    first = next((cell for cell in notebook.cells if cell.cell_type == "markdown"), None)
    if first is None or not (match := re.match(r"\s*# +([^\n$<\[`*]+?)[ #]*(?:\n|\Z)", first.source)):
        return None
    first.source = first.source[match.end() :]
    return match[1]


def results_in(cell: Any) -> list[Any]:
    """Gives the results that a cell's outputs hold."""
    return [embedding.unpack(packed) for packed in _packed_in(cell)]


def fingerprints_in(cell: Any) -> set[str]:
    """Gives the fingerprints of those of a cell's results that can be read."""
    fingerprints = set()
    for packed in _packed_in(cell):
        with contextlib.suppress(FileError):
            fingerprints.add(embedding.fingerprint(embedding.unpack(packed)))
    return fingerprints


def _packed_in(cell: Any) -> list[str]:
    return [o.data[embedding.MIME] for o in cell.get("outputs", []) if embedding.MIME in o.get("data", {})]


class _Body:
    """Turns cells into HTML, and gathers the results that it meets."""

    def __init__(self, notebook: Any, folder: Path) -> None:
        language = notebook.metadata.get("language_info", {})
        self._highlight = Highlight2HTML(language.get("pygments_lexer", language.get("name")))
        self._magics = HighlightMagicsPreprocessor()
        self._renderer = OutputRenderer(notebook, folder)
        self._items: dict[str, layout.ReportItem] = {}
        self._code_cells = 0

    def items(self) -> list[layout.ReportItem]:
        return list(self._items.values())

    def cell(self, cell: Any) -> str:
        if cell.cell_type == "code":
            return self._code_cell(cell)
        if cell.cell_type == "markdown":
            return f'<div class="nb-cell nb-text">{self._renderer.markdown_cell(cell)}</div>'
        return f'<div class="nb-cell"><pre>{escape(cell.get("source", ""))}</pre></div>'

    def _code_cell(self, cell: Any) -> str:
        self._code_cells += 1
        place = f"Cell {self._code_cells}"
        outputs = "".join(self._output(output, place) for output in joined_streams(cell.outputs))
        if not cell.source.strip():
            return f'<div class="nb-cell">{outputs}</div>' if outputs else ""
        state = "" if cell.metadata.get("jupyter", {}).get("source_hidden") else " open"
        source = f'<details class="nb-code"{state}><summary>{place}</summary>{self._code(cell.source)}</details>'
        return f'<div class="nb-cell">{source}{outputs}</div>'

    def _code(self, source: str) -> str:
        if source.startswith("%%greenprofile"):  # the lexer leaves the body of a magic that it does not know plain
            return str(self._highlight(source[1:])).replace("%", "%%", 1)
        return str(self._highlight(source, self._magics.which_magic_language(source)))

    def _output(self, output: Any, place: str) -> str:
        marks = embedding.marks_of(output)
        # The report draws its own viewer, from the data in the result's first output.
        if marks.get("viewer") or receipts.MIME in output.get("data", {}):
            return ""
        if embedding.MIME not in output.get("data", {}):
            return self._foreign(output)
        try:
            result = embedding.unpack(output.data[embedding.MIME])
        except FileError as error:
            return html.wrap(html.note(Paragraph(masked(str(error)), is_warning=True))) + self._foreign(output)
        key = embedding.fingerprint(result)
        if key in self._items:  # shown twice, it still counts once
            return layout.result_html(layout.ReportItem(result), is_folded=True)
        self._items[key] = layout.ReportItem(result, place, f"result-{len(self._items)}")
        return layout.result_html(self._items[key], is_folded=marks.get("brief", False))

    def _foreign(self, output: Any) -> str:
        try:
            return self._renderer.output(output)
        except Exception as error:  # any library may have written it, and it must cost only its own place
            return placeholder(f"An output is left out, since it could not be read ({masked(describe(error))}).")


def _code_colours() -> str:
    def rules(style: str) -> str:
        return "".join(HtmlFormatter(style=style).get_token_style_defs(".highlight"))

    light, dark = rules("default"), rules("github-dark")
    return (
        f"@media print,(prefers-color-scheme:light){{{light}}}@media screen and (prefers-color-scheme:dark){{{dark}}}"
    )
