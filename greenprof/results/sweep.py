"""The result of searching a space of configurations."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from greenprof.results.benchmark import Benchmark
from greenprof.results.metrics import METRICS
from greenprof.results.result import Result
from greenprof.results.schema import Row, SchemaError, Table

if TYPE_CHECKING:
    import pandas as pd

GPU_METRICS = ("peak_allocated_bytes", "peak_reserved_bytes", "used_bytes", "free_bytes", "gpu_percent")
_FIRST = ("median_s", "p95_s", "items_per_s", "energy_per_item_j", "peak_rss_bytes")
_MORE = (*GPU_METRICS, "carbon_g", "cost", "max_abs_error", "relative_error")
TRIAL_METRICS = list(dict.fromkeys([*_FIRST, *filter(METRICS.__contains__, Benchmark._fields()), *_MORE]))
OUTCOME = {
    "status": Literal["ok", "failed", "skipped"],
    "feasible": bool,
    "rank": int | None,
    "verdict": Literal["best", "tie"] | None,
}
CONTEXT = {
    "reason": str | None,
    "out_of_memory": bool,
    "remeasured": bool,
    "energy_status": str | None,
    "machine": str | None,
    "hardware": str | None,
}


class Sweep(Result):
    """A row per configuration, and the best of them. Made by `sweep()`; a checkpoint is one too."""

    _kind = "sweep"

    space: dict[str, list[Any]]
    objective: dict[str, float]
    constraints: list[str]
    strategy: str
    complete: bool
    progress: dict[str, Any]
    system: dict[str, Any]

    trials = Table({"position": list[int]} | OUTCOME | dict.fromkeys(TRIAL_METRICS, float | None) | CONTEXT)

    def _fill(self, data: dict[str, Any], trusted: tuple[str, ...] = ()) -> None:
        super()._fill(data, trusted)
        self._values = self.space  # a fresh sweep swaps in the objects that the labels stand for
        sizes = [len(values) for values in self.space.values()]
        for position in (row["position"] for row in self._rows("trials")):
            if len(position) != len(sizes) or not all(0 <= p < n for p, n in zip(position, sizes, strict=True)):
                raise SchemaError(f"a trial's position, {position}, is outside the space")
        if not self.objective or not self.objective.keys() <= METRICS.keys():
            raise SchemaError("its objective is no metric")

    def _parameters(self, row: Row, values: dict[str, list[Any]] | None = None) -> Row:
        pairs = zip((values or self.space).items(), row["position"], strict=True)
        return {name: choices[place] for (name, choices), place in pairs}

    def _label(self, row: Row) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._parameters(row).items())

    def _with_verdict(self, verdict: str) -> list[Row]:
        return [row for row in self._rows("trials") if row["verdict"] == verdict]

    @property
    def best(self) -> Row | None:
        """The best feasible configuration's parameters; None where none is feasible."""
        return next((self._parameters(row, self._values) for row in self._with_verdict("best")), None)

    @property
    def ties(self) -> list[Row]:
        """The parameters of those that could not be told from the best."""
        return [self._parameters(row, self._values) for row in self._with_verdict("tie")]

    @property
    def table(self) -> pd.DataFrame:
        """A row per trial: its parameters, its outcome and its metrics."""
        import pandas as pd

        chosen = pd.DataFrame(list(map(self._parameters, self._rows("trials"))), columns=list(self.space))
        return pd.concat([chosen, self.trials.drop(columns=["position", *self.space], errors="ignore")], axis=1)

    def _frames(self) -> list[str]:
        return [*super()._frames(), "table"]

    def _summary_rows(self) -> list[Row]:
        """The best configuration's figures."""
        return self._metric_rows(next(iter(self._with_verdict("best")), {}))

    def to_csv(self, path: Any = None, *, table: str = "table") -> str:
        return super().to_csv(path, table=table)
