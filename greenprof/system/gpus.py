"""Follows every visible GPU over a window: what NVML says of it, joined with torch's peak memory."""

import dataclasses
import enum
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection
from typing import TypeVar

import psutil

from greenprof._util.clocks import Clock
from greenprof.errors import describe
from greenprof.results.records.notes import Failures, Note, info, warning
from greenprof.results.records.usage import GpuRow
from greenprof.system import nvidia
from greenprof.system.device_thread import HUNG, DeviceThread, Pace
from greenprof.system.peaks import CudaPeaks
from greenprof.torch_utils import devices

_SANDBOX_ID = 1  # some sandboxes give this for the process that asks
_NOTABLE_PERCENT = 10  # of the GPU's time. A desktop program that uses less is no neighbour worth a warning.
_SHORTEST_GAP_S, _PROCESSES_GAP_S = 0.05, 1.0

Answer = TypeVar("Answer")


class Gpus:
    """Watches all the visible GPUs from `start` until `close`."""

    def __init__(self, clock: Clock, failures: Failures) -> None:
        self.watches: list[GpuWatch] = []
        self._clock, self._failures = clock, failures
        self._peaks = CudaPeaks(failures)

    @property
    def cpu_s(self) -> float:
        """Gives the CPU time that the reading itself has cost."""
        return sum(watch.thread.cpu_s for watch in self.watches)

    def start(self, *, resets_marks: bool) -> None:
        with self._failures.contained("Waiting for the GPU"):
            devices.synchronize()
        with self._failures.contained("Reading the GPUs"):
            for gpu in nvidia.visible_gpus():
                self.watches.append(GpuWatch(gpu, self._clock))
            for watch in self.watches:
                watch.thread.wait()
        with self._failures.contained("Reading torch's GPU memory"):
            self._peaks.start(resets_marks=resets_marks)

    def poll(self) -> None:
        self._peaks.read()
        for watch in self.watches:
            watch.poll()

    def close(self) -> None:
        self._peaks.close()
        for watch in self.watches:
            self._failures.attempt("Reading the GPUs", watch.close)

    def levels(self) -> dict[str, float | None]:
        """Gives the latest readings, under their columns in the timeline."""
        return {column: value for watch in self.watches for column, value in watch.levels().items()}

    def memory(self) -> dict[str, tuple[int, int]]:
        """Gives the used and the total bytes of each GPU."""
        readings = ((watch.gpu.label, watch.memory) for watch in self.watches)
        return {label: (memory.used_bytes, memory.total_bytes) for label, memory in readings if memory}

    def shares(self) -> dict[str, float | None]:
        """Gives this process's part of each GPU's use."""
        return {watch.gpu.label: watch.share() for watch in self.watches}

    def shares_of(self, process_ids: set[int]) -> dict[str, float | None]:
        """Gives the part of each GPU's use that is these processes'."""
        return {watch.gpu.label: watch.processes.share_of(process_ids) for watch in self.watches}

    def report(self, server_ids: Collection[int] = ()) -> tuple[list[GpuRow], list[Note]]:
        """Gives a row for each GPU that NVML or torch knows, and the notes on them."""
        rows = {watch.gpu.label: watch.row() for watch in self.watches}
        notes = [note for watch in self.watches for note in watch.warnings(server_ids)]
        labels = {watch.gpu.uuid.partition("-")[2]: watch.gpu.label for watch in self.watches if watch.gpu.uuid}
        uuids = devices.cuda_uuids()
        for index, peaks in list(self._peaks.devices.items()):
            label = labels.get(uuids[index]) if uuids else None
            if label is None and labels:
                text = (
                    f"cuda:{index} is not among the GPUs that were read, so its energy is missing. "
                    "Initialise CUDA before the block, or name GPUs by UUID in CUDA_VISIBLE_DEVICES."
                )
                notes.append(warning("gpu_not_read", text))
            row = rows[label] if label else GpuRow(gpu=f"cuda:{index}")
            rows[row.gpu] = dataclasses.replace(
                row,
                peak_allocated_bytes=peaks.allocated.peak_bytes,
                peak_reserved_bytes=peaks.reserved.peak_bytes,
                is_peak_sampled=peaks.is_sampled,
            )
        return list(rows.values()), notes


