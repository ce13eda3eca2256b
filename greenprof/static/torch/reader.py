"""A torch module as a `Graph`, from the operators that one forward pass dispatches."""

import contextlib
import copy
import threading
import warnings
from typing import Any

import torch

from greenprof.costs.graph import Graph
from greenprof.errors import ArgumentError, GreenprofError, describe
from greenprof.nested import is_tensor, mapped, tensors_in
from greenprof.static.torch.recorder import Recorder
from greenprof.tracing import hooks
from greenprof.tracing.restoring import random_state_kept, state_kept


def read(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Graph:
    model = getattr(model, "_orig_mod", model)
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        model = copy.deepcopy(model)  # its first call would make the weights
        with random_state_kept(), torch.no_grad():
            model(*args, **kwargs)
    try:
        return _traced(model, args, kwargs, for_real=False)
    except GreenprofError:
        raise
    except Exception as error:
        reason = describe(error)
        if any(parameter.is_meta for parameter in model.parameters()):
            raise ArgumentError(
                f"The model cannot be followed without its weights ({reason}). Check the inputs; if its control "
                "flow depends on data, load the weights."
            ) from error
    try:
        graph = _traced(model, args, kwargs, for_real=True)
    except GreenprofError:
        raise
    except Exception as error:
        raise ArgumentError(f"The model fails on these inputs ({describe(error)}).") from error
    graph.note(
        "model_was_run",
        "The model was run once, since shapes alone could not follow it. The counts hold for these inputs.",
    )
    return graph


def _traced(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, for_real: bool) -> Graph:
    place = _Place(model)
    recorder = Recorder(model, place.name, for_real=for_real)
    with contextlib.ExitStack() as stack:
        stack.enter_context(state_kept(model))
        stack.enter_context(random_state_kept())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.no_grad())
        # Its fused kernels would hide the products inside.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.callback(hooks.unsubscribe, place)
        hooks.subscribe(place)
        stack.callback(recorder.undo_writes)
        args, kwargs = (
            tuple(_given(recorder, f"input {n}" if args[1:] else "input", value) for n, value in enumerate(args)),
            {name: _given(recorder, name, value) for name, value in kwargs.items()},
        )
        # Below autograd, operators arrive whole: `linear` and `lstm`, not each device's own parts of them.
        with torch._C._AutoDispatchBelowADInplaceOrView(), recorder:
            output = model(*args, **kwargs)
        recorder.graph.outputs = [recorder.tensor_of(tensor) for tensor in tensors_in(output)]
    return recorder.graph


def _given(recorder: Recorder, name: str, value: Any) -> Any:
    if not any(True for _ in tensors_in(value)) and hasattr(value, "__dict__") and not callable(value):
        with contextlib.suppress(Exception):
            return copy.deepcopy(value)  # a cache that the model would write to
    return mapped(lambda tensor: recorder.add_input(name, tensor), value, is_tensor)


class _Place(hooks.Listener):
    """Follows which module is running in this thread."""

    def __init__(self, model: Any) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._thread, self._root = threading.get_ident(), type(model).__name__
        self._stack: list[int] = []

    def name(self) -> str:
        return (self._stack and self._paths[self._stack[-1]]) or self._root

    def before(self, module: Any, args: tuple[Any, ...]) -> None:
        if id(module) in self._paths and threading.get_ident() == self._thread:
            self._stack.append(id(module))

    def after(self, module: Any, args: tuple[Any, ...], kwargs: Any, output: Any) -> None:
        if self._stack[-1:] == [id(module)] and threading.get_ident() == self._thread:
            self._stack.pop()
