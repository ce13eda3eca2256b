"""Finds the NVIDIA GPUs that this process may use, and reads their energy, power, use and memory through NVML."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Literal, NamedTuple, TypeVar

from greenprof.errors import describe
from greenprof.system import device_thread
from greenprof.torch_utils import devices

_DEVICE = "/dev/nvidiactl"
_POWER_INSTANT = 186  # NVML_FI_DEV_POWER_INSTANT; the plain power query is a 1 s mean on newer cards
_THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
_INSUFFICIENT_SIZE = 7
_CHECK_DRIVER = "Check that `nvidia-smi` works."

_initialised_in: int | None = None
_is_absent = False

Answer = TypeVar("Answer")


class Problem(NamedTuple):
    """The reason why a GPU cannot be read, and what the user can do about it."""

    reason: str
    fix: str


class GpuMemory(NamedTuple):
    """A GPU's memory as NVML reports it, for all processes together."""

    used_bytes: int
    free_bytes: int
    total_bytes: int


class ProcessUse(NamedTuple):
    """One of the driver's samples of how busy a process kept a GPU."""

    process_id: int
    at_us: int  # by the calendar
    percent: int


class _ProcessInfoV1(ctypes.Structure):
    """The first version of NVML's `nvmlProcessInfo_t`."""

    _fields_ = (("pid", ctypes.c_uint), ("used_bytes", ctypes.c_ulonglong))


_UNKNOWN_ORDER = Problem(
    "This machine has GPUs of different kinds, and the CUDA driver did not say which of them this is.",
    "Name the GPU by its UUID in CUDA_VISIBLE_DEVICES, or set CUDA_DEVICE_ORDER=PCI_BUS_ID.",
)


@dataclass(frozen=True)
class Gpu:
    """A GPU that this process may use. `handle` is None where NVML cannot reach it.

    A query that the card or its driver does not answer may raise any exception.
    """

    label: str
    uuid: str | None = None
    name: str | None = None
    handle: object = None
    problem: Problem | None = None

    def joules(self) -> float:
        """Reads the counter of the energy that the GPU has used since the driver was loaded."""
        return _library().nvmlDeviceGetTotalEnergyConsumption(self.handle) / 1e3

    def watts(self) -> float:
        nvml = _library()
        with contextlib.suppress(Exception):
            field = nvml.nvmlDeviceGetFieldValues(self.handle, [_POWER_INSTANT])[0]
            if field.nvmlReturn == 0:  # a failed field raises nothing and reads 0
                return field.value.uiVal / 1e3
        return nvml.nvmlDeviceGetPowerUsage(self.handle) / 1e3

    def utilisation(self) -> float:
        return _library().nvmlDeviceGetUtilizationRates(self.handle).gpu

    def memory(self) -> GpuMemory:
        info = _library().nvmlDeviceGetMemoryInfo(self.handle)
        return GpuMemory(info.used, info.free, info.total)

    def throttles(self) -> set[str]:
        """Gives the reasons why the GPU's clocks are held down now."""
        nvml = _library()
        try:
            mask = nvml.nvmlDeviceGetCurrentClocksEventReasons(self.handle)
        except Exception:  # older drivers have only the name that CUDA 14 removes
            mask = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(self.handle)
        return {reason for bit, reason in _THROTTLES.items() if mask & bit}

    def process_ids(self, kind: Literal["Compute", "Graphics"] = "Compute") -> list[int]:
        nvml, function = _library(), f"nvmlDeviceGet{kind}RunningProcesses"
        try:
            return [process.pid for process in getattr(nvml, f"{function}_v3")(self.handle)]
        except nvml.NVMLError_FunctionNotFound:  # before driver 510. pynvml no longer wraps the first version.
            count, list_into = ctypes.c_uint(0), getattr(nvml.nvmlLib, function)
            if (status := list_into(self.handle, ctypes.byref(count), None)) not in (0, _INSUFFICIENT_SIZE):
                raise nvml.NVMLError(status) from None
            count.value += 16  # for processes that start between the two calls
            processes = (_ProcessInfoV1 * count.value)()
            if status := list_into(self.handle, ctypes.byref(count), processes):
                raise nvml.NVMLError(status) from None
            return [process.pid for process in processes[: count.value]]

    def use_by_process(self, since_us: int) -> list[ProcessUse]:
        """Gives the driver's samples since then. Many cards and containers have none."""
        samples = _or_none(lambda: _library().nvmlDeviceGetProcessUtilization(self.handle, since_us)) or ()
        return [ProcessUse(sample.pid, sample.timeStamp, sample.smUtil) for sample in samples if sample.smUtil <= 100]


def _library() -> ModuleType:
    """Gives pynvml, initialised once per process. It is never shut down, which could close it for another library."""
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
    return _or_none(lambda: _text(_library().nvmlSystemGetDriverVersion())) if _initialised_in else None


