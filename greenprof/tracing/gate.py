"""Sampling: where hooks would slow a model noticeably, only some of its calls are traced.

The hooks come off, and `Module.__call__` is swapped for a twin that counts and times each outermost call. So no model
can go unseen, and each one's calls and total time stay exact; only the split among its layers is sampled.
The twin also traces the chosen calls itself, at half the cost of torch's hooks, wherever a call is just its `forward`.
"""

import functools
import sys
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

from greenprof.tracing import hooks
from greenprof.tracing.module_index import Layer

TARGET_SHARE = 0.003  # of a model's time, for the hooks
_FEWEST_TRACED = 3  # a first call, which is not typical, and two that are
_BURST, _SHORT_CALL_S = 6, 1e-3  # short calls are traced several in a row, since the first finds the hooks' code cold


class _State:
    def __init__(self) -> None:
        self.is_passing = False  # inside a call that is untraced, or that torch's hooks trace
        self.is_tracing = False  # inside a call that the twin traces


class _Depth(threading.local):
    """One slow look-up for each call, and no slow write."""

    def __init__(self) -> None:
        self.state = _State()


class Gate:
    """Open from when it is made until `close`. `cost_of` gives what tracing adds to one call of a model."""

    def __init__(self, torch: Any, layers: dict[int, Layer], cost_of: Callable[[Layer], float]) -> None:
        self.untraced_s = 0.0  # since the tracer last took it
        self._cost_of = functools.cache(cost_of)
        self._module_type, self._original = torch.nn.Module, torch.nn.Module.__call__
        depth, original, is_compiling = _Depth(), self._original, torch.compiler.is_dynamo_compiling
        home = depth.state
        needs_torch = _needs_torch(torch)

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(module, *args, **kwargs)
            if module._compiled_call_impl is not None:
                return call_with_hooks(module, args, kwargs)
            state = depth.state
            if state.is_passing:
                # Often `forward` is all that torch would call, and going there saves about what these checks cost.
                run = module._call_impl if needs_torch(module) else module.forward
                return run(*args, **kwargs) if kwargs or len(args) != 1 else run(args[0])
            if state.is_tracing:
                return (call_with_hooks if needs_torch(module) else hooks.traced_call)(module, args, kwargs)
            layer, began_at = layers.get(id(module)), perf_counter()
            if layer is None or began_at > layer.trace_at or state is not home or layer.module() is not module:
                return trace_model(module, args, kwargs, layer)
            state.is_passing, run = True, module._call_impl  # type: ignore[union-attr]
            try:
                return run(*args, **kwargs) if kwargs or len(args) != 1 else run(args[0])
            finally:
                elapsed_s = perf_counter() - began_at
                state.is_passing = False
                layer.untraced_calls += 1
                layer.untraced_s += elapsed_s
                self.untraced_s += elapsed_s

        def trace_model(module: Any, args: Any, kwargs: Any, layer: Layer | None) -> Any:
            if depth.state is not home or needs_torch(module):
                trace = call_with_hooks
            else:
                trace, home.is_tracing = hooks.traced_call, True
            try:
                return trace(module, args, kwargs)
            finally:
                depth.state.is_tracing = False
                if layer is not None:
                    self.plan_next_trace(layer)

        def call_with_hooks(module: Any, args: Any, kwargs: Any) -> Any:
            if depth.state is not home:  # hooks are global, so they cannot be on for one thread alone
                hooks.end_sampling()
            if depth.state.is_passing or not hooks.pause_sampling():
                return original(module, *args, **kwargs)
            home.is_passing = True
            try:
                return original(module, *args, **kwargs)
            finally:
                home.is_passing = False
                hooks.resume_sampling()

        hooks.hide_from_dynamo(torch, call, trace_model, call_with_hooks, hooks.traced_call, with_callees=False)
        helpers = (hooks.pause_sampling, hooks.resume_sampling, hooks.end_sampling, Gate.plan_next_trace)
        hooks.hide_from_dynamo(torch, needs_torch, *helpers, with_callees=True)
        self._call = torch.nn.Module.__call__ = call

    def plan_next_trace(self, root: Layer) -> None:
        if root.root_calls < _FEWEST_TRACED:
            return
        call_s, cost_s = root.root_s / (root.root_calls - 1), self._cost_of(root)
        burst = _BURST if call_s < _SHORT_CALL_S else 1
        if root.root_calls % burst == 0 and cost_s > TARGET_SHARE * call_s:
            root.trace_at = perf_counter() + min((2 * burst - 1) * cost_s / TARGET_SHARE, 4.0)

    def close(self) -> None:
        if self._module_type.__call__ is self._call:
            self._module_type.__call__ = self._original


