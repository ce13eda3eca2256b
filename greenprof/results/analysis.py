"""The result of counting a model's costs from its graph."""

from collections.abc import Sequence

from greenprof.results.frames import Frame
from greenprof.results.records import Shape, record
from greenprof.results.result import Advised, Records, result_class

# These totals leave out the operators that could not be counted.
LOWER_BOUNDS = ("macs", "flops", "peak_activation_bytes", "moved_bytes")


@record
class NodeRow:
    layer: str
    op: str
    calls: int
    macs: int | None = None
    flops: int | None = None
    params: int
    param_bytes: int
    moved_bytes: int | None = None
    flops_per_byte: float | None = None
    input_shapes: list[Shape | None]
    output_shape: Shape | None = None
    output_bytes: int | None = None
    live_bytes: int | None = None


@record
class OperatorTotal:
    op: str
    layer_count: int
    macs: int | None = None
    flops: int | None = None
    params: int
    param_bytes: int
    moved_bytes: int | None = None
    flops_per_byte: float | None = None


@record
class UnknownNode:
    layer: str
    op: str
    reason: str


@record
class AnalysisRecords(Records):
    layers: Sequence[NodeRow] = ()
    by_op: Sequence[OperatorTotal] = ()
    unknown: Sequence[UnknownNode] = ()


@result_class
class Analysis(Advised):
    """What a model costs, counted without running it. Made by `analyze()`."""

    kind = "analysis"

    model_format: str
    macs: int
    flops: int
    params: int
    param_bytes: int
    constant_bytes: int
    peak_activation_bytes: int
    moved_bytes: int
    complete: bool
    input_shapes: dict[str, Shape | None]
    open_dims: list[str]
    records: AnalysisRecords

    layers = Frame(NodeRow)
    by_op = Frame(OperatorTotal)
    unknown = Frame(UnknownNode)

    def _caveat(self, tag: str) -> str | None:
        if not self.complete and tag in LOWER_BOUNDS:
            return "This is a lower bound, because it leaves out the operators that `unknown` lists."
        return None
