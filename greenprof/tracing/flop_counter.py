"""Counts the FLOPs of forward and backward passes at operator level.

Watching operators is slow. So a model's call or a backward pass is watched only the first time that its shape is
seen, and later ones of that shape add the same count. Code outside them has no shape to go by, and is always watched.
So is a call whose work turns out to depend on the values in its tensors.
"""

from __future__ import annotations

import bisect
import functools
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from greenprof._util.origins import is_users, operators_caller
from greenprof.errors import describe_failure
from greenprof.flops.torch_operators import cost_of
from greenprof.results.records.layers import Exactness
from greenprof.results.records.notes import warning
from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import is_array, is_leaf, is_tensor, leaves, tensors_in
from greenprof.torch_utils.operator_watch import OperatorWatch
from greenprof.tracing.backward import OwnedNode
from greenprof.tracing.events import BackwardStart, ModelCall, ThreadState, TracerListener
from greenprof.tracing.layer_table import FlopCount, LayerFlops
from greenprof.tracing.modules.call_tree import CallSite
from greenprof.tracing.modules.phase_hooks import Ending, Phase
from greenprof.tracing.phases import DATA
from greenprof.tracing.tracer import LayerTracer

if TYPE_CHECKING:
    import torch
    from torch.nn import Module


_MOST_SHAPES = 2048


@dataclass
class _Tally:
    """What one pass of some shape does."""

    flops: int = 0
    by_site: dict[CallSite, LayerFlops] = field(default_factory=lambda: defaultdict(LayerFlops))
    by_type: Counter[tuple[str, torch.dtype]] = field(default_factory=Counter)
    passes: int = 1
    depends_on_values: bool = False
    formula_macs: int = 0  # by the layers' formulas, which are applied in every call


class _CountingState(threading.local):
    def __init__(self) -> None:
        self.pass_watch: OperatorWatch | None = None  # set during a model's call or a backward pass
        self.calls = CallShapes()
        self.outside_flops = 0  # since the latest call of a model. A loss's are part of its backward pass's shape.


class _Watcher:
    """Adds the operators of one pass to its tally, in whichever threads autograd runs them."""

    def __init__(self, counter: FlopCounter, tally: _Tally | None) -> None:
        self._counter = counter
        self.failed: Callable[[Exception], None] = counter.failed
        self.operator_ran: Callable[..., None] = functools.partial(counter.add_operator, tally)

    @property
    def is_listening(self) -> bool:
        return self._counter.is_counting

    def wants_whole(self, operator: compat.Operator) -> bool:
        return cost_of(operator).has_formula


