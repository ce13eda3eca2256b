"""The recipes for an ONNX model."""

from collections.abc import Callable, Sequence

from greenprof.errors import ArgumentError
from greenprof.runtimes.recipes import onnx_steps, steps
from greenprof.runtimes.recipes.onnx_steps import Feeds, Session, Source
from greenprof.runtimes.recipes.protocol import ORIGINAL
from greenprof.system.machine import usable_cores


class OnnxRecipes:
    def __init__(self, source: Source, feeds: Feeds, device: str) -> None:
        self._source, self._feeds, self._device = source, feeds, device

    def check(self, recipe: str) -> None:
        steps.parse(recipe, is_onnx=True)

    def apply(self, recipe: str) -> Session:
        return session_after(steps.parse(recipe, is_onnx=True), self._source, lambda: self._feeds, self._device)

    def code(self, recipe: str) -> str:
        return steps.code(recipe, is_onnx=True, device=self._device)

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


def session_after(recipe: Sequence[steps.Step], source: Source, feeds: Callable[[], Feeds], device: str) -> Session:
    """`feeds` is called only where a step needs inputs to calibrate on."""
    threads = None
    for step in recipe:
        if step.name in ("int8", "static_int8"):
            source = onnx_steps.quantised(source, feeds() if step.name == "static_int8" else None)
        elif step.name == "threads":
            threads = int(step.value)
    return onnx_steps.session_of(source, device, threads)
