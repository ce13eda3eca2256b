"""The cells that this kernel has run, and the results that each made, for `%greenprof` and `%greenreport`."""

import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psutil

from greenprof.notebook.cell_costs import CellCost, cost_of
from greenprof.results.history import origin_of, runs
from greenprof.results.records.spending import Spending
from greenprof.results.result import Result
from greenprof.totals import ledger

_MOST_CELLS, _MOST_EDITS = 5000, 20


@dataclass(eq=False)
class Execution:
    """One run of one cell. Its times are by the calendar, so that they compare with a file's."""

    cell_id: str | None  # not every front end sends one
    source: str
    started_at: float
    ended_at: float | None = None
    number: int | None = None
    earlier_sources: tuple[str, ...] = ()  # what ran under the same id before, latest first
    spent: Sequence[Spending] = ()  # this includes work whose result has been dropped, or that failed and has none


class Journal:
    def __init__(self, history: list[str]) -> None:
        """IPython's `history` has the cells from before greenprof was loaded."""
        self._executions: dict[object, Execution] = {}
        self._running: Execution | None = None
        self._makers: weakref.WeakKeyDictionary[Result, Execution | None] = weakref.WeakKeyDictionary()
        self._costs: dict[object, CellCost] = {}
        self._recall(history)
        ledger.take_recent()

    def _recall(self, history: list[str]) -> None:
        """IPython keeps no times, so such a cell is dated by the last result that was made up to its end."""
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
        """`is_profiled` says that one run covers the whole cell."""
        if self._running is None and info is None:
            return
        execution = self._running or self._adopt(info)
        execution.number, execution.ended_at = number, time.time()
        made = self.results_of(execution)
        self._running = None
        execution.spent = ledger.take_recent()
        if cost := cost_of(number, execution.source, execution.spent, made, error, is_profiled_whole=is_profiled):
            _keep(self._costs, execution.cell_id or execution, cost)

    def executions(self) -> list[Execution]:
        """Oldest first. A cell with an id is here once, with its latest run."""
        return sorted(self._executions.values(), key=lambda execution: execution.started_at)

    def results_of(self, execution: Execution | None) -> list[Result]:
        """Those that `runs()` still has. `None` gives the results that no cell is known to have made."""
        self._claim_new_results()
        return [result for result in runs() if self._makers.get(result) is execution]

    def results(self) -> list[Result]:
        """Without those of a cell that has been run again since."""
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
        """The cell that loaded greenprof began unseen, so it is known only from IPython's history, without its id."""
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