class GpuWatch:
    """Samples one GPU's memory, use, throttling and processes until `close`. A failed query costs only its figure."""

    def __init__(self, gpu: nvidia.Gpu, clock: Clock) -> None:
        self.gpu, self.thread = gpu, DeviceThread("nvml", clock)
        self.memory: nvidia.GpuMemory | None = None
        self.processes = GpuProcesses(gpu)
        self._pace, self._processes_pace = Pace(clock), Pace(clock)
        self._percent: float | None = None
        self._percent_sum, self._percent_count = 0.0, 0
        self._throttles: set[str] | None = None
        self._failures: dict[str, str] = {}  # of each figure whose latest query failed
        self.thread.ask(self._read_first)

    def poll(self) -> None:
        if self.thread.is_free and self._pace.has_waited(max(_SHORTEST_GAP_S, self._pace.gap_s())):
            self.thread.ask(lambda: self._read(only_what_is_due=True))

    def close(self) -> None:
        self.thread.ask(self._read)
        if not self.thread.wait():
            self.memory, self._percent = None, None
            self._failures["memory"] = HUNG
        self._pace.close()
        self._processes_pace.close()
        self.thread.close()

    def share(self) -> float | None:
        """Gives this process's part of the GPU's use."""
        return self.processes.share(self.row().gpu_percent)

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
            other_processes=self.processes.others,
            throttled=None if self._throttles is None else ", ".join(sorted(self._throttles)) or "no",
        )

    def warnings(self, server_ids: Collection[int]) -> list[Note]:
        label, notes = self.gpu.label, []
        if (others := self.processes.others) and not self.processes.are_all_among(server_ids):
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
        """Takes a reading to learn its cost, and drops its use and throttling, which are those of earlier work."""
        self._read()
        self._percent, self._percent_sum, self._percent_count, self._throttles = None, 0.0, 0, None

    def _read(self, *, only_what_is_due: bool = False) -> None:
        self._pace.timed(self._read_levels)
        pace = self._processes_pace
        if not only_what_is_due or pace.has_waited(max(_PROCESSES_GAP_S, pace.gap_s())):
            pace.timed(lambda: self._query("list of processes", self.processes.read))

    def _read_levels(self) -> None:
        self.memory = self._query("memory", self.gpu.memory)
        if (percent := self._query("utilisation", self.gpu.utilisation)) is not None:
            self._percent_sum, self._percent_count = self._percent_sum + percent, self._percent_count + 1
        self._percent = percent
        if (throttles := self._query("throttling", self.gpu.throttles)) is not None:
            self._throttles = throttles | (self._throttles or set())

    def _query(self, figure: str, query: Callable[[], Answer]) -> Answer | None:
        """Asks NVML for one figure. If that fails, it keeps the cause for a note, and gives None."""
        if self.gpu.handle is None:
            return None
        try:
            answer = query()
        except Exception as error:
            self._failures[figure] = describe(error)
            return None
        self._failures.pop(figure, None)
        return answer


