"""Picks the runtime for a model."""

from greenprof.errors import ArgumentError
from greenprof.runtimes.exported_module import ExportedModule
from greenprof.runtimes.onnx_session import OnnxSession
from greenprof.runtimes.protocol import Runtime
from greenprof.runtimes.python_callable import PythonCallable
from greenprof.runtimes.torch_module import TorchModule
from greenprof.runtimes.transformers_generate import TransformersGenerate

# The first that accepts a model runs it, so a special case comes before the general one.
RUNTIMES: list[type[Runtime]] = [OnnxSession, ExportedModule, TorchModule, TransformersGenerate, PythonCallable]


def runtime_for(model: object, inputs: object, device: str | None = None) -> Runtime:
    for kind in RUNTIMES:
        if kind.accepts(model):
            return kind(model, inputs, device)
    raise ArgumentError(
        f"greenprof cannot run a {type(model).__name__}. "
        "Give a function, a torch module, an .onnx file or an ONNX Runtime session."
    )
