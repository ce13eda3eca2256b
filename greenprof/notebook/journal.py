"""Records the cells that this kernel has run, and the results that each made, for `%greenprof` and `%greenreport`."""

import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psutil

from greenprof._util.names import is_automatic, shortened
from greenprof._util.privacy import masked
from greenprof.results.history import origin_of, runs
from greenprof.results.publishing import published
from greenprof.results.records.spending import Spending
from greenprof.results.result import Result, notes_of
from greenprof.results.run import Run
from greenprof.results.total import Total
from greenprof.results.units import quantity
from greenprof.totals import ledger
from greenprof.totals.summing import contributions_of, known_sum
from greenprof.views.page import Page, Paragraph, Table, known_columns, paragraphs_of
from greenprof.views.pages.total import total_figures

_COLUMNS = "cell name code status wall_s share cpu_s peak_rss_delta_bytes energy_j energy_estimate_j"
OF_THE_NOTEBOOK = 'For the work in the saved notebook, from before a restart too, use gp.total("NOTEBOOK.ipynb").'
_WIDEST = 48
_MOST_CELLS, _MOST_EDITS = 5000, 20


@dataclass(frozen=True)
class CellCost:
    """Holds one row of the table that `%greenprof` shows."""

    cell: str
    name: str | None
    code: str
    status: str | None
    wall_s: float
    cpu_s: float | None
    peak_rss_delta_bytes: int | None
    energy_j: float | None
    energy_estimate_j: float | None
    is_profiled_whole: bool


@dataclass(eq=False)
class Execution:
    """Records one run of one cell. Its times are by the calendar, so that they compare with a file's."""

    cell_id: str | None  # not every front end sends one
    source: str
    started_at: float
    ended_at: float | None = None
    number: int | None = None
    earlier_sources: tuple[str, ...] = ()  # what ran under the same id before, latest first
    spent: Sequence[Spending] = ()  # this includes work whose result has been dropped, or that failed and has none


class Journal:
    """Records each run of a cell, with the results that it made and what it cost."""

    def __init__(self, history: list[str]) -> None:
        """Starts from IPython's `history`, which has the cells from before greenprof was loaded."""
        self._executions: dict[object, Execution] = {}
        self._running: Execution | None = None
        self._makers: weakref.WeakKeyDictionary[Result, Execution | None] = weakref.WeakKeyDictionary()
        self._costs: dict[object, CellCost] = {}
        self._recall(history)
        ledger.take_recent()

    def _recall(self, history: list[str]) -> None:
        """Records earlier cells. IPython keeps no times, so each is dated by the last result made up to its end."""
        made_at = {origin_of(result).cell_number: origin_of(result).made_at for result in runs()}
        known_at = psutil.Process().create_time()
        for number, source in enumerate(history):
            known_at = made_at.get(number, known_at)
            if source.strip():
                self._executions[number] = Execution(None, source, known_at, known_at, number)
        self._makers.update({result: self._executions.get(origin_of(result).cell_number) for result in runs()})

    def cell_began(self, info: Any) -> None:
        self._running = None
        self._claim_new_results()  # a thread or a widget made these, between cells
        ledger.take_recent()
        self._open(info, time.time())

    def cell_ended(self, info: Any, number: int | None, error: BaseException | None, *, is_profiled: bool) -> None:
        """Records the end of a cell. `is_profiled` says that one run covers all of it."""
        if self._running is None and info is None:
            return
        execution = self._running or self._adopt(info)
        execution.number, execution.ended_at = number, time.time()
        made = self.results_of(execution)
        self._running = None
        execution.spent = ledger.take_recent()
        if cost := _cost_of(number, execution.source, execution.spent, made, error, is_profiled_whole=is_profiled):
            _keep(self._costs, execution.cell_id or execution, cost)

    def executions(self) -> list[Execution]:
        """Gives the runs of cells, oldest first. A cell with an id is here once, with its latest run."""
        return sorted(self._executions.values(), key=lambda execution: execution.started_at)

    def results_of(self, execution: Execution | None) -> list[Result]:
        """Gives the results of one run of a cell that `runs()` still has. None gives those of no known cell."""
        self._claim_new_results()
        return [result for result in runs() if self._makers.get(result) is execution]

    def results(self) -> list[Result]:
        """Gives all results but those of a cell that has been run again since."""
        self._claim_new_results()
        latest = {None, *self._executions.values()}
        return [result for result in runs() if self._makers.get(result) in latest]

    def costs(self) -> list[CellCost]:
        return list(self._costs.values())

    def _open(self, info: Any, started_at: float) -> Execution:
        self._running = execution = Execution(getattr(info, "cell_id", None), info.raw_cell, started_at)
        if previous := self._executions.get(execution.cell_id):
            execution.earlier_sources = tuple(dict.fromkeys([previous.source, *previous.earlier_sources]))[:_MOST_EDITS]
        _keep(self._executions, execution.cell_id or execution, execution)
        return execution

    def _adopt(self, info: Any) -> Execution:
        """Opens the cell that loaded greenprof. It began unseen, so only IPython's history has it, without its id."""
        key, last = next(reversed(self._executions.items()), (None, None))
        if last is None or last.source.strip() != info.raw_cell.strip():
            return self._open(info, time.time())
        del self._executions[key]
        adopted = self._open(info, last.started_at)
        self._makers.update(dict.fromkeys([result for result in runs() if self._makers.get(result) is last], adopted))
        return adopted

    def _claim_new_results(self) -> None:
        new = [result for result in runs() if result not in self._makers]
        self._makers.update(dict.fromkeys(new, self._running))


