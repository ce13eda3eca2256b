"""Defines what runs and benchmarks share: memory, energy, and the carbon and cost that follow from energy."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from greenprof.results import upward
from greenprof.results.records import Facts, record
from greenprof.results.records.energy import (
    NOTHING,
    CpuEstimate,
    EnergyRow,
    EnergyStatus,
    FootprintRow,
    PowerGrid,
    Range,
    sensors_in,
)
from greenprof.results.records.layers import BlockRow, LayerRow
from greenprof.results.records.steps import Symptoms
from greenprof.results.records.usage import GpuRow, TimelinePoint, Usage
from greenprof.results.result import Advised, Frame, Records, Result, SummaryRow, result_class, with_sources

if TYPE_CHECKING:
    import pandas as pd


@record
class MeteredRecords(Records):
    """Holds the tables that runs and benchmarks share."""

    energy: Sequence[EnergyRow] = ()
    layers: Sequence[LayerRow] = ()
    gpus: Sequence[GpuRow] = ()
    timeline: Sequence[TimelinePoint] = ()
    grid: PowerGrid | None = None
    estimate_idle_w: Range | None = None
    symptoms: Symptoms | None = None
    sampled_metrics: Sequence[str] = ()  # those that come from samples here, although they are usually exact


@result_class
class Metered(Advised):
    """Holds the memory and energy figures of a run or a benchmark. In a benchmark, the energy is per call."""

    peak_rss_bytes: int | None = None
    peak_rss_delta_bytes: int | None = None
    rss_growth_bytes: int | None = None
    peak_rss_method: str | None = None
    energy_status: EnergyStatus
    energy_estimate_j: float | None = None
    energy_estimate_low_j: float | None = None
    energy_estimate_high_j: float | None = None
    energy_estimate_method: str | None = None
    idle_w: float | None = None
    above_idle_j: float | None = None
    cpu_share: float | None = None
    system: Facts
    records: MeteredRecords

    @property
    def grid(self) -> dict[str, Any] | None:
        return dataclasses.asdict(self.records.grid) if self.records.grid else None

    @grid.setter
    def grid(self, settings: dict[str, Any] | None) -> None:
        """Gives the settings of the power grid from which carbon and cost follow."""
        self.records = dataclasses.replace(self.records, grid=PowerGrid(**settings) if settings else None)

    @property
    def carbon_g(self) -> float | None:
        """Gives the grams of CO2e that follow from the measured energy."""
        grid, energy_j = self.records.grid, self._measured_j()
        return grid.carbon_g(energy_j) if grid and energy_j else None

    @property
    def carbon_estimate_g(self) -> float | None:
        """Gives the grams of CO2e that follow from the CPU energy estimate."""
        grid = self.records.grid
        return grid.carbon_g(self.energy_estimate_j) if grid and self.energy_estimate_j else None

    @property
    def cost(self) -> float | None:
        """Gives the price of the measured energy, if `configure` has set one."""
        grid, energy_j = self.records.grid, self._measured_j()
        return grid.cost(energy_j) if grid and energy_j else None

    @property
    def blocks(self) -> pd.DataFrame:
        """Gives a row per repeated module, such as `model.layers.*.mlp`, summed over its copies and children."""
        return Frame(BlockRow).of(upward.blocks(self))

    def footprint(
        self,
        *,
        country: str | None = None,
        intensity: float | None = None,
        pue: float | None = None,
        price: float | None = None,
    ) -> pd.DataFrame:
        """Gives energy, carbon and cost per run, call, item and million. Arguments override `configure`'s."""
        grid = upward.grid_with(self.records.grid, country, intensity, pue, price)
        frame = Frame(FootprintRow, index="per").of(footprint_of(self, grid))
        frame.attrs["method"] = grid.describe()
        return frame

    def _frame_names(self) -> list[str]:
        return [*super()._frame_names(), "blocks"]

    def _measured_j(self) -> float | None:
        raise NotImplementedError

    def _footprint_scales(self) -> dict[str, float]:
        """Gives what the result's energy is multiplied by, for each row of its footprint."""
        raise NotImplementedError

    def _caveat(self, tag: str) -> str | None:
        return {"energy_estimate_j": self.energy_estimate_method, "peak_rss_bytes": self.peak_rss_method}.get(tag)

    def _summary_rows(self) -> list[SummaryRow]:
        rows = with_sources(super()._summary_rows(), dict.fromkeys(self.records.sampled_metrics, "sampled"))
        if grid := self.records.grid:
            carbon = {"carbon_g": self.carbon_g, "carbon_estimate_g": self.carbon_estimate_g, "cost": self.cost}
            for row in self._metric_rows(carbon):
                is_partial = self.energy_status == "partial" and row.source != "estimated"
                prefix = "This comes from partial energy, so it is a lower bound. " if is_partial else ""
                rows.append(dataclasses.replace(row, note=prefix + grid.describe()))
        return rows


