"""Energy and power of AMD GPUs, through amdsmi."""

import contextlib
import dataclasses
import functools
import importlib
import os
import re
import sys
from types import ModuleType
from typing import Any, NamedTuple

from greenprof.energy.sensors.protocol import Domain, ReadError
from greenprof.energy.sensors.rapl import INSIDE_PACKAGE
from greenprof.errors import describe

DRIVER = "/dev/kfd"
_SCOPE = "the whole GPU, not this process alone"
_APU_SCOPE = "the whole chip, both CPU and GPU, not this process alone"
_UUID = re.compile(r"GPU-[0-9a-f]{1,16}", re.IGNORECASE)

# amdsmi calls an APU a GPU, so chips are known by their PCI device id, or by their target in LLVM's list.
_MI250_IDS = ("0x7408", "0x740c")
_MI300A_ID = "0x74a0"
_RYZEN_TARGETS = re.compile(r"gfx(90[29c]|1013|103[35]|1103|115\d)")
_DESKTOP_RYZEN_TARGET = "gfx1036"
_CARD_TARGETS = re.compile(r"gfx(80\d|90[068a]|94\d|950|101[012]|103[0124]|110[012]|120[01])")
_APU_METRICS_FORMATS = (2, 3)  # of the kernel's gpu_metrics table, which tells a chip that is in neither list


class _AmdGpu(NamedTuple):
    """One GPU, or one die of a card, as amdsmi describes it."""

    handle: object
    hip_id: int  # its place before any GPU is hidden
    uuid: str | None
    device_id: str | None
    target: str
    is_apu: bool | None  # None where that is unknown
    is_placed: bool  # its `hip_id` is known, and not merely its place in amdsmi's list


class Amd:
    """The sensor of the AMD GPUs that this process can see, numbered as HIP numbers them."""

    name = "amdsmi"

    def __init__(self) -> None:
        self._initialised_in: int | None = None
        self._chips: dict[int, dict[str, Any]] = {}  # amdsmi's descriptions, which do not change

    def domains(self) -> list[Domain]:
        if not os.access(DRIVER, os.F_OK):
            return []
        amdsmi = None
        try:
            amdsmi = importlib.import_module("amdsmi")
            if self._initialised_in != os.getpid():
                amdsmi.amdsmi_init(amdsmi.AmdSmiInitFlags.INIT_AMD_GPUS)
                self._initialised_in = os.getpid()
            gpus = self._gpus(amdsmi)
        except Exception as error:
            # Integrated graphics have the driver without ROCm, and are inside the CPU's figure.
            if amdsmi is None and not getattr(getattr(sys.modules.get("torch"), "version", None), "hip", None):
                return []
            fix = "Install the amdsmi package that comes with your ROCm version."
            return [_missing("amd0", ReadError(f"amdsmi does not start ({describe(error)}).", fix))]
        try:
            return _domains(amdsmi, gpus, _visible(gpus))
        except ReadError as problem:
            return [_missing("amd0", problem)]

    def _gpus(self, amdsmi: ModuleType) -> list[_AmdGpu]:
        """Gives the GPUs in HIP's order, which may not be amdsmi's."""
        handles, gpus = amdsmi.amdsmi_get_processor_handles(), []
        places = _places(amdsmi, handles)
        for index, handle in enumerate(handles):
            ids = places[index] if places else {"hip_id": index}
            if not isinstance(ids["hip_id"], int):  # "N/A": HIP cannot use it
                continue
            chip = self._chip(amdsmi, index, handle)
            uuid = _uuid(str(ids.get("hip_uuid") or chip.get("asic_serial")))
            target = str(chip.get("target_graphics_version"))
            is_apu = _is_apu(amdsmi, handle, target)
            gpus.append(_AmdGpu(handle, ids["hip_id"], uuid, chip.get("device_id"), target, is_apu, bool(places)))
        return sorted(gpus, key=lambda gpu: gpu.hip_id)

    def _chip(self, amdsmi: ModuleType, index: int, handle: object) -> dict[str, Any]:
        if index not in self._chips:
            try:
                self._chips[index] = amdsmi.amdsmi_get_gpu_asic_info(handle)
            except Exception:  # its energy may be readable all the same
                return {}
        return self._chips[index]


def _places(amdsmi: ModuleType, handles: list[object]) -> list[dict[str, Any]] | None:
    """Gives each GPU's `hip_id`. Before ROCm 6.4, the kernel's nodes give the same order."""
    with contextlib.suppress(Exception):
        return [amdsmi.amdsmi_get_gpu_enumeration_info(handle) for handle in handles]
    with contextlib.suppress(Exception):
        return [{"hip_id": amdsmi.amdsmi_get_gpu_kfd_info(handle)["node_id"]} for handle in handles]
    return None


def _is_apu(amdsmi: ModuleType, handle: object, target: str) -> bool | None:
    if _CARD_TARGETS.fullmatch(target):
        return False
    if _RYZEN_TARGETS.fullmatch(target) or target == _DESKTOP_RYZEN_TARGET:
        return True
    with contextlib.suppress(Exception):
        return amdsmi.amdsmi_get_gpu_metrics_header_info(handle)["format_revision"] in _APU_METRICS_FORMATS
    return None


def _uuid(serial: str) -> str | None:
    """Spells a serial number as ROCm's runtime spells a GPU's UUID."""
    try:
        return f"GPU-{int(serial.removeprefix('GPU-'), 16):016X}"
    except ValueError:
        return None


