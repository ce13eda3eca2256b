"""The runtimes of what is called from Python: torch modules, a model's `generate`, and any function."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from greenprof.errors import ArgumentError, NotApplicableError, describe
from greenprof.results.graph_analysis import Analysis
from greenprof.runtimes import module_layers
from greenprof.runtimes.onnx_session import OnnxSession, is_session
from greenprof.runtimes.protocol import ModelFacts, Runtime, RuntimeLayers
from greenprof.runtimes.recipes.protocol import Example, Recipes
from greenprof.torch_utils import nested
from greenprof.torch_utils.example_inputs import Arguments, arguments_for, as_arguments, is_module, likely_mistake
from greenprof.torch_utils.restoring import state_kept, values_kept
from greenprof.torch_utils.tensors import bytes_of, copy_of_lazy, is_lazy, learned_tensors

if TYPE_CHECKING:
    import torch

    from greenprof.runtimes.recipes.for_torch import OnnxModule


class TorchModule(Runtime):
    """Runs a `torch.nn.Module`, in eval and inference mode."""

    model: torch.nn.Module

    def __init__(self, model: torch.nn.Module, inputs: object, device: str | None) -> None:
        import torch

        super().__init__(model, inputs, device)
        home = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), None)
        if device:
            wanted = _device_named(device)
            if home not in (None, wanted):
                model = copy.deepcopy(model).to(wanted)
            home = wanted
        if is_lazy(model):  # its first call would make its weights
            model = copy_of_lazy(model)

        def placed(array: nested.Array) -> torch.Tensor:
            tensor = array if isinstance(array, torch.Tensor) else torch.as_tensor(array)
            return tensor if home is None else tensor.to(home)

        self.model = self.function = model
        self.inputs = nested.with_loose_arrays_mapped(placed, arguments_for(model, inputs, home))

    @staticmethod
    def accepts(model: object) -> bool:
        return is_module(model)

    def facts(self, *, with_layers: bool) -> ModelFacts:
        analysis = self._analysis if with_layers else None
        macs = analysis.macs if analysis and analysis.has_exact_macs else None
        return dataclasses.replace(_facts_of(self.model, self.inputs), macs=macs)

    def layers(self, call: Callable[[], object], calls: int, name: str) -> RuntimeLayers:
        table = module_layers.traced(call, calls, self.notes)
        return module_layers.with_counts(table, self._analysis, self.model, name)

    def recipes(self, examples: Sequence[Example] = (), *, is_list: bool = False) -> Recipes:
        from greenprof.runtimes.recipes.for_torch import TorchRecipes

        return TorchRecipes(self.model, examples or [Example(None, self.inputs)], is_list=is_list)

    def hint(self) -> str | None:
        return likely_mistake(self.model, self.inputs)

    def borrowed(self) -> contextlib.AbstractContextManager[object]:
        return _in_eval_mode(self.model)

    def calling(self) -> contextlib.AbstractContextManager[object]:
        return sys.modules["torch"].inference_mode()

    @functools.cached_property
    def _analysis(self) -> Analysis | None:
        return self.analysis_of(self.model, self.inputs)


class ExportedModule(TorchModule):
    """Runs what `transform(model, "onnx")` gives. It is called as a module, and described as a session."""

    def __init__(self, model: OnnxModule, inputs: object, device: str | None) -> None:
        super().__init__(model, inputs, device)
        self._session = OnnxSession(model.session, model.feeds(*self.inputs.args, **self.inputs.kwargs), device)
        self._session.notes, self._session.failures = self.notes, self.failures

    @staticmethod
    def accepts(model: object) -> bool:
        return is_module(model) and is_session(getattr(model, "session", None)) and hasattr(model, "feeds")

    def facts(self, *, with_layers: bool) -> ModelFacts:
        return self._session.facts(with_layers=with_layers)

    def layers(self, call: Callable[[], object], calls: int, name: str) -> RuntimeLayers:
        return self._session.layers(call, calls, name)

    def release_memory(self) -> None:
        self._session.release_memory()


class PythonCallable(Runtime):
    """Runs any Python callable. Its layers are those of the torch modules that it calls."""

    def __init__(self, model: Callable[..., object], inputs: object, device: str | None) -> None:
        super().__init__(model, inputs, device)
        if device:
            raise ArgumentError("device= applies to modules and ONNX files. A function chooses its own device.")
        self.model = self.function = model
        self.inputs = as_arguments(inputs)

    @staticmethod
    def accepts(model: object) -> bool:
        return callable(model)

    def facts(self, *, with_layers: bool) -> ModelFacts:
        return ModelFacts()

    def layers(self, call: Callable[[], object], calls: int, name: str) -> RuntimeLayers:
        return module_layers.traced(call, calls, self.notes)


class TransformersGenerate(PythonCallable):
    """Runs the `generate` method of a transformers model, in eval and inference mode."""

    def __init__(self, model: Callable[..., object], inputs: object, device: str | None) -> None:
        super().__init__(model, inputs, device)
        self._owner: torch.nn.Module = _unwrapped(model).__self__  # type: ignore[attr-defined]

    @staticmethod
    def accepts(model: object) -> bool:
        method = _unwrapped(model)
        owner = getattr(method, "__self__", None)
        return getattr(method, "__name__", "") == "generate" and hasattr(owner, "generation_config")

    def facts(self, *, with_layers: bool) -> ModelFacts:
        return _facts_of(self._owner, self.inputs)

    def recipes(self, examples: Sequence[Example] = (), *, is_list: bool = False) -> Recipes:
        from greenprof.runtimes.recipes.for_torch import GenerationRecipes

        return GenerationRecipes(self._owner, self.function, examples or [Example(None, self.inputs)], is_list=is_list)

    def borrowed(self) -> contextlib.AbstractContextManager[object]:
        return _in_eval_mode(self._owner)

    def calling(self) -> contextlib.AbstractContextManager[object]:
        return sys.modules["torch"].inference_mode()


def _unwrapped(function: object) -> object:
    while isinstance(function, functools.partial):
        function = function.func
    return function


@contextlib.contextmanager
def _in_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    """Puts a model in eval mode, and afterwards restores its mode, its state and the values of its tensors."""
    with state_kept(model), values_kept(model):
        with contextlib.suppress(NotImplementedError):  # an exported program keeps the mode that it was exported in
            model.eval()
        yield


def _facts_of(model: torch.nn.Module, inputs: Arguments) -> ModelFacts:
    weights = {key: tensor for module in model.modules() for key, tensor in learned_tensors(module).items()}
    tensors = [*weights.values(), *model.buffers()]
    # A frozen scripted model holds its weights as constants of its graph.
    is_hidden = not tensors and isinstance(model, sys.modules["torch"].jit.ScriptModule)
    return ModelFacts(
        device=str(next((tensor.device for tensor in [*tensors, *nested.tensors_in(inputs.args)]), "cpu")),
        params=None if is_hidden else sum(weight.numel() for weight in weights.values()),
        model_bytes=None if is_hidden else sum(map(bytes_of, tensors)),
        dtype=next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), None),
    )


def _device_named(name: str) -> torch.device:
    import torch

    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on the device's backend
        raise NotApplicableError(f"torch cannot use the device {name!r} ({describe(error)}).") from error
