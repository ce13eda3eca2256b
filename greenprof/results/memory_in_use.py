"""What keeps tensors, arrays and DataFrames alive."""

from collections.abc import Sequence

from greenprof.results.frames import Frame
from greenprof.results.records import record
from greenprof.results.result import Records, Result, SummaryRow, result_class, with_sources


@record
class HolderRow:
    holder: str
    type: str
    device: str
    bytes: int
    own_bytes: int
    to_free: str  # a line of code


@record
class DeviceRow:
    device: str
    held_bytes: int
    used_bytes: int | None = None  # on the CPU the process's resident memory, and on CUDA what torch has allocated


@record
class InUseRecords(Records):
    table: Sequence[HolderRow] = ()
    devices: Sequence[DeviceRow] = ()


@result_class
class MemoryInUse(Result):
    """Made by `memory_in_use()` and `%greenprof memory`."""

    kind = "memory_in_use"

    held_bytes: int
    complete: bool
    records: InUseRecords

    table = Frame(HolderRow)
    devices = Frame(DeviceRow)

    def _summary_rows(self) -> list[SummaryRow]:
        return with_sources(super()._summary_rows(), {} if self.complete else {"held_bytes": "lower bound"})
