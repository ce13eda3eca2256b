"""The result of profiling one block or cell."""

from collections.abc import Sequence
from typing import Literal

from greenprof.files import PathLike
from greenprof.results import upward
from greenprof.results.frames import Frame
from greenprof.results.metered import Metered, MeteredRecords
from greenprof.results.records import record
from greenprof.results.records.energy import EnergyRow, energy_caveat
from greenprof.results.records.layers import LayerRow, LineRow, OperatorRow, Span
from greenprof.results.records.usage import GpuRow, TimelinePoint
from greenprof.results.result import result_class

RunStatus = Literal["ok", "error", "interrupted"]


@record
class RankRow:
    rank: int
    host: str | None = None
    wall_s: float
    cpu_s: float
    forward_s: float | None = None
    backward_s: float | None = None
    optimizer_s: float | None = None
    data_s: float | None = None
    other_s: float | None = None
    peak_rss_bytes: int | None = None


@record
class RunRecords(MeteredRecords):
    lines: Sequence[LineRow] = ()
    ops: Sequence[OperatorRow] = ()
    spans: Sequence[Span] = ()
    ranks: Sequence[RankRow] = ()


@result_class
class Run(Metered):
    """What one block cost. Made by `profile()` and `%%greenprofile`."""

    kind = "run"

    status: RunStatus
    error: str | None = None
    started_at: float | None = None
    wall_s: float
    cpu_s: float
    children_cpu_s: float | None = None
    outside_s: float | None = None
    forward_s: float | None = None
    backward_s: float | None = None
    optimizer_s: float | None = None
    data_s: float | None = None
    other_s: float | None = None
    items: float | None = None
    items_per_s: float | None = None
    children_peak_rss_bytes: int | None = None
    energy_j: float | None = None
    energy_per_item_j: float | None = None
    overhead_s: float
    traced_share: float | None = None
    records: RunRecords

    energy = Frame(EnergyRow, without=["energy_per_call_j"])
    layers = Frame(LayerRow, without=["bound", "energy_per_call_j", "uncertainty_j", "power_w"])
    lines = Frame(LineRow)
    ops = Frame(OperatorRow)
    spans = Frame(Span)
    ranks = Frame(RankRow)
    gpus = Frame(GpuRow)
    timeline = Frame(TimelinePoint)

    def to_trace(self, path: PathLike | None = None) -> str:
        """Layer calls, memory and power as JSON that Perfetto opens. Also written to `path` if given."""
        return upward.export(self, "trace", path)

    def _measured_j(self) -> float | None:
        return self.energy_j

    def _footprint_scales(self) -> dict[str, float]:
        if not self.items or self.status != "ok":
            return {"run": 1.0}
        return {"run": 1.0, "item": 1 / self.items, "million items": 1e6 / self.items}

    def _caveat(self, tag: str) -> str | None:
        if tag == "energy_j" or (tag == "energy_per_item_j" and self.items):
            return energy_caveat(self.energy_status, self.records.energy)
        if tag == "outside_s" and self.outside_s is None:
            return "Layers were not traced."
        return super()._caveat(tag)


def unfinished_run(name: str) -> Run:
    """What `with profile() as run` gives while its block is still running."""
    return Run._unfinished(name)


def finish_run(unfinished: Run, measured: Run) -> None:
    vars(unfinished).update(vars(measured), name=unfinished.name, created=unfinished.created)
