"""Runs any Python callable."""

from collections.abc import Callable

from greenprof.errors import ArgumentError
from greenprof.runtimes import module_layers
from greenprof.runtimes.protocol import ModelFacts, Runtime, RuntimeLayers
from greenprof.torch_utils.example_inputs import as_arguments


class PythonCallable(Runtime):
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
