"""Words a total as a paragraph for a paper, and as the fields of a model card."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from greenprof._version import __version__
from greenprof.errors import NotApplicableError
from greenprof.results.records.energy import JOULES_PER_KWH, EnergyStatus, PowerGrid, Range
from greenprof.results.records.spending import Spending
from greenprof.results.total import NOT_PROFILED, PARTLY_KNOWN, SPLIT, UNCOVERED, UNMEASURED, Total
from greenprof.results.units import quantity, rough, with_digits
from greenprof.totals.summing import contributions_of, known_sum, status_of, sum_of_ranges

Item = TypeVar("Item")


_SENSORS = {
    "rapl": "RAPL",
    "amdsmi": "AMD SMI",
    "emi": "RAPL on Windows",
    "nvml": "NVML",
    "apple": "Apple's IOReport",
    "jetson": "INA3221",
}
_LIMITS = {
    UNMEASURED: "Sensors covered only part of the hardware or of the time, so the measured energy is a lower bound.",
    UNCOVERED: "For some of the time, energy was neither measured nor estimated, so the true figure is higher.",
    PARTLY_KNOWN: "For some of the work, only the timed calls or the part before a save are known.",
    SPLIT: "Where profiles overlapped in part, the shared energy was attributed by time.",
}


class TotalFigures(NamedTuple):
    """Holds the sums over some work, with the measured and the estimated parts apart."""

    wall_s: float
    status: EnergyStatus
    energy_j: float | None
    estimate_j: Range | None
    carbon_g: float | None
    carbon_estimate_g: Range | None


def sums_of(added: Sequence[Spending]) -> TotalFigures:
    """Adds up work that no longer overlaps. The carbon of each piece follows from its own grid."""
    on_grids = [(one, one.grid.carbon_g(1.0)) for one in added if one.grid]
    return TotalFigures(
        wall_s=sum((one.wall_s for one in added), 0.0),
        status=status_of(added),
        energy_j=known_sum(one.energy_j for one in added),
        estimate_j=sum_of_ranges(one.estimate_j for one in added),
        carbon_g=known_sum(one.energy_j and one.energy_j * g_per_j for one, g_per_j in on_grids),
        carbon_estimate_g=sum_of_ranges(one.estimate_j and one.estimate_j.times(g_per_j) for one, g_per_j in on_grids),
    )


def statement(total: Total) -> str:
    """Words a total's energy, carbon, hardware, method and limits as one paragraph."""
    added = [part.added for part in contributions_of(total.records.spent)]
    if not added:
        raise NotApplicableError("No profiled work was found, so there is nothing to state. Profile some work first.")
    sums, codes = sums_of(added), {note.code for note in total.records.note_details}
    hardware = _hardware(added)
    sentences = [f"The profiled work ran for {quantity(sums.wall_s, 's')}{f' on {hardware}' if hardware else ''}."]
    sentences += filter(None, [_measured(sums, added), _estimated(sums)])
    if sums.energy_j is None and sums.estimate_j is None:
        return f"{sentences[0]} Its energy was neither measured nor estimated, so its emissions are unknown."
    sentences.append(_grids(added))
    sentences.append(f"The figures are from greenprof {__version__}, which counts nested and overlapping work once.")
    if sums.energy_j is not None:
        sentences.append("A sensor covers its whole device, so idle power and any other processes are included.")
    if sums.estimate_j is not None:
        sentences += _distinct(one.estimate_method for one in added if one.estimate_j)
    sentences += [text for code, text in _LIMITS.items() if code in codes]
    unprofiled = "some work that was not profiled" if NOT_PROFILED in codes else "any work that was not profiled"
    sentences.append(
        f"The figures leave out {unprofiled}, parts of the machine that have no sensor or estimate, and the emissions "
        "from making the hardware."
    )
    return " ".join(sentences)


