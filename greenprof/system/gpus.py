"""Every visible GPU over a window: what NVML says of it, joined with torch's peak memory."""

import dataclasses

from greenprof.clocks import Clock
from greenprof.results.records.notes import Note, warning
from greenprof.results.records.usage import GpuRow
from greenprof.system import nvidia, torch_devices
from greenprof.system.gpu_watch import GpuWatch


class Gpus:
    def __init__(self, clock: Clock) -> None:
        self.watches: list[GpuWatch] = []
        self._clock = clock
        self._peaks: torch_devices.CudaPeaks | None = None

    @property
    def cpu_s(self) -> float:
        """What the reading itself has cost."""
        return sum(watch.thread.cpu_s for watch in self.watches)

    def start(self) -> None:
        torch_devices.synchronize()
        self.watches = [GpuWatch(gpu, self._clock) for gpu in nvidia.visible_gpus()]
        for watch in self.watches:
            watch.thread.wait()
        self._peaks = torch_devices.CudaPeaks()

    def poll(self) -> None:
        for watch in self.watches:
            watch.poll()

    def close(self) -> None:
        for watch in self.watches:
            watch.close()
        if self._peaks:
            self._peaks.close()

    def levels(self) -> dict[str, float | None]:
        return {column: value for watch in self.watches for column, value in watch.levels().items()}

    def memory(self) -> dict[str, tuple[int, int]]:
        """The used and the total bytes of each GPU."""
        readings = ((watch.gpu.label, watch.memory) for watch in self.watches)
        return {label: (memory.used_bytes, memory.total_bytes) for label, memory in readings if memory}

    def shares(self) -> dict[str, float | None]:
        return {watch.gpu.label: watch.share() for watch in self.watches}

    def report(self) -> tuple[list[GpuRow], list[Note]]:
        rows = {watch.gpu.label: watch.row() for watch in self.watches}
        notes = [note for watch in self.watches for note in watch.warnings()]
        labels = {watch.gpu.uuid.partition("-")[2]: watch.gpu.label for watch in self.watches if watch.gpu.uuid}
        uuids = torch_devices.cuda_uuids()
        for index, peak in self._peaks.peaks.items() if self._peaks else ():
            label = labels.get(uuids[index]) if uuids else None
            if label is None and labels:
                text = (
                    f"cuda:{index} is not among the GPUs that were read, so its energy is missing. "
                    "Initialise CUDA before the block, or name GPUs by UUID in CUDA_VISIBLE_DEVICES."
                )
                notes.append(warning("gpu_not_read", text))
            row = rows[label] if label else GpuRow(gpu=f"cuda:{index}")
            rows[row.gpu] = dataclasses.replace(
                row, peak_allocated_bytes=peak.allocated_bytes, peak_reserved_bytes=peak.reserved_bytes
            )
        return list(rows.values()), notes
