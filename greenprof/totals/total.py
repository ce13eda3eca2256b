"""Finds the profiled work in a kernel, a notebook or some results, adds it up, and names the work that is missing."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from greenprof._util import clocks, privacy
from greenprof._util.files import as_path
from greenprof._util.shells import cell_sources
from greenprof.energy import carbon
from greenprof.errors import ArgumentError, FileError
from greenprof.formats.load import load
from greenprof.results import embedding
from greenprof.results.records.energy import WORLD
from greenprof.results.records.notes import Note, info, warning
from greenprof.results.records.spending import Spending
from greenprof.results.result import Result, notes_of
from greenprof.results.total import (
    NO_SENSOR,
    NOT_PROFILED,
    PARTLY_KNOWN,
    SPLIT,
    UNCOVERED,
    UNMEASURED,
    Total,
    TotalRecords,
    TotalRow,
)
from greenprof.results.units import quantity
from greenprof.totals import ledger, receipts
from greenprof.totals.spending import spendings_of
from greenprof.totals.statement import sums_of
from greenprof.totals.summing import Contribution, contributions_of, known_sum

# Lines that are no work worth naming.
_IDLE_LINE = re.compile(
    r"\s*($|#|(import|from)\s|%(\w*load_ext|autoreload|matplotlib|cd|greenprof|greenreport)\b"
    r"|.*\b(gp|greenprof)\.(total|configure|runs)\()"
)
_RAN_NOTHING = ("analysis", "memory_plan", "memory_in_use")
_MOST_NAMED = 6


class FoundWork(NamedTuple):
    """Holds the work that was found in one source, and notes on what it lacks."""

    subject: str
    spendings: list[Spending]
    notes: list[Note]


def total(
    source: Any = None, *, country: str | None = None, intensity: float | None = None, pue: float | None = None
) -> Total:
    """Adds up the time, energy and carbon of profiled work, as a `Total`. Nested or repeated work counts once.

    Benchmarks and sweeps count whole, with their warm-up, and failed work counts too. Its `notes` name what is missing.

    source: by default, all that this process has profiled, with every run of a cell. A saved notebook gives the latest
        run of each cell, and needs no kernel. Results, their paths, suite folders and lists of all these work too.
    country, intensity, pue: replace the grid that the work was measured with. See `configure`.

    >>> with gp.profile():
    ...     logits = model(batch)
    >>> paragraph = gp.total(country="DE").statement()
    """
    settings = carbon.Settings(country, intensity, pue)
    carbon.changed(WORLD, settings)  # checks them, even if there is no work
    works = [_work_in_kernel()] if source is None else [_work_in(one) for one in _listed(source)]
    spendings = [one for work in works for one in work.spendings]
    if any(setting is not None for setting in settings):
        grids = {grid: carbon.changed(grid or carbon.current(), settings) for grid in {one.grid for one in spendings}}
        spendings = [dataclasses.replace(one, grid=grids[one.grid]) for one in spendings]
    name = f"Total of {works[0].subject}" if len(works) == 1 else "Total"
    return total_of(spendings, name, [note for work in works for note in work.notes])


def total_of(spendings: Iterable[Spending], name: str, notes: Iterable[Note] = ()) -> Total:
    """Builds a `Total` from pieces of work, with notes on what its figures leave out."""
    spendings, on_grid = _with_grids(_with_hosts_named(list(spendings)))
    parts = contributions_of(spendings)
    sums = sums_of([part.added for part in parts])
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
            note_details=[*_caveats(parts), *on_grid, *notes],
        ),
    )


def _listed(source: object) -> list[object]:
    if isinstance(source, Mapping):
        return list(source.values())
    return list(source) if isinstance(source, Iterable) and not isinstance(source, str | bytes) else [source]


def _work_in(source: object) -> FoundWork:
    if isinstance(source, Result):
        return work_in_results([source])
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"total takes a notebook's path, results, or their paths, and not {source!r:.60}.")
    path = as_path(source)
    if path.suffix.lower() == ".ipynb":
        from greenprof.formats import notebooks  # it imports nbformat, which is slow

        return work_in_notebook(notebooks.read(path), path.name)
    suite_file = Path(path, "suite.json")
    return work_in_results([load(suite_file if suite_file.is_file() else path)])


def _work_in_kernel() -> FoundWork:
    """Finds this process's work. Every run of every cell counts, since each one used energy."""
    spendings = ledger.entries()
    sources = cell_sources()[:-1]  # the last is running now
    profiled = {one.cell for one in spendings}
    notes = _note_unprofiled_cells(
        {f"cell {number}": source for number, source in enumerate(sources) if number not in profiled}
    )
    return FoundWork(
        "this kernel" if sources else "this process",
        spendings,
        notes + _note_open_profiles() + _note_unprofiled_cpu_time(spendings),
    )


