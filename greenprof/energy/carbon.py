"""`configure()`, and energy as carbon and cost."""

import csv
import functools
import math
import numbers
import os
from importlib import resources
from typing import Any

from greenprof.errors import ArgumentError, suggestion
from greenprof.results.schema import Row

COLUMNS = {"per": str, "source": str, "energy_j": float, "carbon_g": float, "cost": float | None}
_JOULES_PER_KWH = 3.6e6
_CREDIT = "Ember and the Energy Institute, via Our World in Data, CC BY 4.0"
_WORLD = {"country": None, "intensity": 481.0, "source": f"the world average for 2023 ({_CREDIT})"}
_SETTINGS = ("country", "intensity", "pue", "price")
_UNSET: Any = object()

_configured: dict[str, Any] = {}


def configure(
    *,
    country: str | None = _UNSET,
    intensity: float | None = _UNSET,
    pue: float | None = _UNSET,
    price: float | None = _UNSET,
) -> dict[str, Any]:
    """Say where later measurements run, for their carbon and cost. Gives the settings now in force.

    country: an ISO code such as "DE" or "DEU", or an English name.
    intensity: grams of CO2e per kWh, in place of a country's.
    pue: the data centre's power over that of its computers.
    price: of a kWh, in any currency.
    None removes a setting. GREENPROF_COUNTRY, GREENPROF_INTENSITY and so on apply where none is made.
    """
    given = {"country": country, "intensity": intensity, "pue": pue, "price": price}
    given = {name: value for name, value in given.items() if value is not _UNSET}
    changed({}, given)  # checks them
    if given.get("country") is not None or given.get("intensity") is not None:
        given = {"country": None, "intensity": None} | given
    _configured.update(given)
    return current()


def current() -> dict[str, Any]:
    environment: dict[str, Any] = {}
    has_grid = any(_configured.get(name) is not None for name in ("country", "intensity"))
    for name in _SETTINGS[2 * has_grid :]:
        variable = f"GREENPROF_{name.upper()}"
        if (text := os.environ.get(variable, "").strip()) and _configured.get(name) is None:
            try:
                environment[name] = text if name == "country" else float(text)
                changed({}, {name: environment[name]})
            except ValueError as error:
                raise ArgumentError(f"{variable} cannot be {text!r:.40}: {error}") from None
    return changed(changed(_WORLD | {"pue": 1.0, "price": None}, environment), _configured)


def changed(grid: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """`grid` with the settings that are not None. An intensity wins over a country."""
    grid = dict(grid)
    if (country := settings.get("country")) is not None:
        grid |= _country(country)
    for name, least in [("intensity", 0), ("pue", 1), ("price", 0)]:
        if (value := settings.get(name)) is None:
            continue
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not least <= float(value) < math.inf:
            raise ArgumentError(f"{name} must be a number from {least} up, not {value!r:.40}.")
        grid |= {name: float(value)} | ({"country": None, "source": "as given"} if name == "intensity" else {})
    return grid


@functools.cache
def _countries() -> dict[str, Row]:
    text = resources.files("greenprof.energy").joinpath("grid_intensity.csv").read_text(encoding="utf-8")
    rows = list(csv.DictReader(line for line in text.splitlines() if not line.startswith("#")))
    found = {row[key].upper(): row for row in rows for key in ("code", "code3", "name")}
    return found | {"UK": found["GB"]}


def _country(name: Any) -> dict[str, Any]:
    if (key := str(name).strip().upper()) == "WORLD":
        return _WORLD
    if (row := _countries().get(key)) is None:
        raise ArgumentError(f"There is no country {name!r:.40} in the table. {suggestion(key, _countries())}")
    source = f"{row['name']}'s average for {row['year']} ({_CREDIT})"
    return {"country": row["code"], "intensity": float(row["g_per_kwh"]), "source": source}


def footprint(energy_j: float, grid: dict[str, Any]) -> Row:
    kwh = energy_j / _JOULES_PER_KWH * grid["pue"]
    cost = None if grid["price"] is None else kwh * grid["price"]
    return {"energy_j": energy_j, "carbon_g": kwh * grid["intensity"], "cost": cost}


def rows(result: Any, grid: dict[str, Any]) -> list[Row]:
    """Measured and estimated energy get rows of their own, and are never added."""
    is_run = result._kind == "run"
    scales = {"run": 1.0} if is_run else {"call": 1.0, "million calls": 1e6}
    if result.items and getattr(result, "status", "ok") == "ok" and (is_run or result.items != 1):
        scales |= {"item": 1 / result.items, "million items": 1e6 / result.items}
    energies = [(result.energy_status, result._energy_j), ("estimated", result.energy_estimate_j)]
    return [
        {"per": per, "source": source} | footprint(energy_j * scale, grid)
        for source, energy_j in energies
        for per, scale in scales.items()
        if energy_j is not None
    ]


def method(grid: dict[str, Any]) -> str:
    pue = f", at a PUE of {grid['pue']:g}" if grid["pue"] != 1 else ""
    price = f" A kWh costs {grid['price']:g}." if grid["price"] is not None else ""
    hint = ' For your own grid, use `gp.configure(country="DE")`.' if grid["source"] == _WORLD["source"] else ""
    return f"{grid['intensity']:g} g of CO2e per kWh, {grid['source']}{pue}.{price}{hint}"
