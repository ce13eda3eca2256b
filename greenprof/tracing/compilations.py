"""Keeps a profile's compilations, and takes their time out of the phases, steps and layers that it fell in."""

import dataclasses
import sys
import threading
from collections import defaultdict
from collections.abc import Callable

from greenprof._util import stacks
from greenprof._util.origins import is_users
from greenprof.results.records.compilations import Compilation
from greenprof.results.records.memory import PhaseName
from greenprof.results.records.notes import Failures

_MOST_ROWS = 1000


class CompileLog:
    """Is told of compilations by the files in `libraries`.

    `book` is told of each stretch of compile time as it ends, and gives the phase that it fell in.
    """

    def __init__(self, now: Callable[[], float], book: Callable[[float], PhaseName | None], failures: Failures) -> None:
        self.now, self._book, self._failures = now, book, failures
        self.phases_s: dict[str, float] = defaultdict(float)
        self.recompile_limit: int | None = None
        self._rows: list[Compilation] = []
        self._stretches: dict[int, list[tuple[float, float]]] = defaultdict(list)  # by thread, those in no row yet

    def failed(self, error: Exception) -> None:
        self._failures.add("Following compilations", error)

    def add_time(self, wall_s: float) -> None:
        """Adds compile time that ends now. It may hold stretches that were added before, which count once."""
        stretches, began_at = self._stretches[threading.get_ident()], self.now() - wall_s
        counted_s = 0.0
        while stretches and stretches[-1][0] + stretches[-1][1] / 2 >= began_at:
            counted_s += stretches.pop()[1]
        stretches.append((began_at, max(wall_s, counted_s)))
        if (added_s := wall_s - counted_s) > 0 and (phase := self._book(added_s)):
            self.phases_s[phase] += added_s

    def add(self, row: Compilation) -> None:
        """Adds a row. It gets the time that has been added since the last, unless it is a graph break."""
        stretches = [] if row.kind == "graph break" else self._stretches.pop(threading.get_ident(), [])
        start_s = stretches[0][0] if stretches else self._rows[-1].start_s if self._rows else self.now()
        wall_s = sum(wall_s for _, wall_s in stretches)
        if len(self._rows) < _MOST_ROWS:
            self._rows.append(dataclasses.replace(row, start_s=start_s, wall_s=wall_s))
        else:
            self._extend_last(wall_s)

    def add_to_last(self) -> None:
        """Gives the time since the last row to the latest compilation, as for its backward pass."""
        self._extend_last(sum(wall_s for _, wall_s in self._stretches.pop(threading.get_ident(), [])))

    def _extend_last(self, wall_s: float) -> None:
        places = (place for place in reversed(range(len(self._rows))) if self._rows[place].kind != "graph break")
        if (place := next(places, None)) is not None:
            self._rows[place] = dataclasses.replace(self._rows[place], wall_s=self._rows[place].wall_s + wall_s)

    def rows(self, started_at: float) -> list[Compilation]:
        return [dataclasses.replace(row, start_s=max(0.0, row.start_s - started_at)) for row in self._rows[:]]


def users_line() -> tuple[str | None, int | None]:
    """Gives the innermost line of the user's code in this thread."""
    frames = stacks.outward_from(sys._getframe())
    frame = next((frame for frame in frames if is_users(frame.f_code.co_filename)), None)
    return (frame.f_code.co_filename, frame.f_lineno) if frame else (None, None)
