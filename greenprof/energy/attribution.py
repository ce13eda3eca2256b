"""This process's part of a measured total. Idle power is shared out in the same way as the rest."""

import dataclasses
from collections.abc import Mapping

from greenprof.energy.meter import EnergyMeter
from greenprof.results.records.energy import EnergyUse

_CPU_TIME_UNKNOWN = (
    "The system counts CPU time in steps of 10 ms, and the machine was busy too briefly for a share of it. "
    "Profile work that keeps a core busy for at least 0.2 s."
)
_GPU_SHARE_UNKNOWN = (
    "The driver does not say how much of {} this process used. Measure on an NVIDIA GPU that no other process uses. "
    "In a container, share the host's process ids, as `docker run --pid=host` does."
)
_METHOD = (
    "This is attributed, not measured: a CPU's energy is shared out by each process's CPU time, and an NVIDIA GPU's "
    "by each process's use of it."
)


def attributed(
    use: EnergyUse, meter: EnergyMeter, cpu_share: float | None, gpu_shares: Mapping[str, float | None]
) -> EnergyUse:
    """Unknown unless every device in the total can be shared out."""
    if use.energy_j is None:
        return use
    process_j = 0.0
    for row in use.domains:
        if not row.counted or not row.energy_j:
            continue
        domain = meter.domain_called(row.sensor, row.domain)
        is_a_card = domain.part == "gpu" and domain.read_with is None  # otherwise it is on the CPU's chip
        share = gpu_shares.get(row.domain) if is_a_card else cpu_share
        if share is None:
            on_gpu = _GPU_SHARE_UNKNOWN.format(row.domain)
            return dataclasses.replace(use, process_note=on_gpu if is_a_card else _CPU_TIME_UNKNOWN)
        process_j += share * row.energy_j
    bound = " The total is partial, so this is a lower bound." if use.status == "partial" else ""
    return dataclasses.replace(use, process_j=process_j, process_note=_METHOD + bound)
