"""Picks the runtime for a model, and sorts out whether its inputs are one example or several."""

import math
from typing import NamedTuple

from greenprof.errors import ArgumentError
from greenprof.runtimes.onnx_session import OnnxSession
from greenprof.runtimes.protocol import Runtime
from greenprof.runtimes.recipes.protocol import Example, Recipes
from greenprof.runtimes.torch_module import ExportedModule, PythonCallable, TorchModule, TransformersGenerate
from greenprof.torch_utils import nested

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


class Examples(NamedTuple):
    """The example inputs for one model. The first half calibrate a recipe, and the rest only check it."""

    runtime: Runtime  # on the first of them
    every: list[Example]
    is_list: bool

    @property
    def calibration(self) -> list[Example]:
        return self.every[: math.ceil(len(self.every) / 2)]

    def recipes(self) -> Recipes:
        return self.runtime.recipes(self.calibration, is_list=self.is_list)


def examples_for(model: object, inputs: object, device: str | None = None) -> Examples:
    """Reads a list as several examples, unless the model takes the list itself, as some take a list of images."""
    may_be_several = (
        isinstance(inputs, list)
        and inputs
        and all(any(True for _ in nested.leaves(one, nested.is_array)) for one in inputs)
    )
    if not may_be_several or _runs_on(model, inputs, device):
        runtime = runtime_for(model, inputs, device)
        return Examples(runtime, [Example(inputs, runtime.inputs)], False)
    assert isinstance(inputs, list)
    runtime = runtime_for(model, inputs[0], device)
    return Examples(runtime, [Example(one, runtime_for(runtime.model, one).inputs) for one in inputs], True)


def _runs_on(model: object, inputs: object, device: str | None) -> bool:
    try:
        runtime = runtime_for(model, inputs, device)
        args, kwargs = nested.with_copied_arrays(runtime.inputs)
        with runtime.borrowed(), runtime.calling():
            runtime.function(*args, **kwargs)
    except Exception:  # the model's own code may raise anything
        return False
    return True
