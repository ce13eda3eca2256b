"""Energy of Apple silicon, from IOReport through zeus-apple-silicon, which needs no sudo."""

import functools
import platform
import subprocess
import sys
import threading
from typing import Any

from greenprof.energy.sensors.protocol import Domain, Part, ReadError
from greenprof.errors import describe

_SCOPE = "that part of the whole chip, not this process alone"
# The per-core and per-cluster fields are inside the CPU's total.
_FIELDS: dict[str, tuple[str, Part]] = {
    "cpu": ("cpu_total_mj", "cpu"),
    "gpu": ("gpu_mj", "gpu"),
    "gpu-sram": ("gpu_sram_mj", "gpu"),
    "dram": ("dram_mj", "memory"),
    "neural-engine": ("ane_mj", "gpu"),
}


class Apple:
    """The sensor of an Apple chip's CPU, GPU, memory and Neural Engine."""

    name = "apple"

    def __init__(self) -> None:
        self._monitor: Any = None  # the binding has no type information
        self._present: list[str] = []
        self._lock = threading.Lock()
        self._latest = threading.local()

    def domains(self) -> list[Domain]:
        if not _is_apple_silicon():
            return []
        if _is_virtual():
            return [_missing("A virtual machine cannot read the chip's counters.", "Measure on macOS itself.")]
        try:
            if self._monitor is None:
                import zeus_apple_silicon

                monitor = zeus_apple_silicon.AppleEnergyMonitor()
                reading = monitor.get_cumulative_energy()
                self._present = [name for name, (field, _) in _FIELDS.items() if getattr(reading, field, None)]
                self._monitor = monitor
        except (ImportError, RuntimeError) as error:
            fix = "They cannot be read inside a virtual machine."
            if isinstance(error, ImportError):
                fix = "Run `pip install zeus-apple-silicon`. On Python 3.14, that needs a C++ compiler."
            return [_missing(f"The chip's counters cannot be opened ({describe(error)}).", fix)]
        on_chip = functools.partial(Domain, "apple", scope=_SCOPE, max_w=500, read_with="apple", source=self)
        return [
            on_chip(name, part, joules=functools.partial(self._joules, field), may_rest=part == "gpu")
            for name, (field, part) in _FIELDS.items()
            if name in self._present or name == "cpu"
        ]

    def _joules(self, field: str) -> float:
        """Gives one field. A reading holds the GIL for milliseconds, so each serves every field once."""
        unused = vars(self._latest)
        if field not in unused:
            unused.clear()
            with self._lock:
                reading = self._monitor.get_cumulative_energy()
            unused |= {name: getattr(reading, name, None) for name, _ in _FIELDS.values()}
        millijoules = unused.pop(field)
        if millijoules is None:
            raise ReadError("This chip does not report it.", "Upgrade zeus-apple-silicon.")
        return float(millijoules / 1e3)


def _is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


@functools.cache
def _is_virtual() -> bool:
    """Says whether this is a virtual machine, where opening the counters can crash the process."""
    try:
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "kern.hv_vmm_present"], text=True).strip() == "1"
    except (OSError, subprocess.SubprocessError):
        return False


def _missing(reason: str, fix: str) -> Domain:
    return Domain("apple", "cpu", "cpu", _SCOPE, problem=ReadError(reason, fix))
