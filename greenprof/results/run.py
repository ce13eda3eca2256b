"""Defines `Run`, the result of profiling one block or cell."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from greenprof._util.arguments import check_count
from greenprof._util.files import PathLike
from greenprof.results import upward
from greenprof.results.metered import Metered, MeteredRecords
from greenprof.results.records import record
from greenprof.results.records.compilations import Compilation
from greenprof.results.records.energy import EnergyRow, energy_caveat, is_shared_by_time
from greenprof.results.records.layers import CallPath, Exactness, FunctionRow, LayerRow, LineRow, OperatorRow, Span
from greenprof.results.records.memory import MemoryRow, OutOfMemory, Peak
from greenprof.results.records.steps import Generation, PartRow, Pause, StepRow
from greenprof.results.records.usage import GpuRow, TimelinePoint
from greenprof.results.result import Frame, SummaryRow, now, result_class, with_sources

if TYPE_CHECKING:
    import pandas as pd

RunStatus = Literal["ok", "error", "interrupted", "running"]
_FLOPS_FROM_FORMULAS = (
    "These are only the forward passes of the layers that have a formula. To count every operator, backward too, "
    "use `%%greenprofile --roofline` or `profile(roofline=True)`."
)
_PEAK_NOT_FOLLOWED = (
    "Activations were not followed. For the peak of all tensors, use `%%greenprofile --memory` or "
    "`profile(memory=True)`."
)


@record
class RankRow:
    """Holds the times and the peak memory of one process in a merged run."""

    rank: int
    host: str | None = None
    wall_s: float
    cpu_s: float
    forward_s: float | None = None
    backward_s: float | None = None
    optimizer_s: float | None = None
    data_s: float | None = None
    other_s: float | None = None
    step_s: float | None = None
    wait_s: float | None = None  # for the other ranks. The phases above leave it out.
    peak_rss_bytes: int | None = None


def critical_rank(ranks: Sequence[RankRow]) -> RankRow:
    """Gives the rank that sets the pace: the one that waits least for the others, or else the slowest."""
    if all(rank.wait_s is not None for rank in ranks):
        return min(ranks, key=lambda rank: rank.wait_s or 0.0)
    return max(ranks, key=lambda rank: rank.wall_s)


@record
class RunRecords(MeteredRecords):
    """Holds a run's tables, and the records that only its page and its advice read."""

    lines: Sequence[LineRow] = ()
    ops: Sequence[OperatorRow] = ()
    spans: Sequence[Span] = ()
    ranks: Sequence[RankRow] = ()
    steps: Sequence[StepRow] = ()
    functions: Sequence[FunctionRow] = ()
    memory: Sequence[MemoryRow] = ()
    compilations: Sequence[Compilation] = ()
    # These have no frame.
    recompile_limit: int | None = None
    waits_s: dict[str, float] = dataclasses.field(default_factory=dict)  # for other ranks, by phase
    pauses: Sequence[Pause] = ()
    steps_per_epoch: int | None = None
    recurring_overhead_s: float = 0.0
    peak: Peak | None = None
    out_of_memory: OutOfMemory | None = None
    call_paths: Sequence[CallPath] = ()
    stack_samples: int | None = None
    generation: Generation | None = None
    flops_exactness: Exactness | None = None
    process_energy_note: str | None = None
    servers: Sequence[str] = ()  # the names of the local ones
    parent_ids: Sequence[int] = ()


