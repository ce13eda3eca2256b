"""Changes to a torch module. Each is given a copy that it may alter."""

import contextlib
import functools
import importlib.util
import io
from collections.abc import Callable, Iterable, Iterator
from typing import TypeGuard, TypeVar, cast

import torch
from torch.nn import Module

from greenprof.errors import NotApplicableError, require, warnings_ignored
from greenprof.runtimes.recipes import onnx_steps
from greenprof.runtimes.recipes.onnx_steps import Feeds, Session
from greenprof.runtimes.recipes.protocol import ORIGINAL
from greenprof.torch_utils import nested
from greenprof.torch_utils.example_inputs import Arguments
from greenprof.torch_utils.nested import tensors_in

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
    with onnx_steps.quietly():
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
    with onnx_steps.quietly(), contextlib.redirect_stderr(io.StringIO()):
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
        if onnx_steps.device_of(self.session) == "cuda" and tensors and all(one.is_cuda for one in tensors.values()):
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
        outputs = onnx_steps.run_bound(self.session, binding, device)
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
