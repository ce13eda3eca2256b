"""The result of profiling one block or cell."""

from typing import Any, Literal

from greenprof.files import PathLike
from greenprof.results.metered import Metered
from greenprof.results.result import written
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

RANK_COLUMNS = (
    {"rank": int, "host": str | None, "wall_s": float, "cpu_s": float}
    | dict.fromkeys(("forward_s", "backward_s", "optimizer_s", "data_s", "other_s"), float | None)
    | {"peak_rss_bytes": int | None}
)
_OPERATOR_COLUMNS = {
    "model": str | None,
    "layer": str | None,
    "op": str,
    "kind": str,
    "phase": str,
    "calls": int,
    "self_s": float,
    "total_s": float,
}


class Run(Metered):
    """What one block cost. Made by `profile()` and `%%greenprofile`."""

    _kind = "run"

    status: Literal["ok", "error", "interrupted"]
    error: str | None
    started_at: float | None
    wall_s: float
    cpu_s: float
    children_cpu_s: float | None
    outside_s: float | None
    forward_s: float | None
    backward_s: float | None
    optimizer_s: float | None
    data_s: float | None
    other_s: float | None
    items: float | None
    items_per_s: float | None
    peak_rss_bytes: int | None
    peak_rss_delta_bytes: int | None
    rss_growth_bytes: int | None
    children_peak_rss_bytes: int | None
    peak_rss_method: str | None
    energy_j: float | None
    energy_per_item_j: float | None
    energy_status: EnergyStatus
    overhead_s: float
    traced_share: float | None
    system: dict[str, Any]

    energy = Table(ENERGY_COLUMNS)
    layers = Table(LAYER_COLUMNS | {"rank": int | None})
    lines = Table({"line": int, "source": str, "wall_s": float, "share": float, "rss_growth_bytes": int}, optional=True)
    ops = Table(_OPERATOR_COLUMNS, optional=True)
    spans = Table({"row": int, "thread": int, "start_s": float, "end_s": float}, optional=True)
    ranks = Table(RANK_COLUMNS, optional=True)
    gpus = Table(GPU_COLUMNS)
    timeline = Table(TIMELINE_COLUMNS, extra=float | None)

    def to_trace(self, path: PathLike | None = None) -> str:
        """Layer calls, memory and power as JSON that Perfetto opens. Also written to `path` if given."""
        return written(later("views.exporters.trace").render(self), path)

    @property
    def _energy_j(self) -> float | None:
        return self.energy_j

    def _note_on(self, tag: str) -> str | None:
        if tag == "energy_j" or (tag == "energy_per_item_j" and self.items):
            return energy_caveat(self.energy_status, self._rows("energy"))
        if tag == "energy_estimate_j":
            return self.energy_estimate_method
        if tag == "peak_rss_bytes":
            return self.peak_rss_method
        if tag == "outside_s" and self.outside_s is None:
            return "Layers were not traced."
        return None
