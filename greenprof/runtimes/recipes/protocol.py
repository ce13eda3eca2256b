"""Defines a recipe, which is steps joined by `+` such as `onnx+int8`, and what a model's recipes can be asked for."""

from typing import Any, NamedTuple, Protocol

from greenprof.errors import ArgumentError, suggestion
from greenprof.torch_utils.example_inputs import Arguments

ORIGINAL = "original"
_ON_BOTH = (ORIGINAL, "onnx", "fp32", "int8", "threads")
_ON_TORCH = (*_ON_BOTH, "bf16", "fp16", "channels_last", "torchao_int8", "prune", "compile")
_ON_ONNX = (*_ON_BOTH, "static_int8")


class Example(NamedTuple):
    """One example of a model's inputs, in two forms."""

    given: Any  # as the user wrote it
    arguments: Arguments  # as the model takes it


class Recipes(Protocol):
    """The recipes of one model, as `optimize`, `transform` and `sweep` use them."""

    def check(self, recipe: str) -> None:
        """Raises an ArgumentError if this is not a recipe for this kind of model."""

    def apply(self, recipe: str) -> object:
        """Makes a changed copy of the model, which is called as the original is."""

    def code(self, recipe: str) -> str:
        """Writes the body of a function that does the same without greenprof."""

    def usual(self) -> dict[str, str | None]:
        """Lists the recipes to try by default, cheapest first, each with any reason why it cannot work here."""

    def likely_build_s(self, recipe: str) -> float:
        """Guesses the time to apply a recipe, since neither an export nor a compilation can be stopped halfway."""

    def for_settings(self, backend: str | None, precision: str | None, threads: int | None) -> str:
        """Gives the recipe for a sweep's settings. It is empty where nothing has to change."""


class RecipeStep(NamedTuple):
    """One step of a recipe, such as `int8` or `threads=4`."""

    name: str
    value: float  # the number of threads, or the share to prune


def parse(recipe: str, *, is_onnx: bool) -> list[RecipeStep]:
    """Splits a recipe into steps. Those after `onnx` must be steps for an ONNX model."""
    if not isinstance(recipe, str):
        raise ArgumentError(f'A recipe is text, such as "onnx+int8", not {recipe!r:.80}.')
    steps = []
    for part in recipe.split("+"):
        name, _, text = part.strip().lower().replace("-", "_").partition("=")
        known = _ON_ONNX if is_onnx else _ON_TORCH
        if name not in known:
            raise ArgumentError(
                f"There is no step {name!r} for {'ONNX' if is_onnx else 'torch'}. {suggestion(name, known)}"
            )
        steps.append(RecipeStep(name, _value(name, text)))
        is_onnx = is_onnx or name == "onnx"
    return steps


def _value(name: str, text: str) -> float:
    try:
        if name == "threads" and 0 < int(text) <= 4096:
            return int(text)
        if name == "prune" and 0 < float(text or 0.2) < 1:
            return float(text or 0.2)
    except ValueError:
        pass
    if name in ("threads", "prune") or text:
        raise ArgumentError(f"Cannot use {name}={text}. Write threads=N, or prune=SHARE with a share between 0 and 1.")
    return 0
