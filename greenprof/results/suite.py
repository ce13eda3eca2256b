"""Defines `Suite`, the result of running a suite file."""

from collections.abc import Sequence

from greenprof.results.comparison import Status
from greenprof.results.metrics import under_names
from greenprof.results.records import Facts, record
from greenprof.results.result import Frame, Records, SummaryRow, Tabular, result_class


@record
class CaseRow:
    """Holds the outcome of one case of a suite, in one precision on one backend."""

    name: str
    operator: str
    precision: str
    backend: str
    inputs: str
    simulated: bool
    status: Status
    reason: str | None = None
    median_s: float | None = None
    p90_s: float | None = None
    std_s: float | None = None
    flops_per_s: float | None = None
    mean_abs_error: float | None = None
    max_abs_error: float | None = None
    peak_rss_bytes: float | None = None
    peak_allocated_bytes: float | None = None
    peak_reserved_bytes: float | None = None
    power_w: float | None = None
    energy_per_call_j: float | None = None
    baseline_median_s: float | None = None
    speedup: float | None = None
    calls: int | None = None
    out_of_memory: bool = False
    energy_status: str | None = None


@record
class SuiteRecords(Records):
    """Holds a suite's table."""

    table: Sequence[CaseRow]


@result_class
class Suite(Tabular):
    """Holds a row per case, precision and backend. `suite()` makes it, and so does comparing two suites' folders.

    output_dir, command, system: where its files are, the command that repeats it, and the machine.
    baseline: in a comparison, the first folder.
    table: `name`, `operator`, `precision`, `backend`, `inputs` and `simulated`; `status`, `reason` and `out_of_memory`;
        `calls`, `median_s`, `p90_s`, `std_s` and `flops_per_s`; `mean_abs_error` and `max_abs_error` against fp32 in
        NumPy; `peak_rss_bytes`, `peak_allocated_bytes` and `peak_reserved_bytes`; `power_w`, `energy_per_call_j` and
        `energy_status`; and in a comparison, `baseline_median_s` and `speedup`.
    """

    kind = "suite"

    output_dir: str | None = None
    command: str | None = None
    baseline: str | None = None
    system: Facts
    records: SuiteRecords

    table = Frame(CaseRow)

    def metrics(self) -> dict[str, int | float]:
        """Gives the totals, and every row's figures as `case/precision/backend/metric`, for any tracker."""
        rows = [([row.name, row.precision, row.backend], vars(row)) for row in self.records.table]
        return super().metrics() | under_names(rows)

    def _summary_rows(self) -> list[SummaryRow]:
        """Gives totals over the rows that ran."""
        ran = [row for row in self.records.table if row.median_s]
        errors = [row.max_abs_error for row in ran if row.max_abs_error is not None]
        calls = sum(row.calls or 0 for row in ran)
        return self._metric_rows({"calls": calls or None, "max_abs_error": max(errors, default=None)})
