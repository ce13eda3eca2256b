"""A recipe is steps joined by `+`, such as `onnx+int8` or `channels_last+compile`."""

from typing import Any, NamedTuple, Protocol

from greenprof.errors import ArgumentError, suggestion
from greenprof.torch_utils.example_inputs import Arguments

# What `optimize`, `transform` and `sweep` need in order to change one model.

ORIGINAL = "original"


class Example(NamedTuple):
    given: Any  # as the user wrote it
    arguments: Arguments  # as the model takes it


class Recipes(Protocol):
    def check(self, recipe: str) -> None:
        """Raise an ArgumentError if this is not a recipe for this kind of model."""

    def apply(self, recipe: str) -> object:
        """A changed copy that is called as the original is."""

    def code(self, recipe: str) -> str:
        """Code that does the same without greenprof."""

    def usual(self) -> dict[str, str | None]:
        """The recipes to try by default, cheapest first, each with the reason why it cannot work here, if any."""

    def likely_build_s(self, recipe: str) -> float:
        """A rough time to apply it, since neither an export nor a compilation can be stopped halfway."""

    def for_settings(self, backend: str | None, precision: str | None, threads: int | None) -> str:
        """The recipe that gives a sweep's settings. It is empty where nothing has to change."""


# A recipe is steps joined by `+`, such as `onnx+int8` or `channels_last+compile`.

_ON_TORCH = (
    ORIGINAL,
    "fp32",
    "bf16",
    "fp16",
    "channels_last",
    "int8",
    "torchao_int8",
    "prune",
    "compile",
    "threads",
    "onnx",
)
_ON_ONNX = (ORIGINAL, "onnx", "fp32", "int8", "static_int8", "threads")


class RecipeStep(NamedTuple):
    name: str
    value: float  # the number of threads, or the share to prune


def parse(recipe: str, *, is_onnx: bool) -> list[RecipeStep]:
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
