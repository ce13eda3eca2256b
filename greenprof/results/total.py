"""Defines `Total`, the result of adding up a project's work."""

from collections.abc import Sequence

from greenprof.results import upward
from greenprof.results.records import record
from greenprof.results.records.energy import EnergyStatus
from greenprof.results.result import Frame, Records, SummaryRow, Tabular, result_class, with_sources

# The codes of the notes that a total's summary and its statement speak of.
UNMEASURED, PARTLY_KNOWN, SPLIT, NOT_PROFILED = "total_unmeasured", "total_partly_known", "total_split", "not_profiled"
UNCOVERED, NO_SENSOR = "total_uncovered", "total_no_sensor"


@record
class TotalRow:
    """Holds what one piece of work adds to the total."""

    name: str
    kind: str
    cell: int | None = None
    count: int
    wall_s: float
    cpu_s: float | None = None
    energy_j: float | None = None
    energy_estimate_j: float | None = None
    carbon_g: float | None = None
    carbon_estimate_g: float | None = None
    energy_status: EnergyStatus


@record
class TotalRecords(Records):
    """Holds a total's table."""

    table: Sequence[TotalRow]


@result_class
class Total(Tabular):
    """Holds the time, energy and carbon of many pieces of work. `total()` makes it.

    wall_s, cpu_s: the time during which any profiled work ran, and its CPU time.
    energy_j, energy_status, carbon_g: the measured part. It is a lower bound if the status is `partial`.
    energy_estimate_j, energy_estimate_low_j, energy_estimate_high_j, carbon_estimate_g: the estimated part, for CPUs
        without a sensor.
    table: a row per piece of work, with its `name`, `kind`, `cell`, the `count` of profiles in it, and what it adds to
        those figures. `cell` is the execution number in a kernel, and the place among the code cells in a saved
        notebook.
    """

    kind = "total"

    wall_s: float
    cpu_s: float | None = None
    energy_j: float | None = None
    energy_status: EnergyStatus
    energy_estimate_j: float | None = None
    energy_estimate_low_j: float | None = None
    energy_estimate_high_j: float | None = None
    carbon_g: float | None = None
    carbon_estimate_g: float | None = None
    records: TotalRecords

    table = Frame(TotalRow)

    def statement(self) -> str:
        """Gives a paragraph for a paper: the kWh and CO2e, the hardware, the grid, the method and its limits."""
        return upward.statement(self)

    def model_card(self) -> dict[str, float | str]:
        """Gives the fields that go under `co2_eq_emissions` in a Hugging Face model card. `emissions` is in grams."""
        return upward.model_card(self)

    def _caveat(self, tag: str) -> str | None:
        return self._note_text(NO_SENSOR, UNMEASURED) if tag in ("energy_j", "carbon_g") else None

    def _summary_rows(self) -> list[SummaryRow]:
        partial = dict.fromkeys(("energy_j", "carbon_g"), "partial") if self.energy_status == "partial" else {}
        attributed = {"energy_j": "attributed"} if self._note_text(SPLIT) else {}
        return with_sources(super()._summary_rows(), partial or attributed)
