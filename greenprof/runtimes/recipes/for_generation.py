"""The recipes for a transformers model's `generate`: those whose copy can still generate."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from greenprof.errors import NotApplicableError
from greenprof.runtimes.recipes import printed_code
from greenprof.runtimes.recipes.for_torch import TorchRecipes
from greenprof.runtimes.recipes.protocol_protocol import Example
from greenprof.runtimes.recipes.wrappers import Adapted, cast_floats, threads_set


class _Generate(functools.partial[Any]):
    """Being a partial, it is still known for a model's `generate`."""

    dtype: torch.dtype | None = None
    threads: int | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = cast_floats((args, kwargs), self.dtype) if self.dtype else (args, kwargs)
        with threads_set(self.threads):
            return super().__call__(*args, **kwargs)


class GenerationRecipes(TorchRecipes):
    def __init__(
        self, model: torch.nn.Module, generate: Callable[..., object], examples: Sequence[Example], *, is_list: bool
    ) -> None:
        super().__init__(model, examples, is_list=is_list)
        self._bound = generate if isinstance(generate, functools.partial) else functools.partial(generate)

    def apply(self, recipe: str) -> Any:
        parsed = self._parsed(recipe)
        if any(step.name == "onnx" for step in parsed):
            raise NotApplicableError("An ONNX export is one forward pass, so it cannot generate.")
        model: Any = self._changed([step for step in parsed if step.name != "compile"])
        dtype = threads = None
        while isinstance(model, Adapted):
            dtype, threads, model = dtype or model.dtype, threads or model.threads, model.model
        if any(step.name == "compile" for step in parsed):
            model.forward = torch.compile(model.forward)
        generate = _Generate(model.generate, *self._bound.args, **self._bound.keywords)
        generate.dtype, generate.threads = dtype, threads
        return generate

    def code(self, recipe: str) -> str:
        has_settings = bool(self._bound.keywords)
        return printed_code.for_generation(
            self._parsed(recipe), self._given, str(self._home), has_settings=has_settings
        )

    def usual(self) -> dict[str, str | None]:
        """Compiling is left out, since a growing cache makes it compile again and again."""
        unfit = ("onnx", "compile", "channels_last")
        return {name: why for name, why in super().usual().items() if not any(word in name for word in unfit)}
