"""Applies recipes to a torch module or to a model's `generate`, among them the export to ONNX."""

import contextlib
import copy
import functools
import importlib.util
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeGuard, TypeVar, cast

import torch
from torch.nn import Module
from torch.nn.utils import prune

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

_WEIGHTED = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
_QUANTISABLE = {torch.nn.Linear, torch.nn.LSTM, torch.nn.GRU}

Tree = TypeVar("Tree")
Steps = tuple[protocol.RecipeStep, ...]


class _Export(NamedTuple):
    """A module as an ONNX model."""

    source: bytes
    output: object  # an example of the module's
    has_open_axes: bool  # whether the batch axis, and the length of integer inputs, stayed symbolic


class TorchRecipes:
    """The `Recipes` of a torch module. Each gives a changed copy, or a module that wraps an ONNX session."""

    def __init__(self, model: Module, examples: Sequence[Example], *, is_list: bool) -> None:
        self._model, self._examples, self._inputs = model, examples, examples[0].arguments
        self._given = printed_code.Given(examples[0], len(examples) if is_list else None)
        self._home = _device_of(model)
        self._onnx_device = str(self._home) if self._home.type == "cuda" else "cpu"
        # An export is slow, so it is kept for the next recipe, and so is its failure.
        self._exports: dict[Steps, _Export | Exception] = {}

    def check(self, recipe: str) -> None:
        protocol.parse(recipe, is_onnx=False)

    def apply(self, recipe: str) -> object:
        on_torch, on_onnx = self._parsed(recipe)
        if not on_onnx:
            return self._changed(on_torch)
        if self._inputs == ((), {}):
            raise ArgumentError("Exporting to ONNX needs example inputs: transform(model, recipe, inputs).")
        source, output, _ = self._export(on_torch)

        def feeds() -> list[ort_sessions.Feeds]:
            module = OnnxModule(ort_sessions.session_of(source, "cpu"), output)
            return [module.feeds(*args, **kwargs) for _, (args, kwargs) in self._examples]

        return OnnxModule(session_after(on_onnx, source, feeds, self._onnx_device), output)

    def code(self, recipe: str) -> str:
        (on_torch, on_onnx), device = self._parsed(recipe), str(self._home)
        if not on_onnx:
            return printed_code.for_module(on_torch, device)
        _, output, has_open_axes = self._export(on_torch)
        return printed_code.for_export(on_torch, on_onnx, self._given, device, output, has_open_axes=has_open_axes)

    def usual(self) -> dict[str, str | None]:
        plan: dict[str, str | None] = dict.fromkeys([ORIGINAL, "channels_last", "int8"])
        if _has_torchao() and _has_own_int8(self._home):  # otherwise `int8` is torchao's
            plan["torchao_int8"] = None
        for kind in ("bf16", "fp16"):
            is_native = _has_native(kind, self._home)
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

    def _parsed(self, recipe: str) -> tuple[Steps, Steps]:
        """Splits a recipe where `onnx` begins. Where torch has no INT8 of its own, that step becomes torchao's."""
        steps = tuple(protocol.parse(recipe, is_onnx=False))
        on_torch = tuple(itertools.takewhile(lambda step: step.name != "onnx", steps))
        if not _has_own_int8(self._home) and _has_torchao():
            on_torch = tuple(step._replace(name="torchao_int8") if step.name == "int8" else step for step in on_torch)
        if on_onnx := steps[
            len(on_torch) :
        ]:  # it would take every core, and win by that alone. A later step overrides it.
            on_onnx = (protocol.RecipeStep("threads", torch.get_num_threads()), *on_onnx)
        return on_torch, on_onnx

    def _changed(self, recipe: Sequence[protocol.RecipeStep]) -> Module:
        model = copy.deepcopy(self._model).eval()
        for step in recipe:
            model = _after_step(model, step)
        return model

    def _export(self, before: Steps) -> _Export:
        """Exports the model as it is after the steps `before`."""
        if before not in self._exports:
            try:
                self._exports[before] = _exported(self._changed(before), self._inputs)
            except Exception as error:  # raised below
                self._exports[before] = error
        if isinstance(export := self._exports[before], Exception):
            raise export
        return export


