"""The recipes for an ONNX model."""

from collections.abc import Callable, Sequence

from greenprof.errors import ArgumentError
from greenprof.runtimes.recipes import onnx_steps, printed_code, protocol
from greenprof.runtimes.recipes.onnx_steps import Feeds, Session, Source
from greenprof.runtimes.recipes.protocol import ORIGINAL, Example
from greenprof.system.machine import usable_cores


class OnnxRecipes:
    def __init__(
        self, source: Source, examples: Sequence[Example], device: str, is_list: bool, is_session: bool
    ) -> None:
        self._source, self._device, self._is_session = source, device, is_session
        self._feeds: list[Feeds] = [example.arguments.kwargs for example in examples]
        self._given = printed_code.Given(examples[0], len(examples) if is_list else None)

    def check(self, recipe: str) -> None:
        protocol.parse(recipe, is_onnx=True)

    def apply(self, recipe: str) -> Session:
        return session_after(protocol.parse(recipe, is_onnx=True), self._source, lambda: self._feeds, self._device)

    def code(self, recipe: str) -> str:
        parsed = protocol.parse(recipe, is_onnx=True)
        return printed_code.for_onnx(parsed, self._given, self._device, is_session=self._is_session)

    def usual(self) -> dict[str, str | None]:
        cores = usable_cores()
        counts = sorted({1, cores // 2} - {0, cores}) if self._device == "cpu" else []
        return dict.fromkeys([ORIGINAL, *(f"threads={count}" for count in counts), "int8", "static_int8"])

    def likely_build_s(self, recipe: str) -> float:
        return 2.0 if "int8" in recipe else 0.2

    def for_settings(self, backend: str | None, precision: str | None, threads: int | None) -> str:
        if backend in ("torch", "compile"):
            raise ArgumentError(f"An ONNX model cannot run on the backend {backend!r}.")
        return "+".join(filter(None, ["onnx", precision, f"threads={threads}" if threads else None]))


def session_after(
    recipe: Sequence[protocol.RecipeStep], source: Source, feeds: Callable[[], list[Feeds]], device: str
) -> Session:
    """`feeds` is called only where a step needs inputs to calibrate on."""
    threads = None
    for step in recipe:
        if step.name in ("int8", "static_int8"):
            source = onnx_steps.quantised(source, feeds() if step.name == "static_int8" else None)
        elif step.name == "threads":
            threads = int(step.value)
    return onnx_steps.session_of(source, device, threads)
