"""The grid's carbon intensity, the data centre's PUE and the price of electricity."""

import csv
import dataclasses
import functools
import math
import numbers
import os
from collections.abc import Callable
from importlib import resources
from typing import Any, NamedTuple, TypeVar

from greenprof.errors import ArgumentError, suggestion
from greenprof.results.records.energy import GRID_CREDIT, WORLD, PowerGrid

Value = TypeVar("Value")


class Settings(NamedTuple):
    """What a user has said about the grid. None leaves a setting as it is."""

    country: str | None = None
    intensity: float | None = None
    pue: float | None = None
    price: float | None = None


_configured = Settings()


def configure(given: dict[str, Any]) -> None:
    """Checks these settings and keeps them for later measurements. None removes a setting."""
    global _configured
    changed(WORLD, Settings(**given))  # checks them
    if given.get("country") is not None or given.get("intensity") is not None:
        given = {"country": None, "intensity": None} | given
    _configured = _configured._replace(**given)


def current() -> PowerGrid:
    """Gives the grid now in force. `configure` wins over the environment."""
    has_grid = _configured.country is not None or _configured.intensity is not None
    grid = WORLD
    for name, value in _configured._asdict().items():
        if value is None and not (has_grid and name in ("country", "intensity")):
            grid = from_environment(name, functools.partial(_with_setting, grid, name)) or grid
    return changed(grid, _configured)


def changed(grid: PowerGrid, settings: Settings) -> PowerGrid:
    """Gives `grid` with the settings that are not None. An intensity wins over a country."""
    if settings.country is not None:
        grid = dataclasses.replace(_grid_of(settings.country), pue=grid.pue, price=grid.price)
    if settings.intensity is not None:
        intensity = _checked("intensity", settings.intensity, least=0)
        grid = dataclasses.replace(grid, country=None, intensity=intensity, source="as given")
    if settings.pue is not None:
        grid = dataclasses.replace(grid, pue=_checked("pue", settings.pue, least=1))
    if settings.price is not None:
        grid = dataclasses.replace(grid, price=_checked("price", settings.price, least=0))
    return grid


def from_environment(name: str, parse: Callable[[str], Value]) -> Value | None:
    """Parses a setting's variable, such as GREENPROF_PUE, or gives None if that is not set."""
    variable = f"GREENPROF_{name.upper()}"
    if not (text := os.environ.get(variable, "").strip()):
        return None
    try:
        return parse(text)
    except ValueError as error:
        raise ArgumentError(f"{variable} cannot be {text!r:.40}: {error}") from None


def _with_setting(grid: PowerGrid, name: str, text: str) -> PowerGrid:
    setting: dict[str, Any] = {name: text if name == "country" else float(text)}
    return changed(grid, Settings(**setting))


def _checked(name: str, value: object, *, least: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not least <= float(value) < math.inf:
        raise ArgumentError(f"{name} must be a number from {least} up, not {value!r:.40}.")
    return float(value)


@functools.cache
def _countries() -> dict[str, dict[str, str]]:
    found = {row[key].upper(): row for row in read_table("grid_intensity.csv") for key in ("code", "code3", "name")}
    return found | {"UK": found["GB"]}


def _grid_of(country: object) -> PowerGrid:
    if (key := str(country).strip().upper()) == "WORLD":
        return WORLD
    if (row := _countries().get(key)) is None:
        raise ArgumentError(f"There is no country {country!r:.40} in the table. {suggestion(key, _countries())}")
    source = f"the {row['year']} average for {row['name']} ({GRID_CREDIT})"
    return PowerGrid(country=row["code"], intensity=float(row["g_per_kwh"]), source=source, pue=1.0)


def read_table(file_name: str) -> list[dict[str, str]]:
    """Reads a CSV file that ships with this package, without the comments on its source and licence."""
    text = resources.files("greenprof.energy").joinpath(file_name).read_text(encoding="utf-8")
    return list(csv.DictReader(line for line in text.splitlines() if not line.startswith("#")))
