"""Every visible GPU over a window: what NVML says of it, joined with torch's peak memory."""

import dataclasses

from greenprof._util.clocks import Clock
from greenprof.results.records.notes import Failures, Note, warning
from greenprof.results.records.usage import GpuRow
from greenprof.system import nvidia
from greenprof.system.cuda_peaks import CudaPeaks
from greenprof.system.gpu_watch import GpuWatch
from greenprof.torch_utils import devices


class Gpus:
    def __init__(self, clock: Clock, failures: Failures) -> None:
        self.watches: list[GpuWatch] = []
        self._clock, self._failures = clock, failures
        self._peaks = CudaPeaks(failures)

    @property
    def cpu_s(self) -> float:
        """What the reading itself has cost."""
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
