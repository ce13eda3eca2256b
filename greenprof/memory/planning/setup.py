"""One way to run the model, whose memory is to be predicted."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from greenprof.memory.planning.stand_ins import KnownShapes
from greenprof.torch_utils.example_inputs import Arguments
from greenprof.torch_utils.nested import tensors_in

MakeOptimizer = Callable[[dict[int, torch.Tensor]], torch.optim.Optimizer]  # from the stand-ins, by their weights' `id`


@dataclass(frozen=True)
class Setup:
    model: torch.nn.Module
    inputs: Arguments
    device: str
    batch_size: int | None  # it may differ from the inputs'
    generate: Callable[..., Any] | None = None
    optimizer: MakeOptimizer | None = None
    loss: Callable[[Any], torch.Tensor] | None = None
    autocast: torch.dtype | None = None
    weight_dtype: torch.dtype | None = None
    has_checkpoints: bool = False
    accumulates: bool = False
    shapes: KnownShapes = field(default_factory=KnownShapes)  # all rehearsals of one plan share it


def batch_size_of(inputs: Arguments) -> int | None:
    """The first axis of the first input that has one."""
    return next((len(tensor) or None for tensor in tensors_in(tuple(inputs)) if tensor.dim()), None)
