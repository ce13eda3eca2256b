"""One GPU's memory, use, throttling and other users over a window."""

import os
import sys

import psutil

from greenprof.clocks import Clock
from greenprof.results.records.notes import Note, warning
from greenprof.results.records.usage import GpuRow
from greenprof.system import nvidia, torch_devices
from greenprof.system.device_thread import DeviceThread

_PROCESSES_EVERY_S = 1.0


class GpuWatch:
    def __init__(self, gpu: nvidia.Gpu, clock: Clock) -> None:
        self.gpu, self.thread = gpu, DeviceThread("nvml", clock)
        self._clock = clock
        self.memory: nvidia.GpuMemory | None = None
        self._percent: float | None = None
        self._percent_sum, self._percent_count = 0.0, 0
        self._throttles: set[str] | None = None
        self._others: int | None = None
        self._count_processes_at = 0.0
        self.thread.ask(self._read_memory)

    def poll(self) -> None:
        if self.thread.is_free:
            self.thread.ask(self._read)

    def close(self) -> None:
        self._count_processes_at = 0.0
        self.thread.ask(self._read)
        if not self.thread.wait():
            self.memory, self._percent = None, None
        self.thread.close()

    def levels(self) -> dict[str, float | None]:
        used_bytes = self.memory.used_bytes if self.memory else None
        return {f"{self.gpu.label}:gpu_memory_bytes": used_bytes, f"{self.gpu.label}:gpu_percent": self._percent}

    def row(self) -> GpuRow:
        used_bytes, free_bytes, total_bytes = self.memory or (None, None, None)
        return GpuRow(
            gpu=self.gpu.label,
            name=self.gpu.name,
            uuid=self.gpu.uuid,
            used_bytes=used_bytes,
            free_bytes=free_bytes,
            total_bytes=total_bytes,
            gpu_percent=self._percent_sum / self._percent_count if self._percent_count else None,
            other_processes=self._others,
            throttled=None if self._throttles is None else ", ".join(sorted(self._throttles)) or "no",
        )

    def warnings(self) -> list[Note]:
        label, notes = self.gpu.label, []
        if self._others:
            text = f"Other processes were on {label} ({self._others}). Its energy and utilisation include their work."
            notes.append(warning("gpu_shared", text))
        if self._throttles:
            text = f"{label} was throttling ({self.row().throttled}), which changes both time and energy."
            notes.append(warning("gpu_throttled", text))
        return notes

    def _read_memory(self) -> None:
        self.memory = self.gpu.memory()

    def _read(self) -> None:
        self._read_memory()
        if (percent := self.gpu.utilisation()) is not None:
            self._percent_sum, self._percent_count = self._percent_sum + percent, self._percent_count + 1
        self._percent = percent
        if (throttles := self.gpu.throttles()) is not None:
            self._throttles = throttles | (self._throttles or set())
        if self._clock.now() > self._count_processes_at and (ids := self.gpu.process_ids()) is not None:
            self._count_processes_at = self._clock.now() + _PROCESSES_EVERY_S
            self._others = max(self._others or 0, _count_others(ids))


def _count_others(ids: list[int]) -> int:
    """In a container NVML may give the host's ids. One of them is then ours, if we can be on a GPU at all."""
    if set(ids) <= {os.getpid()}:
        return 0
    ours = {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}
    may_be_there = torch_devices.cuda_uuids() or any(name in sys.modules for name in ("onnxruntime", "jax", "cupy"))
    is_hidden = may_be_there and ours.isdisjoint(ids) and not all(map(psutil.pid_exists, ids))
    return sum(pid not in ours for pid in ids) - bool(is_hidden)
