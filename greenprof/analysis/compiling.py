"""Tells a compiler's one-off cost from one that keeps coming."""

import itertools
from collections import defaultdict
from typing import NamedTuple

from greenprof.results.records.compilations import Compilation
from greenprof.results.run import Run


class Recompiling(NamedTuple):
    """Describes the recompilations of the function that has the most of them."""

    rows: list[Compilation]
    keeps_coming: bool
    fallback: Compilation | None  # where torch gave up on it
    most_further: float | None  # how many more torch allows

    @property
    def wall_s(self) -> float:
        return sum(row.wall_s for row in self.rows)


def recompiling(run: Run) -> Recompiling | None:
    """Finds a function that was compiled again more than once. A single time is how a size becomes dynamic."""
    by_function: dict[tuple[object, ...], list[Compilation]] = defaultdict(list)
    for row in run.records.compilations:
        if row.kind == "recompile" and row.cause != "mode":  # there are only so many modes
            by_function[row.compiler, row.function, row.line if row.compiler == "torch" else None].append(row)
    repeated = [rows for rows in by_function.values() if len(rows) > 1]
    if not (rows := max(repeated, key=lambda rows: sum(row.wall_s for row in rows), default=None)):
        return None
    last, limit = rows[-1], run.records.recompile_limit
    fallback = next(
        (row for row in run.records.compilations if (row.cause, row.function) == ("limit", last.function)), None
    )
    # They have stopped if the run went on for much longer than it ever did between two of them.
    between_s = max(later.start_s - row.start_s - row.wall_s for row, later in itertools.pairwise(rows))
    after_s = (
        run.wall_s - sum(row.wall_s for row in run.records.compilations if row.start_s >= last.start_s) - last.start_s
    )
    keeps_coming = not fallback and after_s <= 3 * between_s + 0.05 * run.wall_s
    most_further = max(0, limit - 1 - len(rows)) if limit and last.compiler == "torch" else None
    return Recompiling(rows, keeps_coming, fallback, most_further)
