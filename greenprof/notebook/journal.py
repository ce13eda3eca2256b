"""Which cell made which result, for `%greenprof` and `%greenreport`."""

import os
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from greenprof.files import write_atomically
from greenprof.results import embedding as packing
from greenprof.results.frames import PlainRow as Row
from greenprof.results.history import runs
from greenprof.views import report
from greenprof.views.page import Grid, known_columns

_COSTS = ("wall_s", "cpu_s", "peak_rss_delta_bytes", "energy_j")
_MOST_CELLS = 5000


@dataclass(frozen=True)
class _Origin:
    cell_id: str | None
    source: str
    number: int | None


class Journal:
    def __init__(self) -> None:
        self._origins: weakref.WeakKeyDictionary[Any, _Origin | None] = weakref.WeakKeyDictionary(dict.fromkeys(runs()))
        self._costs: dict[Any, Row] = {}

    def cell_ended(self, outcome: Any) -> None:
        origin = _Origin(getattr(outcome.info, "cell_id", None), outcome.info.raw_cell, outcome.execution_count)
        new = [result for result in runs() if result not in self._origins]
        self._origins.update(dict.fromkeys(new, origin))
        if whole := max((one for one in new if one.kind == "run"), key=lambda run: run.wall_s, default=None):
            lines = [line.strip() for line in origin.source.splitlines() if line.strip() and not line.startswith("%%")]
            row = {"cell": f"[{origin.number}]", "code": (lines or [""])[0][:48]} | {
                t: getattr(whole, t) for t in _COSTS
            }
            self._costs[origin.cell_id or object()] = row  # a cell that is run again keeps one row
            if len(self._costs) > _MOST_CELLS:
                del self._costs[next(iter(self._costs))]

    def costs(self) -> Grid | None:
        total_s = sum(row["wall_s"] for row in self._costs.values())
        rows = [row | {"share": row["wall_s"] / total_s} for row in self._costs.values()]
        columns = known_columns(["cell", "code", "wall_s", "share", *_COSTS[1:]], rows)
        return Grid("Cost by cell", columns, rows) if rows else None

    def write_report(self, notebook: Path | None, target: Path) -> list[str]:
        """The saved notebook, with the results that it does not hold yet. Gives what the user should know."""
        from greenprof.notebook import report_html as export

        if notebook is None:
            note = (
                "The notebook's file was not found, so this holds only the kernel's results. Name it with --notebook."
            )
            write_atomically(target, report.of_results("greenprof report", runs(), [note]))
            return [note]
        saved = export.read(notebook)
        held = {packing.fingerprint(result) for cell in saved.cells for result in export.results_in(cell)}
        latest = {origin.cell_id: origin for result in runs() if (origin := self._origins.get(result))}
        missing: dict[_Origin | None, list[Any]] = {}
        for result in runs():
            origin = self._origins.get(result)
            is_superseded = origin is not None and origin.cell_id is not None and latest[origin.cell_id] is not origin
            if packing.fingerprint(result) not in held and not is_superseded:
                missing.setdefault(origin, []).append(result)
        for origin, results in missing.items():
            _add(saved, origin, results)
        count = sum(map(len, missing.values()))
        notes = [f"Results that the saved notebook does not hold come from the kernel: {count}."] * bool(count)
        write_atomically(target, export.render(saved, notebook.stem, notebook.parent, notes))
        return notes


def _add(notebook: Any, origin: _Origin | None, results: list[Any]) -> None:
    from nbformat import v4

    cell = next((c for c in notebook.cells if origin and origin.cell_id and c.get("id") == origin.cell_id), None)
    if cell is None or cell.cell_type != "code":
        notebook.cells.append(cell := v4.new_code_cell())
    if origin and (cell.source, cell.execution_count) != (origin.source, origin.number):
        cell.source, cell.outputs = origin.source, []  # what was saved is from an earlier run of the cell
    cell.outputs += [v4.new_output("display_data", {packing.MIME: packing.pack(result)}) for result in results]


def notebook_path(shell: Any) -> Path | None:
    """Front ends name it in different places, and none follows a rename."""
    names = [
        shell.user_ns.get("__vsc_ipynb_file__"),
        shell.user_ns.get("__session__"),
        os.environ.get("JPY_SESSION_NAME"),
    ]
    paths = (path for name in names if isinstance(name, str) for path in (Path(name), Path(Path(name).name)))
    return next((path for path in paths if path.suffix == ".ipynb" and path.is_file()), None)
