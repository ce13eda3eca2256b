"""What the machine draws while this process does nothing, and the energy above that."""

import dataclasses
from collections.abc import Mapping

from greenprof._util.clocks import Clock
from greenprof.energy import update_periods
from greenprof.energy.meter import EnergyMeter
from greenprof.results.records.energy import EnergyRow, EnergyUse
from greenprof.results.records.notes import warning

IdlePowers = Mapping[str, float]  # watts, by domain

UNKNOWN = warning(
    "idle_unknown", "Energy above idle is unknown, because it needs complete sensor readings both at rest and at work."
)
_IDLE_S = 1.0
_POLL_S = 0.1


def measure(clock: Clock) -> IdlePowers:
    """With no sensor to read, it does not wait."""
    periods = update_periods.probe(clock)
    if periods.slowest_s is None:
        return {}
    meter = EnergyMeter(clock, periods.for_next_window(clock))
    try:
        meter.start()
        began = clock.now()
        while (elapsed_s := clock.now() - began) < max(_IDLE_S, periods.shortest_window_s):
            clock.sleep(_POLL_S)
            meter.poll()
    finally:
        meter.close()
    return {row.domain: row.power_w or 0.0 for row in meter.use(elapsed_s).domains if row.status == "measured"}


def subtracted(use: EnergyUse, idle: IdlePowers, wall_s: float) -> EnergyUse:
    """Energy above idle may come out below zero, and is left so."""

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