def work_in_notebook(notebook: Any, name: str) -> FoundWork:
    """Finds the work in a saved notebook. Cells are numbered by their place among the code cells, as in a report."""
    spendings, notes, not_counted = list[Spending](), [], set[int]()
    cells = dict(enumerate((cell for cell in notebook.cells if cell.cell_type == "code"), 1))
    for place, cell in cells.items():
        for output in cell.get("outputs", []):
            if embedding.marks_of(output).get("made_elsewhere"):
                not_counted.add(place)
                continue
            try:
                found = _in_output(output.get("data", {}))
            except FileError as error:
                notes.append(warning(NOT_PROFILED, f"Some work of cell {place} is missing. {error}"))
                continue
            spendings += [dataclasses.replace(one, cell=_place_of(one, place, cells)) for one in found]
    if not_counted:
        places = ", ".join(f"cell {place}" for place in sorted(not_counted))
        text = (
            f"Results that another process made are left out ({places}). To count them, give their files to `gp.total`."
        )
        notes.append(info("made_elsewhere", text))
    known = not_counted | {one.cell for one in spendings}
    ran = {place: cell for place, cell in cells.items() if cell.get("execution_count")}
    unprofiled = {f"cell {place}": cell.source for place, cell in ran.items() if place not in known}
    return FoundWork(
        name, spendings, [*_note_unprofiled_cells(unprofiled), *_note_lost_outputs(list(ran.values())), *notes]
    )


def _place_of(spending: Spending, found_in: int, cells: Mapping[int, Any]) -> int:
    """Gives the place of the cell that did some work. Its receipt may have had to wait for the next cell."""
    if spending.cell is None or spending.cell == cells[found_in].get("execution_count"):
        return found_in
    return next((place for place, cell in cells.items() if cell.get("execution_count") == spending.cell), found_in)


def work_in_results(results: Sequence[Result]) -> FoundWork:
    """Finds the work that made these results."""
    spendings, notes = [], []
    for result in results:
        found = spendings_of(result)
        spendings += found
        if result.kind == "total":
            notes += [note for note in notes_of(result) if note.code == NOT_PROFILED]
        elif not found and result.kind not in _RAN_NOTHING:
            text = f"{result.name} is left out, because it does not say how much work was done to make it."
            notes.append(warning(NOT_PROFILED, text))
    return FoundWork(results[0].name if len(results) == 1 else "the results", spendings, notes)


def _in_output(data: Mapping[str, Any]) -> list[Spending]:
    if receipts.MIME in data:
        return receipts.read(data[receipts.MIME])
    result = embedding.unpack(data[embedding.MIME]) if embedding.MIME in data else None
    if result is None or result.kind == "total":  # a total may be of other notebooks
        return []
    return spendings_of(result)


def _note_unprofiled_cells(sources: Mapping[str, str]) -> list[Note]:
    """Names the cells that did work and were not profiled, only by number, since their code may hold a key."""
    named = [label for label, source in sources.items() if not all(map(_IDLE_LINE.match, source.splitlines()))]
    if not named:
        return []
    count = "1 cell was not profiled, so its" if len(named) == 1 else f"{len(named)} cells were not profiled, so their"
    more = f" and {len(named) - _MOST_NAMED} more" if named[_MOST_NAMED:] else ""
    text = f"{count} work is missing: {', '.join(named[:_MOST_NAMED])}{more}. `%greenprof on` profiles every cell."
    return [warning(NOT_PROFILED, text)]


def _note_lost_outputs(cells: Sequence[Any]) -> list[Note]:
    """Warns of runs of cells that left no output. A cell's number says how many ran before it."""
    numbers = {cell.execution_count for cell in cells}
    if (lost := max(numbers, default=0) - len(numbers)) <= 0:
        return []
    text = (
        f"At least {lost} earlier run{'s' * (lost > 1)} of a cell left no output in the notebook, so that work is "
        "missing. `gp.total()` in the kernel counts every run."
    )
    return [warning(NOT_PROFILED, text)]