def _keep(entries: dict[object, Any], key: object, entry: object) -> None:
    entries[key] = entry
    if len(entries) > _MOST_CELLS:
        del entries[next(iter(entries))]


def _cost_of(
    number: int | None,
    source: str,
    spent: Sequence[Spending],
    made: Sequence[Result],
    error: BaseException | None,
    *,
    is_profiled_whole: bool,
) -> CellCost | None:
    """Adds up a cell's work. What ran inside other work is not added again."""
    if not (added := [part.added for part in contributions_of(spent)]):
        return None
    names = dict.fromkeys(one.name for one in spent if not is_automatic(one.name))
    profiles = sorted((run for run in made if isinstance(run, Run)), key=lambda run: run.started_at or 0.0)
    # What was not profiled is not ours to quote. A magic that is called as a function may have code around it.
    is_quotable = is_profiled_whole and "run_cell_magic" not in source
    profiled = source.splitlines() if is_quotable else [line.source for run in profiles for line in run.records.lines]
    lines = (line.strip() for line in profiled if line.strip() and not line.startswith("%%"))
    peaks = [run.peak_rss_delta_bytes for run in profiles if run.peak_rss_delta_bytes is not None]
    ending = None if error is None else "failed" if isinstance(error, Exception) else "interrupted"
    return CellCost(
        cell=f"[{number or ' '}]",
        name=shortened(masked(", ".join(names)), _WIDEST) or None,
        code=shortened(masked(next(lines, "")), _WIDEST),
        status=", ".join(filter(None, [ending, None if is_profiled_whole else "part"])) or None,
        wall_s=sum(one.wall_s for one in added),
        cpu_s=known_sum(one.cpu_s for one in added),
        peak_rss_delta_bytes=max(peaks, default=None),
        energy_j=known_sum(one.energy_j for one in added),
        energy_estimate_j=known_sum(one.estimate_j.value for one in added if one.estimate_j),
        is_profiled_whole=is_profiled_whole,
    )


def cost_page(costs: Sequence[CellCost], total: Total) -> Page:
    """Lays out what `%greenprof` shows: the kernel's total, and what each profiled cell cost."""
    total = published(total)
    tables = [_table(costs, total.wall_s)] if costs else []
    notes = [*paragraphs_of(notes_of(total)), Paragraph(OF_THE_NOTEBOOK)]
    return Page(title=total.name, figures=total_figures(total), notes=notes, tables=tables)


def _table(costs: Sequence[CellCost], total_s: float) -> Table:
    rows = [vars(cost) | {"share": cost.wall_s / total_s if total_s else None} for cost in costs]
    columns = known_columns(_COLUMNS.split(), rows)
    rows = [row | {"name": row["name"] or "", "status": row["status"] or "ok"} for row in rows]
    footer = []
    if not all(cost.is_profiled_whole for cost in costs):
        footer.append('In a cell marked "part", only the profiled statements count.')
    if (earlier_s := total_s - sum(cost.wall_s for cost in costs)) > 0.001 * total_s:
        footer.append(
            f"The total also has {quantity(earlier_s, 's')} from earlier work, such as earlier runs of cells."
        )
    return Table(
        "Cost by cell",
        columns,
        rows,
        {"energy_estimate_j": "CPU energy (estimated)", "cell": "In [ ]"},
        " ".join(footer),
    )
