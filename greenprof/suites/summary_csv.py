"""A suite's rows in the CSV columns that TinyEdgeBench uses, written and read."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from greenprof._util.files import read_text
from greenprof.errors import FileError
from greenprof.formats import spreadsheet
from greenprof.results.suite import CaseRow
from greenprof.suites.cases import SIMULATED
from greenprof.views import export

KEY = ("name", "operator", "precision", "backend")


@dataclass(frozen=True)
class Column:
    """A column that holds one of a row's figures, in a unit of its own."""

    field: str
    factor: float = 1

    def __call__(self, row: CaseRow) -> float | None:
        value = getattr(row, self.field)
        return value and value * self.factor


Columns = dict[str, Callable[[CaseRow], object]]

# TinyEdgeBench's columns in its order, and then ours.
SUMMARY: Columns = {
    "input_description": lambda row: row.inputs,
    "latency_ms": Column("median_s", 1e3),
    "throughput_ops_per_s": Column("flops_per_s"),
    "mean_abs_error": Column("mean_abs_error"),
    "max_abs_error": Column("max_abs_error"),
    "latency_median_ms": Column("median_s", 1e3),
    "latency_p90_ms": Column("p90_s", 1e3),
    "latency_std_ms": Column("std_s", 1e3),
    "valid_runs": lambda row: row.calls,
    "failed_runs": lambda row: None if row.status == "skipped" else int(not row.calls),
    "oom_runs": lambda row: None if row.status == "skipped" else int(row.out_of_memory),
    "peak_memory_mb": Column("peak_rss_bytes", 1e-6),
    "gpu_memory_allocated_mb": Column("peak_allocated_bytes", 1e-6),
    "gpu_memory_reserved_mb": Column("peak_reserved_bytes", 1e-6),
    "power_w": Column("power_w"),
    "energy_mj": Column("energy_per_call_j", 1e3),
    "edp_mj_ms": lambda row: row.energy_per_call_j and row.median_s and row.energy_per_call_j * row.median_s * 1e6,
    "preprocess_ms": lambda row: None,
    "inference_ms": Column("median_s", 1e3),
    "postprocess_ms": lambda row: None,
    "status": lambda row: row.status,
    "reason": lambda row: row.reason,
    "simulated": lambda row: row.simulated,
    "energy_status": lambda row: row.energy_status,
}
COMPARISON: Columns = {
    "baseline_latency_ms": Column("baseline_median_s", 1e3),
    "candidate_latency_ms": Column("median_s", 1e3),
    "speedup": Column("speedup"),
    "max_abs_error": Column("max_abs_error"),
    "reason": lambda row: row.reason,
}
_FIGURES = {heading: column for heading, column in SUMMARY.items() if isinstance(column, Column)}


def render(rows: Iterable[CaseRow], columns: Columns) -> str:
    import pandas as pd

    cells = [[*(getattr(row, key) for key in KEY), *(cell_of(row) for cell_of in columns.values())] for row in rows]
    return export.as_csv(pd.DataFrame(cells, columns=[*KEY, *columns], dtype=object).fillna(""))


def _is_header(cells: list[str]) -> bool:
    return {*KEY, "latency_ms"} <= set(cells)


def read(path: Path) -> Sequence[CaseRow]:
    table = spreadsheet.table(read_text(path, spreadsheet.kind("a suite's summary", _is_header)), str(path), _is_header)
    if table is None:
        raise FileError(f"{path} is not a suite's summary: it lacks the columns {', '.join(KEY)} and latency_ms.")
    lines = {number: dict(zip(table.header, cells, strict=False)) for number, cells in table.lines}
    numbers = (cells.get(heading, "") for cells in lines.values() for heading in _FIGURES)
    mark = spreadsheet.decimal_mark(numbers, table.delimiter, str(path))
    return [_row(cells, mark, f"{path}, line {number}") for number, cells in lines.items()]


def _row(cells: dict[str, str], mark: str, where: str) -> CaseRow:
    figures: dict[str, Any] = {}
    for heading, figure in _FIGURES.items():
        try:
            value = spreadsheet.number(cells.get(heading, ""), mark)
        except ValueError:
            raise FileError(f"{where}: {cells[heading]!r:.40} under {heading} is not a number.") from None
        if value is not None:
            figures.setdefault(figure.field, value / figure.factor)
    name, operator, precision, backend = (cells.get(key, "") for key in KEY)
    return CaseRow(
        name=name,
        operator=operator,
        precision=precision,
        backend=backend,
        inputs=cells.get("input_description", ""),
        simulated=precision in SIMULATED,
        status="ok" if figures.get("median_s") and cells.get("status", "ok") == "ok" else "skipped",
        reason=cells.get("reason") or None,
        **figures,
    )
