"""`%greenreport`: the report of the notebook that this kernel runs."""

import contextlib
import math
from pathlib import Path
from typing import Any

from greenprof._util.files import Destination
from greenprof._util.privacy import masked
from greenprof.errors import FileError, GreenprofError
from greenprof.formats import notebooks
from greenprof.notebook import front_ends, own_notebook
from greenprof.notebook.catching_up import catch_up
from greenprof.notebook.journal import Journal
from greenprof.reports import layout, notebook_cells, widgets
from greenprof.reports.report import destination_of
from greenprof.results.total import Total, total_of
from greenprof.totals.total_work import of_results

_NO_FILE = "The notebook's file was not found, so this holds only the kernel's results. Name it with --notebook."


def write(shell: Any, journal: Journal, source: Path | None, named: Path | None) -> str:
    """Gives what the user should be told. Like an error's message, that stays in the notebook."""
    try:
        return masked(_write(shell, journal, source, named))
    except GreenprofError as error:
        raise type(error)(masked(str(error))) from error


def _write(shell: Any, journal: Journal, source: Path | None, named: Path | None) -> str:
    if source is None and (notebook := _from_colab()):
        name = notebook.metadata.get("colab", {}).get("name", "Notebook")
        target = destination_of(named, None)
        _write_notebook(notebook, math.inf, journal, Path(name), target)
        return f"Wrote {target.path} from the notebook that is open in Colab."
    source = source or own_notebook.find(shell, journal)
    if source is None:
        target = destination_of(named, None)
        target.write(layout.of_results("greenprof report", journal.results(), _total(journal), [_NO_FILE]))
        return f"Wrote {target.path}. {_NO_FILE}"
    notebook = notebooks.read(source)
    target = destination_of(named, source, [source])
    behind = _write_notebook(notebook, source.stat().st_mtime, journal, source, target)
    advice = f"\n{_lack(behind)} Save the notebook, and run %greenreport again." if behind else ""
    return f"Wrote {target.path} from {source}.{advice}"


def _total(journal: Journal) -> Total:
    """Of the latest run of each cell, as a saved notebook would have it."""
    in_cells = [spending for execution in journal.executions() for spending in execution.spent]
    return total_of([*in_cells, *of_results(journal.results()).spendings], "Total")


def _from_colab() -> Any:
    with contextlib.suppress(FileError):
        if text := front_ends.open_in_colab():
            return notebooks.parse(text, "The notebook")
    return None


def _write_notebook(notebook: Any, saved_at: float, journal: Journal, source: Path, target: Destination) -> int:
    behind = catch_up(notebook, saved_at, journal)
    widgets.add_live_state(notebook)
    target.write(notebook_cells.render(notebook, source.stem, source.parent, [_lack(behind)] * bool(behind)))
    return behind


def _lack(cells: int) -> str:
    which = "1 cell" if cells == 1 else f"{cells} cells"
    return f"The notebook was not saved after {which} ran, so outputs other than greenprof's results are missing."
