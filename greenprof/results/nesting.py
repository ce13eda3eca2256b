"""Which runs may be added up."""

from collections.abc import Sequence

from greenprof.results.run import Run


def outermost(runs: Sequence[Run]) -> list[Run]:
    """Without the runs whose cost another already holds, since they were measured inside it or merged into it."""
    merged = {(rank.wall_s, rank.cpu_s) for run in runs for rank in run.records.ranks}
    unmerged = (run for run in runs if run.records.ranks or (run.wall_s, run.cpu_s) not in merged)
    return [run for run in unmerged if not any(_is_inside(run, other) for other in runs)]


def _is_inside(inner: Run, outer: Run) -> bool:
    if inner.started_at is None or outer.started_at is None or inner.wall_s >= outer.wall_s:
        return False
    # The middle is tested, since a start is known only as well as two clocks can be read together.
    if not 0 < inner.started_at + inner.wall_s / 2 - outer.started_at < outer.wall_s:
        return False
    return all(inner.system.get(fact) == outer.system.get(fact) for fact in ("host", "rank", "process_id"))
