"""Several example inputs for one model. Some calibrate a recipe, and the rest only check it."""

import math
from typing import NamedTuple

from greenprof.runtimes.protocol import Runtime
from greenprof.runtimes.recipes.protocol_protocol import Example, Recipes
from greenprof.runtimes.registry import runtime_for
from greenprof.torch_utils import nested


class Examples(NamedTuple):
    runtime: Runtime  # on the first of them
    every: list[Example]
    is_list: bool

    @property
    def calibration(self) -> list[Example]:
        return self.every[: math.ceil(len(self.every) / 2)]

    def recipes(self) -> Recipes:
        return self.runtime.recipes(self.calibration, is_list=self.is_list)


def examples_for(model: object, inputs: object, device: str | None = None) -> Examples:
    """A list is several examples, unless the model takes the list itself, as some take a list of images."""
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
