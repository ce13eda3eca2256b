"""Energy of Apple silicon, from IOReport through zeus-apple-silicon, which needs no sudo."""

import functools
import platform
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


def _is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


class Apple:
    name = "apple"

    def __init__(self) -> None:
        self._monitor: Any = None  # the binding has no type information
        self._present: list[str] = []
        self._lock = threading.Lock()

    def domains(self) -> list[Domain]:
        if not _is_apple_silicon():
            return []
        try:
            if self._monitor is None:
                import zeus_apple_silicon

                monitor = zeus_apple_silicon.AppleEnergyMonitor()
                reading = monitor.get_cumulative_energy()
                self._present = [name for name, (field, _) in _FIELDS.items() if getattr(reading, field, None)]
                self._monitor = monitor
        except (ImportError, RuntimeError) as error:
            fix = (
                "Run `pip install zeus-apple-silicon`."
                if isinstance(error, ImportError)
                else "They cannot be read inside a virtual machine."
            )
            problem = ReadError(f"The chip's counters cannot be opened ({describe(error)}).", fix)
            return [Domain("apple", "cpu", "cpu", _SCOPE, problem=problem)]
        return [
            Domain(
                "apple", name, part, _SCOPE, functools.partial(self._joules, field), max_w=500, may_rest=part == "gpu"
            )
            for name, (field, part) in _FIELDS.items()
            if name in self._present or name == "cpu"
        ]

    def _joules(self, field: str) -> float:
        with self._lock:
            millijoules = getattr(self._monitor.get_cumulative_energy(), field)
        if millijoules is None:
            raise ReadError("This chip does not report it.", "Upgrade zeus-apple-silicon.")
        return float(millijoules / 1e3)
