"""Describes the machine and the software that a result was measured on."""

import contextlib
import functools
import itertools
import os
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from greenprof._util.privacy import host_key
from greenprof._version import __version__
from greenprof.results.records import Facts
from greenprof.system import nvidia
from greenprof.torch_utils import devices

_LIBRARIES = ("torch", "transformers", "numpy", "onnx", "onnxruntime", "coremltools", "jax", "sklearn")
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_WINDOWS_KEY = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"


def describe_system(gpus: Sequence[nvidia.Gpu] | None = None) -> Facts:
    """Gives the facts that a result keeps of its machine, with the versions of the libraries that are imported."""
    gpus = nvidia.visible_gpus() if gpus is None else gpus
    facts = dict(_machine())
    facts |= {"usable_cores": usable_cores(), "process_id": os.getpid()}
    if sys.platform == "linux" and len(cores := os.sched_getaffinity(0)) < logical_cores():
        facts["cpu_affinity"] = _as_ranges(cores)
    if names := [gpu.name for gpu in gpus if gpu.name]:
        facts |= {"gpus": ", ".join(names), "nvidia_driver": nvidia.driver_version()}
    for library in _LIBRARIES:
        if version := getattr(sys.modules.get(library), "__version__", None):
            facts[library] = str(version)
    if (torch := devices.loaded_torch()) is not None:
        facts["torch_threads"] = torch.get_num_threads()
        facts["torch_interop_threads"] = torch.get_num_interop_threads()
        if torch.version.cuda:
            facts["cuda"] = torch.version.cuda
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            facts |= {"rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()}
    for name in ("RANK", "WORLD_SIZE"):  # torchrun sets them
        if os.environ.get(name, "").isdecimal():
            facts.setdefault(name.lower(), int(os.environ[name]))
    return facts | {name: os.environ[name] for name in _THREAD_SETTINGS if name in os.environ}


@functools.cache
def _machine() -> Facts:
    """Gives the facts that cannot change while the process runs."""
    return {
        "host": platform.node(),
        "host_key": host_key(),
        "os": f"{platform.system()} {platform.release()}",
        "architecture": platform.machine(),
        "cpu": this_processor().name,
        "physical_cores": psutil.cpu_count(logical=False),
        "logical_cores": psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "python": platform.python_version(),
        "greenprof": __version__,
    }


def _as_ranges(numbers: set[int]) -> str:
    """Writes the numbers of cores as `taskset` does, such as "0-3,8"."""
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def parent_ids() -> list[int]:
    """Lists the processes above this one. A profile in any of them counts this one's CPU time too."""
    return _parent_ids(os.getpid())


@functools.cache
def _parent_ids(process_id: int) -> list[int]:
    with contextlib.suppress(psutil.Error):
        return [parent.pid for parent in psutil.Process(process_id).parents()]
    return []


def logical_cores() -> int:
    return os.cpu_count() or 1


def usable_cores() -> int:
    """Gives the number of cores that this process's affinity and its container's quota allow."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else logical_cores()
    return min(cores, _container_cores() or cores)


@functools.cache
def _container_cores() -> int | None:
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return -(-int(quota) // int(period))
    return None


class Processor(NamedTuple):
    """A CPU's name, and x86's family and model numbers, which clouds still give when they hide the name."""

    name: str
    family: int | None = None
    model: int | None = None


@functools.cache
def this_processor() -> Processor:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "linux":
            return _processor_on_linux()
        if sys.platform == "darwin":
            name = subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True)
            return Processor(name.strip())
        if sys.platform == "win32":
            import winreg

            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _WINDOWS_KEY) as key:
                name = winreg.QueryValueEx(key, "ProcessorNameString")[0]
            numbers = re.search(r"Family (\d+) Model (\d+)", platform.processor())
            return Processor(name.strip(), *map(int, numbers.groups() if numbers else ()))
    return Processor(platform.processor() or platform.machine())


def _processor_on_linux() -> Processor:
    with Path("/proc/cpuinfo").open() as lines:
        first_cpu = (line.partition(":") for line in itertools.takewhile(str.strip, lines))
        fields = {key.strip(): value.strip() for key, _, value in first_cpu}
    family, model = (fields.get(key, "") for key in ("cpu family", "model"))
    numbers = (int(family), int(model)) if family.isdecimal() and model.isdecimal() else ()
    return Processor(fields.get("model name") or platform.machine(), *numbers)
