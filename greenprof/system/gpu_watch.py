"""One GPU's memory, use, throttling and other users over a window."""

import os
import sys
import time

import psutil

from greenprof.results.schema import Row
from greenprof.system import nvidia as nvml
from greenprof.system import torch_devices
from greenprof.system.device_thread import Worker

_PROCESSES_EVERY_S = 1.0


class GpuWatch:
    def __init__(self, gpu: nvml.Gpu) -> None:
        self.gpu, self.worker = gpu, Worker("nvml")
        self._memory: dict[str, int] = {}
        self._percent: float | None = None
        self._percent_sum, self._percent_count = 0.0, 0
        self._throttles: set[str] | None = None
        self._others: int | None = None
        self._count_processes_at = 0.0
        self.worker.ask(self._read_memory)

    def poll(self) -> None:
        if self.worker.is_free:
            self.worker.ask(self._read)

    def close(self) -> None:
        self._count_processes_at = 0.0
        self.worker.ask(self._read)
        if not self.worker.wait():
            self._memory, self._percent = {}, None
        self.worker.close()

    def levels(self) -> dict[str, float | None]:
        label = self.gpu.label
        return {f"{label}:gpu_memory_bytes": self._memory.get("used_bytes"), f"{label}:gpu_percent": self._percent}

    def row(self) -> Row:
        return self._memory | {
            "name": self.gpu.name,
            "uuid": self.gpu.uuid,
            "gpu_percent": self._percent_sum / self._percent_count if self._percent_count else None,
            "other_processes": self._others,
            "throttled": None if self._throttles is None else ", ".join(sorted(self._throttles)) or "no",
        }

    def warnings(self) -> list[str]:
        label, notes = self.gpu.label, []
        if self._others:
            notes.append(f"Other processes were on {label} ({self._others}). Its energy and its use include theirs.")
        if self._throttles:
            notes.append(f"{label} was throttling ({self.row()['throttled']}), which changes both time and energy.")
        return notes

    def _read_memory(self) -> None:
        self._memory = self.gpu.memory()

    def _read(self) -> None:
        self._read_memory()
        if (percent := self.gpu.utilisation()) is not None:
            self._percent_sum, self._percent_count = self._percent_sum + percent, self._percent_count + 1
        self._percent = percent
        if (throttles := self.gpu.throttles()) is not None:
            self._throttles = throttles | (self._throttles or set())
        if time.perf_counter() > self._count_processes_at and (ids := self.gpu.process_ids()) is not None:
            self._count_processes_at = time.perf_counter() + _PROCESSES_EVERY_S
            self._others = max(self._others or 0, _count_others(ids))


def _count_others(ids: list[int]) -> int:
    """In a container NVML may give the host's ids. One of them is then ours, if we can be on a GPU at all."""
    if set(ids) <= {os.getpid()}:
        return 0
    ours = {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}
    may_be_there = torch_devices.cuda_uuids() or any(name in sys.modules for name in ("onnxruntime", "jax", "cupy"))
    is_hidden = may_be_there and ours.isdisjoint(ids) and not all(map(psutil.pid_exists, ids))
    return sum(pid not in ours for pid in ids) - bool(is_hidden)
