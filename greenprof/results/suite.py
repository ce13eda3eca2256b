"""The result of running a suite file."""

from typing import Any, Literal

from greenprof.results.result import Result
from greenprof.results.schema import Row, Table

_FIGURES = """median_s p90_s std_s flops_per_s mean_abs_error max_abs_error peak_rss_bytes peak_allocated_bytes
peak_reserved_bytes power_w energy_per_call_j baseline_median_s speedup"""


class Suite(Result):
    """A row per case, precision and backend. Made by `suite()`, and by `compare()` of two output folders."""

    _kind = "suite"

    output_dir: str | None
    command: str | None
    baseline: str | None
    system: dict[str, Any]

    table = Table(
        dict.fromkeys(("name", "operator", "precision", "backend", "inputs"), str)
        | {"simulated": bool, "status": Literal["ok", "failed", "skipped"], "reason": str | None}
        | dict.fromkeys(_FIGURES.split(), float | None)
        | {"calls": int | None, "out_of_memory": bool, "energy_status": str | None}
    )

    def _summary_rows(self) -> list[Row]:
        """Totals over the rows that ran."""
        ran = [row for row in self._rows("table") if row["median_s"]]
        errors = [row["max_abs_error"] for row in ran if row["max_abs_error"] is not None]
        calls = sum(row["calls"] or 0 for row in ran)
        return self._metric_rows({"calls": calls or None, "max_abs_error": max(errors, default=None)})

    def to_csv(self, path: Any = None, *, table: str = "table") -> str:
        return super().to_csv(path, table=table)
