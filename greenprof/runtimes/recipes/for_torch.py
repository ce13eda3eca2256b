"""The recipes for a torch module, among them its export to ONNX."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from greenprof.errors import ArgumentError, NotApplicableError
from greenprof.runtimes.recipes import onnx_steps, printed_code, protocol, torch_steps
from greenprof.runtimes.recipes.for_onnx import session_after
from greenprof.runtimes.recipes.protocol import ORIGINAL, Example
from greenprof.runtimes.recipes.torch_steps import Adapted, OnnxModule, cast_floats, threads_set
from greenprof.system.machine import usable_cores


class Export(NamedTuple):
    source: bytes
    output: object  # an example of the module's
    has_open_axes: bool


class TorchRecipes:
    def __init__(self, model: torch.nn.Module, examples: Sequence[Example], *, is_list: bool) -> None:
        self._model, self._examples, self._inputs = model, examples, examples[0].arguments
        self._given = printed_code.Given(examples[0], len(examples) if is_list else None)
        self._home = torch_steps.device_of(model)
        self._onnx_device = str(self._home) if self._home.type == "cuda" else "cpu"
        # An export is slow, so it is kept for the next recipe, and so is its failure.
        self._exports: dict[tuple[protocol.RecipeStep, ...], Export | Exception] = {}

    def check(self, recipe: str) -> None:
        protocol.parse(recipe, is_onnx=False)

    def apply(self, recipe: str) -> object:
        parsed = self._parsed(recipe)
        names = [step.name for step in parsed]
        if "onnx" not in names:
            return self._changed(parsed)
        if self._inputs == ((), {}):
            raise ArgumentError("Exporting to ONNX needs example inputs: transform(model, recipe, inputs).")
        source, output, _ = self._export(tuple(parsed[: names.index("onnx")]))

        def feeds() -> list[onnx_steps.Feeds]:
            exported = OnnxModule(onnx_steps.session_of(source, "cpu"), output)
            return [exported.feeds(*args, **kwargs) for _, (args, kwargs) in self._examples]

        return OnnxModule(session_after(parsed[names.index("onnx") :], source, feeds, self._onnx_device), output)

    def code(self, recipe: str) -> str:
        parsed, device = self._parsed(recipe), str(self._home)
        names = [step.name for step in parsed]
        if "onnx" not in names:
            return printed_code.for_module(parsed, self._given, device)
        export = self._export(tuple(parsed[: names.index("onnx")]))
        return printed_code.for_export(parsed, self._given, device, export.output, has_open_axes=export.has_open_axes)

    def usual(self) -> dict[str, str | None]:
        plan: dict[str, str | None] = dict.fromkeys([ORIGINAL, "channels_last", "int8"])
        if torch_steps.has_torchao() and torch_steps.has_own_int8(self._home):  # otherwise `int8` is torchao's
            plan["torchao_int8"] = None
        for kind in ("bf16", "fp16"):
            is_native = torch_steps.has_native(kind, self._home)
            plan[kind] = None if is_native else f"This device has no {kind} instructions, so it would be emulated."
        cores = usable_cores()
        counts = sorted({1, cores // 2, cores} - {0, torch.get_num_threads()}) if self._onnx_device == "cpu" else []
        threads = [f"threads={count}" for count in counts]
        return plan | dict.fromkeys([*threads, "prune", "onnx", "onnx+int8", "onnx+static_int8", "compile"])

    def likely_build_s(self, recipe: str) -> float:
        modules = len(list(self._model.modules()))
        millions = sum(weight.numel() for weight in self._model.parameters()) / 1e6
        seconds = 0.02 * millions
        if "compile" in recipe:
            seconds += 20 + 0.12 * modules
        if "onnx" in recipe and not self._exports:
            seconds += 4 + 0.04 * modules
        if "prune" in recipe or ("onnx" in recipe and "int8" in recipe):
            seconds += 0.5 + 0.15 * millions
        return seconds

    def for_settings(self, backend: str | None, precision: str | None, threads: int | None) -> str:
        if backend not in ("onnx", "onnxruntime"):
            return "+".join(filter(None, [precision, "compile" if backend == "compile" else None]))
        order = [precision, "onnx"] if precision in ("fp16", "bf16") else ["onnx", precision]
        return "+".join(filter(None, [*order, f"threads={threads}" if threads else None]))

    def _parsed(self, recipe: str) -> list[protocol.RecipeStep]:
        """Where torch has no INT8 of its own, that step is torchao's."""
        parsed = protocol.parse(recipe, is_onnx=False)
        in_torch = next((place for place, step in enumerate(parsed) if step.name == "onnx"), len(parsed))
        if torch_steps.has_own_int8(self._home) or not torch_steps.has_torchao():
            return parsed
        changed = [step._replace(name="torchao_int8") if step.name == "int8" else step for step in parsed[:in_torch]]
        return changed + parsed[in_torch:]

    def _changed(self, recipe: Sequence[protocol.RecipeStep]) -> torch.nn.Module:
        model = copy.deepcopy(self._model).eval()
        for step in recipe:
            model = torch_steps.STEPS[step.name](model, step.value)
        return model

    def _export(self, before: tuple[protocol.RecipeStep, ...]) -> Export:
        if before not in self._exports:
            try:
                module, (args, kwargs) = self._changed(before), copy.deepcopy(self._inputs)
                with torch.no_grad():
                    output = module(*args, **kwargs)
                source, has_open_axes = torch_steps.exported(module, self._inputs)
                self._exports[before] = Export(source, output, has_open_axes)
            except Exception as error:  # raised below
                self._exports[before] = error
        if isinstance(export := self._exports[before], Exception):
            raise export
        return export


# The recipes for a transformers model's `generate`: those whose copy can still generate.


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
