"""Adds up the sensors and GPUs of several runs, so that a device that they share counts once."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from greenprof.results.coverage import Coverage
from greenprof.results.metered import estimate_of
from greenprof.results.records.energy import CpuEstimate, EnergyRow, EnergyStatus, EnergyUse
from greenprof.results.records.usage import GpuRow
from greenprof.results.run import Run
from greenprof.results.spent import spendings_of
from greenprof.results.summing import known_sum, sum_of_ranges

Device = tuple[str, str]  # its host, and its UUID or else its label


@dataclass
class _Overlap:
    """Readings of one device whose windows overlap in time."""

    end: float
    rows: list[EnergyRow]


def energy_of(runs: Sequence[Run]) -> EnergyUse:
    """Of windows that overlap, the largest reading stands for all. Windows that do not overlap add up."""
    overlaps: dict[Device, list[_Overlap]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.started_at or 0):
        start = run.started_at or 0
        for row in run.records.energy:
            groups = overlaps[_device(run, row.domain)]
            if not groups or start >= groups[-1].end:
                groups.append(_Overlap(start, []))
            groups[-1].end = max(groups[-1].end, start + run.wall_s)
            groups[-1].rows.append(row)
    labels = _labels(runs)
    domains = [_summed(labels[device], groups) for device, groups in overlaps.items()]
    counted = [row for row in domains if row.counted]
    energy_j = known_sum(row.energy_j for row in counted)
    statuses = {run.energy_status for run in runs}
    mixed: EnergyStatus = "unavailable" if energy_j is None else "partial"
    has_idle = all(row.above_idle_j is not None for row in counted)
    return EnergyUse(
        status=statuses.pop() if len(statuses) == 1 else mixed,
        domains=domains,
        estimate=_estimate(runs),
        energy_j=energy_j,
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
            )
    return list(rows.values())


def _estimate(runs: Sequence[Run]) -> CpuEstimate | None:
    """The idle power of some cores counts once, however many ranks share them."""
    coverage, idle, busy, method = Coverage(), [], [], ""
    for run in sorted(runs, key=lambda run: -run.wall_s):
        if estimate := estimate_of(run):
            share = coverage.claim((run.system.get("host"), run.system.get("cpu_affinity")), spendings_of(run)[0].times)
            idle.append(estimate.idle_w.times(share * run.wall_s))
            busy.append(estimate.busy_j(run.wall_s))
            method = method or estimate.method
    idle_j, energy_j = sum_of_ranges(idle), sum_of_ranges(idle + busy)
    if idle_j is None or energy_j is None:
        return None
    return CpuEstimate(
        energy_j=energy_j, idle_w=idle_j.times(1 / (max(run.wall_s for run in runs) or 1)), method=method
    )


def _summed(label: str, groups: Sequence[_Overlap]) -> EnergyRow:
    largest = [max(group.rows, key=lambda row: row.energy_j or 0) for group in groups]
    return dataclasses.replace(
        largest[0],
        domain=label,
        energy_j=known_sum(row.energy_j for row in largest),
        uncertainty_j=known_sum(row.uncertainty_j for row in largest),
        above_idle_j=known_sum(row.above_idle_j for row in largest),
    )


def _device(run: Run, label: str) -> Device:
    """Each rank may call its own card gpu0."""
    uuid = next((gpu.uuid for gpu in run.records.gpus if gpu.gpu == label), None)
    return str(run.system.get("host")), uuid or label


def _labels(runs: Sequence[Run]) -> dict[Device, str]:
    has_hosts = len({str(run.system.get("host")) for run in runs}) > 1
    labels: dict[Device, str] = {}
    for run in runs:
        for label in [*(row.domain for row in run.records.energy), *(row.gpu for row in run.records.gpus)]:
            host, identity = device = _device(run, label)
            shown = f"{host}: {label}" if has_hosts else label
            labels.setdefault(device, f"{shown} ({identity[:12]})" if shown in labels.values() else shown)
    return labels
