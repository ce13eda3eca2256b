"""Sums the time and output size of every module call, in every thread."""

import math
import threading
import timeit
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, ClassVar

from greenprof.errors import describe
from greenprof.nested import tensors_in
from greenprof.results.frames import PlainRow as Row
from greenprof.results.records.layers import LayerRow, Span
from greenprof.results.records.notes import Note, warning
from greenprof.tracing import gate, hooks, scope
from greenprof.tracing.backward import BackwardTracer
from greenprof.tracing.cuda_clock import CudaClock, Start
from greenprof.tracing.module_index import Layer, ModuleIndex
from greenprof.tracing.phases import PhaseClock
from greenprof.tracing.tensors import measure_output

MOST_SPANS = 4000
# Sampling begins once the hooks have cost this much, both in seconds and as a share of the run.
_NOTICEABLE_S, _NOTICEABLE_SHARE, _SAMPLING_CHECK_S = 0.005, 0.005, 0.02
# Between layers this long, the hooks' code and data have left the caches, and cost about this many times more.
_LONG_LAYER_S, _COLD_COST = 1e-4, 4
_EVENTS_COST = 5  # a guess at how much dearer CUDA events make a call

# An open call: its layer, its module's id, its start on a GPU's clock and on the host's, and whether autograd records.
Call = tuple[Layer, int, Start | None, float, bool]


@dataclass(frozen=True)
class Trace:
    rows: list[LayerRow]
    spans: list[Span]
    outside_s: float | None
    phases: dict[str, float]
    traced_share: float
    overhead_s: float
    notes: list[Note]
    row_of: Callable[[Any], int | None]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.stack: list[Call] = []
        self.first_node = 0  # the number of autograd's first node in the outermost call


