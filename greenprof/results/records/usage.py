"""Describes what the process and its devices used over one window of time."""

from collections.abc import Sequence

from greenprof.results.records import Facts, record
from greenprof.results.records.energy import EnergyUse
from greenprof.results.records.notes import Note


@record
class MemoryUse:
    """Describes the resident memory of this process."""

    peak_bytes: int
    peak_delta_bytes: int
    growth_bytes: int
    is_sampled: bool
    method: str


@record
class GpuRow:
    """Describes one GPU over a window. The peaks are torch's, and the rest is for the whole GPU."""

    gpu: str
    name: str | None = None
    uuid: str | None = None
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    is_peak_sampled: bool | None = None
    used_bytes: int | None = None
    free_bytes: int | None = None
    total_bytes: int | None = None
    gpu_percent: float | None = None
    power_w: float | None = None
    other_processes: int | None = None
    throttled: str | None = None


@record
class TimelinePoint:
    """Holds the readings for the interval since the point before, named `metric` or `device:metric`."""

    time_s: float
    rss_bytes: int | None = None
    metrics: dict[str, float | None]


@record
class Usage:
    """Holds all that was measured over one window of time, before it becomes a result."""

    wall_s: float
    cpu_s: float
    children_cpu_s: float | None
    server_cpu_s: float | None = None
    servers: Sequence[str] = ()
    children_peak_rss_bytes: int | None
    cpu_share: float | None
    memory: MemoryUse | None
    energy: EnergyUse
    gpus: Sequence[GpuRow]
    timeline: Sequence[TimelinePoint]
    system: Facts
    notes: Sequence[Note]


def peak_column(column: str) -> str:
    """Names the timeline column that holds the peak of a rate."""
    device, colon, metric = column.rpartition(":")
    return f"{device}{colon}peak_{metric}"
