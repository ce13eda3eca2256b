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

    Time:

    status, error: `ok`, `error`, `interrupted`, or `running` in a file that `autosave` wrote early; and the exception
        as one line.
    started_at, wall_s: the start, in seconds since the epoch, and the elapsed time.
    cpu_s, children_cpu_s: CPU time with that of child processes, and the children's part.
    server_cpu_s: the CPU time of local servers that the block sent to, which is not in `cpu_s`.
    forward_s, backward_s, optimizer_s, data_s, other_s, compile_s: the wall time by phase. `data_s` is waiting for a
        DataLoader.
    outside_s: the time in no model's forward pass.
    step_s, round_s: the mean time of a steady step; and where updates come in rounds, that of a rollout with its
        updates.
    items, items_per_s: set by `items=`. The rate is known only if the block finished.
    first_token_s, inter_token_s, prefill_s, decode_s: in transformers' `generate`, the median time to the first token,
        the mean time between tokens, and the total of each.
    tokens, tokens_per_s, kv_cache_bytes: the new tokens of every sequence until it ends, without rejected drafts or
        extra beams; their rate, prefill included; and the KV cache at its largest.
    flops, mfu, peak_flops_per_s, peak_bytes_per_s: with `roofline=True`, the FLOPs forward and backward, their rate
        over the peak, and this machine's measured ceilings. Without it, `flops` is a lower bound.
    overhead_s, traced_share: an estimate of the profiler's own cost, and the share of model calls that were timed layer
        by layer.

    Memory:

    peak_rss_bytes, peak_rss_delta_bytes, rss_growth_bytes: the process's peak, that less its start, and its end less
        its start.
    peak_rss_method: whether the peak is exact or sampled.
    children_peak_rss_bytes: the highest sampled sum over child processes.
    peak_tensor_bytes: with `memory=True`, the peak of the tensors on the fullest GPU, or else on the CPU.

    Energy:

    energy_j, energy_status: the measured total, and `measured`, `partial` (a lower bound), `unavailable` or `off`.
    process_energy_j, server_energy_j: the parts of it that are attributed to this process, and to local servers.
    energy_per_item_j, energy_per_token_j: the measured energy of an item, and of a token.
    energy_estimate_j, energy_estimate_low_j, energy_estimate_high_j, energy_estimate_method: the estimate for a CPU
        without a sensor, its range and its method. It is never part of `energy_j`.
    idle_w, above_idle_j: set by `idle=True`.
    cpu_share: this process's share of the machine's busy CPU time.
    carbon_g, cost, carbon_estimate_g, grid: what follows from `energy_j`, what follows from the estimate, and the
        settings used.
    system: the machine, the process id, library versions and thread counts.

    Frames:

    breakdown: a row per part, with `wall_s` and `share`, which add up to the whole. The parts are `setup` (with what
        warm-up steps took beyond steady ones), `compile`, `wait` (for other ranks), `data`, `forward`, `backward`,
        `optimizer`, `prefill`, `rollout`, `evaluation` and `other`.
    advice: a row per `finding`, with its `evidence`, the `cost_s` that it is about, an `action`, and an estimated
        `saving_s` or `saving_bytes`, which is NaN where it cannot be foreseen.
    steps: a row per step, or past 1,000 per `count` like ones, with `start_s`, `wall_s`, the phase times, `min_s`,
        `max_s`, `flops` and `samples`. `kind` is `train`, `eval`, `rollout`, `prefill`, `decode` or `marked`. One that
        is not `steady` has a `reason`: `warm-up`, `outlier`, `compile`, `sampled` or `counted`.
    layers: a row per module under each parent that called it, or per ONNX Runtime session. `model` is the variable that
        holds it and `layer` its path, where `<Softmax>` marks a module that its caller does not hold. It has `type`,
        `depth`, `calls`, the forward time `total_s` with children and `self_s` without, its own `backward_s`, and their
        `time_source`; `params` and `total_params`; the largest `output_shape` and `output_bytes`, `saved_bytes` (kept
        for backward) and CUDA's `allocated_growth_bytes`; `macs`, `flops_per_s`, `attributed_energy_j`, `device`,
        `training`, `requires_grad` and `rank`. `roofline=True` fills `flops`, `moved_bytes` and `bound`.
    blocks: a row per repeated module, such as `layers.*.mlp`, with its children. It has `model`, `block`, `type`,
        `copies`, `calls`, `total_s`, `backward_s`, `params` and `time_source`. Blocks overlap, so they do not add up.
    functions: a row per sampled `function`, with its `file`, `line` and `package` (none for your own code), `total_s`
        with what it calls, `self_s`, and the sampling error `error_s`. `worker` is none for the profile's own thread.
    lines: a row per `line` of the block, and of your functions that it calls, with `source`, `wall_s`, `share`, the
        statement's `rss_growth_bytes`, and `function` (none for the block's own).
    memory: a row per `kind` of tensor in a `model` and `layer` on a `device`, with its `bytes` at the peak. The kinds
        are `weights`, `gradients`, `optimizer`, `activations`, `cache` and `other`, which `detail` explains. Without
        `memory=True` it has only the first three.
    compilations: a row per event of a `compiler`, with its `function`, `file`, `line`, `start_s`, `wall_s`, `reason`
        and `cause`. `kind` is `first`, `recompile`, `graph break` or `fallback`.
    ranks: a row per `rank`, with its `host`, its times, `wait_s` for the other ranks, and `peak_rss_bytes`.
    ops: with `ops=True`, a row per `op` in a layer, with its `kind`, `phase`, `calls`, `self_s` and `total_s`.
    spans: a row per single call, of the first 4,000 and 4,000 more outermost ones, with its `row` in `layers`,
        `thread`, `start_s` and `end_s`. Notebooks and reports do not keep it.
    energy: a row per `domain` of a `sensor`, with `energy_j`, `uncertainty_j`, `power_w`, `idle_w`, `above_idle_j`,
        whether it is `counted` in the total, `status`, `method`, `scope`, and for a fault its `reason` and `fix`.
    gpus: a row per `gpu`, with `name` and `uuid`; torch's `peak_allocated_bytes`, `peak_reserved_bytes` and
        `is_peak_sampled`; and NVML's `used_bytes`, `free_bytes`, `total_bytes`, `gpu_percent`, `power_w`,
        `other_processes` and `throttled`.
    timeline: up to 256 intervals, with `time_s`, `rss_bytes`, `children_rss_bytes`, `cpu_percent`, `DOMAIN:power_w`,
        `GPU:gpu_percent` and `GPU:gpu_memory_bytes`. Each rate has a `peak_` twin.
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
