"""A marked estimate for a CPU that no sensor covers: its idle power over the wall time, and more while it is busy."""

import functools
from typing import NamedTuple

from greenprof.energy import cpu_kinds
from greenprof.energy.settings import CpuWatts, cpu_watts
from greenprof.energy.tables import rows_of
from greenprof.results.records.energy import CpuEstimate, Range
from greenprof.system.machine import logical_cores, usable_cores
from greenprof.system.processor import this_processor

# What real CPUs draw over a straight line between their own idle and full-load watts. benchmarks/estimate.py gives it.
GIVEN_LOW, GIVEN_HIGH = 0.8, 1.7
_CREDIT = "SPECpower results collected by Cloud Carbon Footprint, Apache-2.0"


class ThreadPower(NamedTuple):
    """Of one hardware thread."""

    idle_w: Range
    full_w: Range


def cpu_estimate(cpu_s: float, wall_s: float) -> CpuEstimate:
    kind, threads = cpu_kinds.kind_of(this_processor()), usable_cores()
    power, source = _table()[kind], f"which is usual for this kind of CPU ({kind}; {_CREDIT})"
    if given := cpu_watts():
        power, source = from_given(given, logical_cores(), power), "from the watts that were given"
    method = (
        "The estimate is for the CPU package, idle power included, and not for the whole machine at the wall. "
        f"Each hardware thread that the process may use ({threads} here) is taken to draw {power.idle_w.value:.2g} W "
        f"at rest and {power.full_w.value:.2g} W when busy, {source}."
    )
    return estimate_from(power, threads, cpu_s, wall_s, method)


def estimate_from(power: ThreadPower, threads: int, cpu_s: float, wall_s: float, method: str = "") -> CpuEstimate:
    idle_s = max(0.0, threads * wall_s - cpu_s)
    busy_j = power.full_w.times(cpu_s)
    return CpuEstimate(
        energy_j=busy_j.plus(power.idle_w.times(idle_s)), idle_w=power.idle_w.times(threads), method=method
    )


def from_given(given: CpuWatts, threads: int, usual: ThreadPower) -> ThreadPower:
    """Without a figure for idle power, it is the share of full power that is usual for this kind of CPU."""
    spread = Range(value=1.0, low=GIVEN_LOW, high=GIVEN_HIGH)
    full_w = spread.times(given.full_w / threads)
    if given.idle_w is None:
        return ThreadPower(usual.idle_w.times(full_w.value / usual.full_w.value), full_w)
    return ThreadPower(spread.times(given.idle_w / threads), full_w)


def power_in(row: dict[str, str]) -> ThreadPower:
    def watts(load: str) -> Range:
        return Range(value=float(row[load]), low=float(row[f"{load}_low"]), high=float(row[f"{load}_high"]))

    return ThreadPower(watts("idle"), watts("full"))


@functools.cache
def _table() -> dict[str, ThreadPower]:
    return {row["kind"]: power_in(row) for row in rows_of("cpu_power.csv")}