@result_class
class Run(Metered):
    """Holds what one block or cell cost. `profile()` and `%%greenprofile` make it.

    Its figures, such as `wall_s`, `peak_rss_bytes` and `energy_j`, end in their unit, and are None where unknown.
    `summary` lists them with their sources. Its frames say where the cost went: `layers`, `steps`, `functions`,
    `lines`, `memory` and `energy`. `advice` says what to change, and `forecast` what a longer job would cost.
    """

    kind = "run"

    status: RunStatus
    error: str | None = None
    started_at: float | None = None
    wall_s: float
    cpu_s: float
    children_cpu_s: float | None = None
    server_cpu_s: float | None = None
    outside_s: float | None = None
    forward_s: float | None = None
    backward_s: float | None = None
    optimizer_s: float | None = None
    data_s: float | None = None
    other_s: float | None = None
    compile_s: float | None = None
    items: float | None = None
    items_per_s: float | None = None
    children_peak_rss_bytes: int | None = None
    peak_tensor_bytes: int | None = None
    energy_j: float | None = None
    process_energy_j: float | None = None
    server_energy_j: float | None = None
    energy_per_item_j: float | None = None
    step_s: float | None = None
    round_s: float | None = None
    first_token_s: float | None = None
    inter_token_s: float | None = None
    prefill_s: float | None = None
    decode_s: float | None = None
    tokens: int | None = None
    tokens_per_s: float | None = None
    energy_per_token_j: float | None = None
    kv_cache_bytes: int | None = None
    flops: int | None = None
    mfu: float | None = None
    peak_flops_per_s: float | None = None
    peak_bytes_per_s: float | None = None
    overhead_s: float
    traced_share: float | None = None
    records: RunRecords

    energy = Frame(EnergyRow, without=["energy_per_call_j"])
    layers = Frame(LayerRow, without=["energy_per_call_j", "uncertainty_j", "power_w"])
    lines = Frame(LineRow)
    functions = Frame(FunctionRow)
    steps = Frame(StepRow)
    memory = Frame(MemoryRow)
    ops = Frame(OperatorRow)
    spans = Frame(Span)
    ranks = Frame(RankRow)
    compilations = Frame(Compilation)
    gpus = Frame(GpuRow)
    timeline = Frame(TimelinePoint)

    @property
    def breakdown(self) -> "pd.DataFrame":
        """Gives each second of the run to one part. Its `wall_s` adds up to the wall time, and its `share` to 1."""
        return Frame(PartRow, index="part").of(upward.breakdown(self))

    def forecast(
        self, steps: int | None = None, *, epochs: int | None = None, evaluations: int | None = None
    ) -> "pd.DataFrame":
        """Gives the time, energy, carbon and cost of the same job at its full length, each with an interval.

        steps: how many steps the whole job has.
        epochs: in place of `steps`, where the steps took their batches from a DataLoader.
        evaluations: how many evaluation passes the whole job makes, if not at the rate that the run showed.

        It warns if the run had too few steady steps, or if they had not settled.
        """
        from greenprof.results.forecast_frame import frame_of

        for name, count, least in [("steps", steps, 1), ("epochs", epochs, 1), ("evaluations", evaluations, 0)]:
            if count is not None:
                check_count(name, count, least=least)
        forecast = upward.forecast(
            self, *(None if count is None else int(count) for count in (steps, epochs, evaluations))
        )
        for doubt in forecast.doubts:
            warnings.warn(doubt, stacklevel=2)
        return frame_of(forecast)

    def to_trace(self, path: PathLike | None = None) -> str:
        """Gives layer calls, memory and power as JSON that Perfetto opens, and also writes it to `path` if given."""
        return upward.export(self, "trace", path)

    def _frame_names(self) -> list[str]:
        return [*super()._frame_names(), "breakdown"]

    def _measured_j(self) -> float | None:
        return self.energy_j

    def _footprint_scales(self) -> dict[str, float]:
        if not self.items or self.status != "ok":
            return {"run": 1.0}
        return {"run": 1.0, "item": 1 / self.items, "million items": 1e6 / self.items}

    def _caveat(self, tag: str) -> str | None:
        if tag == "energy_j" or (tag == "energy_per_item_j" and self.items):
            return energy_caveat(self.energy_status, self.records.energy)
        if tag == "process_energy_j":
            return self.records.process_energy_note
        if tag == "server_cpu_s":
            return self._note_text("server_hidden", "local_server")
        if tag == "outside_s" and self.outside_s is None:
            return "Layers were not traced."
        if tag == "flops" and self.flops is not None and self.peak_flops_per_s is None:
            return _FLOPS_FROM_FORMULAS if self.records.flops_exactness == "lower bound" else None
        if tag == "energy_per_token_j" and self.tokens:
            attributed = "It is the power while generating, times the time per token."
            return energy_caveat(self.energy_status, self.records.energy) or attributed
        if tag == "peak_tensor_bytes" and self.peak_tensor_bytes is None and self.records.memory:
            return _PEAK_NOT_FOLLOWED
        if tag == "mfu":
            return self._note_text("mfu_unknown")
        return super()._caveat(tag)

    def _summary_rows(self) -> list[SummaryRow]:
        sources = {"energy_per_token_j": "attributed"}
        if self.energy_status == "measured" and is_shared_by_time(self.records.energy):
            sources |= dict.fromkeys(("energy_j", "energy_per_item_j", "above_idle_j"), "attributed")
        if (exactness := self.records.flops_exactness) in ("lower bound", "estimated"):
            sources |= {"flops": exactness, "mfu": exactness}
        if self._note_text("peak_disturbed"):
            sources |= dict.fromkeys(("peak_flops_per_s", "peak_bytes_per_s", "mfu"), "estimated")
        if self._note_text("memory_incomplete"):
            sources["peak_tensor_bytes"] = "lower bound"
        return with_sources(super()._summary_rows(), sources)


def unfinished_run(name: str) -> Run:
    """Makes what `with profile() as run` gives while its block is still running."""
    run = Run.__new__(Run)
    run.name, run.created = name, now()
    return run


def finish_run(unfinished: Run, measured: Run) -> None:
    """Fills in the run that the user already holds, with the figures of the measured one."""
    vars(unfinished).update(vars(measured), name=unfinished.name, created=unfinished.created)
