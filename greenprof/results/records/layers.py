"""Describes where the time went: by layer, by operator, by line and by Python function."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from greenprof.results.records import Shape, record

SESSION = "InferenceSession"  # the type of an ONNX Runtime session's row
LOADER_WORKERS = "DataLoader workers"  # their name in the table of functions
Exactness = Literal["counted", "lower bound", "estimated"]  # of a count of FLOPs


@record
class LayerRow:
    """Holds the calls of one module under one parent. `total_s` includes its children, and `self_s` does not."""

    model: str
    layer: str
    type: str
    depth: int
    calls: int
    total_s: float
    self_s: float
    backward_s: float | None = None
    params: int | None = None
    total_params: int | None = None
    output_shape: Shape | None = None
    output_bytes: int | None = None
    saved_bytes: int | None = None
    allocated_growth_bytes: int | None = None
    macs: int | None = None
    flops: int | None = None
    moved_bytes: int | None = None
    flops_per_s: float | None = None
    attributed_energy_j: float | None = None
    device: str
    training: bool | None = None
    requires_grad: bool | None = None
    time_source: Literal["measured", "sampled"] | None = None  # None where it is not known
    # Only in a merged run
    rank: int | None = None
    # Only in a benchmark
    bound: str | None = None
    energy_per_call_j: float | None = None
    uncertainty_j: float | None = None
    power_w: float | None = None

    @property
    def time_s(self) -> float:
        """Gives its own time, forward and backward. Layers are ranked by this."""
        return self.self_s + (self.backward_s or 0.0)


@record
class BlockRow:
    """Sums a repeated module, such as `layers.*.mlp`, over its copies and with its children."""

    model: str
    block: str
    type: str
    copies: int
    calls: int
    total_s: float
    backward_s: float | None = None
    params: int | None = None
    time_source: str | None = None

    @property
    def time_s(self) -> float:
        return self.total_s + (self.backward_s or 0.0)


@record
class OperatorRow:
    """Holds the calls of one torch operator or GPU kernel inside one layer."""

    model: str | None = None
    layer: str | None = None
    op: str
    kind: str
    phase: str
    calls: int
    self_s: float
    total_s: float


@record
class LineRow:
    """Holds the time and the memory growth of one line of the profiled block, or of a function that it calls."""

    line: int
    source: str
    wall_s: float | None
    share: float | None
    rss_growth_bytes: int | None
    function: str | None = None  # None for a line of the block itself


@record
class Span:
    """Holds one call of the layer in row `row` of the layer table."""

    row: int
    thread: int
    start_s: float
    end_s: float


def with_attributed_energy(layers: Sequence[LayerRow], energy_j: float | None, wall_s: float | None) -> list[LayerRow]:
    """Shares an energy total out among layers by time. Those in parallel threads never get more than the total."""
    if not energy_j:
        return list(layers)
    times_s = [row.time_s for row in layers]
    whole_s = max(wall_s or 0.0, sum(times_s)) or 1.0
    return [
        dataclasses.replace(row, attributed_energy_j=energy_j * time_s / whole_s)
        for row, time_s in zip(layers, times_s, strict=True)
    ]


@record
class FunctionRow:
    """Holds the sampled time of one Python function. `total_s` includes what it calls."""

    function: str
    file: str
    line: int
    package: str | None = None  # None for the user's own code
    self_s: float
    total_s: float
    error_s: float  # of `total_s`, at 95%
    worker: str | None = None  # None for the profile's own thread

    @property
    def name(self) -> str:
        """Gives the name that its author knows it by, without the functions that it is nested in."""
        return self.function.rpartition(".<locals>.")[2] if self.package is None else self.function


@record
class CallPath:
    """Describes one box of the flame graph. Its times include its children's."""

    parent: int | None  # the number of an earlier path
    function: int  # the number of its row in the table of functions
    line: int | None = None  # set if the box is one line of the profiled block, inside that function
    total_s: float
    other_s: float  # the part that is in no phase of a model's work
    data_s: float = 0.0  # the part that is in waiting for a DataLoader
    steady_s: float = 0.0  # the part that is in the steady steps
    folded: int = 0  # how many library frames just above it are left out


class FunctionTables(NamedTuple):
    """Holds a table of functions, and the boxes of a flame graph that refer to it."""

    functions: Sequence[FunctionRow]
    paths: Sequence[CallPath]

    def of_worker(self, name: str) -> "FunctionTables":
        """Gives the same tables as those of a rank, in a run that holds several."""
        names = {row.worker: f"{row.worker} of {name}" if row.worker else name for row in self.functions}
        return self._replace(functions=[dataclasses.replace(row, worker=names[row.worker]) for row in self.functions])


def joined_tables(tables: Iterable[FunctionTables]) -> FunctionTables:
    """Puts several tables end to end, and renumbers their boxes."""
    functions: list[FunctionRow] = []
    paths: list[CallPath] = []
    for table in tables:
        paths += [
            dataclasses.replace(
                path,
                parent=None if path.parent is None else path.parent + len(paths),
                function=path.function + len(functions),
            )
            for path in table.paths
        ]
        functions += table.functions
    return FunctionTables(functions, paths)
