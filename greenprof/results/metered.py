"""What runs and benchmarks share: energy, and the carbon and cost that follow from it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from greenprof.results.result import Advised
from greenprof.results.schema import Row, Table, conform
from greenprof.results.upward import later

if TYPE_CHECKING:
    import pandas as pd

_GRID = {"country": str | None, "intensity": float, "source": str, "pue": float, "price": float | None}


class Metered(Advised):
    """In a benchmark, each of these figures is per call."""

    energy_estimate_j: float | None
    energy_estimate_low_j: float | None
    energy_estimate_high_j: float | None
    energy_estimate_method: str | None
    idle_w: float | None
    above_idle_j: float | None
    cpu_share: float | None
    grid: dict[str, Any] | None

    @property
    def _energy_j(self) -> float | None:
        raise NotImplementedError

    def _fill(self, data: dict[str, Any], trusted: tuple[str, ...] = ()) -> None:
        super()._fill(data, trusted)
        if self.grid is not None:
            self.grid = {name: conform(self.grid.get(name), kind, f"grid.{name}") for name, kind in _GRID.items()}

    def _derived(self, energy_j: float | None, tag: str) -> float | None:
        return later("energy.carbon").footprint(energy_j, self.grid)[tag] if self.grid and energy_j else None

    @property
    def carbon_g(self) -> float | None:
        return self._derived(self._energy_j, "carbon_g")

    @property
    def carbon_estimate_g(self) -> float | None:
        return self._derived(self.energy_estimate_j, "carbon_g")

    @property
    def cost(self) -> float | None:
        return self._derived(self._energy_j, "cost")

    def footprint(
        self,
        *,
        country: str | None = None,
        intensity: float | None = None,
        pue: float | None = None,
        price: float | None = None,
    ) -> pd.DataFrame:
        """Energy, carbon and cost per run, call, item and million. Arguments override what `configure` had set."""
        carbon = later("energy.carbon")
        given = {"country": country, "intensity": intensity, "pue": pue, "price": price}
        grid = carbon.changed(self.grid or carbon.current(), given)
        frame = Table(carbon.COLUMNS, index="per").frame(carbon.rows(self, grid))
        frame.attrs["method"] = carbon.method(grid)
        return frame

    def _summary_rows(self) -> list[Row]:
        rows = self._metric_rows({tag: getattr(self, tag) for tag in ("carbon_g", "carbon_estimate_g", "cost")})
        method = self.grid and later("energy.carbon").method(self.grid)
        partly = "From partial energy. " * (getattr(self, "energy_status", None) == "partial")
        notes = ({"note": f"{partly * (row['source'] != 'estimated')}{method}"} for row in rows)
        return super()._summary_rows() + [row | note for row, note in zip(rows, notes, strict=True)]
