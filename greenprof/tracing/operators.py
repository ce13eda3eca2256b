"""Records torch's operators and GPU kernels, under the layers that call them, through torch.profiler."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from greenprof.errors import warnings_ignored
from greenprof.results.records.layers import LayerRow, OperatorRow
from greenprof.results.records.notes import Note, info, warning
from greenprof.torch_utils import compat
from greenprof.tracing.modules.call_tree import CallSite
from greenprof.tracing.modules.interception import EndedCall, Listener
from greenprof.tracing.modules.phase_hooks import Ending, Phase

if TYPE_CHECKING:
    from torch.nn import Module

_PREFIX = "greenprof "
_BACKWARD = "autograd::engine::evaluate_function"
_PHASE_OF_RANGE = {f"{_PREFIX}data": "data", f"{_PREFIX}optimizer": "optimizer", f"{_PREFIX}closure": "other"}
_NOT_OPERATORS = ("profiler::", "Optimizer.step#", "enumerate(DataLoader)#")  # torch's labels for whole phases
_LOG_LEVEL = "KINETO_LOG_LEVEL"
MOST_CALLS = 20_000  # of modules. torch keeps every event until the end, which takes about 14 kB for each call.
_QUIET = "6"  # Kineto prints a line at each start and stop unless its log level is above 5


class OperatorTracer(Listener):
    """Runs torch.profiler, and labels each module call and phase in its trace.

    `current_site` gives the layer that the calling thread is in.
    """

    def __init__(self, current_site: Callable[[], CallSite] | None) -> None:
        self._notes: list[Note] = []
        self._current_site, self._ranges = current_site, _OpenRanges()
        self._sites: dict[str, CallSite | None] = {}
        self._profiler: Any = None  # torch's events are untyped
        self._is_running = False
        self._calls, self._home = 0, threading.get_ident()

    def prepare(self, torch: ModuleType) -> None:
        if compat.IS_PROFILER_ON.get(bool)():
            raise RuntimeError("torch.profiler is already running")
        self._record, self._cuda = torch.autograd.profiler.record_function, torch.cuda
        kinds = torch.profiler.ProfilerActivity
        self._has_kernels = torch.cuda.is_initialized()  # asking for kernels would create a CUDA context
        profiler = torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA] if self._has_kernels else [kinds.CPU])
        with warnings_ignored(), _kineto_quiet():
            profiler.start()
        self._profiler, self._is_running = profiler, True

    def notes(self) -> list[Note]:
        missing = [warning("operators_missing", f"Operators are missing ({self.failure}).")] if self.failure else []
        return missing + self._notes

    def before(self, module: Module) -> None:
        if not self._is_running:
            return
        self._calls += 1
        site = self._current_site() if self._current_site else None
        self._sites[name := f"{_PREFIX}{id(site)}"] = site
        self._ranges.open.append(self._record(name).__enter__())

    def after(self, module: Module, call: EndedCall) -> None:
        if self._ranges.open:
            self._ranges.open.pop().__exit__(None, None, None)
        if self._is_running and self._calls >= MOST_CALLS and threading.get_ident() == self._home:
            self._stop()
            text = (
                f"The operators are those of only the first {MOST_CALLS:,} module calls, since recording takes memory. "
                "For all of a block's operators, profile fewer steps."
            )
            self._notes.append(warning("operators_partial", text))

    def phase_begins(self, phase: Phase, subject: object) -> Ending | None:
        if phase == "backward" or not self._is_running:  # torch marks a backward pass itself, in whichever thread
            return None
        return functools.partial(self._record(f"{_PREFIX}{phase}").__enter__().__exit__, None, None, None)

    def detach(self) -> None:
        super().detach()
        if self._is_running:
            self._stop()

    def _stop(self) -> None:
        self._is_running = False
        try:
            with contextlib.ExitStack() as ending:
                ending.callback(self._stop_profiler)  # whatever else fails, since it would record for ever
                while self._ranges.open:
                    self._ranges.open.pop().__exit__(None, None, None)
        except Exception as error:
            self._profiler = None
            self.failed(error)
        self._notes += self._notes_on_cuda()

    def _stop_profiler(self) -> None:
        is_on = True
        try:
            is_on = compat.IS_PROFILER_ON.get(lambda: True)()
        finally:
            if is_on:
                self._profiler.stop()
        if not is_on:
            raise RuntimeError("torch.profiler was used inside the block, and took them")

    def _notes_on_cuda(self) -> list[Note]:
        if self._has_kernels:
            text = "Recording kernels loads CUPTI, which can slow later GPU work. Restart Python before you time it."
            return [info("cupti_loaded", text)]
        if self._cuda.is_initialized():
            text = "GPU kernels are missing, because CUDA was first used inside the block. Run the block again."
            return [warning("kernels_missing", text)]
        return []

    def rows(self, row_of: Callable[[CallSite], LayerRow | None]) -> list[OperatorRow]:
        """Sums the recorded events by layer, phase and operator, with the costliest first."""
        # The self and total microseconds of each call, by its layer, phase, name and kind.
        times_us: dict[tuple[LayerRow | None, str, str, str], list[tuple[float, float]]] = defaultdict(list)
        made_by: dict[int, LayerRow | None] = {}  # the layer of each autograd node
        events = self._profiler.events() if self._profiler else []
        queue: list[tuple[Any, LayerRow | None, str]]
        queue = [(e, None, "other") for e in reversed(events) if e.cpu_parent is None and e.device_type.name == "CPU"]
        while queue:
            event, row, phase = queue.pop()
            if event.name in self._sites:
                site = self._sites[event.name]
                row, phase = row_of(site) if site else None, phase if phase in ("backward", "data") else "forward"
            elif event.name in _PHASE_OF_RANGE:
                phase = _PHASE_OF_RANGE[event.name]
            elif event.name.startswith(_BACKWARD):
                row, phase = made_by.get(event.sequence_nr), "backward"
            elif not event.name.startswith(_NOT_OPERATORS):
                if event.sequence_nr >= 0 and not event.fwd_thread:
                    made_by[event.sequence_nr] = row
                times_us[row, phase, event.name, "operator"].append((event.self_cpu_time_total, event.cpu_time_total))
                for kernel in event.kernels:
                    times_us[row, phase, kernel.name, "kernel"].append((kernel.duration, kernel.duration))
            queue += [(child, row, phase) for child in reversed(event.cpu_children)]
        rows = [
            OperatorRow(
                model=row.model if row else None,
                layer=row.layer if row else None,
                op=op,
                kind=kind,
                phase=phase,
                calls=len(calls),
                self_s=max(0.0, sum(self_us for self_us, _ in calls) / 1e6),
                total_s=sum(total_us for _, total_us in calls) / 1e6,
            )
            for (row, phase, op, kind), calls in times_us.items()
        ]
        return sorted(rows, key=lambda row: -row.self_s)


class _OpenRanges(threading.local):
    """The `record_function` ranges that one thread is in, which is one for each module call under way."""

    def __init__(self) -> None:
        self.open: list[Any] = []


@contextlib.contextmanager
def _kineto_quiet() -> Iterator[None]:
    """Silences Kineto, which reads its log level as it first starts. The user's children must not inherit that."""
    is_ours = _LOG_LEVEL not in os.environ
    os.environ.setdefault(_LOG_LEVEL, _QUIET)
    try:
        yield
    finally:
        if is_ours:
            del os.environ[_LOG_LEVEL]
