"""Defines `Analysis`, the result of counting a model's costs from its graph."""

from collections.abc import Sequence

from greenprof.results.records import Shape, record
from greenprof.results.result import Advised, Frame, Records, SummaryRow, result_class, with_sources

# These totals leave out the operators that could not be counted.
_LOWER_BOUNDS = ("macs", "flops", "peak_activation_bytes", "moved_bytes")
# A value of the `reason` column. Saved files hold it and code compares it, so it is never reworded.
DEPENDS_ON_DATA = "Its output's shape depends on data."


@record
class NodeRow:
    """Holds the counted costs of one node of the graph."""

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
    """Sums the costs of all the nodes that have one operator."""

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
    """Names a node whose costs could not be counted, and says why."""

    layer: str
    op: str
    reason: str
    has_products: bool = True  # false if the MACs are right without it


@record
class AnalysisRecords(Records):
    """Holds an analysis's tables."""

    layers: Sequence[NodeRow] = ()
    by_op: Sequence[OperatorTotal] = ()
    unknown: Sequence[UnknownNode] = ()


@result_class
class Analysis(Advised):
    """Holds what a model's graph costs, counted without running it. `analyze()` makes it.

    macs: the multiply-accumulates of convolutions, matrix products, recurrent cells and attention, without bias.
        Attention counts in full whatever its mask, and a sparse operand costs its stored values.
    flops: twice that, plus every other operation.
    params, param_bytes: each learned element once, however it is shared or packed, and their stored size.
    constant_bytes: scales, zero points, palettes, and tables that an exporter worked out, such as rotary ones.
    peak_activation_bytes: the most that is alive at once, in the graph's order, without a runtime's fusion or
        workspace.
    moved_bytes: what the operations read and write, with no cache.
    complete: False if `unknown` has rows. The totals are then lower bounds, or None if nothing could be counted.
    has_exact_macs: True if nothing in `unknown` may have products.
    model_format, input_shapes, open_dims: what was counted, and the dimensions that were taken as 1.
    layers: a row per `layer`, with its `op`, `calls`, those counts, `flops_per_byte`, `input_shapes`, `output_shape`,
        `output_bytes` and `live_bytes`.
    by_op: the counts by `op`, with `layer_count`.
    unknown: what could not be counted, with its `layer`, `op`, `reason` and `has_products`.
    advice: as in a `Run`.
    """

    kind = "analysis"

    model_format: str
    macs: int | None
    flops: int | None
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

    @property
    def has_exact_macs(self) -> bool:
        """Says whether `macs` is exact, which it is if no operator that was left out has products."""
        unknown = self.records.unknown
        return self.complete or (bool(unknown) and not any(one.has_products for one in unknown))

    def is_lower_bound(self, tag: str) -> bool:
        """Says whether this metric leaves out operators that could not be counted."""
        return not self.has_exact_macs if tag == "macs" else not self.complete and tag in _LOWER_BOUNDS

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name != "is_lower_bound"]  # it is not public

    def _caveat(self, tag: str) -> str | None:
        if not self.is_lower_bound(tag):
            return None
        amount = "unknown" if getattr(self, tag) is None else "a lower bound"
        return f"This is {amount}, because it leaves out the operators that `unknown` lists."

    def _summary_rows(self) -> list[SummaryRow]:
        return with_sources(
            super()._summary_rows(), dict.fromkeys(filter(self.is_lower_bound, _LOWER_BOUNDS), "lower bound")
        )
