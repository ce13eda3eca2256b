"""Describes what one piece of work used, in just enough detail to add it to others."""

import dataclasses
from collections.abc import Sequence

from greenprof.results.records import record
from greenprof.results.records.energy import EnergyStatus, PowerGrid, Range


@record
class Stretch:
    """Holds an interval of time, whose `start` is as `time.time()` counts."""

    start: float
    seconds: float


@record
class Spending:
    """Holds the time and energy that one piece of work used, and where and when it ran. Totals are sums of these."""

    name: str
    kind: str  # of its result
    cell: int | None = None
    count: int = 1  # of the profiles that were folded into it
    host: str | None = None  # its name; or in a notebook or a page, an id that is made from that
    host_key: str | None = None  # with which the id is made. It is never published.
    process_ids: Sequence[int] = ()  # its own process, and then those above it
    started_at: float | None = None  # as `time.time()` counts
    span_s: float = 0.0  # from its start to its end. It is 0 where only one moment of the work is known.
    stretches: Sequence[Stretch] = ()  # when folded work ran, if there are gaps in its span
    wall_s: float
    cpu_s: float | None = None
    energy_status: EnergyStatus
    devices_j: dict[str, float] = dataclasses.field(default_factory=dict)  # by UUID, or else by domain
    sensors: Sequence[str] = ()
    estimate_idle_j: Range | None = None  # the machine's part of the CPU estimate
    estimate_busy_j: Range | None = None  # the process's part
    estimate_method: str | None = None
    grid: PowerGrid | None = None
    cores: str | None = None  # which of the machine's it could use, if not all
    hardware: str | None = None  # apart from `gpus`
    gpus: dict[str, str] = dataclasses.field(default_factory=dict)  # their names, by UUID
    ranks_cpu_s: Sequence[float] = ()  # of a merged run that does not list its ranks' work
    is_lower_bound: bool = False  # it leaves out some of its work, such as a benchmark's warm-up

    @property
    def times(self) -> Sequence[Stretch]:
        """Gives the intervals in which the work ran, or none if they are not known."""
        if self.stretches or self.started_at is None:
            return self.stretches
        return [Stretch(start=self.started_at, seconds=self.span_s)]

    @property
    def energy_j(self) -> float | None:
        return sum(self.devices_j.values()) if self.devices_j else None

    @property
    def estimate_j(self) -> Range | None:
        return self.estimate_idle_j and self.estimate_busy_j and self.estimate_idle_j.plus(self.estimate_busy_j)
