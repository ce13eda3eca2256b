"""Watches the process and its devices over one window: time, memory, energy and a timeline."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from greenprof.energy import carbon
from greenprof.energy.estimate import cpu_energy_estimate
from greenprof.energy.meter import EnergyMeter
from greenprof.errors import describe
from greenprof.results.schema import Row
from greenprof.system import nvidia as nvml
from greenprof.system import torch_devices
from greenprof.system.child_processes import Children
from greenprof.system.gpu_watch import GpuWatch
from greenprof.system.machine import busy_cpu_s, describe_system
from greenprof.system.process_memory import PeakMemory
from greenprof.system.timeline import Timeline
from greenprof.tracing.lines import LineSampler, Source

FASTEST_INTERVAL_S, SLOWEST_INTERVAL_S = 0.025, 0.2
_SHARE_NEEDS_S = 0.2  # of busy time: the kernel counts it in steps of 10 ms
_NEIGHBOURS_CORES = 0.25


@dataclass(frozen=True)
class Progress:
    elapsed_s: float
    rss_bytes: float | None
    power_w: float | None


class Monitor:
    """Starts measuring when made. The edges are exact; a thread samples in between."""

    def __init__(
        self,
        *,
        energy: bool,
        estimate: bool,
        aligned: bool = False,
        on_progress: Callable[[Progress], None] | None = None,
        source: Source | None = None,
    ) -> None:
        """`aligned` is for steady work: a slow counter is then read from one of its ticks to another."""
        self.notes: list[str] = []
        self.sampling_cpu_s = 0.0
        self._wants_estimate = energy and estimate
        self._on_progress = on_progress
        self._timeline = Timeline()
        self._busy_cpu_s: list[float] = []
        self._running = threading.Lock()  # held until the end: waiting on it costs a fraction of an Event's wait
        self._running.acquire()
        self._is_stopping = False
        self._sampling = threading.Lock()
        self._gpus: list[GpuWatch] = []
        self._memory: PeakMemory | None = None
        self.lines: LineSampler | None = None
        self._cuda_peaks: torch_devices.CudaPeaks | None = None

        with self._contained("Reading the GPUs"):
            torch_devices.synchronize()
            self._gpus = [GpuWatch(gpu) for gpu in nvml.visible_gpus()]
            for watch in self._gpus:
                watch.worker.wait()
            self._cuda_peaks = torch_devices.CudaPeaks()
        self._energy = EnergyMeter(aligned=aligned) if energy else None
        self._children = Children()
        self._thread = threading.Thread(target=self._keep_sampling, name="greenprof-sampler", daemon=True)
        with self._sampling:
            with self._contained("Sampling"):
                self._thread.start()
            with self._contained("Reading memory"):
                self._memory = PeakMemory()
                self.lines = LineSampler(source, self._memory.resident_bytes) if source else None
            self._timeline.add(0.0, self._levels())
            if self._energy:
                self._energy.start()
            self._note_busy_cpu()
            self._last_sample = (0.0, 0.0)
            self._start_cpu_s = time.process_time() - self._workers_cpu_s()
            self.started_at = time.perf_counter()
            if self.lines:
                self.lines.begin(self.started_at)

    def stop(self) -> None:
        """End the window. Quick: everything that can wait is in `figures`."""
        try:
            with self._contained("Waiting for the GPU"):
                torch_devices.synchronize()
        finally:
            self.stopped_at = time.perf_counter()
            self._own_cpu_s = self._cpu_so_far_s()
            self._is_stopping = True
            self._running.release()
            if self.lines:
                with self._contained("Sampling"):
                    self.lines.end(self.stopped_at)
            with self._sampling:
                self._close_sensors()
            if self._thread.is_alive():
                self._thread.join()

    def figures(self) -> dict[str, Any]:
        wall_s = self.stopped_at - self.started_at
        cpu_s = max(0.0, self._own_cpu_s - self.sampling_cpu_s) + self._children.cpu_s
        figures: dict[str, Any] = {
            "wall_s": wall_s,
            "cpu_s": cpu_s,
            "children_cpu_s": self._children.cpu_s,
            "children_peak_rss_bytes": self._children.peak_rss_bytes,
            "energy": [],
            "energy_status": "off",
            "gpus": self._gpu_rows(),
            "timeline": self._timeline.rows(),
            "lines": self.lines.rows() if self.lines else [],
            "system": {},
        }
        with self._contained("Describing the machine"):
            figures["system"] = describe_system([watch.gpu for watch in self._gpus])
        if memory := self._memory:
            figures |= {
                "peak_rss_bytes": memory.peak_bytes,
                "peak_rss_delta_bytes": memory.peak_bytes - memory.start_bytes,
                "rss_growth_bytes": memory.rss_bytes - memory.start_bytes,
                "peak_rss_method": memory.method,
            }
        figures["cpu_share"] = self._cpu_share(wall_s)
        self.notes += [note for watch in self._gpus for note in watch.warnings()]
        if self._energy:
            figures |= self._energy.figures(wall_s)
            with self._contained("Reading the carbon settings"):
                figures["grid"] = carbon.current()
            powers_w = {row["domain"]: row.get("power_w") for row in figures["energy"]}
            for row in figures["gpus"]:
                row["power_w"] = powers_w.get(row["gpu"])
            if self._wants_estimate and cpu_s > 0 and not self._energy.covers_cpu(wall_s):
                figures |= cpu_energy_estimate(cpu_s)
        return figures

    def _workers_cpu_s(self) -> float:
        return sum(watch.worker.cpu_s for watch in self._gpus) + (self._energy.cpu_s if self._energy else 0.0)

    def _cpu_so_far_s(self) -> float:
        return time.process_time() - self._workers_cpu_s() - self._start_cpu_s

    def _note_busy_cpu(self) -> None:
        with contextlib.suppress(OSError):
            self._busy_cpu_s.append(busy_cpu_s())

    def _cpu_share(self, wall_s: float) -> float | None:
        """Also warns where a sensor has counted other processes' work."""
        if len(self._busy_cpu_s) < 2 or (busy_s := self._busy_cpu_s[1] - self._busy_cpu_s[0]) < _SHARE_NEEDS_S:
            return None
        share = min(1.0, (self._own_cpu_s + self._workers_cpu_s() + self._children.cpu_s) / busy_s)
        cores = (1 - share) * busy_s / wall_s
        if cores > _NEIGHBOURS_CORES and share < 0.9 and self._energy and self._energy.covers_cpu(wall_s):
            self.notes.append(
                f"Other processes kept {cores:.1f} cores busy, and this one had {share:.0%} of the CPU's busy time. "
                "The energy includes theirs."
            )
        return share

    @contextlib.contextmanager
    def _contained(self, action: str) -> Iterator[None]:
        """A failure costs its own figures, never the user's work."""
        try:
            yield
        except Exception as error:
            self._note_failure(action, error)

    def _note_failure(self, action: str, error: Exception) -> None:
        note = f"{action} failed ({describe(error)})."
        if note not in self.notes and len(self.notes) < 10:
            self.notes.append(note)

    def _close_sensors(self) -> None:
        if self.stopped_at - self.started_at > _SHARE_NEEDS_S / 10:
            self._note_busy_cpu()
        if self._energy:
            self._energy.close()
        for watch in self._gpus:
            watch.close()
        with self._contained("Sampling"):
            self._children.sample(final=True)
            self._record(self.stopped_at - self.started_at, self._own_cpu_s)
        if self._memory:
            self._memory.close()
        self._cuda_figures = self._cuda_peaks.close() if self._cuda_peaks else {}

    def _keep_sampling(self) -> None:
        """This thread wakes with cold caches, and may take a core from the work. Hence `try`, not `_contained`."""
        with self._sampling:  # held until the window has begun
            interval_s, start_cpu_s = FASTEST_INTERVAL_S, time.thread_time()
        while not self._wait(interval_s):
            with self._sampling:
                if self._is_stopping:
                    return
                try:
                    interval_s = min(max(self._sample() / 5, FASTEST_INTERVAL_S), SLOWEST_INTERVAL_S)
                except Exception as error:
                    self._note_failure("Sampling", error)
                self.sampling_cpu_s = time.thread_time() - start_cpu_s

    def _sample(self) -> float:
        if self._energy:
            self._energy.poll()
        for watch in self._gpus:
            watch.poll()
        self._children.sample()
        elapsed_s = time.perf_counter() - self.started_at
        rss_bytes, power_w = self._record(elapsed_s, self._cpu_so_far_s())
        if self._on_progress:
            self._on_progress(Progress(elapsed_s, rss_bytes, power_w))
        return elapsed_s

    def _wait(self, interval_s: float) -> bool:
        """True once the window has ended."""
        end = time.perf_counter() + interval_s
        while (left_s := end - time.perf_counter()) > 0:
            if self.lines:
                left_s = self.lines.interval_s(time.perf_counter() - self.started_at)
            if self._running.acquire(timeout=left_s):
                return True
            try:
                if self.lines:
                    self.lines.sample()
            except Exception as error:
                self._note_failure("Sampling", error)
        return self._is_stopping

    def _levels(self) -> dict[str, float]:
        values: dict[str, float | None] = {"children_rss_bytes": self._children.rss_bytes}
        try:
            values["rss_bytes"] = self._memory.sample() if self._memory else None
        except Exception as error:
            self._note_failure("Reading memory", error)
        for watch in self._gpus:
            values |= watch.levels()
        return {column: value for column, value in values.items() if value is not None}

    def _record(self, elapsed_s: float, own_cpu_s: float) -> tuple[float | None, float | None]:
        """Gives the resident bytes and the total power."""
        values, total_w = self._levels(), None
        cpu_s = own_cpu_s + self._children.cpu_s
        last_elapsed_s, last_cpu_s = self._last_sample
        if elapsed_s - last_elapsed_s > FASTEST_INTERVAL_S / 2:  # CPU clocks are too coarse for less
            values["cpu_percent"] = max(0.0, 100 * (cpu_s - last_cpu_s) / (elapsed_s - last_elapsed_s))
            self._last_sample = (elapsed_s, cpu_s)
        if self._energy:
            powers_w, total_w = self._energy.powers_w()
            values |= {f"{domain}:power_w": watts for domain, watts in powers_w.items()}
        self._timeline.add(elapsed_s, values)
        return values.get("rss_bytes"), total_w

    def _gpu_rows(self) -> list[Row]:
        rows = {watch.gpu.label: watch.row() for watch in self._gpus}
        label_by_uuid = {watch.gpu.uuid[4:]: watch.gpu.label for watch in self._gpus if watch.gpu.uuid}
        with self._contained("Reading the GPUs"):
            uuids = torch_devices.cuda_uuids()
            for index, peaks in self._cuda_figures.items():
                label = label_by_uuid.get(uuids[index]) if uuids else None
                if label is None and label_by_uuid:
                    self.notes.append(
                        f"cuda:{index} is not among the GPUs that were read, so its energy is missing. "
                        "Initialise CUDA before the block, or name GPUs by UUID in CUDA_VISIBLE_DEVICES."
                    )
                rows.setdefault(label or f"cuda:{index}", {}).update(peaks)
        return [{"gpu": label, **row} for label, row in rows.items()]
