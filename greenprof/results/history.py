"""Keeps the most recent results of this process."""

from __future__ import annotations

import time
import weakref
from collections import deque
from typing import TYPE_CHECKING, NamedTuple, overload

from greenprof._util.shells import running_cell
from greenprof.errors import ArgumentError, suggestion
from greenprof.results import upward
from greenprof.results.result import Result

if TYPE_CHECKING:
    from IPython.lib.pretty import RepresentationPrinter

    from greenprof.results.loading import AnyResult

HISTORY_LENGTH = 100


class Origin(NamedTuple):
    """Says when a result was made, and in which cell."""

    made_at: float
    cell_number: int | None  # in IPython's history


_history: deque[AnyResult] = deque(maxlen=HISTORY_LENGTH)
_origins: weakref.WeakKeyDictionary[Result, Origin] = weakref.WeakKeyDictionary()


class RunList(list["AnyResult"]):
    """Lists results, and shows itself as a table."""

    def __repr__(self) -> str:
        return upward.history(self, as_html=False) if self else "No runs yet."

    def _repr_pretty_(self, printer: RepresentationPrinter, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str | None:
        return upward.history(self, as_html=True) if self else None


def remember(result: AnyResult) -> None:
    """Adds a result to those that `runs()` gives."""
    _origins[result] = Origin(time.time(), running_cell())
    _history.append(result)


def origin_of(result: Result) -> Origin:
    """Says where a result in the history came from, so that the extension can place those from before it."""
    return _origins[result]


@overload
def runs() -> RunList: ...
@overload
def runs(name: str) -> AnyResult: ...
def runs(name: str | None = None) -> RunList | AnyResult:
    """Gives this process's last 100 results, oldest first.

    name: give only the latest result that has this name.

    >>> with gp.profile("sorting"):
    ...     numbers = sorted(range(1000))
    >>> gp.runs("sorting") is gp.runs()[-1]
    True
    """
    kept = RunList(_history)
    if name is None:
        return kept
    latest = {result.name: result for result in kept}
    if not isinstance(name, str) or name not in latest:
        raise ArgumentError(f"No run is called {name!r}. {suggestion(name, reversed(latest))}")
    return latest[name]
