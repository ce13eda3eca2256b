"""Records all the work that this process has profiled, and saves it in the notebook.

Unlike the history, it forgets none: it folds many entries into one.
"""

import dataclasses
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from greenprof._util.clearing import ClearWatch
from greenprof._util.shells import running_cell, running_shell
from greenprof.results.records.spending import Spending
from greenprof.totals import receipts
from greenprof.totals.summing import contributions_of, folded

_FOLD_EVERY, _MOST_IN_A_CELL, _MOST_IN_A_RECEIPT = 250, 100, 20

_open_since: dict[object, float] = {}


class _EntryList:
    """Holds entries, and folds neighbours together when there are many."""

    def __init__(self) -> None:
        self.entries: list[Spending] = []
        self._fold_at = _FOLD_EVERY

    def add(self, entry: Spending) -> None:
        self.entries.append(entry)
        if len(self.entries) >= self._fold_at:
            self.entries = _with_runs_folded(self.entries, _MOST_IN_A_CELL)
            self._fold_at = len(self.entries) + _FOLD_EVERY


class CellEnding:
    """Runs an action that adds an output when a cell ends, with or without the extension.

    After `clear_output(wait=True)`, the next output would erase the user's. The action then waits for a later cell.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._shell: Any = None
        self._clears: ClearWatch | None = None

    def expect(self) -> bool:
        """Has `action` run once when this cell ends. False outside a notebook's kernel."""
        shell = running_shell()
        if getattr(shell, "kernel", None) is None:
            return False
        if self._shell is None:
            self._shell = shell
            shell.events.register("post_run_cell", self._cell_ended)
            self._clears = ClearWatch(shell)
        return True

    def reach(self) -> None:
        """Runs the action now that the cell has ended, unless a clearing is pending."""
        if self._shell is None or self._clears is None or is_output_captured():  # %%capture runs a cell within the cell
            return
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        is_clear_pending, self._clears.is_pending = self._clears.is_pending, False
        if not is_clear_pending:
            shell, self._shell = self._shell, None
            shell.events.unregister("post_run_cell", self._cell_ended)
            self._clears.close()
            self._action()

    def _cell_ended(self, _: object) -> None:
        # The extension calls `reach` itself, after its own profiles have ended.
        if self._shell and "greenprof" not in self._shell.extension_manager.loaded:
            self.reach()


def is_output_captured() -> bool:
    """Says whether `%%capture` is taking the cell's outputs."""
    return type(getattr(running_shell(), "display_pub", None)).__name__ == "CapturingDisplayPublisher"


_lock = threading.RLock()
_all, _recent, _unsaved = _EntryList(), _EntryList(), _EntryList()
_saved_with_a_result: set[float | None] = set()


def opened(key: object, started_at: float) -> None:
    """Notes that work has begun, which will hold whatever is entered until it is `closed`."""
    _open_since[key] = started_at
    cell_ending.expect()


def closed(key: object) -> None:
    """Notes that the work which was `opened` under this key has ended."""
    _open_since.pop(key, None)


def earliest_open() -> float | None:
    """Gives the start of the oldest work that is still running."""
    return min(_open_since.copy().values(), default=None)


def enter(spendings: Iterable[Spending]) -> None:
    """Records finished work, under the cell that is running."""
    is_in_notebook = cell_ending.expect()
    with _lock:
        for spending in spendings:
            entry = dataclasses.replace(spending, cell=running_cell())
            _all.add(entry)
            if entry.cell is not None:
                _recent.add(entry)
            if is_in_notebook:
                _unsaved.add(entry)


def entries() -> list[Spending]:
    """Gives all the work that has been recorded."""
    with _lock:
        return list(_all.entries)


def take_recent() -> list[Spending]:
    """Gives what has been entered since the last call."""
    global _recent
    with _lock:
        taken, _recent = _recent.entries, _EntryList()
    return taken


def note_as_saved(spendings: Iterable[Spending]) -> None:
    """Notes that a cell has ended with a result that holds this work, which then needs no receipt."""
    if _unsaved.entries and not is_output_captured():
        _saved_with_a_result.update(one.started_at for one in spendings if one.span_s)


def _save_in_notebook() -> None:
    """Adds an invisible output for the work that the cell's results do not hold, so that it outlives the kernel."""
    global _unsaved
    with _lock:
        needed = [part.whole for part in contributions_of(_unsaved.entries)]
        if len(needed) > _MOST_IN_A_RECEIPT:
            needed = _with_runs_folded(needed, 1)
        else:
            needed = [entry for entry in needed if entry.started_at not in _saved_with_a_result]
        _unsaved = _EntryList()
        _saved_with_a_result.clear()
    if needed:
        receipts.publish(needed)


cell_ending = CellEnding(_save_in_notebook)


def _with_runs_folded(spendings: Sequence[Spending], most: int) -> list[Spending]:
    """Folds each series of over `most` like entries into one, but never across the start of work that is open."""
    starts = list(_open_since.copy().values())

    def fold_key(entry: Spending) -> object:
        inside = sum(start <= (entry.started_at or 0) for start in starts)
        return entry.cell, entry.host, entry.grid, bool(entry.span_s), inside

    groups = [list(group) for _, group in itertools.groupby(spendings, fold_key)]
    return [entry for group in groups for entry in ([folded(group)] if len(group) > most else group)]


def _forget() -> None:
    global _all, _recent, _unsaved, _lock
    _all, _recent, _unsaved, _lock = _EntryList(), _EntryList(), _EntryList(), threading.RLock()
    _open_since.clear()


if hasattr(os, "register_at_fork"):  # a child's total is its own
    os.register_at_fork(after_in_child=_forget)