class FlopCounter(TracerListener):
    """Counts the FLOPs of the passes that a tracer reports. `credit` is told each pass's FLOPs as it ends."""

    def __init__(self, tracer: LayerTracer, credit: Callable[[int, bool], None] = lambda *_: None) -> None:
        self.is_counting = False
        self._tracer, self._credit = tracer, credit
        self._thread = _CountingState()
        self._known: dict[Hashable, _Tally] = {}
        self._rest = _Tally()  # of code outside any pass, and of passes whose shapes are not kept
        self._uncounted: set[str] = set()
        self._has_varied = self._depends_on_values = False
        self._watch: OperatorWatch | None = None
        self._failure: str | None = None
        tracer.listeners.append(self)

    def tracing_begins(self) -> None:
        self._watch, self.is_counting = OperatorWatch(_Watcher(self, None)), True
        self._watch.switch(True)

    def tracing_ends(self) -> None:
        self.is_counting = False
        for watch in filter(None, (self._watch, self._thread.pass_watch)):  # an interrupt may have left a pass open
            watch.switch(False)
        self._watch = self._thread.pass_watch = None

    def failed(self, error: Exception) -> None:
        cause = describe_failure(error)
        self._failure = self._failure or cause

    def phase_begins(self, thread: ThreadState, phase: Phase, subject: object) -> Ending:
        """Loading data and an optimizer's step are not the model's work, but a closure is."""
        return self._watch_outside(phase == "closure")

    def _watch_outside(self, is_on: bool) -> Callable[[], object]:
        """Switches the counting of code outside any pass, and gives the function that undoes this."""
        watch = self._watch
        if watch is None or self._thread.pass_watch:
            return bool
        was_on = watch.switch(is_on)
        return lambda: watch.switch(was_on and self.is_counting)

    def call_begins(self, thread: ThreadState, call: ModelCall) -> Ending | None:
        own = self._thread
        if own.pass_watch or thread.is_in_backward or thread.phases & DATA:
            return None
        shape = shape_of_call(call.site, call.module, call.args, call.kwargs)
        recorded = own.calls.add(shape)
        own.outside_flops = 0 if own.calls.is_first_since_backward else own.outside_flops
        end_pass = self._pass_begins(shape, call.site)
        return lambda: recorded.end(has_fixed_work=end_pass())

    def backward_begins(self, thread: ThreadState, start: BackwardStart) -> Ending | None:
        own = self._thread
        if own.pass_watch or start.is_in_backward:
            return None
        reached = own.calls.shape_of_backward(start.nodes)
        return self._pass_begins(reached and (reached, own.outside_flops, len(start.wanted)), None)

    def foreign_call_begins(self, thread: ThreadState, model: Hashable) -> None:
        self._uncounted.add("ONNX Runtime's sessions")

    def _pass_begins(self, shape: Hashable, model: CallSite | None) -> Callable[[], bool]:
        """Its ending gives whether passes of this shape all do the same work."""
        if self._watch is None:
            return bool
        thread, known, tally = self._thread, self._known.get(shape), _Tally()
        macs_before, handled = self._formula_macs(model), sys.exception()
        resume = self._watch_outside(False)
        watch = thread.pass_watch = OperatorWatch(_Watcher(self, tally))
        watch.switch(known is None)

        def end() -> bool:
            thread.pass_watch = None
            watch.switch(False)
            resume()
            tally.formula_macs = self._formula_macs(model) - macs_before
            has_raised = sys.exception() is not handled
            is_fixed = not has_raised and not tally.depends_on_values
            self._depends_on_values |= tally.depends_on_values
            if known is not None:
                known.passes += not has_raised
                self._has_varied |= known.formula_macs != tally.formula_macs and not has_raised
            elif shape is None or not is_fixed or shape in self._known or len(self._known) >= _MOST_SHAPES:
                _add(self._rest, tally)
            else:
                self._known[shape] = tally
            self._credit(known.flops if known and not has_raised else tally.flops, known is None)
            return is_fixed

        return end

    def _formula_macs(self, model: CallSite | None) -> int:
        """Of the layers inside it. Its own are added only after its call has ended."""
        sites = self._tracer.calls.sites if model else ()
        return sum(site.macs() or 0 for site in sites if site.outermost is model and site is not model)

    def add_operator(
        self,
        in_pass: _Tally | None,
        operator: compat.Operator,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        result: object,
    ) -> None:
        if compat.is_higher_order(operator):
            self._uncounted.add(str(operator))
            return
        cost = cost_of(operator)
        if in_pass and not in_pass.depends_on_values:
            in_pass.depends_on_values = depends_on_values(operator, args, result)
        if not in_pass and not cost.may_have_products:
            return
        tally, macs = in_pass or self._rest, cost.macs(args, kwargs, result)
        if macs is None:
            self._uncounted.add(str(operator))
        elif macs:
            tally.flops += 2 * macs
            operand = max(tensors_in(args), key=lambda tensor: tensor.dim())  # not the bias
            tally.by_type[str(operand.device), operand.dtype] += 2 * macs
            if compat.is_in_compiled_code():
                self._uncounted.add("the fused kernels of compiled code")
            if not in_pass:
                self._thread.outside_flops += 2 * macs
                self._credit(2 * macs, False)
        if in_pass and (site := self._tracer.at_work()[1]):
            tally.by_site[site].flops += 2 * (macs or 0)
            tally.by_site[site].has_uncounted |= macs is None
            tally.by_site[site].moved_bytes += cost.moved_bytes(args, kwargs, result)

    def count(self) -> FlopCount:
        whole = _Tally()
        for tally in (self._rest, *self._known.values()):
            _add(whole, tally)
        exactness: Exactness = "counted"
        notes = []
        if self._uncounted or self._failure:
            missing = ", ".join(sorted(self._uncounted)[:5]) or f"some operators ({self._failure})"
            notes.append(
                warning("flops_incomplete", f"The FLOPs and the MFU are lower bounds: they leave out {missing}.")
            )
            exactness = "lower bound"
        if self._has_varied:
            text = (
                "The FLOPs and the MFU are estimates. Calls with inputs of one shape did different amounts of work, "
                "and each was counted as the first of them."
            )
            notes.append(warning("flops_estimated", text))
            exactness = "estimated"
        device, dtype = max(whole.by_type, key=whole.by_type.__getitem__, default=(None, None))
        devices = {device for device, _ in whole.by_type if device != "cpu"}
        by_site, has_several_gpus = dict(whole.by_site), len(devices) > 1
        return FlopCount(
            whole.flops, exactness, by_site, device, dtype, has_several_gpus, self._depends_on_values, notes
        )