def _note_open_profiles() -> list[Note]:
    clock, since = clocks.current, ledger.earliest_open()
    if since is None or (open_s := clock.date_of(clock.now()) - since) < 1:
        return []
    text = f"A profile that began {quantity(open_s, 's')} ago is still open, so its work is missing."
    return [warning(NOT_PROFILED, text)]


def _note_unprofiled_cpu_time(spendings: Sequence[Spending]) -> list[Note]:
    """Warns of CPU time outside any profile, which also shows missing work in a script or beside a `with` block."""
    profiled_s = sum(part.added.cpu_s or 0.0 for part in contributions_of(spendings))
    if (outside_s := sum(os.times()[:4]) - profiled_s) < 0.05 * profiled_s:
        return []
    text = f"Work that was not profiled, imports included, took {quantity(outside_s, 's')} of CPU time, and is missing."
    return [warning(NOT_PROFILED, text)]


def _with_grids(spendings: list[Spending]) -> tuple[list[Spending], list[Note]]:
    """Gives work that was saved without a grid the one that is configured now."""
    if all(one.grid for one in spendings):
        return spendings, []
    try:
        grid, notes = carbon.current(), []
    except ArgumentError as error:
        grid, notes = WORLD, [warning("carbon_settings_invalid", f"The world's average grid is used. {error}")]
    return [one if one.grid else dataclasses.replace(one, grid=grid) for one in spendings], notes


def _row(added: Spending) -> TotalRow:
    sums = sums_of([added])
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


def _caveats(parts: Sequence[Contribution]) -> list[Note]:
    """Gives the notes on what a total's energy leaves out or assumes."""
    if not parts:
        return [warning("nothing_profiled", "No profiled work was found, so there is nothing to add up.")]
    notes, added = [], [part.added for part in parts]
    if not any(one.devices_j for one in added):
        text = "No energy was measured. Each result's `summary` says why, and how to mend that."
        notes.append(info(NO_SENSOR, text))
    elif unmeasured := [one for one in added if one.energy_status != "measured"]:
        text = (
            f"The measured energy is a lower bound: for {quantity(sum(one.wall_s for one in unmeasured), 's')} of the "
            "work, a sensor was missing, switched off or too slow for so short a block."
        )
        if all(one.devices_j and one.estimate_j for one in unmeasured):
            text = "The measured energy is a lower bound, because the CPU had no sensor. Its energy is estimated apart."
        notes.append(warning(UNMEASURED, text))
    uncovered = [one for one in added if not one.devices_j and not one.estimate_j and one.energy_status != "measured"]
    if uncovered and any(one.estimate_j for one in added):
        seconds = quantity(sum(one.wall_s for one in uncovered), "s")
        text = (
            f"For up to {seconds} of the work, energy was neither measured nor estimated, so the true figure is higher."
        )
        notes.append(warning(UNCOVERED, text))
    if names := list(dict.fromkeys(one.name for one in added if one.is_lower_bound)):
        listed = ", ".join(names[:5]) + (" and others" if names[5:] else "")
        text = f"Of {listed}, only a part is known: the timed calls without warm-up, or the run until it was saved."
        notes.append(warning(PARTLY_KNOWN, text))
    if any(part.is_split for part in parts):
        text = "Some profiles overlap in part. What the shorter one adds was attributed by its share of the time."
        notes.append(info(SPLIT, text))
    return notes


def _with_hosts_named(spendings: Sequence[Spending]) -> list[Spending]:
    """Gives a machine its name where that is known. It is an id in a notebook, and a name in a saved file."""
    if not any(one.host and privacy.is_machine_id(one.host) for one in spendings):
        return list(spendings)
    named = {(one.host, one.host_key) for one in spendings if one.host and not privacy.is_machine_id(one.host)}
    keys = {None, *(key for _, key in named)}
    # A host whose own key was not saved got its id from the machine that published it.
    pairs = itertools.chain.from_iterable(
        [(host, key)] if key else itertools.product([host], keys) for host, key in named
    )
    known = {privacy.machine_id(host, key): (host, key) for host, key in pairs}

    def renamed(one: Spending) -> Spending:
        if one.host is None or one.host not in known:
            return one
        host, key = known[one.host]
        devices_j = {device.replace(one.host, host): joules for device, joules in one.devices_j.items()}
        return dataclasses.replace(one, host=host, host_key=key, devices_j=devices_j)

    return list(map(renamed, spendings))