class _Generate(functools.partial[Any]):
    """A model's `generate` with its type and threads set. Being a partial, it is still recognised as a `generate`."""

    dtype: torch.dtype | None = None
    threads: int | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _cast_floats((args, kwargs), self.dtype) if self.dtype else (args, kwargs)
        with _threads_set(self.threads):
            return super().__call__(*args, **kwargs)


class GenerationRecipes(TorchRecipes):
    """The `Recipes` of a transformers model's `generate`, which are those whose copy can still generate."""

    def __init__(
        self, model: Module, generate: Callable[..., object], examples: Sequence[Example], *, is_list: bool
    ) -> None:
        super().__init__(model, examples, is_list=is_list)
        self._is_partial = isinstance(generate, functools.partial)
        self._bound = generate if isinstance(generate, functools.partial) else functools.partial(generate)

    def apply(self, recipe: str) -> Any:
        parsed, on_onnx = self._parsed(recipe)
        if on_onnx:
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
        steps, has_settings = self._parsed(recipe)[0], self._is_partial
        return printed_code.for_generation(steps, str(self._home), has_settings=has_settings)

    def usual(self) -> dict[str, str | None]:
        """Lists the recipes that suit generation. A growing cache would make `compile` compile again and again."""
        unfit = ("onnx", "compile", "channels_last")
        return {name: why for name, why in super().usual().items() if not any(word in name for word in unfit)}


def _after_step(model: Module, step: protocol.RecipeStep) -> Module:
    """Applies one step to a copy of the model, which it may alter."""
    match step.name:
        case "fp32":
            return model.float()
        case "bf16" | "fp16":
            dtype = torch.bfloat16 if step.name == "bf16" else torch.float16
            return Adapted(model.to(dtype), dtype=dtype)
        case "channels_last":
            _layers(model, [torch.nn.Conv2d], "2-D convolutions")
            return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        case "int8":
            return _dynamic_int8(model)
        case "torchao_int8":
            return _torchao_int8(model)
        case "compile":
            return cast(Module, torch.compile(model))
        case "threads":
            return Adapted(model, threads=int(step.value))
        case "prune":
            for layer in _layers(model, _WEIGHTED, "linear or convolution layers"):
                prune.remove(prune.l1_unstructured(layer, "weight", step.value), "weight")
    return model


def _device_of(model: Module) -> torch.device:
    return next((tensor.device for tensor in (*model.parameters(), *model.buffers())), torch.device("cpu"))


def _layers(model: Module, kinds: Iterable[type], what: str) -> list[Module]:
    """Finds the layers of these kinds. A step does not apply to a model that has none."""
    if not (found := [module for module in model.modules() if isinstance(module, tuple(kinds))]):
        raise NotApplicableError(f"The model has no {what}.")
    return found


def _has_native(name: str, device: torch.device) -> bool:
    """Tells whether a device has instructions for a 16-bit type. Without them it is emulated, which is far slower."""
    if device.type == "cpu":
        check = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", None)
        return bool(check and torch.backends.mkldnn.is_available() and check())
    return name == "fp16" or device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def _has_own_int8(device: torch.device) -> bool:
    quantization = getattr(getattr(torch, "ao", None), "quantization", None)
    return device.type == "cpu" and hasattr(quantization, "quantize_dynamic")


def _has_torchao() -> bool:
    return importlib.util.find_spec("torchao") is not None


def _torchao_int8(model: Module) -> Module:
    _layers(model, [torch.nn.Linear], "linear layers")
    with quietly():
        quantization = require("torchao.quantization", "torchao")
        # By default it would change the settings of torch's compiler for the whole process.
        quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    return model


