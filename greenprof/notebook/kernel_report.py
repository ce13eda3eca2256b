"""Implements `%greenreport`: it finds this kernel's notebook, adds the results that are not saved, and reports it."""

import contextlib
import http.client
import json
import math
import os
import re
import sys
import urllib.request
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from nbformat import v4

from greenprof._util.files import Destination
from greenprof._util.privacy import masked
from greenprof.errors import FileError, GreenprofError
from greenprof.formats import notebooks
from greenprof.formats.notebooks import code_cells
from greenprof.notebook.journal import Execution, Journal
from greenprof.reports import layout, notebook_cells
from greenprof.reports.cleaning import placeholder_output
from greenprof.reports.notebook_cells import fingerprints_in
from greenprof.reports.outputs import add_widget_state
from greenprof.reports.report import destination_of
from greenprof.results import embedding
from greenprof.results.result import Result
from greenprof.results.total import Total
from greenprof.totals import receipts
from greenprof.totals.total import total_of, work_in_results

_NO_FILE = "The notebook's file was not found, so this holds only the kernel's results. Name it with --notebook."
_PARTIAL = "<!-- This report lacks some outputs. -->"  # a cell's text or output cannot hold it unescaped
_UNSAVED = "This cell ran after the notebook was saved, so any output other than greenprof's results is left out."
# Lines that any two notebooks may have in common.
_COMMONPLACE = re.compile(
    r"\s*($|#|import\s|from\s+\S+\s+import\s|[%!](\w*load_ext|autoreload|matplotlib|pip|cd|greenprof|greenreport)\b)"
)
_SHORTEST_RANDOM_ID = 8  # a script may number its cells, and then their ids identify nothing
_TIMEOUT_S = 5
_COLAB_TIMEOUT_S = 30  # the browser sends the whole notebook


def write_report(shell: Any, journal: Journal, source: Path | None, named: Path | None) -> str:
    """Writes the report, and gives the message for the user. That stays in the notebook, so it is masked."""
    try:
        return masked(_write(shell, journal, source, named))
    except GreenprofError as error:
        raise type(error)(masked(str(error))) from error


def _write(shell: Any, journal: Journal, source: Path | None, named: Path | None) -> str:
    if source is None and (notebook := _from_colab()):
        name = notebook.metadata.get("colab", {}).get("name", "Notebook")
        target = destination_of(named, None)
        _write_notebook(notebook, _catch_up(notebook, math.inf, journal), Path(name), target)
        return f"Wrote {target.path} from the notebook that is open in Colab."
    source = source or _find_notebook(shell, journal)
    if source is None:
        target = destination_of(named, None)
        target.write(layout.results_report("greenprof report", journal.results(), _total(journal), [_NO_FILE]))
        return f"Wrote {target.path}. {_NO_FILE}"
    notebook = notebooks.read(source)
    target = destination_of(named, source, [source])
    behind = _catch_up(notebook, source.stat().st_mtime, journal)
    if behind and target.path.is_file() and _PARTIAL.encode() not in target.path.read_bytes():  # that report is whole
        target = destination_of(target.path.with_stem(f"{target.path.stem}-unsaved"), source, [source])
    _write_notebook(notebook, behind, source, target)
    advice = f"\n{_lack(behind)} Save the notebook, and run %greenreport again." if behind else ""
    return f"Wrote {target.path} from {source}.{advice}"


def _total(journal: Journal) -> Total:
    """Adds up the latest run of each cell, as a saved notebook would have it."""
    in_cells = [spending for execution in journal.executions() for spending in execution.spent]
    return total_of([*in_cells, *work_in_results(journal.results()).spendings], "Total")


def _from_colab() -> Any:
    """Gives the notebook that is open in Colab, if any. Colab keeps no file of it, but its page answers requests."""
    if messages := sys.modules.get("google.colab._message"):
        with contextlib.suppress(Exception):  # the interface is Colab's own, and may change
            content = messages.blocking_request("get_ipynb", timeout_sec=_COLAB_TIMEOUT_S)["ipynb"]
            return notebooks.parse(json.dumps(content), "The notebook")
    return None


def _write_notebook(notebook: Any, behind: int, source: Path, target: Destination) -> None:
    add_widget_state(notebook)
    target.write(
        notebook_cells.notebook_report(notebook, source, None, [_lack(behind)] * bool(behind)) + _PARTIAL * bool(behind)
    )


def _lack(cells: int) -> str:
    which = "1 cell" if cells == 1 else f"{cells} cells"
    return f"The notebook was not saved after {which} ran, so outputs other than greenprof's results are missing."


def _catch_up(notebook: Any, saved_at: float, journal: Journal) -> int:
    """Adds to a notebook, in memory, what has run since it was saved. Gives the number of cells that it lacked."""
    executions = journal.executions()
    cells = _cells_by_execution(code_cells(notebook), executions)
    from_this_kernel = set(map(embedding.fingerprint, journal.results()))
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

    held = {identity for cell in notebook.cells for identity in fingerprints_in(cell)}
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
    """Leaves out the earlier runs of cells. Without ids, a source that ran twice is taken for one cell."""
    last_of_source = {one.source.strip(): one for one in executions}
    return [one for one in executions if one in cells or one.cell_id or last_of_source[one.source.strip()] is one]


def _was_cleared(cell: Any, execution: Execution, saved_at: float) -> bool:
    """Says whether the user cleared a cell's output, which also takes its number away."""
    is_blank = cell.execution_count is None and not cell.outputs
    return is_blank and execution.ended_at is not None and saved_at >= execution.ended_at


