"""Runs the `generate` method of a transformers model, in eval and inference mode."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from greenprof.runtimes.protocol import ModelFacts
from greenprof.runtimes.python_callable import PythonCallable
from greenprof.runtimes.recipes.protocol_protocol import Example, Recipes
from greenprof.runtimes.torch_module import facts_of, in_eval_mode

if TYPE_CHECKING:
    import torch


class TransformersGenerate(PythonCallable):
    def __init__(self, model: Callable[..., object], inputs: object, device: str | None) -> None:
        super().__init__(model, inputs, device)
        self._owner: torch.nn.Module = _unwrapped(model).__self__  # type: ignore[attr-defined]

    @staticmethod
    def accepts(model: object) -> bool:
        method = _unwrapped(model)
        owner = getattr(method, "__self__", None)
        return getattr(method, "__name__", "") == "generate" and hasattr(owner, "generation_config")

    def facts(self, *, with_layers: bool) -> ModelFacts:
        return facts_of(self._owner, self.inputs)

    def recipes(self, examples: Sequence[Example] = (), *, is_list: bool = False) -> Recipes:
        from greenprof.runtimes.recipes.for_generation import GenerationRecipes

        return GenerationRecipes(self._owner, self.function, examples or [Example(None, self.inputs)], is_list=is_list)

    def borrowed(self) -> contextlib.AbstractContextManager[object]:
        return in_eval_mode(self._owner)

    def calling(self) -> contextlib.AbstractContextManager[object]:
        return sys.modules["torch"].inference_mode()


def _unwrapped(function: object) -> object:
    while isinstance(function, functools.partial):
        function = function.func
    return function
