"""Power of an NVIDIA Jetson's rails, from its INA3221 monitors."""

import functools
import math
import os
import re
from pathlib import Path

from greenprof._util import kernel_files
from greenprof.energy.sensors.protocol import Domain, Part, ReadError

ROOT = "/"
_INPUTS = ("VDD_IN", "POM_5V_IN")
_INSIDE_5V = "VDDQ_VDD2_1V8AO"  # on AGX Orin
_SCOPE = "that rail of the whole module, not this process alone"


class Jetson:
    """The sensor of a Jetson's power rails. The input rail, if there is one, is the total."""

    name = "jetson"

    def domains(self) -> list[Domain]:
        if not _is_jetson():
            return []
        try:
            rails = _rails(Path(ROOT, "sys/bus/i2c/drivers"))
            if not rails:
                raise ReadError("No INA3221 monitor is exposed.", "In a container, mount /sys.")
        except ReadError as problem:
            return [Domain("jetson", "module", "machine", _SCOPE, problem=problem)]
        total = next((name for name in rails if name in _INPUTS), None)
        domains = []
        for name, files in rails.items():
            parent = total if name != total else None
            parent = parent or ("VIN_SYS_5V0" if name == _INSIDE_5V and "VIN_SYS_5V0" in rails else None)
            part: Part = "machine" if name == total else "cpu" if "CPU" in name else "gpu" if "GPU" in name else "other"
            overlap = parent and f"It is left out of the total, because it is part of {parent}."
            watts = functools.partial(_watts, files)
            domains.append(Domain("jetson", name, part, _SCOPE, watts=watts, max_w=500, overlap=overlap))
        return domains


def _is_jetson() -> bool:
    return os.access(f"{ROOT}/etc/nv_tegra_release", os.F_OK)


def _rails(drivers: Path) -> dict[str, list[Path]]:
    """Maps each rail to the files whose product is its power: millivolts and milliamps, or milliwatts."""
    rails = {}
    for pattern, values in [
        ("ina3221/*/hwmon/hwmon*/in*_label", ["in{}_input", "curr{}_input"]),
        ("ina3221x/*/iio*device*/rail_name_*", ["in_power{}_input"]),
    ]:
        for label in sorted(drivers.glob(pattern)):
            files = [label.with_name(value.format(re.sub(r"\D", "", label.name))) for value in values]
            if all(file.exists() for file in files) and (name := _text(label)) != "NC":
                rails[name] = files
    return rails


def _watts(files: list[Path]) -> float:
    return math.prod(int(_text(file)) / 1e3 for file in files)


def _text(file: Path) -> str:
    try:
        return kernel_files.read_attribute(file).decode().strip()
    except PermissionError as error:
        raise ReadError("Reading the rails is denied.", f"Run `sudo chmod a+r {file.parent}/*`.") from error
