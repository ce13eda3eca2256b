"""The layer table of work that calls torch modules, per call, joined to the static counts."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import TYPE_CHECKING

from greenprof._util import clocks
from greenprof._util.interrupts import HeldInterrupts
from greenprof.errors import ArgumentError
from greenprof.results.graph_analysis import Analysis, NodeRow
from greenprof.results.records.layers import LayerRow
from greenprof.results.records.notes import Note
from greenprof.results.records.steps import Symptoms
from greenprof.runtimes.protocol import ModelFacts, Runtime, RuntimeLayers
from greenprof.torch_utils.devices import synchronize
from greenprof.torch_utils.example_inputs import as_arguments
from greenprof.tracing.flop_counter import FlopCounter
from greenprof.tracing.gpu.timeline import GpuTimeline
from greenprof.tracing.inputs import InputWatch
from greenprof.tracing.tracer import LayerTracer

if TYPE_CHECKING:
    from torch.nn import Module

_NEVER = 1 << 30


def traced(call: Callable[[], object], calls: int, notes: list[Note], *, counts_flops: bool = False) -> RuntimeLayers:
    clock = clocks.current
    gpu = GpuTimeline(clock)
    tracer = LayerTracer(clock, gpu, is_exact=True)
    tracer.listeners.append(inputs := InputWatch(clock.now))
    counter = FlopCounter(tracer) if counts_flops else None
    with without_full_collections():
        try:
            tracer.attach()
            synchronize()
            began = clock.now()
            for _ in range(calls):
                call()
                synchronize()  # as the timed calls do
            ended = clock.now()
        finally:
            with HeldInterrupts():
                tracer.detach()
    gpu.read(wait=True)
    trace = dataclasses.replace(tracer.report(began, ended), counted=counter.count() if counter else None)
    notes += trace.notes
    if not trace.rows:
        return RuntimeLayers()
    backward_s = trace.phases.get("backward")
    return RuntimeLayers(
        rows=[_per_call(row, calls) for row in trace.rows],
        call_s=(ended - began) / calls,
        outside_s=trace.outside_s and trace.outside_s / calls,
        backward_s=backward_s and backward_s / calls,
        trace=trace,
        symptoms=Symptoms(positions=inputs.positions // calls, padded_positions=inputs.padded_positions() // calls),
    )


def with_operator_counts(table: RuntimeLayers, call: Callable[[], object], notes: list[Note]) -> RuntimeLayers:
    """For work that cannot be analysed without running it, such as a training step. It makes one more call."""
    watched = traced(call, 1, [], counts_flops=True)
    counts = {(row.model, row.layer): row for row in watched.rows}
    rows = [
        dataclasses.replace(row, flops=twin.flops, moved_bytes=twin.moved_bytes)
        if (twin := counts.get((row.model, row.layer)))
        else row
        for row in table.rows
    ]
    counted = watched.trace.counted if watched.trace else None
    notes += counted.notes if counted else ()
    return dataclasses.replace(table, rows=rows, counted=counted)


def with_counts(table: RuntimeLayers, analysis: Analysis | None, model: Module, name: str) -> RuntimeLayers:
    """Name the first model in the table, and give its rows the counts of their operators."""
    rows = list(table.rows)
    own = [number for number, row in enumerate(rows) if row.model == rows[0].model]
    for number in own:
        rows[number] = dataclasses.replace(rows[number], model=name)
    # An analysis knows a shared module by its first path only.
    first_paths = {
        number: path for path, module in model.named_modules() if table.trace for number in table.trace.rows_of(module)
    }
    rows_by_path: dict[str, list[int]] = defaultdict(list)
    for number in own:
        rows_by_path[first_paths.get(number, rows[number].layer)].append(number)
    if analysis is None or "" not in rows_by_path:
        return dataclasses.replace(table, rows=rows)

    operators: dict[str, list[NodeRow]] = defaultdict(list)
    for operator in analysis.records.layers:
        path = "" if operator.layer == type(model).__name__ else operator.layer
        while path not in rows_by_path:  # a fused or compiled module hides its children
            path = path.rpartition(".")[0]
        operators[path].append(operator)
    for path, numbers in rows_by_path.items():
        sizes = [rows[number].macs or rows[number].calls * (rows[number].output_bytes or 1) for number in numbers]
        for number, size in zip(numbers, sizes, strict=True):
            rows[number] = _with_share_of(rows[number], operators[path], Fraction(size, sum(sizes)))
    return dataclasses.replace(table, rows=rows)


def _with_share_of(row: LayerRow, operators: list[NodeRow], share: Fraction) -> LayerRow:
    def part(counts: Iterable[int | None]) -> int | None:
        whole = _sum_if_all_known(counts)
        return whole and round(whole * share)

    return dataclasses.replace(
        row,
        macs=part(operator.macs for operator in operators),
        flops=part(operator.flops for operator in operators),
        moved_bytes=part(operator.moved_bytes for operator in operators),
    )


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


class PythonCallable(Runtime):
    """Runs any Python callable."""

    def __init__(self, model: Callable[..., object], inputs: object, device: str | None) -> None:
        super().__init__(model, inputs, device)
        if device:
            raise ArgumentError("device= applies to modules and ONNX files. A function chooses its own device.")
        self.model = self.function = model
        self.inputs = as_arguments(inputs)

    @staticmethod
    def accepts(model: object) -> bool:
        return callable(model)

    def facts(self, *, with_layers: bool) -> ModelFacts:
        return ModelFacts()

    def layers(self, call: Callable[[], object], calls: int, name: str) -> RuntimeLayers:
        return traced(call, calls, self.notes)
