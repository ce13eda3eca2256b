"""Changes to a torch module. Each is given a copy that it may alter."""

import warnings
from typing import Any

import torch

from greenprof.errors import NotApplicableError
from greenprof.runtimes.recipes.wrappers import Adapted

_WEIGHTED = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
_QUANTISABLE = {torch.nn.Linear, torch.nn.LSTM, torch.nn.GRU}


def _layers(model: Any, kinds: Any, what: str) -> list[Any]:
    if not (found := [module for module in model.modules() if isinstance(module, tuple(kinds))]):
        raise NotApplicableError(f"The model has no {what}.")
    return found


def device_of(model: Any) -> Any:
    return next((tensor.device for tensor in (*model.parameters(), *model.buffers())), torch.device("cpu"))


def lower_precision(model: Any, name: str) -> Any:
    dtype = torch.bfloat16 if name == "bf16" else torch.float16
    return Adapted(model.to(dtype), dtype=dtype)


def has_native(name: str, device: Any) -> bool:
    """Without instructions for it, a 16-bit type is emulated, at many times the cost."""
    if device.type == "cpu":
        check = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", None)
        return bool(check and torch.backends.mkldnn.is_available() and check())
    return name == "fp16" or device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def channels_last(model: Any) -> Any:
    _layers(model, [torch.nn.Conv2d], "2-D convolutions")
    return model.to(memory_format=torch.channels_last)


def dynamic_int8(model: Any) -> Any:
    """Deprecated in favour of torchao, but the only INT8 in torch itself, and the only one fast without compiling."""
    _layers(model, _QUANTISABLE, "linear or recurrent layers")
    if device_of(model).type != "cpu":
        raise NotApplicableError("torch's dynamic INT8 runs on the CPU only.")
    if not hasattr(torch.ao.quantization, "quantize_dynamic"):
        raise NotApplicableError("This version of torch has no dynamic INT8; onnx+int8 does the same.")
    holder = torch.nn.Sequential(model)  # only children are swapped
    with warnings.catch_warnings(action="ignore"):
        return torch.ao.quantization.quantize_dynamic(holder, _QUANTISABLE, inplace=True)[0]


def prune(model: Any, amount: float) -> Any:
    from torch.nn.utils import prune as pruning

    for layer in _layers(model, _WEIGHTED, "linear or convolution layers"):
        pruning.remove(pruning.l1_unstructured(layer, "weight", amount), "weight")
    return model
