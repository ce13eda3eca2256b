"""Describes what torch.compile and jax.jit did during a run."""

from typing import Literal

from greenprof.results.records import record

CompilationKind = Literal["first", "recompile", "graph break", "fallback"]
Cause = Literal["size", "value", "mode", "new function", "limit", "other"]


@record
class Compilation:
    """Holds one compilation, graph break or fallback. A graph break has no time of its own."""

    compiler: Literal["torch", "jax"]
    function: str
    file: str | None
    line: int | None
    kind: CompilationKind
    start_s: float = 0.0
    wall_s: float = 0.0
    reason: str | None = None
    cause: Cause | None = None  # what the advice goes by, since `reason` is prose
