"""`%greenreport`: the report of the notebook that this kernel runs."""

import contextlib
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from nbformat import v4

from greenprof._util.files import Destination
from greenprof._util.privacy import masked
from greenprof.errors import FileError, GreenprofError
from greenprof.formats import notebooks
from greenprof.formats.notebooks import code_cells
from greenprof.notebook import own_notebook
from greenprof.notebook.journal import Execution, Journal
from greenprof.reports import layout, notebook_cells, widgets
from greenprof.reports.images import as_output
from greenprof.reports.notebook_cells import identities_in
from greenprof.reports.report import destination_of
from greenprof.results import embedding as packing
from greenprof.results.result import Result
from greenprof.results.total import Total, total_of
from greenprof.totals import receipts
from greenprof.totals.total import of_results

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
        if text := own_notebook.open_in_colab():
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


# Brings a saved notebook up to date, in memory, with what the kernel has run since. Each result is in it once.

_UNSAVED = "This cell ran after the notebook was saved, so any output other than greenprof's results is left out."


def catch_up(notebook: Any, saved_at: float, journal: Journal) -> int:
    """Gives the number of cells whose latest run the saved notebook lacks."""
    executions = journal.executions()
    cells = _cells_by_execution(code_cells(notebook), executions)
    from_this_kernel = set(map(packing.fingerprint, journal.results()))
    is_own_notebook, behind = bool(cells), 0
    for execution in _latest(executions, cells):
        cell, made = cells.get(execution), journal.results_of(execution)
        if cell is None:
            if is_own_notebook and execution.started_at < saved_at:
                continue  # it was deleted or rewritten before the save
            if made or execution.spent:
                cells[execution] = v4.new_code_cell(execution.source)
                notebook.cells.append(cells[execution])
        elif _was_cleared(cell, execution, saved_at):
            del cells[execution]  # its results may hold source lines that the user has removed
            continue
        elif _is_saved(cell, execution, saved_at, made, from_this_kernel):
            continue
        is_over = execution.ended_at is not None  # the one that is not is writing the report
        behind += is_over and execution.number is not None
        if execution in cells:
            _reset(cells[execution], execution, saved_at)

    held = {identity for cell in notebook.cells for identity in identities_in(cell)}
    for execution, cell in cells.items():
        cell.outputs += _outputs(journal.results_of(execution), held)
        if execution.spent:
            cell.outputs.append(v4.new_output("display_data", receipts.bundle(execution.spent)))
    if strays := _outputs(journal.results_of(None), held):
        notebook.cells.append(v4.new_code_cell(outputs=strays))
    return behind


def _cells_by_execution(cells: list[Any], executions: list[Execution]) -> dict[Execution, Any]:
    """Pairs each saved cell with its latest run: by its id, or else by its source."""
    by_id = {cell.id: cell for cell in cells if "id" in cell}
    paired = {one: by_id.pop(one.cell_id) for one in executions if one.cell_id in by_id}
    ids_are_the_files = bool(paired)  # VS Code sends ids of its own
    taken = set(map(id, paired.values()))
    alike: defaultdict[str, list[Any]] = defaultdict(list)
    for cell in cells:
        if id(cell) not in taken and cell.source.strip():
            alike[cell.source.strip()].append(cell)
    candidates: defaultdict[str, list[Execution]] = defaultdict(list)
    for one in executions:
        if not (one.cell_id and ids_are_the_files):
            sources = (source.strip() for source in (one.source, *one.earlier_sources))
            candidates[next((source for source in sources if source in alike), "")].append(one)
    for source, twins in alike.items():
        latest = candidates[source][-len(twins) :]
        for one in list(latest):  # among cells with one source, the saved number tells which ran when
            if cell := next((cell for cell in twins if one.number and cell.execution_count == one.number), None):
                paired[one] = twins.pop(twins.index(cell))
                latest.remove(one)
        paired |= zip(latest, twins, strict=False)
    return paired


def _latest(executions: list[Execution], cells: dict[Execution, Any]) -> list[Execution]:
    """Where cells have no ids, a source that ran twice is taken for one cell that was run again."""
    last_of_source = {one.source.strip(): one for one in executions}
    return [one for one in executions if one in cells or one.cell_id or last_of_source[one.source.strip()] is one]


def _was_cleared(cell: Any, execution: Execution, saved_at: float) -> bool:
    """Clearing a cell's output also takes its number away."""
    is_blank = cell.execution_count is None and not cell.outputs
    return is_blank and execution.ended_at is not None and saved_at >= execution.ended_at


def _is_saved(cell: Any, execution: Execution, saved_at: float, made: list[Result], from_this_kernel: set[str]) -> bool:
    """The number alone cannot tell: after a restart, Run All gives each cell its old number."""
    if execution.ended_at is None or cell.execution_count != execution.number:
        return False
    held = identities_in(cell)
    if made and held & set(map(packing.fingerprint, made)):
        return True
    is_from_before_a_restart = bool(made) and bool(held - from_this_kernel)
    return saved_at >= execution.ended_at and not is_from_before_a_restart


def _reset(cell: Any, execution: Execution, saved_at: float) -> None:
    has_output = any(receipts.MIME not in output.get("data", {}) for output in cell.outputs)
    was_silent = cell.execution_count and not has_output and cell.source.strip() == execution.source.strip()
    if saved_at < execution.started_at:  # otherwise the file has the newer source
        cell.source = execution.source
    cell.execution_count = execution.number
    only_reports = re.fullmatch(r"\s*(%(load_ext|greenreport)\b.*\s*)+", execution.source)
    cell.outputs = [] if was_silent or only_reports else [as_output(_UNSAVED)]


def _outputs(results: list[Result], held: set[str]) -> list[Any]:
    missing = (result for result in results if packing.fingerprint(result) not in held)
    return [v4.new_output("display_data", {packing.MIME: packing.pack(result)}) for result in missing]