def _dynamic_int8(model: Module) -> Module:
    """Applies torch's own INT8. It is deprecated in favour of torchao, but is the only one that is fast uncompiled."""
    _layers(model, _QUANTISABLE, "linear or recurrent layers")
    if not _has_own_int8(_device_of(model)):
        raise NotApplicableError("This torch has no dynamic INT8 for this device. Run: pip install torchao")
    parent = torch.nn.Sequential(model)  # only children are swapped
    with warnings_ignored(), _with_an_engine():
        return torch.ao.quantization.quantize_dynamic(parent, _QUANTISABLE, inplace=True)[0]


@contextlib.contextmanager
def _with_an_engine() -> Iterator[None]:
    """Chooses a quantisation engine where torch has none, as on Apple silicon. Only packing the weights needs one."""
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


def _exported(model: Module, inputs: Arguments) -> _Export:
    """Exports a module to ONNX, with symbolic axes if it allows them."""
    args, kwargs = nested.with_copied_arrays(inputs)
    with torch.no_grad():
        output = model(*args, **kwargs)
    require("onnxscript", "greenprof[onnx]")
    tensors, auto = tuple(tensors_in(_in_fixed_order(inputs))), torch.export.Dim.AUTO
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
    return _Export(bytes(proto.SerializeToString()), output, has_open_axes)


class Adapted(Module):
    """Wraps a model, to convert its inputs to `dtype` and its outputs back, or to set torch's threads for a call."""

    def __init__(self, model: Module, *, dtype: torch.dtype | None = None, threads: int | None = None) -> None:
        super().__init__()
        self.model, self.dtype, self.threads = model, dtype, threads
        self.training = model.training

    def forward(self, *args: object, **kwargs: object) -> object:
        if self.dtype:
            args, kwargs = _cast_floats((args, kwargs), self.dtype)
            return _cast_floats(self.model(*args, **kwargs), torch.float32)
        with _threads_set(self.threads):
            return self.model(*args, **kwargs)


@contextlib.contextmanager
def _threads_set(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _cast_floats(value: Tree, dtype: torch.dtype) -> Tree:
    return nested.mapped(lambda t: t.to(dtype) if t.is_floating_point() else t, value, nested.is_tensor)


def _in_fixed_order(inputs: Arguments) -> Arguments:
    """Sorts the keywords. ONNX inputs are numbered, so the order in which they were written must not matter."""
    return Arguments(inputs.args, dict(sorted(inputs.kwargs.items())))


class Flattened(Module):
    """Wraps a model so that it takes and gives only tensors, as ONNX does. Other arguments stay as in the example."""

    def __init__(self, model: Module, example: Arguments) -> None:
        super().__init__()
        self.model = model
        self._template = nested.mapped(lambda _: _Slot(), _in_fixed_order(example), nested.is_tensor)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = iter(tensors)
        args, kwargs = nested.mapped(lambda _: next(given), self._template, _is_slot)
        return tuple(tensors_in(self.model(*args, **kwargs)))


class OnnxModule(Module):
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
        """Converts a call's arguments to the arrays that the session takes."""
        return {name: tensor.cpu().numpy() for name, tensor in self._tensors(args, kwargs).items()}

    def forward(self, *args: object, **kwargs: object) -> object:
        tensors = self._tensors(args, kwargs)
        if ort_sessions.device_of(self.session) == "cuda" and tensors and all(one.is_cuda for one in tensors.values()):
            results = iter(self.run_in_place(tensors))
        else:
            results = map(torch.from_numpy, self.session.run(None, self.feeds(*args, **kwargs)))
        return nested.mapped(lambda old: next(results).to(old.device), self._template, nested.is_tensor)[0]

    def run_in_place(self, tensors: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        """Runs the session on tensors where they are. Its outputs stay on that device."""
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
        tensors = tensors_in(_in_fixed_order(Arguments(args, kwargs)))
        by_name = {f"input_{number}": tensor for number, tensor in enumerate(tensors)}
        return {name: by_name[name].detach() for name in self._names}


class _Slot:
    """Marks the place of a tensor in a template of arguments."""


def _is_slot(value: object) -> TypeGuard[_Slot]:
    return isinstance(value, _Slot)
