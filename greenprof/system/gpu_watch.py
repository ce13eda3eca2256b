"""One GPU's memory, use, throttling and other users over a window."""

from collections.abc import Callable
from typing import TypeVar

from greenprof._util.clocks import Clock
from greenprof.errors import describe
from greenprof.results.records.notes import Note, info, warning
from greenprof.results.records.usage import GpuRow
from greenprof.system import nvidia
from greenprof.system.device_thread import HUNG, DeviceThread
from greenprof.system.gpu_users import GpuUsers
from greenprof.system.pace import Pace

_SHORTEST_GAP_S, _USERS_GAP_S = 0.05, 1.0

Answer = TypeVar("Answer")


class GpuWatch:
    """Samples one GPU from its creation until `close`. A query that fails costs only its own figure."""

    def __init__(self, gpu: nvidia.Gpu, clock: Clock) -> None:
        self.gpu, self.thread = gpu, DeviceThread("nvml", clock)
        self.memory: nvidia.GpuMemory | None = None
        self._users = GpuUsers(gpu)
        self._pace, self._users_pace = Pace(clock), Pace(clock)
        self._percent: float | None = None
        self._percent_sum, self._percent_count = 0.0, 0
        self._throttles: set[str] | None = None
        self._failures: dict[str, str] = {}  # of each figure whose latest query failed
        self.thread.ask(self._read_first)

    def poll(self) -> None:
        if self.thread.is_free and self._pace.has_waited(max(_SHORTEST_GAP_S, self._pace.gap_s())):
            self.thread.ask(self._read_what_is_due)

    def close(self) -> None:
        self.thread.ask(self._read_all)
        if not self.thread.wait():
            self.memory, self._percent = None, None
            self._failures["memory"] = HUNG
        self._pace.close()
        self._users_pace.close()
        self.thread.close()

    def share(self) -> float | None:
        """This process's part of the GPU's use."""
        return self._users.share(self.row().gpu_percent)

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
            other_processes=self._users.others,
            throttled=None if self._throttles is None else ", ".join(sorted(self._throttles)) or "no",
        )

    def warnings(self) -> list[Note]:
        label, notes = self.gpu.label, []
        if others := self._users.others:
            text = f"Other processes were on {label} ({others}). Its energy and utilisation include their work."
            notes.append(warning("gpu_shared", text))
        if self._throttles:
            text = f"{label} was throttling ({self.row().throttled}), which changes both time and energy."
            notes.append(warning("gpu_throttled", text))
        if self.gpu.handle is None and self.gpu.problem:
            notes.append(info("gpu_figure_unknown", f"{label} was not read. {' '.join(self.gpu.problem)}"))
        unnamed = {fact: "NVML did not give it" for fact in ("name", "uuid") if not getattr(self.gpu, fact)}
        for figure, cause in (unnamed | self._failures).items() if self.gpu.handle is not None else ():
            notes.append(info("gpu_figure_unknown", f"The {figure} of {label} could not be read ({cause})."))
        return notes

    def _read_first(self) -> None:
        """This shows what a reading costs. Use and throttling are still those of earlier work."""
        self._read_all()
        self._percent, self._percent_sum, self._percent_count, self._throttles = None, 0.0, 0, None

    def _read_all(self) -> None:
        self._pace.timed(self._read_levels)
        self._users_pace.timed(self._read_users)

    def _read_what_is_due(self) -> None:
        self._pace.timed(self._read_levels)
        if self._users_pace.has_waited(max(_USERS_GAP_S, self._users_pace.gap_s())):
            self._users_pace.timed(self._read_users)

    def _read_levels(self) -> None:
        self.memory = self._ask("memory", self.gpu.memory)
        if (percent := self._ask("utilisation", self.gpu.utilisation)) is not None:
            self._percent_sum, self._percent_count = self._percent_sum + percent, self._percent_count + 1
        self._percent = percent
        if (throttles := self._ask("throttling", self.gpu.throttles)) is not None:
            self._throttles = throttles | (self._throttles or set())

    def _read_users(self) -> None:
        self._ask("list of processes", self._users.read)

    def _ask(self, figure: str, query: Callable[[], Answer]) -> Answer | None:
        if self.gpu.handle is None:
            return None
        try:
            answer = query()
        except Exception as error:
            self._failures[figure] = describe(error)
            return None
        self._failures.pop(figure, None)
        return answer
