"""Changes to a torch module. Each is given a copy that it may alter."""

import contextlib
import functools
import importlib.util
import io
from collections.abc import Callable, Iterable, Iterator
from typing import cast

import torch
from torch.nn import Module

from greenprof.errors import NotApplicableError, require, warnings_ignored
from greenprof.runtimes.recipes import onnx_steps
from greenprof.runtimes.recipes.protocol_protocol import ORIGINAL
from greenprof.runtimes.recipes.wrappers import Adapted, Flattened, in_fixed_order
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