class LayerTracer(hooks.Listener):
    """Listens from when it is made until `detach`. `before` and `after` are the hot path."""

    _call_cost_s: ClassVar[float | None] = None

    def __init__(self, *, exact: bool = True) -> None:
        self._index = ModuleIndex()
        self._by_id, self.find = self._index.by_id, self._index.find
        self._thread = _ThreadState()
        self._lock = threading.RLock()
        self._cuda: CudaClock | None = None
        self._torch: Any = None
        self._failure: str | None = None
        self._indexing_s = 0.0
        self._phases = PhaseClock()
        # Each call's layer, start, end and thread's stack in a row: a tuple for each would wake the garbage collector.
        self._spans: list[Any] = []
        self._span_room = MOST_SPANS
        self._home_thread, self._model_threads = threading.get_ident(), set[int]()
        self._made_at = perf_counter()
        self._gate: gate.Gate | None = None
        self._consider_sampling_at = math.inf if exact else self._made_at + _SAMPLING_CHECK_S
        self._has_skipped_a_call = self._has_new_output = False
        hooks.subscribe(self)

    def detach(self) -> None:
        hooks.unsubscribe(self)

    def prepare(self, torch: Any) -> None:
        self._torch, self._tensor_type, self._records_graph = torch, torch.Tensor, torch.is_grad_enabled
        self._dense = torch.strided
        self._cuda = self._phases.watch.cuda = CudaClock(torch) if torch.backends.cuda.is_built() else None
        self._backward = BackwardTracer(torch, self._cuda)
        if LayerTracer._call_cost_s is None:
            LayerTracer._call_cost_s = 0.0
            LayerTracer._call_cost_s = _measure_call_cost(torch)

    def failed(self, error: Exception) -> None:
        self._failure = self._failure or describe(error)

    def phase_changed(self, phase: str, step: int, subject: Any) -> None:
        if phase == "data" and threading.get_ident() != self._home_thread:  # another thread's wait holds nobody up
            return
        self._take_untraced_time()
        if phase == "backward" and step < 0:
            self._backward.end()
        self._phases.change(phase, step, perf_counter())
        if phase == "backward" and step > 0:
            is_traced, self._has_skipped_a_call = not self._has_skipped_a_call, False
            self._backward.begin(subject or (), is_traced=is_traced)

    def before(self, module: Any, args: tuple[Any, ...]) -> None:
        stack, key = self._thread.stack, id(module)
        layer = self._by_id.get(key)
        if layer is None or layer.module() is not module or (stack and layer not in stack[-1][0].callees):
            layer = self._introduce(module, stack)
            if layer is None:
                return
        on_gpu = None
        if self._cuda is not None:
            on_gpu = self._cuda.start(module, args, stack[-1][2] if stack else None, is_new=layer.calls < 2)
        if records_graph := self._records_graph():
            self._backward.note_owner(layer)
        stack.append((layer, key, on_gpu, perf_counter() if stack else self._enter_model(records_graph), records_graph))

    def after(self, module: Any, args: tuple[Any, ...], kwargs: Any, output: Any) -> None:
        now = perf_counter()
        stack = self._thread.stack
        if (not stack or stack[-1][1] != id(module)) and not self._unwind_to(id(module), stack):
            return
        layer, _, on_gpu, began_at, records_graph = stack[-1]
        is_first = not stack[0][0].root_calls
        macs = layer.macs
        if on_gpu or is_first or len(stack) == 1 or layer.is_recursive:
            self._close(stack, now)
        else:  # the usual case of `_close`, without its call
            stack.pop()
            layer.calls += 1
            layer.ended_at = now
            elapsed_s = now - began_at
            layer.self_s += elapsed_s
            layer.total_s += elapsed_s
            stack[-1][0].self_s -= elapsed_s
            if self._span_room > 0:
                self._span_room -= 1
                self._spans += (layer, began_at, now, stack)
        try:
            is_plain = type(output) is self._tensor_type and layer.is_settled
            if is_plain and (size := output.nbytes) > layer.output_bytes and (is_plain := output.layout is self._dense):
                self._note_largest(layer, module, output, size, output.shape)
        except RuntimeError:  # sparse or ragged
            is_plain = False
        if is_plain and layer.macs_per_output:
            layer.macs += layer.macs_per_output * output.numel()
        elif output is not None and (not is_plain or layer.formula):
            self._note_output(layer, module, output)
            layer.add_macs(args, kwargs, output)
        if is_first and layer.macs:
            layer.first_macs += layer.macs - (macs or 0)
        if records_graph:
            self._backward.note_owner(stack[-1][0] if stack else None)
            if not stack and self._has_new_output:
                self._has_new_output = False
                self._backward.count_saved(tensors_in(output), self._thread.first_node)
        if not stack and now > self._consider_sampling_at:
            self._consider_sampling(layer, now)

    def report(self, started_at: float, stopped_at: float, *, cut_short: bool) -> Trace:
        """`cut_short` says that this thread's open calls lasted until the block ended."""
        stack, wall_s = self._thread.stack, max(stopped_at - started_at, 1e-9)
        while cut_short and stack:
            self._close(stack, stopped_at)
        while stack:
            self._abandon(stack)
        self._take_untraced_time()
        try:
            if self._cuda:
                self._cuda.read(wait=True)
                if queued_s := gate.catch_up_with_gpu(self._index.layers):
                    self._phases.add_forward(queued_s)
                    self._phases.in_models_s += max(self._cuda.busy_s.values(), default=0.0)
            self._share_out_backward_time()
            phases = self._phases.totals(stopped_at, wall_s)
        except RuntimeError as error:  # the block may have left CUDA in an error state
            self.failed(error)
            phases = {}
        inside_s = max([self._phases.in_models_s, *(self._cuda.busy_s.values() if self._cuda else ())])
        with self._lock:
            overhead_s = self._overhead_s()
            traced_share = gate.scale_up(self._index.layers)
            rows = self._index.rows()
        outside_s = None if self._failure and not rows else max(0.0, wall_s - inside_s)
        spans = self._deferred_spans(rows, started_at)
        places = {id(row): number for number, row in enumerate(rows)}

        def row_of(module: Any) -> int | None:
            layer = self.find(module)
            return places.get(id(layer.row)) if layer else None

        return Trace(
            [LayerRow(**row) for row in rows],
            spans,
            outside_s,
            phases,
            traced_share,
            overhead_s,
            self._notes(rows),
            row_of,
        )

    def _enter_model(self, records_graph: bool) -> float:
        if self._gate:
            self._take_untraced_time()
        self._model_threads.add(threading.get_ident())
        if records_graph:
            self._thread.first_node = self._torch.autograd._get_sequence_nr()
        now = perf_counter()
        self._phases.change("forward", 1, now)
        if self._backward.has_run:
            self._backward.forward_begins(now)
        return now

    def _overhead_s(self) -> float:
        return self._indexing_s + self._cost_s(self._index.layers)

    def _cost_s(self, layers: Iterable[Layer]) -> float:
        calls, plain, busy_s = 0, 0, 0.0
        for layer in layers:
            calls += layer.calls * (_EVENTS_COST if self._cuda and str(layer.device).startswith("cuda") else 1)
            plain, busy_s = plain + layer.calls, busy_s + layer.self_s
        calls *= _COLD_COST if calls == plain and busy_s > plain * _LONG_LAYER_S else 1
        return calls * (self._call_cost_s or 0.0)

    def _consider_sampling(self, latest: Layer, now: float) -> None:
        self._consider_sampling_at = now + max(_SAMPLING_CHECK_S, (now - self._made_at) / 4)
        if not gate.is_safe(self._torch) or len(self._model_threads) > 1 or self._phases.watch.key:
            return
        is_noticeable = self._overhead_s() >= max(_NOTICEABLE_S, _NOTICEABLE_SHARE * (now - self._made_at))
        if is_noticeable and len(list(scope.modules_being_called())) <= 1:
            opened = hooks.begin_sampling(self, lambda: gate.Gate(self._torch, self._by_id, self._cost_per_call_s))
            self._gate = opened or self._gate
            if opened:
                opened.plan_next_trace(latest)

    def _cost_per_call_s(self, root: Layer) -> float:
        return self._cost_s(gate.members(root)) / max(1, root.calls)

    def _take_untraced_time(self) -> None:
        if self._gate and (seconds := self._gate.untraced_s):
            self._gate.untraced_s, self._has_skipped_a_call = 0.0, True
            self._phases.add_forward(seconds)

    def _share_out_backward_time(self) -> None:
        if self._torch is not None and (backward := self._backward).has_run:
            backward.watch.read(wait=True)
            for layer in self._index.layers:
                layer.backward_s = backward.seconds_of(layer)

    def _deferred_spans(self, rows: list[Row], started_at: float) -> list[Span]:
        places = {id(row): number for number, row in enumerate(rows)}
        numbers = {layer: places[id(layer.row)] for layer in self._index.layers if layer.row}
        spans = self._spans.copy()
        spans[::4], spans[3::4] = map(numbers.__getitem__, spans[::4]), map(id, spans[3::4])
        return _span_rows(spans, id(self._thread.stack), started_at)

    def _notes(self, rows: list[Row]) -> list[Note]:
        notes = (
            [warning("tracing_failed", f"Some layer figures are missing: tracing failed ({self._failure}).")]
            if self._failure
            else []
        )
        if queued := sorted({row["device"] for row in rows if row["device"].startswith(("mps", "xpu", "xla"))}):
            text = f"On {', '.join(queued)}, a layer's time is the time to queue its work, not to run it."
            notes.append(warning("queue_times", text))
        return notes

    def _close(self, stack: list[Call], now: float) -> Layer:
        layer, _, on_gpu, began_at, _ = stack.pop()
        caller, is_first = (stack[-1][0], not stack[0][0].root_calls) if stack else (None, not layer.root_calls)
        layer.calls += 1
        layer.first_calls += is_first
        is_reentry = layer.is_recursive and layer in [call[0] for call in stack]
        if on_gpu and self._cuda:
            self._cuda.stop(on_gpu, layer, caller, is_reentry, is_first)
        else:
            layer.add_time(now - began_at, caller, is_reentry, is_first)
        if not stack:
            layer.root_calls += 1
            layer.root_s += 0.0 if is_first else now - began_at
            self._phases.change("forward", -1, now)
            if self._backward.has_run:
                self._backward.forward_ends(now)
        if self._span_room > 0 or (not stack and self._span_room > -MOST_SPANS):  # then outermost calls only
            self._span_room -= 1
            self._spans += (layer, began_at, now, stack)
        layer.ended_at = now
        return layer

    def _unwind_to(self, key: int, stack: list[Call]) -> bool:
        """False for a call that began before the hooks did, or inside a compiled model."""
        if all(call[1] != key for call in stack):
            return False
        while stack[-1][1] != key:
            self._abandon(stack)
        return True

    def _abandon(self, stack: list[Call]) -> None:
        """End a call whose end was not seen, as after an interrupt, when it was last known to be running."""
        layer, _, _, began_at, _ = stack[-1]
        self._close(stack, max([began_at, *(callee.ended_at for callee in list(layer.callees))]))

    def _introduce(self, module: Any, stack: list[Call]) -> Layer | None:
        """The slow path, for a module or a caller that is new."""
        began_at = perf_counter()
        layer = self._index.find(module)
        is_expected = stack and layer and layer.parent and stack[-1][0] in (layer.parent, layer.parent.parent)
        while stack and not (scope.is_nested_call() if is_expected else _is_running(stack[-1][1])):
            self._abandon(stack)
        caller = stack[-1][0] if stack else None
        if caller and caller.is_opaque:
            return None
        if layer is None:
            with self._lock:
                layer = self._index.find(module) or self._index.add(module, caller)
        if caller:
            caller.callees.add(layer)
            for call in stack if layer.callees else ():
                layer.is_recursive |= call[0] is layer
        self._indexing_s += perf_counter() - began_at
        return layer

    def _note_output(self, layer: Layer, module: Any, output: Any) -> None:
        if not layer.is_settled:
            layer.read_settings(module)
            layer.is_settled = True
        size, shape = measure_output(output)
        if size is not None and size > layer.output_bytes:
            self._note_largest(layer, module, next(tensors_in(output)), size, shape)

    def _note_largest(self, layer: Layer, module: Any, first: Any, size: int, shape: tuple[int, ...] | None) -> None:
        if module._parameters and not layer.weights:  # it made them as it ran
            layer.count_weights(module)
        layer.output_bytes, layer.output_shape, self._has_new_output = size, shape, True
        layer.device, layer.training = first.device, module.training
        layer.requires_grad = first.requires_grad and first.grad_fn is not None


