"""A torch module as a `Graph`, from the operators that one forward pass dispatches."""

import contextlib
import copy
import threading

import torch

from greenprof.errors import ArgumentError, GreenprofError, describe, warnings_ignored
from greenprof.flops.graph import Graph
from greenprof.static.torch_reader_recorder import Recorder
from greenprof.torch_utils import compat
from greenprof.torch_utils.example_inputs import Arguments, likely_mistake
from greenprof.torch_utils.nested import is_tensor, mapped, tensors_in, with_copied_arrays
from greenprof.torch_utils.restoring import random_state_kept, stand_ins_removed, state_kept
from greenprof.torch_utils.tensors import copy_of_lazy, is_lazy
from greenprof.tracing.modules.interception import INTERCEPTION, EndedCall, Listener


def read(model: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object], *, run: bool = False) -> Graph:
    model = compat.uncompiled(model)
    if is_lazy(model):
        model = copy_of_lazy(model)  # its first call would make the weights
        with random_state_kept(), torch.no_grad():
            copied_args, copied_kwargs = with_copied_arrays((args, kwargs))
            model(*copied_args, **copied_kwargs)
    reason = "run=True was given"
    try:
        if not run:
            return _traced(model, args, kwargs, for_real=False)
    except GreenprofError:
        raise
    except Exception as error:  # the model's own code may raise anything on tensors without data
        reason = describe(error)
        if any(parameter.is_meta for parameter in model.parameters()):
            raise ArgumentError(
                f"The model's weights are on the meta device, and its forward pass failed without their values "
                f"({reason}). Check that the inputs fit the model. If its control flow depends on tensor values, "
                "load the real weights."
            ) from error
    try:
        graph = _traced(model, args, kwargs, for_real=True)
    except GreenprofError:
        raise
    except Exception as error:
        hint = likely_mistake(model, Arguments(args, kwargs)) or "Check their shapes, dtypes and device."
        raise ArgumentError(f"The model fails on these inputs ({describe(error)}). {hint}") from error
    graph.note(
        "model_was_run",
        f"The model was not traced from tensor shapes alone ({reason}), so it was run once on the given inputs. "
        "If its control flow depends on the data, other inputs may give other counts.",
    )
    return graph


def _traced(model: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object], *, for_real: bool) -> Graph:
    place = _ModulePosition(model)
    recorder = Recorder(model, place.name, for_real=for_real)
    with contextlib.ExitStack() as stack:
        stack.enter_context(stand_ins_removed(model, lambda tensor: tensor.is_meta))
        stack.enter_context(state_kept(model))
        stack.enter_context(random_state_kept())
        stack.enter_context(warnings_ignored())
        stack.enter_context(torch.no_grad())
        # Its fused kernels would hide the products inside.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.callback(INTERCEPTION.unsubscribe, place)
        INTERCEPTION.subscribe(place)
        stack.callback(recorder.undo_writes)
        names = ["input"] if len(args) == 1 else [f"input {number}" for number in range(len(args))]
        args = tuple(_given(recorder, name, value) for name, value in zip(names, args, strict=True))
        kwargs = {name: _given(recorder, name, value) for name, value in kwargs.items()}
        # Below autograd, operators arrive whole: `linear` and `lstm`, not each device's own parts of them.
        with compat.BELOW_AUTOGRAD.get()(), recorder:
            output = model(*args, **kwargs)
        recorder.graph.outputs = [recorder.tensor_of(tensor) for tensor in tensors_in(output)]
    return recorder.graph


def _given(recorder: Recorder, name: str, value: object) -> object:
    holds_tensors = next(tensors_in(value), None) is not None
    if not holds_tensors and hasattr(value, "__dict__") and not callable(value):
        try:
            return copy.deepcopy(value)  # a cache that the model would write to
        except Exception as error:  # copying runs the object's own code
            recorder.graph.note(
                "input_not_copied",
                f"The argument {name!r} could not be copied ({describe(error)}), so the model received the original "
                "object. If the model writes to that object, create a new one before you use it again.",
            )
    return mapped(lambda tensor: recorder.add_input(name, tensor), value, is_tensor)


class _ModulePosition(Listener):
    """Follows which module is running in this thread."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._thread = threading.get_ident()
        self._root = type(model).__name__
        self._stack: list[int] = []

    def name(self) -> str:
        path = self._paths[self._stack[-1]] if self._stack else ""
        return path or self._root  # the model's own path is empty

    def before(self, module: torch.nn.Module) -> None:
        if id(module) in self._paths and threading.get_ident() == self._thread:
            self._stack.append(id(module))

    def after(self, module: torch.nn.Module, call: EndedCall) -> None:
        if self._stack[-1:] == [id(module)] and threading.get_ident() == self._thread:
            self._stack.pop()