def model_card(total: Total) -> dict[str, float | str]:
    """Gives the fields of `co2_eq_emissions` in a Hugging Face model card."""
    added = [part.added for part in contributions_of(total.records.spent)]
    sums = sums_of(added)
    measured_g, estimated_g = sums.carbon_g, sums.carbon_estimate_g
    if measured_g is None and estimated_g is None:
        raise NotApplicableError(
            "No energy was measured or estimated, so the emissions are unknown. Profile the work with energy=True."
        )
    # The card has room for one number, so `source` says what it is made of.
    origins = []
    if measured_g is not None:
        bound = "at least " if sums.status == "partial" else ""
        origins.append(f"{bound}{with_digits(measured_g, 3)} g from energy measured with {_sensors(added)}")
    if estimated_g is not None:
        low, value, high = (with_digits(grams, 2) for grams in (estimated_g.low, estimated_g.value, estimated_g.high))
        origins.append(f"{value} g (range {low} to {high}) from CPU energy estimated without a sensor")
    grids = _distinct(one.grid for one in added)
    intensities = " and ".join(_distinct(f"{grid.intensity:g}" for grid in grids))
    is_short = any(note.code in (UNCOVERED, PARTLY_KNOWN) for note in total.records.note_details)
    limit = "; some of the work's energy is unknown and left out" if is_short else ""
    card: dict[str, float | str | None] = {
        "emissions": (measured_g or 0.0) + (estimated_g.value if estimated_g else 0.0),
        "source": f"greenprof {__version__}: {', plus '.join(origins)}, at {intensities} g CO2e per kWh{limit}",
        "geographical_location": ", ".join(_distinct(grid.country for grid in grids)),
        "hardware_used": _hardware(added),
    }
    return {field: value for field, value in card.items() if value is not None and value != ""}


def _measured(sums: TotalFigures, added: Sequence[Spending]) -> str | None:
    if sums.energy_j is None:
        return None
    bound = "at least " if sums.status == "partial" else ""
    return (
        f"It used {bound}{_kwh(sums.energy_j, 3)} kWh as measured with {_sensors(added)}, "
        f"which corresponds to {bound}{quantity(sums.carbon_g, 'g')} of CO2e."
    )


def _estimated(sums: TotalFigures) -> str | None:
    if sums.estimate_j is None or sums.carbon_estimate_g is None:
        return None
    joules, grams = sums.estimate_j, sums.carbon_estimate_g
    opening = "No energy was measured. The" if sums.energy_j is None else "In addition, where it had no sensor, the"
    return (
        f"{opening} CPU used an estimated {_kwh(joules.value, 2)} kWh (range {_kwh(joules.low, 2)} to "
        f"{_kwh(joules.high, 2)}), which corresponds to an estimated {rough(grams.value, 'g')} of CO2e (range "
        f"{rough(grams.low, 'g')} to {rough(grams.high, 'g')})."
    )


def _grids(added: Sequence[Spending]) -> str:
    def described(grid: PowerGrid) -> str:
        pue = "no data-centre overhead (a PUE of 1)" if grid.pue == 1 else f"a PUE of {grid.pue:g}"
        return f"{grid.intensity:g} g of CO2e per kWh, {grid.source}, and {pue}"

    grids = _distinct(described(one.grid) for one in added if one.grid and (one.devices_j or one.estimate_j))
    return f"Emissions assume a grid intensity of {'; and for other parts of the work, '.join(grids)}."


def _sensors(added: Sequence[Spending]) -> str:
    names = _distinct(_SENSORS.get(sensor) or f'the meter "{sensor}"' for one in added for sensor in one.sensors)
    return " and ".join(names) or "hardware sensors"


def _hardware(added: Sequence[Spending]) -> str:
    """Words the machines, and counts those that are alike. Ranks on one may each have seen only their own GPU."""
    machines = Counter[str]()
    for host in {one.host: None for one in added}:
        own = [one for one in added if one.host == host]
        gpus = Counter({uuid: name for one in own for uuid, name in one.gpus.items()}.values())
        parts = [*(f"{count} × {name}" for name, count in gpus.items()), *_distinct(one.hardware for one in own)]
        machines.update([" and ".join(parts)] if parts else [])
    return ", and on ".join(
        text if count == 1 else f"{count} machines, each with {text}" for text, count in machines.items()
    )


def _kwh(joules: float, digits: int) -> str:
    return with_digits(joules / JOULES_PER_KWH, digits)


def _distinct(values: Iterable[Item | None]) -> list[Item]:
    return list(dict.fromkeys(filter(None, values)))
