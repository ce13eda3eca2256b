"""Adds up the sensors and GPUs of several runs, so that a device that they share counts once."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from greenprof.results.records.energy import SHARED_BY_TIME, CpuEstimate, EnergyRow, EnergyUse
from greenprof.results.records.spending import Spending
from greenprof.results.records.usage import GpuRow
from greenprof.results.run import Run
from greenprof.totals.spending import spendings_of
from greenprof.totals.summing import is_split, known_sum, parts_of, status_of, sum_of_ranges

Device = tuple[str | None, str]  # its machine, and its UUID or else its label


class _RunsShare(NamedTuple):
    """One run's reading of a device."""

    row: EnergyRow
    share: float  # of it that no longer run already holds
    wall_s: float


def energy_of(runs: Sequence[Run]) -> EnergyUse:
    """Adds up the runs' energy with the sum that `total` uses, and does the same for each row of their sensors."""
    spendings = [_spending(run) for run in runs]
    added = [part.added for part in parts_of(spendings)]
    domains = _domains(runs, spendings)
    counted = [row for row in domains if row.counted]
    has_idle = all(row.above_idle_j is not None for row in counted)
    return EnergyUse(
        status=status_of(added),
        domains=domains,
        estimate=_estimate(added, max(run.wall_s for run in runs)),
        energy_j=known_sum(one.energy_j for one in added),
        idle_w=known_sum(row.idle_w for row in counted) if has_idle else None,
        above_idle_j=known_sum(row.above_idle_j for row in counted) if has_idle else None,
    )


def gpus_of(runs: Sequence[Run]) -> list[GpuRow]:
    rows: dict[Device, GpuRow] = {}
    labels = _labels(runs)
    for run in runs:
        for gpu in run.records.gpus:
            device = _device(run, gpu.gpu)
            sharers = [gpu, rows[device]] if device in rows else [gpu]
            rows[device] = dataclasses.replace(
                gpu,
                gpu=labels[device],
                peak_allocated_bytes=known_sum(one.peak_allocated_bytes for one in sharers),
                peak_reserved_bytes=known_sum(one.peak_reserved_bytes for one in sharers),
                is_peak_sampled=any(one.is_peak_sampled for one in sharers) or gpu.is_peak_sampled,
            )
    return list(rows.values())


def _spending(run: Run) -> Spending:
    """Gives what a run used. Ranks that were saved without their start are taken to have started together."""
    spending = spendings_of(run)[0]
    return dataclasses.replace(spending, started_at=spending.started_at or 0.0)


def _estimate(added: Sequence[Spending], wall_s: float) -> CpuEstimate | None:
    idle_j = sum_of_ranges(one.estimate_idle_j for one in added)
    energy_j = sum_of_ranges(one.estimate_j for one in added)
    if idle_j is None or energy_j is None:
        return None
    method = next(filter(None, (one.estimate_method for one in added)), "")
    return CpuEstimate(energy_j=energy_j, idle_w=idle_j.times(1 / (wall_s or 1)), method=method)


def _domains(runs: Sequence[Run], spendings: Sequence[Spending]) -> list[EnergyRow]:
    """Gives a row for each device. Summing readings of 1 J tells what share of its reading each run adds."""

    def key(run: Run, row: EnergyRow) -> str:
        return f"{_device(run, row.domain)[1]}, counted: {row.counted}"

    units = []
    for run, spending in zip(runs, spendings, strict=True):
        read = [key(run, row) for row in run.records.energy if row.energy_j is not None]
        units.append(dataclasses.replace(spending, devices_j=dict.fromkeys(read, 1.0)))
    shares = {id(part.whole): part.added.devices_j for part in parts_of(units)}
    readings: dict[Device, list[_RunsShare]] = defaultdict(list)
    for run, unit in zip(runs, units, strict=True):
        for row in run.records.energy:
            share = shares.get(id(unit), {}).get(key(run, row), 0.0)
            readings[_device(run, row.domain)].append(_RunsShare(row, share, run.wall_s))
    labels = _labels(runs)
    return [dataclasses.replace(_summed(own), domain=labels[device]) for device, own in readings.items()]


def _summed(readings: Sequence[_RunsShare]) -> EnergyRow:
    adding = [one for one in readings if one.share]
    adding = [one for one in adding if one.row.counted] or adding
    if not adding:
        return readings[0].row

    def added(figure: str) -> float | None:
        values = [getattr(one.row, figure) for one in adding]
        return None if None in values else sum(one.share * value for one, value in zip(adding, values, strict=True))

    weakest = min(adding, key=lambda one: one.row.status == "measured").row
    energy_j, wall_s = added("energy_j"), sum(one.share * one.wall_s for one in adding)
    return dataclasses.replace(
        weakest,
        energy_j=energy_j,
        uncertainty_j=added("uncertainty_j"),
        above_idle_j=added("above_idle_j"),
        power_w=energy_j / wall_s if energy_j and wall_s and len(adding) > 1 else weakest.power_w,
        method=SHARED_BY_TIME if any(is_split(one.share) for one in adding) else weakest.method,
    )


def _machine(run: Run) -> str | None:
    return spendings_of(run)[0].host


def _device(run: Run, label: str) -> Device:
    """Identifies a device. Each rank may call its own card gpu0."""
    uuid = next((gpu.uuid for gpu in run.records.gpus if gpu.gpu == label), None)
    return _machine(run), uuid or label


def _labels(runs: Sequence[Run]) -> dict[Device, str]:
    """Gives each device a label of its own."""
    machines = list(dict.fromkeys(map(_machine, runs)))
    labels: dict[Device, str] = {}
    for run in runs:
        for label in [*(row.domain for row in run.records.energy), *(row.gpu for row in run.records.gpus)]:
            machine, identity = device = _device(run, label)
            shown = f"{machine}: {label}" if len(machines) > 1 else label
            labels.setdefault(device, f"{shown} ({identity[:12]})" if shown in labels.values() else shown)
    return labels
