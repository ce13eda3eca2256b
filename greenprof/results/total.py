"""The result of adding up a project's work."""

import dataclasses
from collections.abc import Iterable, Sequence

from greenprof._util.files import PathLike
from greenprof.errors import ArgumentError
from greenprof.results import upward
from greenprof.results.publishing import with_hosts_named
from greenprof.results.records import record
from greenprof.results.records.energy import WORLD, EnergyStatus
from greenprof.results.records.notes import Note, info, warning
from greenprof.results.records.spending import Spending
from greenprof.results.result import Frame, Records, Result, SummaryRow, result_class, with_sources
from greenprof.results.units import quantity
from greenprof.totals import statement
from greenprof.totals.summing import Contribution, known_sum, parts_of

_NO_SENSOR = "total_no_sensor"


@record
class TotalRow:
    """What one piece of work adds to the total."""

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
    table: Sequence[TotalRow]


@result_class
class Total(Result):
    """What a kernel, a notebook or some results used in all. Made by `total()`."""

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
        """A paragraph for a paper: the kWh and CO2e, the hardware, the grid, the method and its limits."""
        return statement.statement(self.records.spent, self.records.note_details)

    def model_card(self) -> dict[str, float | str]:
        """The fields that go under `co2_eq_emissions` in a Hugging Face model card. `emissions` is in grams."""
        return statement.model_card(self.records.spent, self.records.note_details)

    def to_csv(self, path: PathLike | None = None, *, table: str = "table") -> str:
        return super().to_csv(path, table=table)

    def _caveat(self, tag: str) -> str | None:
        if tag not in ("energy_j", "carbon_g"):
            return None
        codes = (_NO_SENSOR, statement.UNMEASURED)
        return next((note.text for note in self.records.note_details if note.code in codes), None)

    def _summary_rows(self) -> list[SummaryRow]:
        partial = dict.fromkeys(("energy_j", "carbon_g"), "partial") if self.energy_status == "partial" else {}
        is_split = any(note.code == statement.SPLIT for note in self.records.note_details)
        return with_sources(super()._summary_rows(), partial or ({"energy_j": "attributed"} if is_split else {}))


def total_of(spendings: Iterable[Spending], name: str, notes: Iterable[Note] = ()) -> Total:
    spendings, on_grid = _with_grids(with_hosts_named(list(spendings)))
    parts = parts_of(spendings)
    sums = statement.sums_of([part.added for part in parts])
    estimate = sums.estimate_j
    return Total(
        name=name,
        wall_s=sums.wall_s,
        cpu_s=known_sum(part.added.cpu_s for part in parts),
        energy_j=sums.energy_j,
        energy_status=sums.status,
        energy_estimate_j=estimate.value if estimate else None,
        energy_estimate_low_j=estimate.low if estimate else None,
        energy_estimate_high_j=estimate.high if estimate else None,
        carbon_g=sums.carbon_g,
        carbon_estimate_g=sums.carbon_estimate_g.value if sums.carbon_estimate_g else None,
        records=TotalRecords(
            table=[_row(part.added) for part in parts],
            spent=[part.whole for part in parts],
            note_details=[*_notes_on(parts), *on_grid, *notes],
        ),
    )


def _with_grids(spendings: list[Spending]) -> tuple[list[Spending], list[Note]]:
    """Work that was saved without a grid is taken to have run on the one that is configured now."""
    if all(one.grid for one in spendings):
        return spendings, []
    try:
        grid, notes = upward.current_grid(), []
    except ArgumentError as error:
        grid, notes = WORLD, [warning("carbon_settings_invalid", f"The world's average grid is used. {error}")]
    return [one if one.grid else dataclasses.replace(one, grid=grid) for one in spendings], notes


def _row(added: Spending) -> TotalRow:
    sums = statement.sums_of([added])
    return TotalRow(
        name=added.name,
        kind=added.kind,
        cell=added.cell,
        count=added.count,
        wall_s=added.wall_s,
        cpu_s=added.cpu_s,
        energy_j=added.energy_j,
        energy_estimate_j=sums.estimate_j.value if sums.estimate_j else None,
        carbon_g=sums.carbon_g,
        carbon_estimate_g=sums.carbon_estimate_g.value if sums.carbon_estimate_g else None,
        energy_status=added.energy_status,
    )


def _notes_on(parts: Sequence[Contribution]) -> list[Note]:
    if not parts:
        return [warning("nothing_profiled", "No profiled work was found, so there is nothing to add up.")]
    notes, added = [], [part.added for part in parts]
    if not any(one.devices_j for one in added):
        text = "No energy was measured. Each result's `summary` says why, and how to mend that."
        notes.append(info(_NO_SENSOR, text))
    elif unmeasured := [one for one in added if one.energy_status != "measured"]:
        text = (
            f"The measured energy is a lower bound: for {quantity(sum(one.wall_s for one in unmeasured), 's')} of the "
            "work, a sensor was missing, switched off or too slow for so short a block."
        )
        if all(one.devices_j and one.estimate_j for one in unmeasured):
            text = "The measured energy is a lower bound, because the CPU had no sensor. Its energy is estimated apart."
        notes.append(warning(statement.UNMEASURED, text))
    uncovered = [one for one in added if not one.devices_j and not one.estimate_j and one.energy_status != "measured"]
    if uncovered and any(one.estimate_j for one in added):
        seconds = quantity(sum(one.wall_s for one in uncovered), "s")
        text = (
            f"For up to {seconds} of the work, energy was neither measured nor estimated, so the true figure is higher."
        )
        notes.append(warning(statement.UNCOVERED, text))
    if names := list(dict.fromkeys(one.name for one in added if one.is_lower_bound)):
        listed = ", ".join(names[:5]) + (" and others" if names[5:] else "")
        text = f"Of {listed}, only a part is known: the timed calls without warm-up, or the run until it was saved."
        notes.append(warning(statement.PARTLY_KNOWN, text))
    if any(part.is_split for part in parts):
        text = "Some profiles overlap in part. What the shorter one adds was attributed by its share of the time."
        notes.append(info(statement.SPLIT, text))
    return notes
