"""`total()`."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from greenprof._util.files import as_path
from greenprof.energy import carbon
from greenprof.errors import ArgumentError
from greenprof.formats.load import load
from greenprof.results.records.energy import WORLD
from greenprof.results.result import Result
from greenprof.results.total import Total, total_of
from greenprof.totals.total_work import FoundWork, of_kernel, of_notebook, of_results


def total(
    source: Any = None, *, country: str | None = None, intensity: float | None = None, pue: float | None = None
) -> Total:
    """Add up time, energy and carbon, for a paper or a model card. Nested and overlapping work counts once.

    source: by default, all that this kernel or process has profiled. Or the path of a saved notebook, a result, the
        path of a saved one, or a list of any of those.
    country, intensity, pue: override what `configure` had set when the work ran.
    """
    settings = carbon.Settings(country, intensity, pue)
    carbon.changed(WORLD, settings)  # checks them, even if there is no work
    works = [of_kernel()] if source is None else [_work_in(one) for one in _listed(source)]
    spendings = [one for work in works for one in work.spendings]
    if any(setting is not None for setting in settings):
        grids = {grid: carbon.changed(grid or carbon.current(), settings) for grid in {one.grid for one in spendings}}
        spendings = [dataclasses.replace(one, grid=grids[one.grid]) for one in spendings]
    name = f"Total of {works[0].subject}" if len(works) == 1 else "Total"
    return total_of(spendings, name, [note for work in works for note in work.notes])


def _listed(source: object) -> list[object]:
    if isinstance(source, Mapping):
        return list(source.values())
    return list(source) if isinstance(source, Iterable) and not isinstance(source, str | bytes) else [source]


def _work_in(source: object) -> FoundWork:
    if isinstance(source, Result):
        return of_results([source])
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"total takes a notebook's path, results, or their paths, and not {source!r:.60}.")
    path = as_path(source)
    if path.suffix.lower() == ".ipynb":
        from greenprof.formats import notebooks  # it imports nbformat, which is slow

        return of_notebook(notebooks.read(path), path.name)
    suite_file = Path(path, "suite.json")
    return of_results([load(suite_file if suite_file.is_file() else path)])
