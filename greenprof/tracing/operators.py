"""torch's operators and GPU kernels, under the layers that call them, through torch.profiler."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from greenprof.errors import describe
from greenprof.results.frames import PlainRow as Row
from greenprof.results.records.layers import OperatorRow
from greenprof.results.records.notes import Note, warning
from greenprof.tracing import hooks
from greenprof.tracing.module_index import Layer

_MARK = "greenprof layer "
_BACKWARD = "autograd::engine::evaluate_function"


class _Marks(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[int, Any]] = []


class OperatorTracer(hooks.Listener):
    """Listens from when it is made until `detach`. `find` gives a module's layer, if it has one."""

    def __init__(self, find: Callable[[Any], Layer | None]) -> None:
        self.notes: list[Note] = []
        self._find, self._marks = find, _Marks()
        self._layers: dict[str, Layer] = {}
        self._profiler: Any = None
        hooks.subscribe(self)

    def prepare(self, torch: Any) -> None:
        if torch.autograd._profiler_enabled():
            raise RuntimeError("torch.profiler is already running")
        self._record = torch.autograd.profiler.record_function
        kinds = torch.profiler.ProfilerActivity
        profiler = torch.profiler.profile(activities=[kinds.CPU, *[kinds.CUDA] * torch.cuda.is_available()])
        with warnings.catch_warnings(action="ignore"):
            profiler.start()
        self._profiler = profiler

    def failed(self, error: Exception) -> None:
        self.notes = self.notes or [warning("operators_missing", f"Operators are missing ({describe(error)}).")]

    def before(self, module: Any, args: tuple[Any, ...]) -> None:
        if (layer := self._find(module)) is not None:
            self._layers[name := f"{_MARK}{id(layer)}"] = layer
            self._marks.open.append((id(module), self._record(name).__enter__()))

    def after(self, module: Any, args: tuple[Any, ...], kwargs: Any, output: Any) -> None:
        if self._marks.open and self._marks.open[-1][0] == id(module):
            self._marks.open.pop()[1].__exit__(None, None, None)

    def detach(self) -> None:
        hooks.unsubscribe(self)
        try:
            while self._marks.open:
                self._marks.open.pop()[1].__exit__(None, None, None)
            if self._profiler:
                self._profiler.stop()
        except Exception as error:
            self._profiler = None
            self.failed(error)

    def rows(self) -> list[OperatorRow]:
        """Call it once the layers have their rows. The costliest comes first."""
        sums: dict[tuple[Any, ...], list[float]] = defaultdict(lambda: [0, 0.0, 0.0])
        made_by: dict[int, Layer | None] = {}

        def add(key: tuple[Any, ...], self_us: float, total_us: float) -> None:
            totals = sums[key]
            totals[:] = totals[0] + 1, totals[1] + self_us / 1e6, totals[2] + total_us / 1e6

        events = self._profiler.events() if self._profiler else []
        queue: list[tuple[Any, Layer | None, str]]
        queue = [(e, None, "forward") for e in reversed(events) if e.cpu_parent is None and e.device_type.name == "CPU"]
        while queue:
            event, layer, phase = queue.pop()
            if event.name in self._layers:
                layer, phase = self._layers[event.name], "forward"
            elif event.name.startswith(_BACKWARD):
                layer, phase = made_by.get(event.sequence_nr), "backward"
            elif not event.name.startswith("profiler::"):
                if phase == "forward" and event.sequence_nr >= 0:
                    made_by[event.sequence_nr] = layer
                add((layer, phase, event.name, "operator"), event.self_cpu_time_total, event.cpu_time_total)
                for kernel in event.kernels:
                    add((layer, phase, kernel.name, "kernel"), kernel.duration, kernel.duration)
            queue += [(child, layer, phase) for child in reversed(event.cpu_children)]
        rows: list[Row] = [
            {key: layer.row[key] if layer and layer.row else None for key in ("model", "layer")}
            | {"op": name, "kind": kind, "phase": phase if layer or phase == "backward" else "other"}
            | {"calls": calls, "self_s": max(0.0, self_s), "total_s": total_s}
            for (layer, phase, name, kind), (calls, self_s, total_s) in sums.items()
        ]
        return sorted((OperatorRow(**row) for row in rows), key=lambda row: -row.self_s)
