"""The result of timing one piece of work many times."""

from typing import TYPE_CHECKING, Any

from greenprof.results.metered import Metered
from greenprof.results.schema import Table
from greenprof.results.tables import (
    ENERGY_COLUMNS,
    GPU_COLUMNS,
    LAYER_COLUMNS,
    TIMELINE_COLUMNS,
    EnergyStatus,
    energy_caveat,
)
from greenprof.results.upward import later

if TYPE_CHECKING:
    import pandas as pd

_MEASURED_ENERGY = dict.fromkeys(("energy_per_call_j", "uncertainty_j", "power_w"), float | None)


class Benchmark(Metered):
    """What one call costs. Made by `benchmark()`."""

    _kind = "benchmark"

    median_s: float
    median_low_s: float | None
    median_high_s: float | None
    mean_s: float | None
    std_s: float | None
    min_s: float | None
    p90_s: float | None
    p95_s: float | None
    p99_s: float | None
    max_s: float | None
    first_call_s: float | None
    cpu_per_call_s: float | None
    calls: int | None
    warmup_calls: int | None
    items: float
    items_per_s: float
    first_token_s: float | None
    inter_token_s: float | None
    inter_token_p99_s: float | None
    tokens_per_s: float | None
    peak_rss_bytes: int | None
    peak_rss_delta_bytes: int | None
    rss_growth_bytes: int | None
    peak_rss_method: str | None
    model_bytes: int | None
    params: int | None
    macs: int | None
    accuracy: float | None
    energy_per_call_j: float | None
    energy_per_item_j: float | None
    energy_per_token_j: float | None
    energy_delay_js: float | None
    power_w: float | None
    energy_status: EnergyStatus
    layers_energy_j: float | None
    unexplained_energy_j: float | None
    traced_call_s: float | None
    outside_s: float | None
    backward_s: float | None
    peak_flops_per_s: float | None
    peak_bytes_per_s: float | None
    dispatch_s: float | None
    device: str | None
    inputs: str | None
    system: dict[str, Any]

    samples = Table({"time_s": float, "latency_s": float, "calls": int})
    energy = Table(ENERGY_COLUMNS | {"energy_per_call_j": float | None})
    layers = Table(LAYER_COLUMNS | {"bound": str | None} | _MEASURED_ENERGY)
    gpus = Table(GPU_COLUMNS)
    timeline = Table(TIMELINE_COLUMNS, extra=float | None)

    @property
    def green_score(self) -> float:
        """A heuristic from 0 to 100. `score_parts` shows how it comes about."""
        return later("advice.green_score").total(self)

    @property
    def score_parts(self) -> "pd.DataFrame":
        score = later("advice.green_score")
        return Table(score.COLUMNS).frame(score.parts(self))

    @property
    def _energy_j(self) -> float | None:
        return self.energy_per_call_j

    def _note_on(self, tag: str) -> str | None:
        if tag == "energy_per_call_j":
            return energy_caveat(self.energy_status, self._rows("energy"))
        return {"energy_estimate_j": self.energy_estimate_method, "peak_rss_bytes": self.peak_rss_method}.get(tag)
