"""Stands in for bitsandbytes in a dry run, whose kernels need data. These keep and take what its own do."""

import functools
from collections.abc import Iterator
from typing import Any, Literal

import torch

from greenprof.torch_utils import compat

Quantization = Literal["nf4", "int8"]

_BLOCK = 64  # weights that share a scale in 4 bits
_STATE_BLOCK = 256  # of an 8-bit optimizer
_LEAST_PAGED = 100_000  # elements
_OF_ADAPTERS = ("lora_", "modules_to_save")
_KINDS: dict[str, Quantization] = {"Params4bit": "nf4", "Int8Params": "int8"}


def layers_of(model: torch.nn.Module, asked: Quantization | None) -> Iterator[tuple[Any, Quantization]]:
    """Gives the layers that are quantised, or would be: as in transformers, every linear one but the output's."""
    head = getattr(model, "get_output_embeddings", type(None))() or getattr(model, "score", None)
    in_head = set(head.modules()) if isinstance(head, torch.nn.Module) else set()  # an adapter may wrap it
    for name, module in model.named_modules():
        is_linear = isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"
        if kind := _KINDS.get(type(getattr(module, "weight", None)).__name__) if is_linear else None:
            yield module, kind
        elif asked and is_linear and module not in in_head and not any(part in name for part in _OF_ADAPTERS):
            yield module, asked


def is_quantized(weight: torch.Tensor) -> bool:
    return type(weight).__name__ in _KINDS


def replace_layers(model: torch.nn.Module, asked: Quantization | None) -> None:
    """Gives those layers packed weights on the meta device, and a `forward` for them. Call it in `left_untouched`."""
    for layer, kind in list(layers_of(model, asked)):
        is_linear = isinstance(layer, torch.nn.Linear)
        outputs, inputs = (layer.out_features, layer.in_features) if is_linear else layer.weight.shape[::-1]
        is_nested = getattr(layer.weight, "compress_statistics", False)  # the scales then take a byte each
        scales = 4 * outputs if kind == "int8" else outputs * inputs // _BLOCK * (1 if is_nested else 4)
        packed = outputs * inputs // (1 if kind == "int8" else 2)
        parameters, buffers = compat.tables_of_tensors(layer)
        parameters["weight"] = torch.nn.Parameter(_bytes(packed), requires_grad=False)
        buffers["scales"] = _bytes(scales)
        vars(layer)["forward"] = functools.partial(_forward, layer, outputs, kind)


def _bytes(count: int) -> torch.Tensor:
    return torch.empty(count, dtype=torch.uint8, device="meta")


def _forward(layer: Any, outputs: int, kind: Quantization, rows: torch.Tensor) -> torch.Tensor:
    cast = rows.to(getattr(layer, "compute_dtype", None) or rows.dtype)
    result: torch.Tensor = _Product.apply(cast, layer.weight, outputs, kind)
    return (result if layer.bias is None else result.add_(layer.bias)).to(rows.dtype)


class _Product(torch.autograd.Function):
    """Unpacks the weight for each pass, and does not keep that for the backward pass. int8 keeps its input."""

    @staticmethod
    def forward(context: Any, rows: torch.Tensor, packed: torch.Tensor, outputs: int, kind: Quantization) -> Any:
        context.shape = outputs, rows.shape[-1]
        if kind == "nf4":
            return torch.nn.functional.linear(rows, packed.new_empty(context.shape, dtype=rows.dtype))
        context.save_for_backward(*[rows] * context.needs_input_grad[0])
        workspace = rows.to(torch.int8), rows.new_empty((*rows.shape[:-1], outputs), dtype=torch.int32)
        return workspace[1].to(rows.dtype)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return gradient @ gradient.new_empty(context.shape), None, None, None


def stand_in_for(optimizer: Any, groups: list[dict[str, Any]]) -> torch.optim.Optimizer | None:
    """Makes an optimizer with the state of one of bitsandbytes', or gives None for any other."""
    if not type(optimizer).__module__.startswith("bitsandbytes."):
        return None
    moments = 2 if any(base.__name__ == "Optimizer2State" for base in type(optimizer).__mro__) else 1
    settings = {"bits": optimizer.args.optim_bits, "least_8_bit": optimizer.args.min_8bit_size}
    return _StateOnly(
        [{"params": one["params"]} for one in groups], settings | {"moments": moments, "is_paged": optimizer.is_paged}
    )


class _StateOnly(torch.optim.Optimizer):
    """Makes its state, and no temporaries. Paged state can leave the card when that is full, so it is not counted."""

    def step(self, closure: Any = None) -> Any:
        settings = self.defaults
        for weight in (weight for group in self.param_groups for weight in group["params"]):
            if weight.grad is None or self.state[weight] or (settings["is_paged"] and weight.numel() >= _LEAST_PAGED):
                continue
            is_8_bit = settings["bits"] == 8 and weight.numel() >= settings["least_8_bit"]
            size = weight.numel() + 4 * -(-weight.numel() // _STATE_BLOCK) if is_8_bit else 4 * weight.numel()
            self.state[weight] = {
                moment: weight.new_empty(size, dtype=torch.uint8) for moment in range(settings["moments"])
            }
