"""Reads a torch module as a `Graph`, from the operators that one forward pass dispatches."""

import contextlib
import copy
import threading
from collections.abc import Hashable
from typing import Any

import torch

from greenprof.errors import ArgumentError, GreenprofError, describe
from greenprof.flops.graph import Graph, Tensor
from greenprof.flops.torch_operators import cost_of, graph_tensor
from greenprof.torch_utils import compat, fake_tensors
from greenprof.torch_utils.example_inputs import Arguments, likely_mistake
from greenprof.torch_utils.fake_tensors import Args, FakeExecutor, FakeKernels, Kwargs, OperatorMode
from greenprof.torch_utils.nested import is_tensor, mapped, tensors_among, tensors_in, with_copied_arrays
from greenprof.torch_utils.restoring import random_state_kept, storages_kept
from greenprof.torch_utils.tensors import bytes_of, copy_of_lazy, is_lazy, packed_tensors, storages_of
from greenprof.tracing.modules.interception import INTERCEPTION, EndedCall, Listener

# Table entries for other formats' operators, or for part of what torch does under that name.
_ALWAYS_DECOMPOSED = {"reshape", "flatten", "dropout", "pad", "select", "size", "range", "equal", "inverse", "shape"}


def read(model: torch.nn.Module, inputs: Arguments, *, run: bool = False) -> Graph:
    """Traces a model on fake tensors. If that fails, or with `run`, it runs the model once for real."""
    model = compat.uncompiled(model)
    if is_lazy(model):
        model = copy_of_lazy(model)  # its first call would make the weights
        with random_state_kept(), torch.no_grad():
            args, kwargs = with_copied_arrays(inputs)
            model(*args, **kwargs)
    if run:
        return _from_real_run(model, inputs, "run=True was given")
    graph, reason, kernels = None, "", FakeKernels()
    try:
        graph = _Recorder(model, FakeExecutor(kernels)).trace(inputs)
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
    finally:  # before any real run, which would fail on a cached fake tensor
        has_left_fakes = kernels.close()
    graph = graph or _from_real_run(model, inputs, reason)
    if has_left_fakes:
        graph.note("stand_ins_kept", fake_tensors.LEFT_BEHIND)
    return graph


def _from_real_run(model: torch.nn.Module, inputs: Arguments, reason: str) -> Graph:
    try:
        graph = _Recorder(model, None).trace(inputs)
    except GreenprofError:
        raise
    except Exception as error:
        hint = likely_mistake(model, inputs) or "Check their shapes, dtypes and device."
        raise ArgumentError(f"The model fails on these inputs ({describe(error)}). {hint}") from error
    graph.note(
        "model_was_run",
        f"The model was not traced from tensor shapes alone ({reason}), so it was run once on the given inputs. "
        "If its control flow depends on the data, other inputs may give other counts.",
    )
    return graph


