"""The layer table of work that calls torch modules, per call, joined to the static counts."""

import contextlib
import dataclasses
import gc
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from greenprof.results.analysis import Analysis, NodeRow
from greenprof.results.records.layers import LayerRow
from greenprof.results.records.notes import Note
from greenprof.runtimes.protocol import LayerTable
from greenprof.tracing.layers import LayerTracer

_NEVER = 1 << 30


def traced(call: Callable[[], object], calls: int, notes: list[Note]) -> LayerTable:
    with without_full_collections():
        tracer = LayerTracer()
        try:
            began = time.perf_counter()
            for _ in range(calls):
                call()
            ended = time.perf_counter()
        finally:
            tracer.detach()
    trace = tracer.report(began, ended, cut_short=False)
    notes += trace.notes
    if not trace.rows:
        return LayerTable()
    backward_s = trace.phases.get("backward")
    return LayerTable(
        rows=[_per_call(row, calls) for row in trace.rows],
        call_s=(ended - began) / calls,
        outside_s=trace.outside_s and trace.outside_s / calls,
        backward_s=backward_s and backward_s / calls,
        row_of=trace.row_of,
    )


def with_counts(table: LayerTable, analysis: Analysis | None, root_type: str, name: str) -> LayerTable:
    """Name the first model in the table, and give its rows the counts of their operators."""
    own = {row.layer for row in table.rows if row.model == table.rows[0].model}
    operators: dict[str, list[NodeRow]] = defaultdict(list)
    is_counted = analysis is not None and "" in own
    for operator in analysis.records.layers if analysis and is_counted else ():
        path = "" if operator.layer == root_type else operator.layer
        while path not in own:  # a fused or compiled module hides its children
            path = path.rpartition(".")[0]
        operators[path].append(operator)

    def completed(row: LayerRow) -> LayerRow:
        if row.model != table.rows[0].model:
            return row
        if not is_counted:
            return dataclasses.replace(row, model=name)
        return dataclasses.replace(
            row,
            model=name,
            macs=_sum_if_all_known(operator.macs for operator in operators[row.layer]),
            flops=_sum_if_all_known(operator.flops for operator in operators[row.layer]),
            moved_bytes=_sum_if_all_known(operator.moved_bytes for operator in operators[row.layer]),
        )

    return dataclasses.replace(table, rows=[completed(row) for row in table.rows])


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """One can take longer than the model, and would count as the time of whichever layer it fell in."""
    thresholds = gc.get_threshold()
    if thresholds[2] == _NEVER:  # another thread's pass has raised it, and will put it back
        yield
        return
    gc.set_threshold(*thresholds[:2], _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _per_call(row: LayerRow, calls: int) -> LayerRow:
    return dataclasses.replace(
        row,
        calls=max(1, round(row.calls / calls)),
        total_s=row.total_s / calls,
        self_s=row.self_s / calls,
        backward_s=row.backward_s and row.backward_s / calls,
        macs=row.macs and row.macs // calls,
    )


def _sum_if_all_known(values: Iterable[int | None]) -> int | None:
    counts = list(values)
    return None if None in counts else sum(filter(None, counts))
