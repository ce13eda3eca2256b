"""Sizes of a module's outputs and parameters."""

import sys
from typing import Any

from greenprof.nested import tensors_in


def bytes_of(tensor: Any) -> int:
    layout = str(tensor.layout).removeprefix("torch.")
    if layout == "sparse_coo":
        return bytes_of(tensor._indices()) + bytes_of(tensor._values())
    if layout in ("sparse_csr", "sparse_bsr"):
        return sum(map(bytes_of, (tensor.crow_indices(), tensor.col_indices(), tensor.values())))
    if layout in ("sparse_csc", "sparse_bsc"):
        return sum(map(bytes_of, (tensor.ccol_indices(), tensor.row_indices(), tensor.values())))
    return int((tensor._values if layout == "jagged" else tensor).numel()) * tensor.element_size()


def measure_output(output: Any) -> tuple[int | None, tuple[int, ...] | None]:
    """The bytes of all its tensors, and the shape of the first. A ragged tensor has no shape."""
    tensors = list({id(tensor): tensor for tensor in tensors_in(output)}.values())
    if not tensors:
        return None, None
    return sum(map(bytes_of, tensors)), None if tensors[0].is_nested else tuple(map(int, tensors[0].shape))


def learned_tensors(module: Any) -> dict[Any, Any]:
    """A module's own weights, packed ones too, each under a key that tied weights share."""
    torch = sys.modules["torch"]
    found: dict[Any, Any] = {}
    for weight in module._parameters.values():
        if type(weight) is torch.nn.Parameter or (weight is not None and not torch.nn.parameter.is_lazy(weight)):
            found[id(weight)] = weight
    if type(module).__module__.startswith(("torch.nn.modules.", "transformers.")):
        return found
    unpacked = [tensor for _, tensors in packed_tensors(module) for tensor in tensors]
    return found | {(id(module), number): tensor for number, tensor in enumerate(unpacked)}


def packed_tensors(module: Any) -> list[tuple[Any, list[Any]]]:
    """Each of a module's opaque containers, and the weights in it."""
    kind = sys.modules["torch"].ScriptObject
    return [(value, _unpack(module, value)) for value in vars(module).values() if type(value) is kind]


def _unpack(module: Any, packed: Any) -> list[Any]:
    """The weights and biases in one of `torch.ao`'s opaque quantised containers."""
    if hasattr(module, "_weight_bias"):
        return list(tensors_in(module._weight_bias()))
    if hasattr(module, "_weight"):
        return [module._weight()]
    if "CellParams" in packed._type().name():  # a recurrent layer's: two packed linear maps
        maps = packed.__getstate__()[0][4]
        return list(tensors_in([linear.__getstate__()[0] for linear in maps]))
    return []
