"""One profile from its start to its `Run`."""

import itertools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from greenprof.arguments import check_flag, check_idle, check_positive
from greenprof.errors import describe
from greenprof.profiling import idle
from greenprof.profiling.monitor import Monitor, Progress
from greenprof.results import attribution
from greenprof.results.history import remember
from greenprof.results.result import now
from greenprof.results.run import Run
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


def _status_of(error: BaseException | None) -> str:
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
        self._idle_w = idle.powers_w() if options.idle else None
        self._entered_at = time.perf_counter()
        self.run = Run()
        self.run.name = f"run {next(_numbers)}" if name is None else str(name)
        self.run.created = now()
        self._options = options
        self._pid = os.getpid()
        self._is_stopped = False
        self._tracer = LayerTracer(exact=options.layers == "exact" or options.ops) if options.layers else None
        self._operators = OperatorTracer(self._tracer.find if self._tracer else lambda _: None) if options.ops else None
        try:
            self._monitor = Monitor(
                energy=options.energy, estimate=options.estimate, on_progress=on_progress, source=source
            )
        except BaseException:
            self._detach()
            raise

    def statement_begins(self, line: int) -> None:
        if self._monitor.lines:
            self._monitor.lines.statement_begins(line)

    def stop(self) -> None:
        """End the measurement. Later calls do nothing."""
        if self._is_stopped or os.getpid() != self._pid:
            return
        self._is_stopped = True
        try:
            self._monitor.stop()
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
        began_at, monitor, status = time.perf_counter(), self._monitor, _status_of(error)
        data: dict[str, Any] = monitor.figures() | {"layers": [], "notes": monitor.notes}
        overhead_s = monitor.started_at - self._entered_at + monitor.sampling_cpu_s
        if self._tracer:
            trace = self._tracer.report(monitor.started_at, monitor.stopped_at, cut_short=status != "ok")
            data |= {
                "layers": trace.rows,
                "outside_s": trace.outside_s,
                "traced_share": trace.traced_share,
                "spans": trace.spans,
            }
            data |= {f"{phase}_s": time_s for phase, time_s in trace.phases.items()}
            data["notes"] += trace.notes
            overhead_s += trace.overhead_s
            attribution.share_out(trace.rows, data.get("energy_j"), data["wall_s"])
        if self._idle_w is not None:
            idle.subtract(data, self._idle_w)
        if self._operators:
            data["ops"] = self._operators.rows()
            data["notes"] += self._operators.notes
        if self._options.items is not None:
            items = data["items"] = float(self._options.items)
            if status == "ok":  # a block that stopped early did not handle them all
                data["items_per_s"] = items / data["wall_s"]
                if data.get("energy_j") is not None:
                    data["energy_per_item_j"] = data["energy_j"] / items
        data |= {
            "name": self.run.name,
            "created": self.run.created,
            "started_at": time.time() - (time.perf_counter() - monitor.started_at),
            "status": status,
            "error": describe(error) if error is not None and status != "ok" else None,
            "overhead_s": overhead_s + time.perf_counter() - began_at,
        }
        self.run._fill(data, trusted=("layers", "spans", "lines", "energy", "gpus"))
        remember(self.run)
        return self.run
