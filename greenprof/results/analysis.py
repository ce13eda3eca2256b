"""The result of counting a model's costs from its graph."""

from greenprof.results.result import Advised
from greenprof.results.schema import Shape, Table

_COSTS = {
    "macs": int | None,
    "flops": int | None,
    "params": int,
    "param_bytes": int,
    "moved_bytes": int | None,
    "flops_per_byte": float | None,
}


class Analysis(Advised):
    """What a model costs, counted without running it. Made by `analyze()`."""

    _kind = "analysis"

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

    layers = Table(
        {"layer": str, "op": str, "calls": int}
        | _COSTS
        | {
            "input_shapes": list[Shape | None],
            "output_shape": Shape | None,
            "output_bytes": int | None,
            "live_bytes": int | None,
        }
    )
    by_op = Table({"op": str, "layer_count": int} | _COSTS)
    unknown = Table({"layer": str, "op": str, "reason": str})

    def _note_on(self, tag: str) -> str | None:
        if not self.complete and tag in ("macs", "flops", "peak_activation_bytes", "moved_bytes"):
            return "A lower bound: it leaves out what `unknown` lists."
        return None
