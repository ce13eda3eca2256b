"""Modules that let a changed model take and give what the original did."""

from typing import TypeGuard, TypeVar

import torch

from greenprof import nested
from greenprof.runtimes.recipes.onnx_steps import Feeds, Session
from greenprof.static.example_inputs import Arguments

Tree = TypeVar("Tree")


class Adapted(torch.nn.Module):
    """Converts the inputs for a model, and its outputs back; or sets torch's threads for the call."""

    def __init__(self, model: torch.nn.Module, *, dtype: torch.dtype | None = None, threads: int | None = None) -> None:
        super().__init__()
        self.model, self.dtype, self.threads = model, dtype, threads
        self.training = model.training

    def forward(self, *args: object, **kwargs: object) -> object:
        if self.dtype:
            args, kwargs = _cast((args, kwargs), self.dtype)
            return _cast(self.model(*args, **kwargs), torch.float32)
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads or before)
        try:
            return self.model(*args, **kwargs)
        finally:
            torch.set_num_threads(before)


def _cast(value: Tree, dtype: torch.dtype) -> Tree:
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
        tensors = nested.tensors_in(in_fixed_order(Arguments(args, kwargs)))
        by_name = {f"input_{number}": tensor for number, tensor in enumerate(tensors)}
        return {name: by_name[name].detach().cpu().numpy() for name in self._names}

    def forward(self, *args: object, **kwargs: object) -> object:
        arrays = iter(self.session.run(None, self.feeds(*args, **kwargs)))
        filled = nested.mapped(
            lambda old: torch.from_numpy(next(arrays)).to(old.device), self._template, nested.is_tensor
        )
        return filled[0]


class _Slot:
    """Where a tensor stood."""


def _is_slot(value: object) -> TypeGuard[_Slot]:
    return isinstance(value, _Slot)
