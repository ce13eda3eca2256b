"""Completes what the sensors read with the idle power, the CPU estimate and the grid."""

import dataclasses

from greenprof.energy import carbon, idle
from greenprof.energy.estimate import cpu_estimate
from greenprof.energy.meter import EnergyMeter
from greenprof.errors import ArgumentError
from greenprof.results.records.energy import EnergyUse
from greenprof.results.records.notes import Failures, Note, warning


def energy_use(
    meter: EnergyMeter, wall_s: float, cpu_s: float, *, estimate: bool, idle_w: idle.IdlePowers | None
) -> tuple[EnergyUse, list[Note]]:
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
        use = idle.subtracted(use, idle_w, wall_s)
        if use.above_idle_j is None:
            notes.append(idle.UNKNOWN)
    return use, notes
