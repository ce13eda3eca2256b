"""The energy sensors that a measurement reads."""

from greenprof.energy.sensors.amd import Amd
from greenprof.energy.sensors.apple import Apple
from greenprof.energy.sensors.custom import Custom
from greenprof.energy.sensors.emi import Emi
from greenprof.energy.sensors.jetson import Jetson
from greenprof.energy.sensors.nvml import Nvml
from greenprof.energy.sensors.protocol import Domain, ReadError, Sensor
from greenprof.energy.sensors.rapl import Rapl
from greenprof.errors import describe

SENSORS: list[Sensor] = [Rapl(), Emi(), Nvml(), Amd(), Apple(), Jetson(), Custom()]


def all_domains() -> list[Domain]:
    domains = []
    for sensor in SENSORS:
        try:
            domains += sensor.domains()
        except Exception as error:  # a failing sensor costs its own figures only
            problem = ReadError(f"The sensor failed ({describe(error)}).")
            domains.append(Domain(sensor.name, sensor.name, "other", "the whole device", problem=problem))
    # These chips have no RAPL, and their GPU is on their own sensor.
    if any(domain.sensor in ("apple", "jetson") for domain in domains):
        return [domain for domain in domains if domain.sensor not in ("rapl", "nvml")]
    # Windows has no powercap files, and gives the same counters through EMI.
    if any(domain.sensor == "emi" for domain in domains):
        return [domain for domain in domains if domain.sensor != "rapl"]
    return domains
