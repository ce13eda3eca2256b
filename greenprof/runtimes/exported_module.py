"""Runs what `transform(model, "onnx")` gives: a torch module that passes its calls to an ONNX Runtime session."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from greenprof.runtimes.onnx_session import OnnxSession, is_session
from greenprof.runtimes.protocol import ModelFacts, RuntimeLayers
from greenprof.runtimes.torch_module import TorchModule
from greenprof.torch_utils.example_inputs import is_module

if TYPE_CHECKING:
    from greenprof.runtimes.recipes.wrappers import OnnxModule


class ExportedModule(TorchModule):
    """It is called as a module, and described as a session."""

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
