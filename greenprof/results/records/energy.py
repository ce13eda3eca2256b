"""Describes energy as the meter reports it, and the grid that turns it into carbon and cost."""

from collections.abc import Iterable, Sequence
from typing import Literal

from greenprof.results.records import record

EnergyStatus = Literal["measured", "partial", "unavailable", "off"]

# The values of the `method` column. Saved files hold them and code compares them, so they are never reworded.
COUNTER = "counter"
TICK_TO_TICK = "counter, from tick to tick"
INTEGRATED_POWER = "integrated power"
SHARED_BY_TIME = "overlapping runs, attributed by time"

OVERLAP_CAVEAT = "Some runs overlap in part. The energy that the shorter one adds was attributed by time."

JOULES_PER_KWH = 3.6e6
GRID_CREDIT = "Ember and the Energy Institute, via Our World in Data, CC BY 4.0"


@record
class EnergyRow:
    """Holds what one sensor domain, such as a CPU socket or a GPU, read over a window."""

    sensor: str
    domain: str
    energy_j: float | None = None
    uncertainty_j: float | None = None
    power_w: float | None = None
    idle_w: float | None = None
    above_idle_j: float | None = None
    counted: bool
    status: Literal["measured", "partial", "unavailable"]
    method: str | None = None
    scope: str
    reason: str | None = None
    fix: str | None = None
    energy_per_call_j: float | None = None


@record
class Range:
    """Holds an estimate, and the ends of its range."""

    value: float
    low: float
    high: float

    def times(self, factor: float) -> "Range":
        return Range(value=self.value * factor, low=self.low * factor, high=self.high * factor)

    def plus(self, other: "Range") -> "Range":
        return Range(value=self.value + other.value, low=self.low + other.low, high=self.high + other.high)


NOTHING = Range(value=0.0, low=0.0, high=0.0)


@record
class CpuEstimate:
    """Holds the estimated energy of a CPU that has no sensor.

    Its idle part is the machine's, and counts once where runs overlap. The rest follows the process's CPU time.
    """

    energy_j: Range
    idle_w: Range
    method: str

    def busy_j(self, wall_s: float) -> Range:
        """Gives the part above idle, for a window of this length."""
        return self.energy_j.plus(self.idle_w.times(-wall_s))


@record
class PowerGrid:
    """Says where the electricity comes from, and what it costs."""

    country: str | None = None
    intensity: float
    source: str
    pue: float
    price: float | None = None

    @property
    def is_world_average(self) -> bool:
        return self.country is None and self.intensity == WORLD.intensity

    @property
    def place(self) -> str:
        """Names the grid in a word or two."""
        return "world average" if self.is_world_average else self.country or "given intensity"

    def carbon_g(self, energy_j: float) -> float:
        return self._kwh(energy_j) * self.intensity

    def cost(self, energy_j: float) -> float | None:
        return None if self.price is None else self._kwh(energy_j) * self.price

    def describe(self) -> str:
        """States the grid's intensity, source and price in full sentences."""
        pue = f", at a PUE of {self.pue:g}" if self.pue != 1 else ""
        sentences = [f"The grid is taken to emit {self.intensity:g} g of CO2e per kWh, {self.source}{pue}."]
        if self.price is not None:
            sentences.append(f"A kWh costs {self.price:g}.")
        if self.is_world_average:
            sentences.append('To use your own grid, call `gp.configure(country="DE")` with your country.')
        return " ".join(sentences)

    def _kwh(self, energy_j: float) -> float:
        return energy_j / JOULES_PER_KWH * self.pue


WORLD = PowerGrid(intensity=481.0, source=f"the world average for 2023 ({GRID_CREDIT})", pue=1.0)


@record
class EnergyUse:
    """Holds everything that the energy package says about one window."""

    status: EnergyStatus
    domains: Sequence[EnergyRow] = ()
    energy_j: float | None = None
    idle_w: float | None = None
    above_idle_j: float | None = None
    process_j: float | None = None
    server_j: float | None = None
    process_note: str | None = None  # how it was attributed, or why it could not be
    estimate: CpuEstimate | None = None
    grid: PowerGrid | None = None


@record
class FootprintRow:
    """Holds the energy, carbon and cost of one unit of work, such as a call or a million items."""

    per: str
    source: str
    energy_j: float
    carbon_g: float
    cost: float | None


def sensors_in(rows: Iterable[EnergyRow]) -> set[tuple[str, str, str | None, str]]:
    """Gives the sensors and methods that a total was read with. Two totals compare only if these are the same."""
    return {
        (row.sensor, row.domain, COUNTER if row.method == TICK_TO_TICK else row.method, row.status)
        for row in rows
        if row.counted
    }


def is_shared_by_time(rows: Iterable[EnergyRow]) -> bool:
    """Says whether a merged total assumes that power was steady in runs that overlap in part."""
    return any(row.counted and row.method == SHARED_BY_TIME for row in rows)


def relative_uncertainty(rows: Iterable[EnergyRow]) -> float:
    """Gives the uncertainty of a total as a share of it."""
    counted = [row for row in rows if row.counted and row.energy_j]
    return sum(row.uncertainty_j or 0 for row in counted) / (sum(row.energy_j or 0 for row in counted) or 1)


def energy_caveat(status: EnergyStatus, rows: Iterable[EnergyRow], *, with_fix: bool = True) -> str | None:
    """Says why an energy total is missing, incomplete or not purely measured."""
    if status == "off":
        return "Energy measurement was switched off."
    if status == "measured":
        return OVERLAP_CAVEAT if is_shared_by_time(rows) else None
    domains_by_reason: dict[str, list[str]] = {}
    for row in rows:
        if row.status != "measured":
            text = f"{row.reason} {row.fix}" if with_fix and row.fix else str(row.reason)
            domains_by_reason.setdefault(text, []).append(row.domain)
    if status == "partial" and not domains_by_reason:  # a merge with a run that read nothing
        return "The sensors were not read during all of the work."
    return " ".join(f"{', '.join(domains)}: {text}" for text, domains in domains_by_reason.items())