def _needs_torch(torch: Any) -> Callable[[Any], Any]:
    """Tells whether calling a module is more than its `forward`: where there is a hook, or a trace is being made."""
    home, usual, is_tracing = torch.nn.modules.module, torch.nn.Module._call_impl, torch._C._get_tracing_state
    before, after = home._global_forward_pre_hooks, home._global_forward_hooks
    before_backward, after_backward = home._global_backward_pre_hooks, home._global_backward_hooks

    def check(module: Any) -> Any:
        own = module.__dict__
        if own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]:
            return True
        has_global_hook = before or after or before_backward or after_backward
        return has_global_hook or type(module)._call_impl is not usual or is_tracing()

    return check


def is_safe(torch: Any) -> bool:
    """Compiled code guards on `Module.__call__`, and another tool may have swapped it already."""
    has_compiled = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).get("stats")
    return not has_compiled and torch.nn.Module.__call__ is getattr(torch.nn.Module, "_wrapped_call_impl", None)


def members(root: Layer) -> set[Layer]:
    """The layers that a call of `root` reaches."""
    found, queue = {root}, [root]
    for caller in queue:
        if caller.callees:
            queue += caller.callees - found
            found |= caller.callees
    return found


def catch_up_with_gpu(layers: list[Layer]) -> float:
    """Where the host only queues a model's work, an untraced call is taken to last as long as a traced one did.

    Returns the seconds that this adds to what the host saw.
    """
    added_s = 0.0
    for root in layers:
        on_gpu_s = root.total_s - root.first_total_s
        if root.untraced_calls and root.calls == root.root_calls and on_gpu_s > 1.2 * root.root_s:
            queued_s = on_gpu_s / (root.calls - 1) * root.untraced_calls
            added_s += queued_s - root.untraced_s
            root.untraced_s, root.root_s = queued_s, on_gpu_s
    return added_s


def scale_up(layers: list[Layer]) -> float:
    """Give the untraced calls to the layers, in the proportions of the traced ones after each model's first.

    Returns the share traced.
    """
    roots = [layer for layer in layers if layer.root_calls > 1]
    if not any(root.untraced_calls for root in roots):
        return 1.0
    traced_calls = sum(layer.calls for layer in layers)
    # For each layer, over the models that reach it: typical calls traced, calls untraced, and their time in such calls.
    sums: dict[Layer, tuple[int, int, float]] = {}
    for root in roots:
        typical = root.root_calls - 1
        worth = root.untraced_s / root.root_s * typical if root.root_s else 0.0
        for layer in members(root):
            traced, untraced, time = sums.get(layer, (0, 0, 0.0))
            sums[layer] = (traced + typical, untraced + root.untraced_calls, time + worth)
    for layer, (traced, untraced, time) in sums.items():
        layer.calls += round((layer.calls - layer.first_calls) * untraced / traced)
        layer.macs = layer.macs and layer.macs + (layer.macs - layer.first_macs) * untraced // traced
        layer.self_s += (layer.self_s - layer.first_self_s) * time / traced
        layer.total_s += (layer.total_s - layer.first_total_s) * time / traced
    return traced_calls / sum(layer.calls for layer in layers)