class _Recorder(Listener):
    """Records one forward pass, with a node for each operator. Without an executor, the operators run for real."""

    def __init__(self, model: torch.nn.Module, executor: FakeExecutor | None) -> None:
        self._model, self._executor, self._graph = model, executor, Graph("PyTorch")
        self._paths = {id(module): path or type(model).__name__ for path, module in model.named_modules()}
        self._thread, self._open_modules = threading.get_ident(), list[int]()
        self._seen: dict[int, tuple[torch.Tensor, Tensor]] = {}  # each is kept alive, so that no other takes its id
        self._packed: dict[int, list[torch.Tensor]] = {}  # the weights in each opaque quantised container
        self._saved: set[int] = set()  # the storages whose values will be restored
        self._undo = contextlib.ExitStack()

    def trace(self, inputs: Arguments) -> Graph:
        with fake_tensors.left_untouched(self._model), torch.no_grad(), self._undo:
            # The fast path's fused kernels would hide the products inside.
            self._undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            self._undo.callback(INTERCEPTION.unsubscribe, self)
            INTERCEPTION.subscribe(self)
            self._add_weights()
            names = ["input"] if len(inputs.args) == 1 else [f"input {number}" for number in range(len(inputs.args))]
            args = list(map(self._add_argument, names, inputs.args))
            kwargs = {name: self._add_argument(name, value) for name, value in inputs.kwargs.items()}
            # Below autograd, operators arrive whole: `linear` and `lstm`, not each device's own parts of them.
            with compat.BELOW_AUTOGRAD.get()(), OperatorMode(self._record):
                output = self._model(*args, **kwargs)
            self._graph.outputs = list(map(self._tensor_of, tensors_in(output)))
        return self._graph

    def before(self, module: torch.nn.Module) -> None:
        if id(module) in self._paths and threading.get_ident() == self._thread:
            self._open_modules.append(id(module))

    def after(self, module: torch.nn.Module, call: EndedCall) -> None:
        if self._open_modules[-1:] == [id(module)] and threading.get_ident() == self._thread:
            self._open_modules.pop()

    def _add_weights(self) -> None:
        by_region: dict[Hashable, Tensor] = {}
        for module in self._model.modules():
            packed = {hash(container): tensors for container, tensors in packed_tensors(module)}
            self._packed |= packed
            for weight in tensors_in([list(compat.own_parameters(module)), packed]):
                described, region = self._described(weight), fake_tensors.region_of(weight)
                if region not in by_region:
                    by_region[region] = self._graph.store(described, is_learned=True)
                described.stored = by_region[region].stored
                self._seen[id(weight)] = weight, described
        if self._executor:
            self._check_dense(list(self._model.buffers()))
            for real_id, fake in self._executor.replace_weights(self._model).items():
                if real_id in self._seen:  # a closure may still reach the real weight
                    self._seen[id(fake)] = fake, self._seen[real_id][1]

    def _add_argument(self, name: str, value: object) -> object:
        """Gives a copy of one of the model's arguments, whose tensors become inputs of the graph."""
        holds_tensors = next(tensors_in(value), None) is not None
        if not holds_tensors and hasattr(value, "__dict__") and not callable(value):
            try:
                return copy.deepcopy(value)  # a cache that the model would write to
            except Exception as error:  # copying runs the object's own code
                self._graph.note(
                    "input_not_copied",
                    f"The argument {name!r} could not be copied ({describe(error)}), so the model received the "
                    "original object. If the model writes to that object, create a new one before you use it again.",
                )
        return mapped(lambda tensor: self._add_input(name, tensor), value, is_tensor)

    def _add_input(self, name: str, given: torch.Tensor) -> torch.Tensor:
        while name in self._graph.inputs:
            name += "'"
        self._graph.inputs[name] = self._described(given)
        tensor = self._executor.replace_input(given.detach()) if self._executor else given.detach().clone()
        self._seen[id(tensor)] = tensor, self._graph.inputs[name]
        return tensor

    def _record(self, operator: Any, args: Args, kwargs: Kwargs) -> object:
        cost = cost_of(operator)
        wants_parts = not cost.has_own_rule or cost.key in _ALWAYS_DECOMPOSED
        if wants_parts and (composite := compat.composite_kernel(operator)):
            with OperatorMode(self._record):
                return composite(*args, **kwargs)
        if self._executor and cost.key == "tocopy" and _only_moves(args[0], kwargs):
            return args[0]
        self._graph.count_visit()
        node = cost.node(self._unpacked(cost.arguments(args, kwargs)), self._tensor_of)
        node.name = self._paths[self._open_modules[-1] if self._open_modules else id(self._model)]
        operands = {_memory_of(one): self._tensor_of(one) for one in tensors_among((*args, *kwargs.values()))}
        written = fake_tensors.written_by(operator, args, kwargs)
        if self._executor:
            result = self._executor.run(operator, args, kwargs, is_costly=cost.has_formula)
        else:
            self._save_constants(written)
            result = operator(*args, **kwargs)
        writes_data = bool(written) and torch.Tag.inplace_view not in operator.tags  # such a one changes only a shape
        for tensor in tensors_in(result):
            output = self._described(tensor)
            if source := node.operand() if operator.is_view else operands.get(_memory_of(tensor)):
                output.base, output.stored = source, source.stored
            if not (writes_data and id(tensor) in self._seen):
                self._seen[id(tensor)] = tensor, output
            node.outputs.append(output)
        is_view = operator.is_view or (not writes_data and all(output.base is not None for output in node.outputs))
        if not is_view:
            self._graph.nodes.append(node)
        return result

    def _unpacked(self, arguments: dict[str, object]) -> dict[str, object]:
        """Adds the weights that a quantised operator's arguments hold in opaque containers."""
        weights: dict[str, object] = {}
        for name, value in arguments.items():
            if isinstance(value, torch.ScriptObject):
                weights |= zip(("weight", "bias"), self._packed.get(hash(value), ()), strict=False)
            elif isinstance(value, list) and value and isinstance(value[0], torch.ScriptObject):
                weights[name] = [weight for container in value for weight in self._packed.get(hash(container), ())]
        return arguments | weights

    def _tensor_of(self, tensor: torch.Tensor) -> Tensor:
        """Gives the graph's tensor for one of torch's. One that is new here is a buffer, or some other constant."""
        if id(tensor) not in self._seen:
            self._seen[id(tensor)] = tensor, self._graph.store(self._described(tensor), is_learned=False)
        return self._seen[id(tensor)][1]

    def _described(self, tensor: torch.Tensor) -> Tensor:
        if tensor.layout is torch.strided:
            return graph_tensor(tensor)
        self._check_dense([tensor])
        described = Tensor(None if tensor.is_nested else tuple(tensor.shape), 8 * tensor.element_size())
        if not tensor.is_nested and not tensor.is_mkldnn:
            values = compat.parts_of_coo(tensor)[1] if tensor.is_sparse else tensor.values()
            described.sparse = values.numel(), bytes_of(tensor)
        return described

    def _check_dense(self, tensors: list[torch.Tensor]) -> None:
        if self._executor and any(tensor.layout is not torch.strided for tensor in tensors):
            raise NotImplementedError("the cost of a sparse tensor depends on its values")

    def _save_constants(self, written: list[torch.Tensor]) -> None:
        """Keeps the values of the weights and buffers that a real operator is about to write to, until the end."""
        constants = (tensor for tensor in written if self._tensor_of(tensor).stored is not None)
        if new := {id(one): one for tensor in constants for one in storages_of(tensor) if id(one) not in self._saved}:
            self._saved.update(new)
            self._undo.enter_context(storages_kept(new.values()))


def _memory_of(tensor: torch.Tensor) -> int:
    return compat.storage_id(tensor) if tensor.layout is torch.strided else id(tensor)


def _only_moves(source: torch.Tensor, options: Kwargs) -> bool:
    """Tells whether a copy changes nothing but the device of a fake tensor, which has no data to move."""
    keeps_dtype = options.get("dtype") in (None, source.dtype)
    keeps_layout = options.get("memory_format") in (None, torch.preserve_format)
    return compat.is_fake(source) and keeps_dtype and keeps_layout
