"""Energy, power, utilisation and memory of NVIDIA GPUs, through NVML."""

import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple, TypeVar

from greenprof.errors import describe
from greenprof.system import device_thread, torch_devices

_DEVICE = "/dev/nvidiactl"
_POWER_INSTANT = 186  # NVML_FI_DEV_POWER_INSTANT; the plain power query is a 1 s mean on newer cards
_THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
_MATCHED_BY_INDEX = (
    "This machine has different kinds of GPU, so CUDA and NVML may number them differently. "
    "Set CUDA_DEVICE_ORDER=PCI_BUS_ID to be sure that this is the right one."
)

_initialised_in: int | None = None
_is_absent = False


Answer = TypeVar("Answer")


class Problem(NamedTuple):
    reason: str
    fix: str


class GpuMemory(NamedTuple):
    used_bytes: int
    free_bytes: int
    total_bytes: int


class ProcessUse(NamedTuple):
    process_id: int
    at_us: int  # by the calendar
    percent: int


@dataclass(frozen=True)
class Gpu:
    """A GPU that this process may use. `handle` is None where NVML cannot reach it."""

    label: str
    uuid: str | None = None
    name: str | None = None
    handle: object = None
    problem: Problem | None = None
    remark: str | None = None

    def joules(self) -> float:
        return _library().nvmlDeviceGetTotalEnergyConsumption(self.handle) / 1e3

    def watts(self) -> float:
        nvml = _library()
        with contextlib.suppress(nvml.NVMLError):
            field = nvml.nvmlDeviceGetFieldValues(self.handle, [_POWER_INSTANT])[0]
            if field.nvmlReturn == 0:  # a failed field raises nothing and reads 0
                return field.value.uiVal / 1e3
        return nvml.nvmlDeviceGetPowerUsage(self.handle) / 1e3

    def utilisation(self) -> float | None:
        return self._ask(lambda nvml: nvml.nvmlDeviceGetUtilizationRates(self.handle).gpu)

    def memory(self) -> GpuMemory | None:
        info = self._ask(lambda nvml: nvml.nvmlDeviceGetMemoryInfo(self.handle))
        return GpuMemory(info.used, info.free, info.total) if info else None

    def throttles(self) -> set[str] | None:
        # The older name is in every driver.
        mask = self._ask(lambda nvml: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(self.handle))
        return None if mask is None else {reason for bit, reason in _THROTTLES.items() if mask & bit}

    def process_ids(self) -> list[int] | None:
        return self._ask(lambda nvml: [p.pid for p in nvml.nvmlDeviceGetComputeRunningProcesses(self.handle)])

    def use_by_process(self, since_us: int) -> list[ProcessUse]:
        """The driver's samples since then. Many cards and containers have none."""
        samples = self._ask(lambda nvml: nvml.nvmlDeviceGetProcessUtilization(self.handle, since_us)) or ()
        return [ProcessUse(sample.pid, sample.timeStamp, sample.smUtil) for sample in samples if sample.smUtil <= 100]

    def _ask(self, query: Callable[[ModuleType], Answer]) -> Answer | None:
        """None where this card or driver does not answer the query."""
        if self.handle is None:
            return None
        with contextlib.suppress(sys.modules["pynvml"].NVMLError):
            return query(_library())
        return None


def _library() -> ModuleType:
    """pynvml, initialised once per process. Never shut down: that could close it under another library."""
    global _initialised_in, _is_absent
    import pynvml

    if _is_absent and pynvml.nvmlLib is None:  # searching for the library again would slow every start
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    if _initialised_in != os.getpid():
        try:
            pynvml.nvmlInit()
        finally:
            _is_absent = pynvml.nvmlLib is None
        _initialised_in = os.getpid()
    return pynvml


def driver_version() -> str | None:
    if not _initialised_in:
        return None
    with contextlib.suppress(sys.modules["pynvml"].NVMLError):
        return _text(_library().nvmlSystemGetDriverVersion())
    return None


def visible_gpus() -> list[Gpu]:
    """The GPUs that CUDA shows this process, in CUDA's order."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    in_use = torch_devices.cuda_uuids()
    if sys.platform == "darwin" or (not in_use and setting is not None and not _entries(setting)):
        return []
    if _is_absent and not in_use and sys.modules["pynvml"].nvmlLib is None and not os.path.exists(_DEVICE):
        return []
    if device_thread.is_hanging("nvml"):
        return [Gpu("gpu0", problem=Problem(device_thread.HUNG, "Check that `nvidia-smi` works."))]
    try:
        nvml = _library()
        cards = _cards(nvml)
    except Exception as error:  # NVML's own errors cannot be named before it has been imported
        return _without_nvml(error, gpu_is_evident=bool(in_use) or os.path.exists(_DEVICE))
    by_uuid = {card.uuid: card for card in cards}
    if in_use:  # torch knows exactly; a UUID that is no card's is a MIG slice's
        entries = [f"GPU-{uuid}" if f"GPU-{uuid}" in by_uuid else f"MIG-{uuid}" for uuid in in_use]
    else:
        entries = [str(index) for index in range(len(cards))] if setting is None else _entries(setting)
    order_is_unsure = len({card.name for card in cards}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    gpus: list[Gpu] = []
    for entry in entries:
        label, remark = f"gpu{len(gpus)}", None
        if entry.startswith("MIG-"):
            gpus.append(_mig_slice(nvml, label, entry))
            continue
        if entry.isdecimal():
            matches = cards[int(entry) : int(entry) + 1]
            if order_is_unsure:
                remark = _MATCHED_BY_INDEX
        else:
            matches = [card for card in cards if card.uuid and card.uuid.startswith(entry)]
        if len(matches) != 1:
            break  # CUDA, too, stops at the first entry that names no card
        card = matches[0]
        gpus.append(Gpu(label, card.uuid, card.name, card.handle, card.problem, remark))
    return gpus


def _entries(setting: str) -> list[str]:
    entries: list[str] = []
    for entry in map(str.strip, setting.split(",")):
        if not (entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))):
            break
        if entry in entries:
            return []
        entries.append(entry)
    return entries


def _cards(nvml: ModuleType) -> list[Gpu]:
    cards = []
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            uuid, name = _text(nvml.nvmlDeviceGetUUID(handle)), _text(nvml.nvmlDeviceGetName(handle))
            cards.append(Gpu("", uuid, name, handle))
        except nvml.NVMLError as error:
            problem = Problem(f"NVML cannot open this GPU ({error}).", "Check that `nvidia-smi` lists it.")
            cards.append(Gpu("", problem=problem))
    return cards


def _mig_slice(nvml: ModuleType, label: str, uuid: str) -> Gpu:
    problem = Problem("A MIG slice has no energy sensor of its own.", "Measure on a whole GPU.")
    try:
        handle = nvml.nvmlDeviceGetHandleByUUID(uuid)
    except nvml.NVMLError:
        handle = None
    return Gpu(label, uuid, "MIG slice", handle, problem)


def _without_nvml(error: Exception, *, gpu_is_evident: bool) -> list[Gpu]:
    no_driver = type(error).__name__ in ("NVMLError_LibraryNotFound", "NVMLError_DriverNotLoaded")
    if not gpu_is_evident and (no_driver or isinstance(error, ImportError)):
        return []
    fix = "Run `pip install nvidia-ml-py`." if isinstance(error, ImportError) else "Check that `nvidia-smi` works."
    return [Gpu("gpu0", problem=Problem(f"NVML does not start ({describe(error)}).", fix))]


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
