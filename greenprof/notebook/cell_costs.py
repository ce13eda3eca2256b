"""What `%greenprof` shows: the kernel's total, and what each profiled cell cost."""

from collections.abc import Sequence
from dataclasses import dataclass

from greenprof._util.names import is_automatic, shortened
from greenprof._util.privacy import masked
from greenprof.results.publishing import published
from greenprof.results.records.spending import Spending
from greenprof.results.result import Result, notes_of
from greenprof.results.run import Run
from greenprof.results.total import Total
from greenprof.results.units import quantity
from greenprof.totals.summing import known_sum, parts_of
from greenprof.views.page import Page, Table, known_columns
from greenprof.views.pages import total as total_page
from greenprof.views.sections import notes as cautions

_COLUMNS = "cell name code status wall_s share cpu_s peak_rss_delta_bytes energy_j energy_estimate_j"
_WIDEST = 48


@dataclass(frozen=True)
class CellCost:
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


def cost_of(
    number: int | None,
    source: str,
    spent: Sequence[Spending],
    made: Sequence[Result],
    error: BaseException | None,
    *,
    is_profiled_whole: bool,
) -> CellCost | None:
    """The sum of a cell's work. What ran inside other work is not added again."""
    if not (added := [part.added for part in parts_of(spent)]):
        return None
    names = dict.fromkeys(one.name for one in spent if not is_automatic(one.name))
    runs = sorted((run for run in made if isinstance(run, Run)), key=lambda run: run.started_at or 0.0)
    # What was not profiled is not ours to quote. A magic that is called as a function may have code around it.
    is_quotable = is_profiled_whole and "run_cell_magic" not in source
    profiled = source.splitlines() if is_quotable else [line.source for run in runs for line in run.records.lines]
    lines = (line.strip() for line in profiled if line.strip() and not line.startswith("%%"))
    peaks = [run.peak_rss_delta_bytes for run in runs if run.peak_rss_delta_bytes is not None]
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


def page(costs: Sequence[CellCost], total: Total) -> Page:
    total = published(total)
    figures, notes = cautions.placed(total_page.figures(total), notes_of(total))
    return Page(total.name, "", figures, notes, [_table(costs, total.wall_s)] if costs else [], [])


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
    return Table("Cost by cell", columns, rows, {"energy_estimate_j": "CPU energy (estimated)"}, " ".join(footer))
