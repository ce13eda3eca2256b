"""What `optimize`, `transform` and `sweep` need in order to change one model."""

from typing import Any, NamedTuple, Protocol

from greenprof.torch_utils.example_inputs import Arguments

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
