"""Energy and power of AMD GPUs, through amdsmi."""

import functools
import os
import sys
from types import ModuleType

from greenprof.energy.sensors.protocol import Domain, ReadError
from greenprof.errors import describe

DRIVER = "/dev/kfd"
_SCOPE = "the whole GPU, not this process alone"


class Amd:
    name = "amdsmi"

    def __init__(self) -> None:
        self._initialised_in: int | None = None

    def domains(self) -> list[Domain]:
        if not os.access(DRIVER, os.F_OK):
            return []
        try:
            import amdsmi

            if self._initialised_in != os.getpid():
                amdsmi.amdsmi_init(amdsmi.AmdSmiInitFlags.INIT_AMD_GPUS)
                self._initialised_in = os.getpid()
            handles = _visible(amdsmi)
        except Exception as error:
            # Integrated graphics have the driver too, and are inside the CPU's figure.
            if not getattr(getattr(sys.modules.get("torch"), "version", None), "hip", None):
                return []
            problem = ReadError(
                f"amdsmi does not start ({describe(error)}).",
                "Install the amdsmi package that comes with your ROCm version.",
            )
            return [Domain("amdsmi", "amd0", "gpu", _SCOPE, problem=problem)]
        return [
            Domain(
                "amdsmi",
                f"amd{number}",
                "gpu",
                _SCOPE,
                functools.partial(_joules, amdsmi, handle),
                functools.partial(_watts, amdsmi, handle),
                counter_may_be_wrong=True,
            )
            for number, handle in enumerate(handles)
        ]


def _visible(amdsmi: ModuleType) -> list[object]:
    """In HIP's order, which may not be amdsmi's."""
    handles = amdsmi.amdsmi_get_processor_handles()
    info = getattr(amdsmi, "amdsmi_get_gpu_enumeration_info", None)  # from ROCm 6.4
    by_index = {info(handle)["hip_id"] if info else index: handle for index, handle in enumerate(handles)}
    setting = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    if setting is None:
        return [by_index[index] for index in sorted(by_index)]
    visible = []
    for entry in dict.fromkeys(map(str.strip, setting.split(","))):
        if not entry.isdecimal() or int(entry) not in by_index:
            break
        visible.append(by_index[int(entry)])
    return visible


def _joules(amdsmi: ModuleType, handle: object) -> float:
    reading = amdsmi.amdsmi_get_energy_count(handle)
    count = reading["energy_accumulator"] if "energy_accumulator" in reading else reading["power"]  # before 6.2.1
    return float(count * reading["counter_resolution"] / 1e6)


def _watts(amdsmi: ModuleType, handle: object) -> float:
    reading = amdsmi.amdsmi_get_power_info(handle)
    for key in ("current_socket_power", "average_socket_power"):
        if isinstance(reading.get(key), int | float):  # else it is "N/A"
            return float(reading[key])
    raise ReadError("This GPU reports no power.")
