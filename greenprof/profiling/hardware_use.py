"""A run's FLOPs, and with `roofline=True` their rate beside this machine's peak."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from greenprof.analysis import steps as step_summary
from greenprof.results.records.layers import Exactness
from greenprof.results.records.notes import Note, info, warning
from greenprof.results.records.steps import StepRow
from greenprof.system.ceilings import Ceilings, ceilings_of
from greenprof.tracing.flop_counter import FlopCount
from greenprof.tracing.layer_table import LayerTrace


@dataclass(frozen=True)
class HardwareUse:
    flops: int | None = None
    exactness: Exactness | None = None
    mfu: float | None = None
    ceilings: Ceilings | None = None
    notes: list[Note] = field(default_factory=list)


def hardware_use(trace: LayerTrace, steps: Sequence[StepRow], *, may_measure: bool) -> HardwareUse:
    counted = trace.counted
    if counted is None:
        return HardwareUse(2 * trace.formula_macs, "lower bound") if trace.formula_macs else HardwareUse()
    if not counted.flops or not counted.device:
        text = "No FLOPs were counted: torch ran no matrix product, convolution or attention that greenprof could see."
        return HardwareUse(notes=[*counted.notes, warning("flops_missing", text)])
    notes = list(counted.notes)
    of_convolutions = sum(work.flops for site, work in counted.by_site.items() if "Conv" in site.member.type)
    is_convolutional = 2 * of_convolutions > counted.flops
    ceilings = None
    if may_measure:
        ceilings = ceilings_of(counted.device, counted.dtype, notes, is_convolutional=is_convolutional)
    usual = step_summary.steady_steps(steps)
    flops, wall_s = sum(row.flops or 0 for row in usual), sum(row.wall_s for row in usual)
    if reason := _why_no_rate(steps, flops, counted):
        notes.append(info("mfu_unknown", f"The MFU is unknown. {reason}"))
    mfu = flops / wall_s / ceilings.flops_per_s if ceilings and wall_s and not reason else None
    return HardwareUse(counted.flops, counted.exactness, mfu, ceilings, notes)


def _why_no_rate(steps: Sequence[StepRow], steady_flops: int, counted: FlopCount) -> str:
    if counted.has_several_gpus:
        return "The work ran on several GPUs, and the peak is that of one. Profile one process per GPU."
    if not steps:
        return "It is a rate in the steady steps, and no steps were found. Call `gp.step()` at the end of each."
    if not step_summary.steady_steps(steps) and counted.depends_on_values:
        return (
            "The model's work depends on the values in its tensors, so every step was counted, and slowed by that. "
            "Divide `flops` by the time of a profile without the roofline."
        )
    if not step_summary.steady_steps(steps):
        return (
            "Every step had a new shape, and so was slowed by counting. "
            "Run more steps, repeat the same inputs, or pad them to a few fixed lengths."
        )
    return "" if steady_flops else "The steady steps had no FLOPs that could be counted."