def _visible(gpus: list[_AmdGpu]) -> list[_AmdGpu]:
    """Applies the *_VISIBLE_DEVICES variables. ROCm's runtime hides GPUs first, and HIP numbers those left."""
    visible, settings = gpus, []
    if (setting := os.environ.get("ROCR_VISIBLE_DEVICES")) is not None:
        visible = _chosen(visible, setting, stops_at_repeat=True)
        settings += setting.split(",")
    if (setting := os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))) is not None:
        visible = _chosen(visible, setting, stops_at_repeat=False)
        settings += setting.split(",")
    if 0 < len(visible) < len(gpus) and not gpus[0].is_placed and any(one.strip().isdecimal() for one in settings):
        raise ReadError(
            "It is unknown which GPUs are visible, because amdsmi does not say how HIP numbers them.",
            "Choose the GPUs by UUID, or upgrade to ROCm 6.3 or later.",
        )
    return visible


def _chosen(gpus: list[_AmdGpu], setting: str, *, stops_at_repeat: bool) -> list[_AmdGpu]:
    chosen: list[_AmdGpu] = []
    for entry in setting.split(","):
        gpu = _named(gpus, entry.strip())
        if gpu is None or (stops_at_repeat and gpu in chosen):
            break
        if gpu not in chosen:
            chosen.append(gpu)
    return chosen


def _named(gpus: list[_AmdGpu], entry: str) -> _AmdGpu | None:
    """Finds the GPU that an entry names: by its index, its UUID, or a start of a UUID that fits one alone."""
    if entry.isdecimal():
        return gpus[int(entry)] if int(entry) < len(gpus) else None
    if not _UUID.fullmatch(entry):
        return None
    matches = [gpu for gpu in gpus if gpu.uuid and gpu.uuid.startswith(entry.upper())]
    if not matches and any(gpu.uuid is None for gpu in gpus):
        raise ReadError(
            f"It is unknown which GPU {entry} is, because amdsmi does not give every GPU's UUID.",
            "Choose the GPUs by index, or upgrade to ROCm 6.4 or later.",
        )
    return matches[0] if len(matches) == 1 else None


def _domains(amdsmi: ModuleType, gpus: list[_AmdGpu], visible: list[_AmdGpu]) -> list[Domain]:
    domains: dict[int, Domain] = {}  # by the die that reports, so that a card appears once
    for number, gpu in enumerate(visible):
        name = f"amd{number}"
        if gpu.device_id not in _MI250_IDS:
            domains[gpu.hip_id] = _adjusted_for_apu(_domain(amdsmi, name, gpu), gpu)
        elif (first := _reporting_die(amdsmi, gpus, gpu)) is None:
            problem = ReadError(
                "An MI250 reports its energy through its first die alone, and this is a second die whose first "
                "cannot be read.",
                "Give the job or the container both dies of the card.",
            )
            domains[gpu.hip_id] = _missing(name, problem)
        elif first.hip_id not in domains:
            domains[first.hip_id] = _domain(amdsmi, name, first, _both_dies(first, visible))
    return list(domains.values())


def _reporting_die(amdsmi: ModuleType, gpus: list[_AmdGpu], die: _AmdGpu) -> _AmdGpu | None:
    """Finds an MI250's first die, which reports the whole card. The second comes next, and reports nothing.

    Even and odd ids cannot tell them apart, since a container may number its share of the dies from 0.
    """
    before = [gpu for gpu in gpus if gpu.hip_id == die.hip_id - 1 and gpu.device_id == die.device_id]
    return next((gpu for gpu in [die, *before] if _reports_power(amdsmi, gpu)), None)


def _reports_power(amdsmi: ModuleType, gpu: _AmdGpu) -> bool:
    try:
        return _watts(amdsmi, gpu.handle) > 0
    except Exception:  # some drivers refuse, and others answer 0
        return False


def _both_dies(first: _AmdGpu, visible: list[_AmdGpu]) -> str:
    numbers = [number for number, gpu in enumerate(visible) if gpu.hip_id in (first.hip_id, first.hip_id + 1)]
    if len(numbers) == 2:
        return f"This figure covers both dies of the card, which are GPUs {numbers[0]} and {numbers[1]}."
    return "This figure covers both dies of the card, one of which is hidden from this process and may do other work."


def _adjusted_for_apu(domain: Domain, gpu: _AmdGpu) -> Domain:
    """Marks an APU's figure as including its CPU. The registry settles whether it or RAPL goes into the total."""
    if gpu.device_id == _MI300A_ID:  # RAPL is not known to include its GPU
        return dataclasses.replace(domain, part="cpu", scope=_APU_SCOPE)
    if gpu.target == _DESKTOP_RYZEN_TARGET:  # its figure does not always follow the CPU, so it cannot stand for it
        return dataclasses.replace(domain, overlap=INSIDE_PACKAGE)
    if gpu.is_apu:  # RAPL includes its GPU, and updates more often
        return dataclasses.replace(domain, part="cpu", scope=_APU_SCOPE, overlap=INSIDE_PACKAGE)
    return dataclasses.replace(domain, may_be_an_apu=gpu.is_apu is None)


def _domain(amdsmi: ModuleType, name: str, gpu: _AmdGpu, remark: str | None = None) -> Domain:
    joules, watts = (functools.partial(read, amdsmi, gpu.handle) for read in (_joules, _watts))
    return Domain("amdsmi", name, "gpu", _SCOPE, joules, watts, remark=remark, source=gpu.hip_id)


def _missing(name: str, problem: ReadError) -> Domain:
    return Domain("amdsmi", name, "gpu", _SCOPE, problem=problem)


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
