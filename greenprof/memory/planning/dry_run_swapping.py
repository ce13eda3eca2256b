"""Puts stand-ins in the place of a model's tensors and of its inputs."""

import copy
from typing import Any

import torch

from greenprof.memory.planning.setup import Setup, batch_size_of
from greenprof.memory.planning.stand_ins import CPU, StandIns, is_small
from greenprof.torch_utils import compat
from greenprof.torch_utils.example_inputs import Arguments
from greenprof.torch_utils.nested import is_leaf, is_tensor, mapped


def swap_weights(setup: Setup, stand_ins: StandIns) -> dict[int, torch.Tensor]:
    """The caller puts the real ones back. Gives the stand-ins of the parameters, by the `id` of the real ones."""
    swapped: dict[int, torch.Tensor] = {}
    by_region: dict[tuple[object, ...], torch.Tensor] = {}

    def for_weight(weight: torch.Tensor) -> torch.Tensor:
        region = compat.storage_id(weight), weight.storage_offset(), weight.shape  # tied weights share one
        if region not in by_region:
            by_region[region] = stand_ins.without_data(weight, _dtype_of(weight, setup))
        return torch.nn.Parameter(by_region[region], weight.requires_grad)

    def for_buffer(buffer: torch.Tensor) -> torch.Tensor:
        dtype = _dtype_of(buffer, setup)
        if buffer.is_meta or not is_small(buffer.numel(), dtype) or (buffer.is_floating_point() and buffer.dim()):
            return stand_ins.without_data(buffer, dtype)
        return stand_ins.with_data(buffer.detach().to(CPU, dtype, copy=True))

    modules = list(setup.model.modules())
    for module in modules:
        for table, stand_in in zip(compat.tables_of_tensors(module), (for_weight, for_buffer), strict=True):
            for name, tensor in table.items():
                if tensor is not None and id(tensor) not in swapped:
                    swapped[id(tensor)] = stand_in(tensor)
                table[name] = None if tensor is None else swapped[id(tensor)]
    for own in map(vars, modules):  # a recurrent layer, for one, also keeps its weights in a list
        for name, value in own.items():
            if is_tensor(value):
                own[name] = swapped.get(id(value), value)
            elif type(value) is list and any(id(item) in swapped for item in value):
                own[name] = [swapped.get(id(item), item) for item in value]
    return swapped


def inputs_for(setup: Setup, stand_ins: StandIns) -> Arguments:
    """At the setup's batch size. Whole numbers, such as token ids and masks, keep their values."""
    given_rows = batch_size_of(setup.inputs)
    made: dict[int, torch.Tensor] = {}

    def for_input(tensor: torch.Tensor) -> torch.Tensor:
        rows = setup.batch_size if tensor.dim() and len(tensor) == given_rows else None
        elements = tensor.numel() if rows is None else tensor[0].numel() * rows
        if tensor.is_floating_point() or tensor.is_meta or not is_small(elements, tensor.dtype):
            return stand_ins.without_data(tensor, _dtype_of(tensor, setup), rows).requires_grad_(tensor.requires_grad)
        values = tensor.to(CPU, copy=True)
        return stand_ins.with_data(values if rows is None else values[torch.arange(rows) % len(values)])

    def for_value(value: object) -> object:
        if is_tensor(value):
            return made[id(value)] if id(value) in made else made.setdefault(id(value), for_input(value))
        return copy.deepcopy(value) if type(value).__name__.endswith("Cache") else value  # the model would write to it

    return mapped(for_value, setup.inputs, is_leaf)


class ResizedTargets(torch.overrides.TorchFunctionMode):
    """A loss function has its labels at hand for the given batch. This gives it as many as the batch being tried."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self._rows, self._given_rows = setup.batch_size, batch_size_of(setup.inputs)

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = mapped(self._resized, (args, kwargs or {}), is_tensor)
        return function(*args, **kwargs)

    def _resized(self, tensor: torch.Tensor) -> torch.Tensor:
        is_a_target = type(tensor) is torch.Tensor and tensor.dim() and not tensor.requires_grad
        if not is_a_target or self._rows == self._given_rows or len(tensor) != self._given_rows:
            return tensor
        return torch.zeros((self._rows or 0, *tensor.shape[1:]), dtype=tensor.dtype)


def _dtype_of(tensor: torch.Tensor, setup: Setup) -> torch.dtype:
    return setup.weight_dtype if setup.weight_dtype and tensor.is_floating_point() else tensor.dtype
