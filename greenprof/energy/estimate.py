"""Estimates the energy of a CPU that no sensor covers: its idle power over the wall time, and more while busy."""

import functools
import re
from typing import NamedTuple

from greenprof.energy.carbon import read_table
from greenprof.energy.settings import CpuWatts, cpu_watts
from greenprof.results.records.energy import CpuEstimate, Range
from greenprof.system.machine import Processor, logical_cores, this_processor, usable_cores

# What real CPUs draw over a straight line between their own idle and full-load watts. benchmarks/estimate.py gives it.
GIVEN_LOW, GIVEN_HIGH = 0.8, 1.7
_CREDIT = "SPECpower results collected by Cloud Carbon Footprint, Apache-2.0"


class ThreadPower(NamedTuple):
    """The power of one hardware thread, at rest and at full load."""

    idle_w: Range
    full_w: Range


def cpu_estimate(cpu_s: float, wall_s: float) -> CpuEstimate:
    """Estimates the energy of this process's CPU time on this machine, and says how."""
    kind, threads = kind_of(this_processor()), usable_cores()
    power, source = _table()[kind], f"which is usual for this kind of CPU ({kind}; {_CREDIT})"
    if given := cpu_watts():
        power, source = power_from_watts(given, logical_cores(), power), "from the watts that were given"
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


def power_from_watts(given: CpuWatts, threads: int, usual: ThreadPower) -> ThreadPower:
    """Divides the user's watts among the threads. Idle power, if not given, is the usual share of full power."""
    spread = Range(value=1.0, low=GIVEN_LOW, high=GIVEN_HIGH)
    full_w = spread.times(given.full_w / threads)
    if given.idle_w is None:
        return ThreadPower(usual.idle_w.times(full_w.value / usual.full_w.value), full_w)
    return ThreadPower(spread.times(given.idle_w / threads), full_w)


def power_from_row(row: dict[str, str]) -> ThreadPower:
    def watts(load: str) -> Range:
        return Range(value=float(row[load]), low=float(row[f"{load}_low"]), high=float(row[f"{load}_high"]))

    return ThreadPower(watts("idle"), watts("full"))


@functools.cache
def _table() -> dict[str, ThreadPower]:
    return {row["kind"]: power_from_row(row) for row in read_table("cpu_power.csv")}


UNKNOWN_KIND = "CPU of unknown kind"

# A class is known from the name alone. The first pattern that matches wins.
_CLASSES = {
    "laptop CPU": r"Apple|Snapdragon|(Core|Ryzen).*\d(U|H[SXKQ]?|Y|P|V|G\d|Q?M)\b|Ryzen AI",
    "older desktop CPU": r"E3-|Core.* i\d-[2-7]\d{3}(?!\d)",
    "desktop CPU": r"\bCore\b(?! Processor)|Ryzen|Xeon (E |CPU )?(E|W\d?)-|EPYC 4\d{3}|Xeon 63\d\dP",
    "AMD EPYC 8004 server": r"EPYC 8\d{3}",
    "Arm server": r"aarch64|arm64|Ampere|Grace|Neoverse",
}


def _amd(family: int, *spans: range) -> set[tuple[int, int]]:
    return {(family, model) for span in spans for model in span}


def _intel(*models: int) -> set[tuple[int, int]]:
    return {(6, model) for model in models}


# For each generation of server: its family and model numbers, as Linux lists them, and the pattern of its names.
_SERVERS = {
    "AMD Zen 1 server": (_amd(0x17, range(0x30)), r"EPYC 7\w\w1"),
    "AMD Zen 2 server": (_amd(0x17, range(0x30, 0x50)), r"EPYC 7\w\w2"),
    "AMD Zen 3 server": (_amd(0x19, range(0x10)), r"EPYC 7\w\w3"),
    "AMD Zen 4 server": (_amd(0x19, range(0x10, 0x20), range(0xA0, 0xB0)), r"EPYC 9\w\w4"),
    "AMD Zen 5 server": (_amd(0x1A, range(0x20)), r"EPYC 9\w\w5"),
    "Intel Haswell server": (_intel(0x3F), r"E[57]-\d{4}\w? ?v3"),
    "Intel Broadwell server": (_intel(0x4F, 0x56), r"E[57]-\d{4}\w? ?v4"),
    "Intel Sandy or Ivy Bridge server": (_intel(0x2D, 0x3E), r"E5-\d{4}"),
    "Intel Skylake or Cascade Lake server": (_intel(0x55), r"(Silver|Gold|Platinum) (\d[12]\d\d|83\d\dH)"),
    "Intel Ice Lake server": (_intel(0x6A, 0x6C), r"(Silver|Gold|Platinum) \d3\d\d|D.2[78]\d\d"),
    "Intel Sapphire or Emerald Rapids server": (
        _intel(0x8F, 0xCF),
        r"(Silver|Gold|Platinum) \d[45]\d\d|Xeon 8[45]\d\d",
    ),
    "Intel Xeon 6 server": (_intel(0xAD, 0xAE, 0xAF), r"Xeon.* 6[5-9]\d\d[EP]"),
}


@functools.cache
def kind_of(processor: Processor) -> str:
    """Sorts a CPU into a generation and class, which is a row of cpu_power.csv."""
    name = re.sub(r"\((R|TM)\)|®|\w+-Core", "", processor.name, flags=re.IGNORECASE)
    numbers = (processor.family, processor.model)
    matches = [
        *(kind for kind, pattern in _CLASSES.items() if re.search(pattern, name, re.IGNORECASE)),
        *(kind for kind, (known, _) in _SERVERS.items() if numbers in known),
        *(kind for kind, (_, pattern) in _SERVERS.items() if re.search(pattern, name, re.IGNORECASE)),
    ]
    return next(iter(matches), UNKNOWN_KIND)
