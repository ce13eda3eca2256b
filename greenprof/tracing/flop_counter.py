"""Counts the FLOPs of forward and backward passes at operator level.

Watching operators is slow. So each model call and backward pass gets a signature, a key that is equal for passes that
do the same work. Only the first pass with a signature is watched, and later ones add the same count. Code outside any
pass is always watched, and so is a call whose work turns out to depend on the values in its tensors.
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


_MOST_SIGNATURES = 2048
_MOST_CALLS = 4096  # that a backward pass can be matched with


class FlopCounter(TracerListener):
    """Counts the FLOPs of the passes that a tracer reports. `credit` is told each pass's FLOPs as it ends."""

    def __init__(self, tracer: LayerTracer, credit: Callable[[int, bool], None] = lambda *_: None) -> None:
        self.is_listening = False
        self._tracer, self._credit = tracer, credit
        self._thread = _CountingState()
        self._known: dict[Hashable, _Tally] = {}
        self._rest = _Tally()  # of code outside any pass, and of passes whose signatures are not kept
        self._counters: set[tuple[int, str]] = set()  # attributes that a call itself changes, and so are no settings
        self._uncounted: set[str] = set()
        self._has_varied = self._depends_on_values = False
        self._watch: OperatorWatch | None = None
        self._failure: str | None = None
        tracer.listeners.append(self)

    def tracing_begins(self) -> None:
        self._watch, self.is_listening = self._new_watch(None), True
        self._watch.switch(True)

    def tracing_ends(self) -> None:
        self.is_listening = False
        for watch in filter(None, (self._watch, self._thread.pass_watch)):  # an interrupt may have left a pass open
            watch.switch(False)
        self._watch = self._thread.pass_watch = None

    def failed(self, error: Exception) -> None:
        cause = describe_failure(error)
        self._failure = self._failure or cause

    def phase_begins(self, thread: ThreadState, phase: Phase, subject: object) -> Ending:
        """Leaves out the loading of data and an optimizer's step, but counts the step's closure."""
        return self._switch_outside(phase == "closure")

    def call_begins(self, thread: ThreadState, call: ModelCall) -> Ending | None:
        own = self._thread
        if own.pass_watch or thread.is_in_backward or thread.phases & DATA:
            return None
        settings, counters = _integer_attributes(call.module), self._counters
        signature = (
            _signature_of_call(call.site, call.module, call.args, call.kwargs),
            tuple(value for key, value in settings.items() if key not in counters),
        )
        recorded, is_new = own.calls.add(signature), signature not in self._known
        own.outside_flops = 0 if own.calls.is_first_since_backward else own.outside_flops
        end_pass = self._pass_begins(signature, call.site)

        def end() -> None:
            recorded.end(has_fixed_work=end_pass())
            if is_new:
                counters.update(key for key, _ in _integer_attributes(call.module).items() - settings.items())

        return end

    def backward_begins(self, thread: ThreadState, start: BackwardStart) -> Ending | None:
        own = self._thread
        if own.pass_watch or start.is_in_backward:
            return None
        reached = own.calls.signature_of_backward(start.nodes)
        return self._pass_begins(reached and (reached, own.outside_flops, len(start.wanted)), None)

    def foreign_call_begins(self, thread: ThreadState, model: Hashable) -> None:
        self._uncounted.add("ONNX Runtime's sessions")

    def _new_watch(self, tally: _Tally | None) -> OperatorWatch:
        """Makes a watch that adds operators to the tally of one pass, in whichever threads autograd runs them."""
        return OperatorWatch(self, functools.partial(self._add_operator, tally), lambda one: cost_of(one).has_formula)

    def _switch_outside(self, is_on: bool) -> Callable[[], object]:
        """Switches the counting of code outside any pass, and gives the function that undoes this."""
        watch = self._watch
        if watch is None or self._thread.pass_watch:
            return bool
        was_on = watch.switch(is_on)
        return lambda: watch.switch(was_on and self.is_listening)

    def _pass_begins(self, signature: Hashable, model: CallSite | None) -> Callable[[], bool]:
        """Starts counting a pass. Gives the function that ends it, which says whether its work is always the same."""
        if self._watch is None:
            return bool
        thread, known, tally = self._thread, self._known.get(signature), _Tally()
        macs_before, handled = self._formula_macs(model), sys.exception()
        resume = self._switch_outside(False)
        watch = thread.pass_watch = self._new_watch(tally)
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
            elif signature is None or not is_fixed or signature in self._known or len(self._known) >= _MOST_SIGNATURES:
                self._rest.add(tally)
            else:
                self._known[signature] = tally
            self._credit(known.flops if known and not has_raised else tally.flops, known is None)
            return is_fixed

        return end

    def _formula_macs(self, model: CallSite | None) -> int:
        """Gives the MACs so far of the layers inside a model. Its own are added only after its call has ended."""
        sites = self._tracer.calls.sites if model else ()
        return sum(site.macs() or 0 for site in sites if site.outermost is model and site is not model)

    def _add_operator(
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
            in_pass.depends_on_values = _depends_on_values(operator, args, result)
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
        """Adds up all the passes so far."""
        whole = _Tally()
        for tally in (self._rest, *self._known.values()):
            whole.add(tally)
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


@dataclass
class _Tally:
    """The work of one pass, and how many passes had its signature."""

    flops: int = 0
    by_site: dict[CallSite, LayerFlops] = field(default_factory=lambda: defaultdict(LayerFlops))
    by_type: Counter[tuple[str, torch.dtype]] = field(default_factory=Counter)
    passes: int = 1
    depends_on_values: bool = False
    formula_macs: int = 0  # by the layers' formulas, which are applied in every call

    def add(self, other: _Tally) -> None:
        self.flops += other.passes * other.flops
        for site, work in list(other.by_site.items()):
            self.by_site[site].flops += other.passes * work.flops
            self.by_site[site].has_uncounted |= work.has_uncounted
            self.by_site[site].moved_bytes += other.passes * work.moved_bytes
        self.by_type.update({kind: other.passes * flops for kind, flops in other.by_type.items()})


class _CountingState(threading.local):
    """The FLOP counter's state in one thread."""

    def __init__(self) -> None:
        self.pass_watch: OperatorWatch | None = None  # set during a model's call or a backward pass
        self.calls = _RecentCalls()
        self.outside_flops = 0  # since the latest call of a model. A loss's are part of its backward pass's signature.


class _RecordedCall:
    """A model's call, with its signature. It made the autograd nodes from number `first` up to `last`."""

    def __init__(self, signature: Hashable) -> None:
        self.signature = signature
        self.first = self.last = compat.NEXT_NODE_NUMBER.get(int)()

    def end(self, *, has_fixed_work: bool) -> None:
        self.last = compat.NEXT_NODE_NUMBER.get(int)()
        self.signature = self.signature if has_fixed_work else None


class _RecentCalls:
    """One thread's recent calls, from which a backward pass gets its signature."""

    def __init__(self) -> None:
        self._calls: list[_RecordedCall] = []
        self._since_backward: list[_RecordedCall] = []

    @property
    def is_first_since_backward(self) -> bool:
        return len(self._since_backward) == 1

    def add(self, signature: Hashable) -> _RecordedCall:
        call = _RecordedCall(signature)
        for calls in (self._calls, self._since_backward):
            calls.append(call)
            if len(calls) > _MOST_CALLS:
                del calls[: _MOST_CALLS // 2]
        return call

    def signature_of_backward(self, nodes: Sequence[OwnedNode]) -> Hashable:
        """Makes a signature from the pass's nodes and the calls that it reaches. Gives None if one is not known."""
        calls, recent, self._since_backward = self._calls, self._since_backward, []
        names = tuple(node.name() for _, node, _ in nodes)
        reached: dict[_RecordedCall, None] = {}
        for number in (number for number, _, owner in nodes if owner):
            index = bisect.bisect(calls, number, key=lambda call: call.first) - 1
            if index < 0 or number >= calls[index].last:
                return None
            reached[calls[index]] = None
        if "CheckpointFunctionBackward" in names:  # it repeats calls that left no nodes
            reached |= dict.fromkeys(recent)
        signatures = tuple(call.signature for call in reached)
        return (signatures, names) if signatures and None not in signatures else None


def _depends_on_values(operator: compat.Operator, args: Sequence[object], result: object) -> bool:
    """Says whether the sizes of what follows, or the user's choice of branch, come from the values in a tensor."""
    torch = sys.modules["torch"]
    if torch.Tag.data_dependent_output in operator.tags:  # libraries read masks and flags without changing their work
        return is_users(operators_caller().f_code.co_filename)
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    return torch.Tag.dynamic_output_shape in operator.tags or (is_tensor(result) and result.is_nested)


def _signature_of_call(site: CallSite, module: Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Hashable:
    """Gives a key that is equal for calls that do the same work, unless that depends on their tensors' values."""
    torch = sys.modules["torch"]
    records_graph = torch.is_grad_enabled()
    trainable = bytes(weight.requires_grad for weight in module.parameters()) if records_graph else None
    autocast = tuple(torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind))
    inputs = tuple(map(_signature_of_value, leaves((args, kwargs), is_leaf)))
    return site, module.training, trainable, autocast, tuple(kwargs), inputs


def _integer_attributes(model: Module) -> dict[tuple[int, str], int]:
    """Gives the attributes that may set how much a model does, such as its number of iterations."""
    attributes = (((id(one), name), value) for one in model.modules() for name, value in vars(one).items())
    return {key: value for key, value in attributes if isinstance(value, int)}


def _signature_of_value(value: object, depth: int = 3) -> Hashable:
    """Gives a key for one argument. It looks into objects, since a KV cache's length sets attention's work."""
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
    return type(value).__qualname__, *(_signature_of_value(item, depth - 1) for item in leaves(attributes, is_leaf))
