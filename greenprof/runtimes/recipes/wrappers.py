"""Modules that let a changed model take and give what the original did."""

import contextlib
from collections.abc import Iterator
from typing import TypeGuard, TypeVar

import torch

from greenprof.runtimes.recipes import onnx_steps
from greenprof.runtimes.recipes.onnx_steps import Feeds, Session
from greenprof.torch_utils import nested
from greenprof.torch_utils.example_inputs import Arguments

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