def _span_rows(spans: list[Any], home_thread: int, started_at: float) -> list[Span]:
    threads = {home_thread: 0}
    return [
        Span(
            row=row,
            thread=threads.setdefault(thread, len(threads)),
            start_s=int((began_at - started_at) * 1e6) / 1e6 if began_at > started_at else 0.0,
            end_s=int((ended_at - started_at) * 1e6) / 1e6,
        )
        for row, began_at, ended_at, thread in zip(*[iter(spans)] * 4, strict=True)
    ]


def _is_running(module_id: int) -> bool:
    callers = scope.modules_being_called()
    next(callers, None)  # the call that is just beginning
    return any(id(module) == module_id for module in callers)


def _measure_call_cost(torch: Any) -> float:
    """What tracing adds to one module call on this machine. Runs before any other tracer listens."""
    module, value = (
        torch.nn.Sequential(*(torch.nn.Identity() for _ in range(7))),
        torch.empty(1, device="cpu"),
    )

    def seconds_per_call() -> float:
        return min(timeit.repeat(lambda: module(value), number=4, repeat=5)) / (4 * 8)

    bare_s = seconds_per_call()
    tracer = LayerTracer()
    try:
        return max(0.0, seconds_per_call() - bare_s)
    finally:
        tracer.detach()
