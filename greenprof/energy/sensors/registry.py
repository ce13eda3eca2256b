"""Lists the energy sensors, and settles which one counts where two measure the same part."""

import dataclasses
import functools

from greenprof.energy.sensors.amd import Amd
from greenprof.energy.sensors.apple import Apple
from greenprof.energy.sensors.custom import Custom
from greenprof.energy.sensors.emi import Emi
from greenprof.energy.sensors.jetson import Jetson
from greenprof.energy.sensors.protocol import Domain, ReadError, Sensor, checked_reading
from greenprof.energy.sensors.rapl import Rapl
from greenprof.errors import describe
from greenprof.system import nvidia

_SCOPE = "the whole GPU, not this process alone"


class Nvml:
    """The sensor of NVIDIA GPUs. `system/nvidia.py` makes the calls to NVML, since it reads their memory too."""

    name = "nvml"

    def domains(self) -> list[Domain]:
        return [
            Domain("nvml", gpu.label, "gpu", _SCOPE, problem=ReadError(*gpu.problem))
            if gpu.problem
            else Domain("nvml", gpu.label, "gpu", _SCOPE, gpu.joules, gpu.watts, source=gpu.uuid)
            for gpu in nvidia.visible_gpus()
        ]


SENSORS: list[Sensor] = [Rapl(), Emi(), Nvml(), Amd(), Apple(), Jetson(), Custom()]
_MAY_BE_AN_APU = ReadError(
    "amdsmi does not say whether this GPU is part of the CPU package, whose figure would then include it.",
    "Upgrade ROCm or greenprof.",
)


def all_domains() -> list[Domain]:
    """Gives the domains of every sensor. A sensor that fails has one domain, which says why."""
    domains, failed = [], []
    for sensor in SENSORS:
        try:
            domains += sensor.domains()
        except Exception as error:  # a failing sensor costs its own figures only
            problem = ReadError(f"The sensor failed ({describe(error)}).")
            failed.append(Domain(sensor.name, sensor.name, "other", "the whole device", problem=problem))
    return _without_repeats(domains) + failed


def _without_repeats(domains: list[Domain]) -> list[Domain]:
    # These chips have no RAPL, and their GPU is on their own sensor.
    if any(domain.sensor in ("apple", "jetson") for domain in domains):
        return [domain for domain in domains if domain.sensor not in ("rapl", "nvml")]
    # Windows has no powercap files, and gives the same counters through EMI.
    if any(domain.sensor == "emi" for domain in domains):
        return [domain for domain in domains if domain.sensor != "rapl"]
    return _with_apus_counted_once(domains)


def _with_apus_counted_once(domains: list[Domain]) -> list[Domain]:
    """Counts an APU's CPU once, though amdsmi and RAPL both measure it. RAPL is preferred if it has the GPU too."""
    packages = [domain for domain in domains if domain.sensor == "rapl" and domain.part == "cpu" and not domain.overlap]
    if any(domain.may_be_an_apu for domain in domains) and any(map(_is_readable, packages)):
        unread = functools.partial(dataclasses.replace, joules=None, watts=None, problem=_MAY_BE_AN_APU)
        domains = [unread(domain) if domain.may_be_an_apu else domain for domain in domains]
    apus = [domain for domain in domains if domain.sensor == "amdsmi" and domain.part == "cpu"]
    if not apus:
        return domains
    if all(apu.overlap for apu in apus) and any(map(_is_readable, packages)):
        return domains
    reason = "It is left out of the total, because the APU's figure includes the CPU."
    settled = []
    for domain in domains:
        if domain in apus:
            domain = dataclasses.replace(domain, overlap=None)
        elif domain in packages:
            domain = dataclasses.replace(domain, overlap=reason)
        settled.append(domain)
    return settled


def _is_readable(domain: Domain) -> bool:
    return domain.joules is not None and not isinstance(checked_reading(domain.joules), ReadError)