class GpuProcesses:
    """Follows the processes on one GPU over a window. Child processes count as this one."""

    def __init__(self, gpu: nvidia.Gpu) -> None:
        self.others: int | None = None
        self._gpu = gpu
        self._is_ours = {os.getpid(): True}
        self._presence = _Presence.ABSENT  # the strongest sign of this process so far
        self._is_up_to_date = False  # the latest reading worked
        self._percents = Counter[bool]()  # summed over NVML's samples, by whether they are this process's
        self._busy_ids: set[int] = set()
        self._listed_ids: set[int] = set()
        self._percents_by_id = Counter[int]()
        self._seen_until_us = int(time.time() * 1e6)

    def read(self) -> None:
        """Lists the processes on the GPU, and updates the count of those that are not ours."""
        self._is_up_to_date = False
        ids = set(self._gpu.process_ids())
        self._listed_ids = self._listed_ids | ids
        unknown_ids = {pid for pid in ids if not self._belongs_to_us(pid)}
        has_context = self._has_context()
        presence = _Presence.LISTED if unknown_ids != ids else _presence_among(unknown_ids, has_context)
        if unknown_ids or len(ids) > 1:  # a child may be a server, whose share is told apart
            self._read_use()
        if _is_windows():  # it lists every program that has a window
            unknown_ids -= set(self._gpu.process_ids("Graphics")) - self._busy_ids
        may_be_one_of_them = presence is _Presence.UNDER_ANOTHER_ID or (
            presence is _Presence.UNKNOWN and has_context is None
        )
        others = max(0, len(unknown_ids) - may_be_one_of_them)
        if others or not (unknown_ids and presence is _Presence.UNKNOWN):  # or else there may be one, or none
            self.others = max(self.others or 0, others)
        self._presence, self._is_up_to_date = max(self._presence, presence), True

    def share(self, busy_percent: float | None) -> float | None:
        """Gives this process's part of the GPU's use, or None where NVML does not show it."""
        if not self._is_up_to_date or self._presence is _Presence.UNKNOWN:
            return None
        if self._percents[True] or (self._percents[False] and self.others and self._presence is _Presence.LISTED):
            return self._percents[True] / self._percents.total()
        if self._presence is _Presence.ABSENT:
            return 0.0 if self.others or busy_percent == 0 else None  # a busy GPU with no process on it hides them
        return None if self.others else 1.0

    def share_of(self, process_ids: set[int]) -> float | None:
        """Gives the part of the GPU's use that is these processes', or None where NVML does not show it."""
        if not self._is_up_to_date:
            return None
        if not process_ids & self._listed_ids:  # in a container, they may be listed under other ids
            return 0.0 if not process_ids or all(map(psutil.pid_exists, self._listed_ids)) else None
        if whole := self._percents_by_id.total():
            return sum(self._percents_by_id[one] for one in process_ids) / whole
        return 1.0 if self._listed_ids <= process_ids else None

    def are_all_among(self, process_ids: Collection[int]) -> bool:
        """Says whether every other process on the GPU is one of these."""
        return bool(process_ids) and all(one in process_ids or self._is_ours.get(one) for one in self._listed_ids)

    def _belongs_to_us(self, process_id: int) -> bool:
        if process_id not in self._is_ours:
            try:
                self._is_ours[process_id] = any(one.pid == os.getpid() for one in psutil.Process(process_id).parents())
            except (psutil.NoSuchProcess, psutil.AccessDenied):
                self._is_ours[process_id] = False
        return self._is_ours[process_id]

    def _has_context(self) -> bool | None:
        """Says whether torch is on this GPU. It cannot tell until it has started CUDA."""
        if not (uuids := devices.cuda_uuids()):
            return None
        return (self._gpu.uuid or "").partition("-")[2] in [uuids[n] for n in devices.cuda_devices_in_use()]

    def _read_use(self) -> None:
        for sample in self._gpu.use_by_process(self._seen_until_us):
            self._seen_until_us = max(self._seen_until_us, sample.at_us)
            self._percents[self._belongs_to_us(sample.process_id)] += sample.percent
            self._percents_by_id[sample.process_id] += sample.percent
            if sample.percent >= _NOTABLE_PERCENT:
                self._busy_ids.add(sample.process_id)


class _Presence(enum.IntEnum):
    """How sure it is that this process is on a GPU. In a container, NVML may list it under its id on the host."""

    ABSENT = 0
    UNKNOWN = 1
    UNDER_ANOTHER_ID = 2
    LISTED = 3


def _presence_among(unknown_ids: set[int], has_context: bool | None) -> _Presence:
    """Judges whether this process is on a GPU, when NVML does not list its id."""
    if _SANDBOX_ID in unknown_ids or (has_context and unknown_ids):
        return _Presence.UNDER_ANOTHER_ID
    return _Presence.UNKNOWN if has_context or not all(map(psutil.pid_exists, unknown_ids)) else _Presence.ABSENT


def _is_windows() -> bool:
    return sys.platform == "win32"