def measured_energy_j(result: Metered) -> float | None:
    """Gives the energy of a whole run, or of one call of a benchmark."""
    return result._measured_j()


def estimate_of(result: Metered) -> CpuEstimate | None:
    """Gives a result's CPU energy estimate as one record. An idle part that is not known counts as none."""
    if (energy_j := result.energy_estimate_j) is None:
        return None
    low_j, high_j = result.energy_estimate_low_j or energy_j, result.energy_estimate_high_j or energy_j
    return CpuEstimate(
        energy_j=Range(value=energy_j, low=low_j, high=high_j),
        idle_w=result.records.estimate_idle_w or NOTHING,
        method=result.energy_estimate_method or "",
    )


def footprint_of(result: Metered, grid: PowerGrid) -> list[FootprintRow]:
    """Gives the rows of `footprint`. Measured and estimated energy have their own, and are never added."""
    rows = []
    for source, whole_j in [(result.energy_status, result._measured_j()), ("estimated", result.energy_estimate_j)]:
        if whole_j is None:
            continue
        for per, scale in result._footprint_scales().items():
            energy_j = whole_j * scale
            carbon_g, cost = grid.carbon_g(energy_j), grid.cost(energy_j)
            rows.append(FootprintRow(per=per, source=source, energy_j=energy_j, carbon_g=carbon_g, cost=cost))
    return rows


class MeteredFields(TypedDict):
    """Lists the keywords that `Run` and `Benchmark` both take."""

    peak_rss_bytes: int | None
    peak_rss_delta_bytes: int | None
    rss_growth_bytes: int | None
    peak_rss_method: str | None
    energy_status: EnergyStatus
    energy_estimate_j: float | None
    energy_estimate_low_j: float | None
    energy_estimate_high_j: float | None
    energy_estimate_method: str | None
    idle_w: float | None
    above_idle_j: float | None
    cpu_share: float | None
    system: Facts


def metered_fields(usage: Usage, calls: int = 1, work_share: float = 1.0) -> MeteredFields:
    """Gives a window's usage as a result's fields. `calls` took `work_share` of its time, and share that energy."""
    memory, energy, estimate = usage.memory, usage.energy, usage.energy.estimate
    return {
        "peak_rss_bytes": memory.peak_bytes if memory else None,
        "peak_rss_delta_bytes": memory.peak_delta_bytes if memory else None,
        "rss_growth_bytes": memory.growth_bytes if memory else None,
        "peak_rss_method": memory.method if memory else None,
        "energy_status": energy.status,
        "energy_estimate_j": estimate.energy_j.value / calls if estimate else None,
        "energy_estimate_low_j": estimate.energy_j.low / calls if estimate else None,
        "energy_estimate_high_j": estimate.energy_j.high / calls if estimate else None,
        "energy_estimate_method": estimate.method if estimate else None,
        "idle_w": energy.idle_w,
        "above_idle_j": None if energy.above_idle_j is None else energy.above_idle_j * work_share / calls,
        "cpu_share": usage.cpu_share,
        "system": usage.system,
    }


PEAK_MEMORY = ("peak_rss_bytes", "peak_rss_delta_bytes")


def sampled_metrics(usage: Usage) -> tuple[str, ...]:
    """Names the metrics that had to be sampled in this window, although they are usually exact."""
    return PEAK_MEMORY if usage.memory and usage.memory.is_sampled else ()


def sensors_of(result: Result) -> set[tuple[str, str, str | None, str]]:
    """Gives the sensors and methods that a result's energy was read with."""
    return sensors_in(result.records.energy) if isinstance(result, Metered) else set()
