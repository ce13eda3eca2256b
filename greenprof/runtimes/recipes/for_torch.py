"""The recipes for a torch module, among them its export to ONNX."""

import contextlib
import copy
import functools
import importlib.util
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeGuard, TypeVar, cast

import torch
from torch.nn import Module

from greenprof.errors import ArgumentError, NotApplicableError, require, warnings_ignored
from greenprof.runtimes import ort_sessions
from greenprof.runtimes.ort_sessions import Feeds, Session
from greenprof.runtimes.recipes import printed_code, protocol
from greenprof.runtimes.recipes.for_onnx import quietly, session_after
from greenprof.runtimes.recipes.protocol import ORIGINAL, Example
from greenprof.system.machine import usable_cores
from greenprof.torch_utils import nested
from greenprof.torch_utils.example_inputs import Arguments
from greenprof.torch_utils.nested import tensors_in


class Export(NamedTuple):
    source: bytes
    output: object  # an example of the module's
    has_open_axes: bool


class TorchRecipes:
    def __init__(self, model: torch.nn.Module, examples: Sequence[Example], *, is_list: bool) -> None:
        self._model, self._examples, self._inputs = model, examples, examples[0].arguments
        self._given = printed_code.Given(examples[0], len(examples) if is_list else None)
        self._home = device_of(model)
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

        def feeds() -> list[ort_sessions.Feeds]:
            exported = OnnxModule(ort_sessions.session_of(source, "cpu"), output)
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
        if has_torchao() and has_own_int8(self._home):  # otherwise `int8` is torchao's
            plan["torchao_int8"] = None
        for kind in ("bf16", "fp16"):
            is_native = has_native(kind, self._home)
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
        if has_own_int8(self._home) or not has_torchao():
            return parsed
        changed = [step._replace(name="torchao_int8") if step.name == "int8" else step for step in parsed[:in_torch]]
        return changed + parsed[in_torch:]

    def _changed(self, recipe: Sequence[protocol.RecipeStep]) -> torch.nn.Module:
        model = copy.deepcopy(self._model).eval()
        for step in recipe:
            model = STEPS[step.name](model, step.value)
        return model

    def _export(self, before: tuple[protocol.RecipeStep, ...]) -> Export:
        if before not in self._exports:
            try:
                module, (args, kwargs) = self._changed(before), copy.deepcopy(self._inputs)
                with torch.no_grad():
                    output = module(*args, **kwargs)
                source, has_open_axes = exported(module, self._inputs)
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


_WEIGHTED = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
_QUANTISABLE = {torch.nn.Linear, torch.nn.LSTM, torch.nn.GRU}


def _layers(model: Module, kinds: Iterable[type], what: str) -> list[Module]:
    if not (found := [module for module in model.modules() if isinstance(module, tuple(kinds))]):
        raise NotApplicableError(f"The model has no {what}.")
    return found


def device_of(model: Module) -> torch.device:
    return next((tensor.device for tensor in (*model.parameters(), *model.buffers())), torch.device("cpu"))


def has_native(name: str, device: torch.device) -> bool:
    """Without instructions for it, a 16-bit type is emulated, at many times the cost."""
    if device.type == "cpu":
        check = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", None)
        return bool(check and torch.backends.mkldnn.is_available() and check())
    return name == "fp16" or device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def channels_last(model: Module) -> Module:
    _layers(model, [torch.nn.Conv2d], "2-D convolutions")
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def has_own_int8(device: torch.device) -> bool:
    return device.type == "cpu" and hasattr(
        getattr(getattr(torch, "ao", None), "quantization", None), "quantize_dynamic"
    )


def has_torchao() -> bool:
    return importlib.util.find_spec("torchao") is not None


def torchao_int8(model: Module) -> Module:
    _layers(model, [torch.nn.Linear], "linear layers")
    with quietly():
        quantization = require("torchao.quantization", "torchao")
        # By default it would change the settings of torch's compiler for the whole process.
        quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    return model


def dynamic_int8(model: Module) -> Module:
    """Deprecated in favour of torchao, but the only INT8 in torch itself, and the only one fast without compiling."""
    _layers(model, _QUANTISABLE, "linear or recurrent layers")
    if not has_own_int8(device_of(model)):
        raise NotApplicableError("This torch has no dynamic INT8 for this device. Run: pip install torchao")
    holder = torch.nn.Sequential(model)  # only children are swapped
    with warnings_ignored(), _with_an_engine():
        return torch.ao.quantization.quantize_dynamic(holder, _QUANTISABLE, inplace=True)[0]


@contextlib.contextmanager
def _with_an_engine() -> Iterator[None]:
    """On Apple silicon torch chooses none. Packing the weights needs one, and running the packed layers does not."""
    settings = torch.backends.quantized
    if settings.engine != "none" or "qnnpack" not in settings.supported_engines:
        yield
        return
    settings.engine = "qnnpack"
    try:
        yield
    finally:
        with contextlib.suppress(RuntimeError):  # newer versions of torch refuse to go back to none
            settings.engine = "none"


def prune(model: Module, amount: float) -> Module:
    from torch.nn.utils import prune as pruning

    for layer in _layers(model, _WEIGHTED, "linear or convolution layers"):
        pruning.remove(pruning.l1_unstructured(layer, "weight", amount), "weight")
    return model


STEPS: dict[str, Callable[[Module, float], Module]] = {
    ORIGINAL: lambda model, _: model,
    "fp32": lambda model, _: model.float(),
    "bf16": lambda model, _: Adapted(model.to(torch.bfloat16), dtype=torch.bfloat16),
    "fp16": lambda model, _: Adapted(model.to(torch.float16), dtype=torch.float16),
    "channels_last": lambda model, _: channels_last(model),
    "int8": lambda model, _: dynamic_int8(model),
    "torchao_int8": lambda model, _: torchao_int8(model),
    "prune": prune,
    "compile": lambda model, _: cast(Module, torch.compile(model)),
    "threads": lambda model, count: Adapted(model, threads=int(count)),
}


