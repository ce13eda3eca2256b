"""Defines `MemoryPlan`, the predicted memory of a step, and `MemoryInUse`, the memory that variables hold now."""

from collections.abc import Sequence

from greenprof.results.records import Shape, record
from greenprof.results.records.memory import MemoryRow, Peak
from greenprof.results.result import Frame, Records, Result, SummaryRow, result_class, with_sources

# A value of the `option` column. Saved files hold it and code compares it, so it is never reworded.
ALL_TOGETHER = "all together"


@record
class OptionRow:
    """Holds the predicted peak with one way to need less memory."""

    option: str
    peak_tensor_bytes: int | None = None
    needed_bytes: int | None = None
    saving_bytes: int | None = None
    fits: bool | None = None
    how: str  # or why its peak is unknown


@record
class PlanRecords(Records):
    """Holds a memory plan's tables, and where its peak is."""

    memory: Sequence[MemoryRow] = ()
    options: Sequence[OptionRow] = ()
    peak: Peak


@result_class
class MemoryPlan(Result):
    """Holds the predicted memory of a job, and whether it fits. `plan_memory()` makes it.

    peak_tensor_bytes: the peak of the tensors, for the given inputs.
    needed_bytes: what the device must have, which adds workspace, the allocator's slack and the CUDA context.
    limit_bytes, fits: the limit, and whether the job keeps to it. On a whole card, the last 3% is kept as headroom.
    max_batch_size: the largest batch that fits, which is 0 if none does.
    device, card, optimizer, input_shapes, batch_size, accumulation, keep_output, quantize: what was planned.
    memory: what is alive at the peak, as in a `Run`.
    options: a row per `option` that saves memory, with `peak_tensor_bytes`, `needed_bytes`, `saving_bytes`, `fits` and
        `how`.
    """

    kind = "memory_plan"

    device: str
    optimizer: str | None = None
    input_shapes: dict[str, Shape]
    batch_size: int | None = None
    peak_tensor_bytes: int
    needed_bytes: int | None = None
    limit_bytes: int | None = None
    card: str | None = None
    accumulation: int | None = None
    keep_output: bool | None = None
    quantize: str | None = None
    fits: bool | None = None
    max_batch_size: int | None = None
    records: PlanRecords

    memory = Frame(MemoryRow)
    options = Frame(OptionRow)

    def _caveat(self, tag: str) -> str | None:
        codes = {"max_batch_size": "largest_batch_unknown", "limit_bytes": "limit_unknown"}
        return self._note_text(codes[tag]) if tag in codes else None

    def _summary_rows(self) -> list[SummaryRow]:
        return with_sources(super()._summary_rows(), {"peak_tensor_bytes": "estimated", "limit_bytes": "counted"})


@record
class HolderRow:
    """Holds how much memory one variable, output or traceback keeps alive on one device."""

    holder: str
    type: str
    device: str
    bytes: int
    own_bytes: int
    to_free: str  # a line of code


@record
class DeviceRow:
    """Holds how much memory is kept alive on one device."""

    device: str
    held_bytes: int
    used_bytes: int | None = None  # on the CPU the process's resident memory, and on CUDA what torch has allocated


@record
class InUseRecords(Records):
    """Holds the tables of a `MemoryInUse`."""

    table: Sequence[HolderRow] = ()
    devices: Sequence[DeviceRow] = ()


@result_class
class MemoryInUse(Result):
    """Lists who holds tensors, arrays and DataFrames now. `memory_in_use()` makes it.

    table: a row per `holder` and `device`, with its `type`, the `bytes` that it reaches, the `own_bytes` that no other
        holder does, and `to_free`, the line to run.
    held_bytes, complete: what all holders reach, counted once; and False if time ran out.
    devices: a row per `device`, with `held_bytes` and `used_bytes`, which is the process's RSS or what torch has
        allocated.
    """

    kind = "memory_in_use"

    held_bytes: int
    complete: bool
    records: InUseRecords

    table = Frame(HolderRow)
    devices = Frame(DeviceRow)

    def _summary_rows(self) -> list[SummaryRow]:
        return with_sources(super()._summary_rows(), {} if self.complete else {"held_bytes": "lower bound"})
