"""Completes what the sensors read with the grid, the CPU estimate, idle power and this process's share."""

import dataclasses
from collections.abc import Mapping, Sequence

from greenprof._util.clocks import Clock
from greenprof.energy import carbon, update_periods
from greenprof.energy.estimate import cpu_estimate
from greenprof.energy.meter import EnergyMeter
from greenprof.errors import ArgumentError
from greenprof.results.records.energy import EnergyRow, EnergyUse
from greenprof.results.records.notes import Failures, Note, warning

IdlePowers = Mapping[str, float]  # watts, by domain

_IDLE_UNKNOWN = warning(
    "idle_unknown", "Energy above idle is unknown, because it needs complete sensor readings both at rest and at work."
)
_IDLE_S = 1.0
_POLL_S = 0.1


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


def energy_use(
    meter: EnergyMeter, wall_s: float, cpu_s: float, *, estimate: bool, idle_w: IdlePowers | None
) -> tuple[EnergyUse, list[Note]]:
    """Gives a meter's energy with its grid, its estimate and its part above idle, and notes on what is missing."""
    use, failures = meter.use(wall_s), Failures()
    notes = failures.notes
    try:
        use = dataclasses.replace(use, grid=carbon.current())
    except ArgumentError as error:
        notes.append(warning("carbon_settings_invalid", f"Carbon and cost are left out. {error}"))
    except Exception as error:
        failures.add("Looking up the carbon intensity", error)
    if estimate and not meter.covers_cpu(wall_s):
        try:
            use = dataclasses.replace(use, estimate=cpu_estimate(cpu_s, wall_s))
        except ArgumentError as error:
            notes.append(warning("cpu_watts_invalid", f"The CPU energy estimate is left out. {error}"))
        except Exception as error:
            failures.add("Estimating the CPU's energy", error)
    if idle_w is not None:
        use = _with_idle_subtracted(use, idle_w, wall_s)
        if use.above_idle_j is None:
            notes.append(_IDLE_UNKNOWN)
    return use, notes


def attributed(
    use: EnergyUse, meter: EnergyMeter, cpu_share: float | None, gpu_shares: Mapping[str, float | None]
) -> EnergyUse:
    """Adds this process's share of the measured total, idle power included, if every device can be shared out."""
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


def measure(clock: Clock) -> IdlePowers:
    """Measures each domain's power while this process does nothing. With no sensor to read, it does not wait."""
    return {row.domain: row.power_w or 0.0 for row in read_at_rest(clock, _IDLE_S) if row.status == "measured"}


def read_at_rest(clock: Clock, least_s: float = 0.0) -> Sequence[EnergyRow]:
    """Reads every sensor for as long as the slowest needs, and at least `least_s` if any can be read."""
    periods = update_periods.probe(clock)
    window_s = max(least_s, periods.shortest_window_s) if periods.slowest_s else 0.0
    meter = EnergyMeter(clock, periods.for_next_window(clock))
    try:
        meter.start()
        began = clock.now()
        while (elapsed_s := clock.now() - began) < window_s:
            clock.sleep(_POLL_S)
            meter.poll()
    finally:
        meter.close()
    return meter.use(elapsed_s).domains


def _with_idle_subtracted(use: EnergyUse, idle: IdlePowers, wall_s: float) -> EnergyUse:
    """Adds the energy above idle. It may come out below zero, and is left so."""

    def with_idle(row: EnergyRow) -> EnergyRow:
        idle_w = idle.get(row.domain)
        if idle_w is None or row.energy_j is None or row.status != "measured":
            return dataclasses.replace(row, idle_w=idle_w)
        return dataclasses.replace(row, idle_w=idle_w, above_idle_j=row.energy_j - idle_w * wall_s)

    use = dataclasses.replace(use, domains=[with_idle(row) for row in use.domains])
    counted = [row for row in use.domains if row.counted]
    if not counted or any(row.above_idle_j is None for row in counted):
        return use
    idle_w = sum(row.idle_w or 0.0 for row in counted)
    return dataclasses.replace(use, idle_w=idle_w, above_idle_j=sum(row.above_idle_j or 0.0 for row in counted))
