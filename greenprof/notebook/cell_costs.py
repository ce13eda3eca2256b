"""The table that `%greenprof` shows: what each profiled cell cost."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from greenprof.results.history import HISTORY_LENGTH
from greenprof.results.nesting import outermost
from greenprof.results.result import Result
from greenprof.results.run import Run
from greenprof.results.units import quantity
from greenprof.views.page import Grid, known_columns

_COLUMNS = ["cell", "name", "code", "status", "wall_s", "share", "cpu_s", "peak_rss_delta_bytes", "energy_j"]
_WIDEST = 48


@dataclass(frozen=True)
class CellCost:
    cell: str
    name: str | None
    code: str
    status: str | None
    wall_s: float
    cpu_s: float
    peak_rss_delta_bytes: int | None
    energy_j: float | None
    is_profiled_whole: bool
    is_energy_whole: bool
    is_cut: bool  # the cell made more results than the history keeps


def cost_of(
    number: int | None,
    source: str,
    made: Sequence[Result],
    error: BaseException | None,
    *,
    is_profiled_whole: bool,
    is_cut: bool = False,
) -> CellCost | None:
    """The sum of the runs that a cell made. A run inside another is not added again, and nor is a merge."""
    runs = [result for result in made if isinstance(result, Run) and not result.records.ranks]
    if not (summed := outermost(runs)):
        return None
    names = dict.fromkeys(run.name for run in runs if not re.fullmatch(r"(cell|run) \d+", run.name))
    lines = (line.strip() for line in source.splitlines() if line.strip() and not line.startswith("%%"))
    peaks = [run.peak_rss_delta_bytes for run in summed if run.peak_rss_delta_bytes is not None]
    joules = [run.energy_j for run in summed if run.energy_j is not None]
    ending = None if error is None else "failed" if isinstance(error, Exception) else "interrupted"
    marks = [ending, None if is_profiled_whole else "part", f"last {HISTORY_LENGTH}" if is_cut else None]
    return CellCost(
        cell=f"[{number or ' '}]",
        name=_shortened(", ".join(names)) or None,
        code=_shortened(next(lines, "")),
        status=", ".join(filter(None, marks)) or None,
        wall_s=sum(run.wall_s for run in summed),
        cpu_s=sum(run.cpu_s for run in summed),
        peak_rss_delta_bytes=max(peaks, default=None),
        energy_j=sum(joules) if joules else None,
        is_profiled_whole=is_profiled_whole,
        is_energy_whole=all(run.energy_status == "measured" for run in summed),
        is_cut=is_cut,
    )


def table(costs: Sequence[CellCost]) -> Grid:
    total_s = sum(cost.wall_s for cost in costs)
    rows = [vars(cost) | {"share": cost.wall_s / total_s if total_s else None} for cost in costs]
    columns = known_columns(_COLUMNS, rows)
    rows = [row | {"name": row["name"] or "", "status": row["status"] or "ok"} for row in rows]
    return Grid("Cost by cell", columns, rows, footer=_footer(costs))


def _footer(costs: Sequence[CellCost]) -> str:
    totals = [
        f"wall time {quantity(sum(cost.wall_s for cost in costs), 's')}",
        f"CPU time {quantity(sum(cost.cpu_s for cost in costs), 's')}",
    ]
    if joules := [cost.energy_j for cost in costs if cost.energy_j is not None]:
        bound = "" if all(cost.is_energy_whole for cost in costs) else "at least "
        totals.append(f"energy {bound}{quantity(sum(joules), 'J')}")
    footer = f"Total: {', '.join(totals)}."
    if not all(cost.is_profiled_whole for cost in costs):
        footer += ' In a cell marked "part", only the profiled statements count.'
    if any(cost.is_cut for cost in costs):
        footer += f" Only a cell's last {HISTORY_LENGTH} results are kept, so the true total is higher."
        footer += " To count all of such a cell, put %%greenprofile on it."
    return footer


def _shortened(text: str) -> str:
    return text if len(text) <= _WIDEST else text[: _WIDEST - 1] + "…"
