"""One profile from its start to its `Run`."""

import itertools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from greenprof import clocks
from greenprof.arguments import check_flag, check_idle, check_positive
from greenprof.energy import idle
from greenprof.errors import describe
from greenprof.profiling.window import EnergyOptions, Progress, Window
from greenprof.results.history import remember
from greenprof.results.metered import metered_fields, sampled_metrics
from greenprof.results.records.layers import with_attributed_energy
from greenprof.results.run import Run, RunRecords, RunStatus, finish_run, unfinished_run
from greenprof.tracing.layers import LayerTracer
from greenprof.tracing.lines import Source
from greenprof.tracing.operators import OperatorTracer

_numbers = itertools.count(1)


@dataclass(frozen=True)
class ProfileOptions:
    layers: bool | Literal["exact"] = True
    energy: bool = True
    estimate: bool = True
    items: float | None = None
    ops: bool = False
    idle: bool = False

    def __post_init__(self) -> None:
        check_flag("layers", self.layers, also=("exact",))
        check_flag("ops", self.ops)
        check_flag("energy", self.energy)
        check_flag("estimate", self.estimate)
        check_idle(self.idle, self.energy)
        if self.items is not None:
            check_positive("items", self.items)


def _status_of(error: BaseException | None) -> RunStatus:
    if error is None or isinstance(error, GeneratorExit):
        return "ok"
    if isinstance(error, SystemExit):
        return "ok" if error.code in (None, 0) else "error"
    return "error" if isinstance(error, Exception) else "interrupted"


class Recording:
    """Starts measuring when made. `run` is filled in by `finish`."""

    def __init__(
        self,
        name: str | None,
        options: ProfileOptions,
        on_progress: Callable[[Progress], None] | None = None,
        source: Source | None = None,
    ) -> None:
        self._clock = clock = clocks.current
        idle_w = idle.measure(clock) if options.idle else None
        self._entered_at = clock.now()
        self.run = unfinished_run(f"run {next(_numbers)}" if name is None else str(name))
        self._options = options
        self._pid = os.getpid()
        self._is_stopped = False
        self._tracer = LayerTracer(exact=options.layers == "exact" or options.ops) if options.layers else None
        self._operators = OperatorTracer(self._tracer.find if self._tracer else lambda _: None) if options.ops else None
        try:
            energy = EnergyOptions(options.estimate, idle_w) if options.energy else None
            self._window = Window(clock, energy, on_progress, source)
        except BaseException:
            self._detach()
            raise

    def statement_begins(self, line: int) -> None:
        if self._window.lines:
            self._window.lines.statement_begins(line)

    def stop(self) -> None:
        """End the measurement. Later calls do nothing."""
        if self._is_stopped or os.getpid() != self._pid:
            return
        self._is_stopped = True
        try:
            self._window.stop()
        finally:
            self._detach()

    def _detach(self) -> None:
        for tracer in (self._operators, self._tracer):
            if tracer:
                tracer.detach()

    def finish(self, error: BaseException | None = None) -> Run:
        if os.getpid() != self._pid:  # a forked child left the block; the run is its parent's
            return self.run
        self.stop()
        finish_run(self.run, self._measured(error))
        remember(self.run)
        return self.run

    def _measured(self, error: BaseException | None) -> Run:
        began_at, window, status = self._clock.now(), self._window, _status_of(error)
        usage, operators = window.usage(), self._operators
        trace = (
            self._tracer.report(window.started_at, window.stopped_at, cut_short=status != "ok")
            if self._tracer
            else None
        )
        phases = trace.phases if trace else {}
        energy_j = usage.energy.energy_j
        items = None if self._options.items is None else float(self._options.items)
        handled = items if status == "ok" else None  # a block that stopped early did not handle them all
        records = RunRecords(
            layers=with_attributed_energy(trace.rows, energy_j, usage.wall_s) if trace else (),
            spans=trace.spans if trace else (),
            ops=operators.rows() if operators else (),
            lines=window.lines.rows() if window.lines else (),
            energy=usage.energy.domains,
            grid=usage.energy.grid,
            gpus=usage.gpus,
            timeline=usage.timeline,
            sampled_metrics=sampled_metrics(usage),
            note_details=[*usage.notes, *(trace.notes if trace else ()), *(operators.notes if operators else ())],
        )
        overhead_s = window.started_at - self._entered_at + window.sampler.cpu_s + (trace.overhead_s if trace else 0.0)
        return Run(
            name=self.run.name,
            status=status,
            error=describe(error) if error is not None and status != "ok" else None,
            started_at=time.time() - (self._clock.now() - window.started_at),
            wall_s=usage.wall_s,
            cpu_s=usage.cpu_s,
            children_cpu_s=usage.children_cpu_s,
            children_peak_rss_bytes=usage.children_peak_rss_bytes,
            outside_s=trace.outside_s if trace else None,
            forward_s=phases.get("forward"),
            backward_s=phases.get("backward"),
            optimizer_s=phases.get("optimizer"),
            data_s=phases.get("data"),
            other_s=phases.get("other"),
            traced_share=trace.traced_share if trace else None,
            items=items,
            items_per_s=handled / usage.wall_s if handled else None,
            energy_j=energy_j,
            energy_per_item_j=energy_j / handled if handled and energy_j is not None else None,
            overhead_s=overhead_s + self._clock.now() - began_at,
            records=records,
            **metered_fields(usage),
        )