def _add(whole: _Tally, tally: _Tally) -> None:
    whole.flops += tally.passes * tally.flops
    for site, work in list(tally.by_site.items()):
        whole.by_site[site].flops += tally.passes * work.flops
        whole.by_site[site].has_uncounted |= work.has_uncounted
        whole.by_site[site].moved_bytes += tally.passes * work.moved_bytes
    whole.by_type.update({kind: tally.passes * flops for kind, flops in tally.by_type.items()})


# A pass's shape is a key that is equal for calls, or backward passes, that do the same work.

_MOST_CALLS = 4096


class _RecordedCall:
    """The autograd nodes from `first` up to `last` are its own."""

    def __init__(self, shape: Hashable) -> None:
        self.shape = shape
        self.first = self.last = compat.NEXT_NODE_NUMBER.get(int)()

    def end(self, *, has_fixed_work: bool) -> None:
        self.last = compat.NEXT_NODE_NUMBER.get(int)()
        self.shape = self.shape if has_fixed_work else None


class CallShapes:
    """One thread's recent calls. A backward pass has the shape of those that it reaches."""

    def __init__(self) -> None:
        self._calls: list[_RecordedCall] = []
        self._since_backward: list[_RecordedCall] = []

    @property
    def is_first_since_backward(self) -> bool:
        return len(self._since_backward) == 1

    def add(self, shape: Hashable) -> _RecordedCall:
        call = _RecordedCall(shape)
        for calls in (self._calls, self._since_backward):
            calls.append(call)
            if len(calls) > _MOST_CALLS:
                del calls[: _MOST_CALLS // 2]
        return call

    def shape_of_backward(self, nodes: Sequence[OwnedNode]) -> Hashable:
        """None if it cannot be told."""
        calls, recent, self._since_backward = self._calls, self._since_backward, []
        names = tuple(node.name() for _, node, _ in nodes)
        reached: dict[_RecordedCall, None] = {}
        for number in (number for number, _, owner in nodes if owner):
            place = bisect.bisect(calls, number, key=lambda call: call.first) - 1
            if place < 0 or number >= calls[place].last:
                return None
            reached[calls[place]] = None
        if "CheckpointFunctionBackward" in names:  # it repeats calls that left no nodes
            reached |= dict.fromkeys(recent)
        shapes = tuple(call.shape for call in reached)
        return (shapes, names) if shapes and None not in shapes else None


def depends_on_values(operator: compat.Operator, args: Sequence[object], result: object) -> bool:
    """Whether the sizes of what follows, or the user's choice of branch, come from the values in a tensor."""
    torch = sys.modules["torch"]
    if torch.Tag.data_dependent_output in operator.tags:  # libraries read masks and flags without changing their work
        return is_users(operators_caller().f_code.co_filename)
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    return torch.Tag.dynamic_output_shape in operator.tags or (is_tensor(result) and result.is_nested)


def shape_of_call(site: CallSite, module: Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Hashable:
    """Equal for calls that do the same work, unless that depends on the values in their tensors."""
    torch = sys.modules["torch"]
    records_graph = torch.is_grad_enabled()
    trainable = bytes(weight.requires_grad for weight in module.parameters()) if records_graph else None
    autocast = tuple(torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind))
    inputs = tuple(map(_shape_of_value, leaves((args, kwargs), is_leaf)))
    return site, module.training, trainable, autocast, tuple(kwargs), inputs


def _shape_of_value(value: object, depth: int = 3) -> Hashable:
    """It looks into objects too, because a KV cache's length sets the work of attention."""
    if is_tensor(value):
        is_dense = not value.is_nested and value.layout is sys.modules["torch"].strided
        return (value.shape, value.dtype, value.device, value.requires_grad) if is_dense else object()
    if isinstance(value, bool | int) or (isinstance(value, str) and value.isidentifier()):
        return value
    if isinstance(value, str):
        return len(value)
    if is_array(value):
        return tuple(value.shape)
    attributes = getattr(value, "__dict__", {}) if depth and not callable(value) else {}
    return type(value).__qualname__, *(_shape_of_value(item, depth - 1) for item in leaves(attributes, is_leaf))
