"""Which CPU this machine has."""

import contextlib
import functools
import itertools
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

_WINDOWS_KEY = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"


class Processor(NamedTuple):
    """Clouds often hide the name, but still give x86's family and model numbers."""

    name: str
    family: int | None = None
    model: int | None = None


@functools.cache
def this_processor() -> Processor:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "linux":
            return _on_linux()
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


def _on_linux() -> Processor:
    with Path("/proc/cpuinfo").open() as lines:
        first_cpu = (line.partition(":") for line in itertools.takewhile(str.strip, lines))
        fields = {key.strip(): value.strip() for key, _, value in first_cpu}
    family, model = (fields.get(key, "") for key in ("cpu family", "model"))
    numbers = (int(family), int(model)) if family.isdecimal() and model.isdecimal() else ()
    return Processor(fields.get("model name") or platform.machine(), *numbers)
