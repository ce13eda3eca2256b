"""Holds the rules about torch.compile and jax.jit."""

from greenprof.analysis.advice.registry import WORTH_TIME_S, ProfiledWork, rule
from greenprof.analysis.compiling import recompiling
from greenprof.results.records.notes import Finding
from greenprof.results.run import Run
from greenprof.results.units import quantity

_FIXES = {
    ("torch", "size"): "Pass `dynamic=True` to `torch.compile`, or pad the inputs to one size.",
    ("torch", "value"): "Pass that value as a tensor, or keep it out of the compiled function.",
    ("jax", "size"): "Pad the inputs to one size, or to a few.",
    ("jax", "value"): "Take that argument out of `static_argnums`.",
    ("jax", "new function"): "Call `jax.jit` once, outside the loop, and keep the function that it gives.",
}


@rule
def recompiles(work: ProfiledWork) -> Finding | None:
    if not isinstance(work.result, Run) or not (found := recompiling(work.result)):
        return None
    if not found.fallback and found.wall_s < max(0.1 * work.time_s, WORTH_TIME_S):
        return None
    last = found.rows[-1]
    evidence = f"`{last.function}` was recompiled {len(found.rows):,} times in {quantity(found.wall_s, 's')}"
    evidence += f", last because {last.reason}."
    evidence += " torch then gave up, and runs new inputs uncompiled." * bool(found.fallback)
    return Finding(
        finding="A function is compiled again and again",
        evidence=evidence,
        cost_s=found.wall_s,
        saving_s=found.wall_s,
        action=_FIXES.get((last.compiler, last.cause or ""), "Keep that the same from call to call."),
    )


@rule
def graph_breaks(work: ProfiledWork) -> Finding | None:
    rows = work.result.records.compilations if isinstance(work.result, Run) else ()
    breaks = {
        (row.file, row.line): row
        for row in rows
        if row.kind == "graph break" or (row.kind, row.cause) == ("fallback", "other")
    }
    if not breaks:
        return None
    first = next(iter(breaks.values()))
    where = f"line {first.line} in `{first.function}`" if first.line else f"`{first.function}`"
    more = f" `compilations` lists the other {len(breaks) - 1:,}." * (len(breaks) > 1)
    return Finding(
        finding="The compiled graph breaks",
        evidence=f"It breaks at {where}, because {first.reason}.{more}",
        action="Move that code out of the compiled function. `fullgraph=True` then checks that no break is left.",
    )
