"""The result of setting candidates side by side."""

from typing import Any, Literal

from greenprof.results.result import Result
from greenprof.results.schema import Row, Table
from greenprof.results.upward import later

Verdict = Literal["baseline", "faster", "slower", "same", "unclear"]
EnergyVerdict = Literal["baseline", "less", "more", "same", "unclear"]

COPIED_METRICS = {
    "median_s": float | None,
    "mean_s": float | None,
    "p95_s": float | None,
    "p99_s": float | None,
    "items_per_s": float | None,
    "peak_rss_bytes": int | None,
    "peak_rss_delta_bytes": int | None,
    "peak_allocated_bytes": int | None,
    "model_bytes": int | None,
    "params": int | None,
    "macs": int | None,
    "flops": int | None,
    "peak_activation_bytes": int | None,
    "energy_per_call_j": float | None,
    "accuracy": float | None,
}


class Comparison(Result):
    """Candidates beside a baseline. Made by `compare()` and `optimize()`."""

    _kind = "comparison"

    baseline: str
    best: str
    rounds: int | None
    goal: str | None
    _members: dict[str, Result]

    table = Table(
        {
            "name": str,
            "median_s": float | None,
            "speedup": float | None,
            "speedup_low": float | None,
            "speedup_high": float | None,
            "verdict": Verdict | None,
        }
        | COPIED_METRICS
        | {
            "energy_ratio": float | None,
            "energy_ratio_low": float | None,
            "energy_ratio_high": float | None,
            "energy_verdict": EnergyVerdict | None,
            "max_abs_error": float | None,
            "relative_error": float | None,
            "acceptable": bool,
            "status": Literal["ok", "failed", "skipped"],
            "reason": str | None,
            "code": str | None,
        },
        index="name",
    )
    layers = Table(
        {
            "name": str,
            "layer": str,
            "type": str,
            "metric": str,
            "baseline_value": float | None,
            "value": float | None,
            "change": float,
        }
    )

    @property
    def results(self) -> dict[str, Any]:
        """Each candidate's own result, by name."""
        return dict(self._members)

    def _fill(self, data: dict[str, Any], trusted: tuple[str, ...] = ()) -> None:
        super()._fill(data, trusted)
        self._members = later("results.loading").members_of(data.get("results"))

    def _contents(self, *, leave_out: str | None = None) -> dict[str, Any]:
        members = {name: result._contents(leave_out=leave_out) for name, result in self._members.items()}
        return super()._contents(leave_out=leave_out) | {"results": members}

    def _summary_rows(self) -> list[Row]:
        """The best candidate's figures."""
        best = next((row for row in self._rows("table") if row["name"] == self.best), {})
        return self._metric_rows(best)

    def to_csv(self, path: Any = None, *, table: str = "table") -> str:
        return super().to_csv(path, table=table)