def exported(model: Module, inputs: Arguments) -> tuple[bytes, bool]:
    """The module as an ONNX model, and whether its batch axis and the length of its integer inputs stayed open."""
    require("onnxscript", "greenprof[onnx]")
    tensors, auto = tuple(tensors_in(in_fixed_order(inputs))), torch.export.Dim.AUTO
    axes = tuple(dict.fromkeys(range(min(t.dim(), 1 if t.is_floating_point() else 2)), auto) for t in tensors)
    flat, names = Flattened(model, inputs).eval(), [f"input_{number}" for number in range(len(tensors))]
    export = functools.partial(torch.onnx.export, flat, tensors, dynamo=True, input_names=names, verbose=False)
    with quietly(), contextlib.redirect_stderr(io.StringIO()):
        try:
            program, has_open_axes = export(dynamic_shapes=(axes,)), True
        except (RuntimeError, ValueError):  # some models can be exported with fixed shapes only
            program, has_open_axes = export(), False
    assert program is not None  # only the legacy exporter gives nothing
    proto = program.model_proto
    del proto.graph.value_info[:]  # stale shapes stop the quantiser
    return bytes(proto.SerializeToString()), has_open_axes


# Modules that let a changed model take and give what the original did.

Tree = TypeVar("Tree")


class Adapted(torch.nn.Module):
    """Converts the inputs for a model, and its outputs back; or sets torch's threads for the call."""

    def __init__(self, model: torch.nn.Module, *, dtype: torch.dtype | None = None, threads: int | None = None) -> None:
        super().__init__()
        self.model, self.dtype, self.threads = model, dtype, threads
        self.training = model.training

    def forward(self, *args: object, **kwargs: object) -> object:
        if self.dtype:
            args, kwargs = cast_floats((args, kwargs), self.dtype)
            return cast_floats(self.model(*args, **kwargs), torch.float32)
        with threads_set(self.threads):
            return self.model(*args, **kwargs)


@contextlib.contextmanager
def threads_set(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def cast_floats(value: Tree, dtype: torch.dtype) -> Tree:
    return nested.mapped(lambda t: t.to(dtype) if t.is_floating_point() else t, value, nested.is_tensor)


def in_fixed_order(inputs: Arguments) -> Arguments:
    """ONNX inputs are numbered, so the order in which keywords were written must not matter."""
    return Arguments(inputs.args, dict(sorted(inputs.kwargs.items())))


class Flattened(torch.nn.Module):
    """Tensors in and tensors out, which is all that ONNX has. Other arguments stay as in the example."""

    def __init__(self, model: torch.nn.Module, example: Arguments) -> None:
        super().__init__()
        self.model = model
        self._template = nested.mapped(lambda _: _Slot(), in_fixed_order(example), nested.is_tensor)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = iter(tensors)
        args, kwargs = nested.mapped(lambda _: next(given), self._template, _is_slot)
        return tuple(nested.tensors_in(self.model(*args, **kwargs)))


class OnnxModule(torch.nn.Module):
    """An ONNX Runtime session that is called like the module that it was exported from."""

    def __init__(self, session: Session, example_output: object) -> None:
        super().__init__()
        self.session = session
        self._names = [entry.name for entry in session.get_inputs()]
        # Whatever is not a tensor, such as a cache, does not come out of ONNX.
        self._template = nested.mapped(
            lambda leaf: leaf.new_empty(0) if nested.is_tensor(leaf) else None, [example_output], nested.is_leaf
        )
        self.eval()

    def feeds(self, *args: object, **kwargs: object) -> Feeds:
        return {name: tensor.cpu().numpy() for name, tensor in self._tensors(args, kwargs).items()}

    def forward(self, *args: object, **kwargs: object) -> object:
        tensors = self._tensors(args, kwargs)
        if ort_sessions.device_of(self.session) == "cuda" and tensors and all(one.is_cuda for one in tensors.values()):
            results = iter(self.run_in_place(tensors))
        else:
            results = map(torch.from_numpy, self.session.run(None, self.feeds(*args, **kwargs)))
        return nested.mapped(lambda old: next(results).to(old.device), self._template, nested.is_tensor)[0]

    def run_in_place(self, tensors: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        """The session reads the tensors where they are, and its outputs stay on that device."""
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        home, binding = next(iter(tensors.values())).device, self.session.io_binding()
        device = home.type, home.index or 0
        for name, tensor in tensors.items():
            dtype = torch.empty(0, dtype=tensor.dtype).numpy().dtype
            binding.bind_input(name, *device, dtype, tuple(tensor.shape), tensor.data_ptr())
        if home.type == "cuda":  # the session has a stream of its own
            torch.cuda.current_stream(home).synchronize()
        outputs = ort_sessions.run_bound(self.session, binding, device)
        can_share = (hasattr(one, "__dlpack__") and one.data_type() != "tensor(bool)" for one in outputs)
        return [
            torch.from_dlpack(one) if shares else torch.from_numpy(one.numpy().copy())
            for one, shares in zip(outputs, can_share, strict=True)
        ]

    def _tensors(self, args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, torch.Tensor]:
        tensors = nested.tensors_in(in_fixed_order(Arguments(args, kwargs)))
        by_name = {f"input_{number}": tensor for number, tensor in enumerate(tensors)}
        return {name: by_name[name].detach() for name in self._names}


class _Slot:
    """Where a tensor stood."""


def _is_slot(value: object) -> TypeGuard[_Slot]:
    return isinstance(value, _Slot)