def visible_gpus() -> list[Gpu]:
    """Gives the GPUs that CUDA shows this process, in CUDA's order. One that cannot be read has a `problem`."""
    setting, order = os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER")
    in_use = _or_none(devices.cuda_uuids) or []
    if sys.platform == "darwin" or (not in_use and setting is not None and not _entries(setting)):
        return []
    gpu_is_evident = bool(in_use or _or_none(lambda: os.path.exists(_DEVICE)))
    if _is_absent and not gpu_is_evident and getattr(sys.modules.get("pynvml"), "nvmlLib", None) is None:
        return []
    if device_thread.is_hanging("nvml"):
        return [Gpu("gpu0", problem=Problem(device_thread.HUNG, _CHECK_DRIVER))]
    try:
        nvml = _library()
        cards = [_card(nvml, index) for index in range(nvml.nvmlDeviceGetCount())]
    except Exception as error:
        return _without_nvml(error, gpu_is_evident=gpu_is_evident)
    entries = [str(index) for index in range(len(cards))] if setting is None else _entries(setting)
    # CUDA puts the fastest card first, and NVML keeps to the order on the bus.
    has_several_kinds = len({card.name for card in cards if card.name}) > 1
    is_order_unsure = has_several_kinds and order != "PCI_BUS_ID" and any(entry.isdecimal() for entry in entries)
    uuids = in_use or (_ask_driver(setting, order) if is_order_unsure else ())
    if uuids and all(card.uuid or card.problem for card in cards):
        gpus = [_with_uuid(nvml, cards, uuid) for uuid in uuids]
    else:
        gpus = _named_by(nvml, cards, entries)
        if is_order_unsure and len(gpus) == len(cards):  # their total is right in any order
            return cards
        if is_order_unsure:
            unknown = Gpu("", problem=_UNKNOWN_ORDER)
            gpus = [unknown if entry.isdecimal() else gpu for entry, gpu in zip(entries, gpus, strict=False)]
    return [dataclasses.replace(gpu, label=f"gpu{number}") for number, gpu in enumerate(gpus)]


def _with_uuid(nvml: ModuleType, cards: Sequence[Gpu], uuid: str) -> Gpu:
    """Gives the card for a UUID of CUDA's. One that no card has is that of an unopened card, or of a MIG slice."""
    matches = [card for card in cards if card.uuid == f"GPU-{uuid}"] or [card for card in cards if card.problem]
    return matches[0] if matches else _mig_slice(nvml, f"MIG-{uuid}")


def _named_by(nvml: ModuleType, cards: Sequence[Gpu], entries: Sequence[str]) -> list[Gpu]:
    """Picks the cards that the entries of CUDA_VISIBLE_DEVICES name, by number or by the start of a UUID."""
    gpus: list[Gpu] = []
    for entry in entries:
        if entry.startswith("MIG-"):
            matches: Sequence[Gpu] = [_mig_slice(nvml, entry)]
        elif entry.isdecimal():
            matches = cards[int(entry) : int(entry) + 1]
        else:
            matches = [card for card in cards if card.uuid and card.uuid.startswith(entry)]
        if not matches and not entry.isdecimal() and not all(card.uuid for card in cards):
            matches = [Gpu("", problem=Problem("NVML does not say which GPU has this UUID.", _CHECK_DRIVER))]
        if len(matches) != 1:
            break  # CUDA, too, stops at the first entry that names no card
        gpus.append(matches[0])
    return gpus


def _entries(setting: str) -> list[str]:
    """Splits CUDA_VISIBLE_DEVICES as CUDA does: an invalid entry ends the list, and a repeated one empties it."""
    entries: list[str] = []
    for entry in map(str.strip, setting.split(",")):
        if not (entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))):
            break
        if entry in entries:
            return []
        entries.append(entry)
    return entries


def _card(nvml: ModuleType, index: int) -> Gpu:
    label = f"nvml{index}"  # until its number in CUDA is known
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
    except Exception as error:
        return Gpu(label, problem=Problem(f"NVML cannot open this GPU ({describe(error)}).", _CHECK_DRIVER))
    uuid = _or_none(lambda: _text(nvml.nvmlDeviceGetUUID(handle)))
    return Gpu(label, uuid, _or_none(lambda: _text(nvml.nvmlDeviceGetName(handle))), handle)


def _mig_slice(nvml: ModuleType, uuid: str) -> Gpu:
    problem = Problem("A MIG slice has no energy sensor of its own.", "Measure on a whole GPU.")
    return Gpu("", uuid, "MIG slice", _or_none(lambda: nvml.nvmlDeviceGetHandleByUUID(uuid)), problem)


def _without_nvml(error: Exception, *, gpu_is_evident: bool) -> list[Gpu]:
    """Gives one GPU that says why NVML failed, or none if the machine simply has no NVIDIA GPU."""
    no_driver = type(error).__name__ in ("NVMLError_LibraryNotFound", "NVMLError_DriverNotLoaded")
    if not gpu_is_evident and (no_driver or isinstance(error, ImportError)):
        return []
    fix = "Run `pip install nvidia-ml-py`." if isinstance(error, ImportError) else _CHECK_DRIVER
    return [Gpu("gpu0", problem=Problem(f"NVML does not start ({describe(error)}).", fix))]


def _or_none(query: Callable[[], Answer]) -> Answer | None:
    """Gives a fact that the other figures can do without, or None if asking for it fails."""
    try:
        return query()
    except Exception:
        return None


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


_TIMEOUT_S = 20
_PRINT_UUIDS = """
import ctypes, sys, uuid
cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", cuda.cuDeviceGetUuid)  # the newer one tells MIG slices apart
count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
assert cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for index in range(count.value):
    assert cuda.cuDeviceGet(ctypes.byref(device), index) == get_uuid(raw, device) == 0
    print(uuid.UUID(bytes=raw.raw))
"""


@functools.cache
def _ask_driver(*settings: str | None) -> tuple[str, ...]:
    """Asks the CUDA driver for the visible GPUs' UUIDs in its order. Gives none if it cannot be asked.

    It asks once for each value of `settings`, in a child process that inherits them. Starting CUDA here would break the
    user's later forks, and would make CUDA ignore their later changes to CUDA_VISIBLE_DEVICES.
    """
    if getattr(sys, "frozen", False):  # the executable is then the user's application
        return ()
    command = [sys.executable, "-I", "-S", "-c", _PRINT_UUIDS]
    try:
        printed = subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True, timeout=_TIMEOUT_S
        )
        return tuple(printed.split())
    except Exception:
        return ()