def _is_saved(cell: Any, execution: Execution, saved_at: float, made: list[Result], from_this_kernel: set[str]) -> bool:
    """Says whether the file has this run of a cell. After a restart, Run All gives each cell its old number."""
    if execution.ended_at is None or cell.execution_count != execution.number:
        return False
    held = fingerprints_in(cell)
    if made and held & set(map(embedding.fingerprint, made)):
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
    cell.outputs = [] if was_silent or only_reports else [placeholder_output(_UNSAVED)]


def _outputs(results: list[Result], held: set[str]) -> list[Any]:
    missing = (result for result in results if embedding.fingerprint(result) not in held)
    return [v4.new_output("display_data", {embedding.MIME: embedding.pack(result)}) for result in missing]


@dataclass(frozen=True)
class _Evidence:
    """Counts what a file has in common with this kernel."""

    path: Path
    results: int
    cells_run: int
    cells_saved: int
    cells_shared: int

    @property
    def strength(self) -> tuple[int, int]:
        return self.results, self.cells_shared


def _find_notebook(shell: Any, journal: Journal) -> Path | None:
    """Finds this kernel's notebook, or gives None. It raises if unsure: a wrong one could give away private work."""
    served = _open_in_jupyter()
    if len(served) == 1:
        return served[0]
    names = served or _named_at_start(shell)
    named = [path for path in names if path.is_file()]
    folders = [] if served else [*(path.parent for path in names), Path(shell.starting_dir), Path.cwd()]
    files = dict.fromkeys([*named, *(path.resolve() for folder in set(folders) for path in folder.glob("*.ipynb"))])
    fitting = [one for one in _evidence(files, journal) if _fits(one, named)]
    best = sorted(one.path for one in fitting if one.strength == max(other.strength for other in fitting))
    if len(best) == 1:
        return best[0]
    if best and names:
        raise _unsure(f"{' and '.join(path.name for path in best)} hold the same cells")
    if named:
        raise _unsure(f"This kernel was started for {named[0].name}, but that file does not hold the cells that it ran")
    return None


def _fits(evidence: _Evidence, named: list[Path]) -> bool:
    if evidence.results:
        return True
    if evidence.path in named:
        return 2 * evidence.cells_shared > min(evidence.cells_run, evidence.cells_saved)
    # While the named file exists, it may be the notebook, not yet saved, with cells that were copied from this one.
    return not named and 0 < evidence.cells_shared == evidence.cells_run


def _evidence(files: Iterable[Path], journal: Journal) -> Iterable[_Evidence]:
    made = set(map(embedding.fingerprint, journal.results()))
    executions = journal.executions()
    for path in files:
        try:
            cells = code_cells(notebooks.read(path))
        except FileError:
            continue
        ids = {cell.id for cell in cells if len(cell.get("id", "")) >= _SHORTEST_RANDOM_ID}
        saved = {cell.source.strip() for cell in cells if _is_telling(cell.source)}
        by_id = {one.source.strip() for one in executions if one.cell_id in ids}
        run = by_id | {one.source.strip() for one in executions if _is_telling(one.source)}
        shared = by_id | (run & saved)
        held = {identity for cell in cells for identity in fingerprints_in(cell)} if shared and made else set()
        yield _Evidence(path, len(held & made), len(run), len(saved), len(shared))


def _is_telling(source: str) -> bool:
    return not all(map(_COMMONPLACE.match, source.splitlines()))


def _unsure(reason: str) -> GreenprofError:
    return GreenprofError(
        f"It is not sure which file is this notebook, so no report was written. {reason}. "
        "Save the notebook and try again, or name its file: %greenreport --notebook PATH"
    )


def _named_at_start(shell: Any) -> list[Path]:
    """Gives the notebook's path when the kernel started. After a rename, another notebook may have it."""
    variables = [shell.user_ns.get(name) for name in ("__vsc_ipynb_file__", "__session__")]
    names = [Path(name) for name in (*variables, os.environ.get("JPY_SESSION_NAME")) if isinstance(name, str)]
    # Some servers give a path from their own root, while the kernel starts in the notebook's folder.
    places = (place for name in names for place in (name, Path(shell.starting_dir, name.name)))
    return list(dict.fromkeys(place.resolve() for place in places if place.suffix == ".ipynb"))


def _open_in_jupyter() -> list[Path]:
    """Asks this kernel's Jupyter server which notebooks use it now. It gives none if the server cannot be asked."""
    try:
        from ipykernel.connect import get_connection_file

        connection = Path(get_connection_file())
        server = _own_server(connection.parent)
        sessions = _sessions(server) if server else []
        paths = [
            Path(server["root_dir"], session["path"]).resolve()
            for session in sessions
            if session["type"] == "notebook" and connection.stem == f"kernel-{(session['kernel'] or {}).get('id')}"
        ]
    except (OSError, RuntimeError, ValueError, LookupError, TypeError, http.client.HTTPException, psutil.Error):
        return []
    return [path for path in dict.fromkeys(paths) if path.is_file()]


def _own_server(runtime_folder: Path) -> dict[str, Any]:
    """Reads the file in which the server that started this kernel describes itself. No other server is asked."""
    files = (runtime_folder / f"jpserver-{parent.pid}.json" for parent in psutil.Process().parents())
    return next((json.loads(file.read_bytes()) for file in files if file.is_file()), {})


def _sessions(server: dict[str, Any]) -> list[dict[str, Any]]:
    request = urllib.request.Request(f"{server['url'].rstrip('/')}/api/sessions")
    if server.get("token"):
        request.add_unredirected_header("Authorization", f"token {server['token']}")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # the token is not for a proxy
    with direct.open(request, timeout=_TIMEOUT_S) as response:
        return list(json.load(response))
