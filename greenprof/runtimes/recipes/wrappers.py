"""Modules that let a changed model take and give what the original did."""

from typing import Any

import torch
from torch.utils import _pytree as pytree


class Adapted(torch.nn.Module):
    """Converts the inputs for a model, and its outputs back; and may set torch's threads for the call."""

    def __init__(self, model: Any, *, dtype: Any = None, threads: int | None = None) -> None:
        super().__init__()
        self.model, self.dtype, self.threads = model, dtype, threads
        self.training = model.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.dtype:
            args, kwargs = _cast((args, kwargs), self.dtype)
            return _cast(self.model(*args, **kwargs), torch.float32)
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads or before)
        try:
            return self.model(*args, **kwargs)
        finally:
            torch.set_num_threads(before)


def _cast(value: Any, dtype: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, value)


def tensor_leaves(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves((args, dict(sorted(kwargs.items())))) if isinstance(leaf, torch.Tensor)]


class Flattened(torch.nn.Module):
    """Tensors in and tensors out, which is all that ONNX has. Other arguments stay as in the example."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        leaves, self._structure = pytree.tree_flatten((args, dict(sorted(kwargs.items()))))
        self._fixed = [
            (isinstance(leaf, torch.Tensor), None if isinstance(leaf, torch.Tensor) else leaf) for leaf in leaves
        ]

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        given = iter(tensors)
        leaves = [next(given) if is_tensor else leaf for is_tensor, leaf in self._fixed]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return tuple(tensor_leaves((self.model(*args, **kwargs),), {}))


class OnnxModule(torch.nn.Module):
    """An ONNX Runtime session that is called like the module that it was exported from."""

    def __init__(self, session: Any, example_output: Any) -> None:
        super().__init__()
        self.session = session
        self._names = [entry.name for entry in session.get_inputs()]
        leaves, self._structure = pytree.tree_flatten(example_output)
        self._devices = [leaf.device if isinstance(leaf, torch.Tensor) else None for leaf in leaves]
        self.eval()

    def feeds(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        arrays = {f"input_{n}": tensor for n, tensor in enumerate(tensor_leaves(args, kwargs))}
        return {name: arrays[name].detach().cpu().numpy() for name in self._names}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        arrays = iter(self.session.run(None, self.feeds(*args, **kwargs)))
        leaves = [device and torch.from_numpy(next(arrays)).to(device) for device in self._devices]
        return pytree.tree_unflatten(leaves, self._structure)
