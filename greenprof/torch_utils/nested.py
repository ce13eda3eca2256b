"""Walks over nested values, such as a model's inputs and outputs. It works without importing torch."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard, TypeVar, cast

from greenprof.torch_utils import compat

if TYPE_CHECKING:
    import torch

Leaf = TypeVar("Leaf")
Tree = TypeVar("Tree")
Path = tuple[Any, ...]
# A container's items, and a function that makes a container of the same kind from other items.
Parts = tuple[Sequence[object], Callable[[list[object]], object]]

_DEEPEST = 8  # also ends the walk through a container that holds itself
_LONG = 512
_NUMBERS_AND_TEXT = frozenset([bool, int, float, str, bytes])
_SCALARS = _NUMBERS_AND_TEXT | {type(None)}


class Array(Protocol):
    """The interface that NumPy, torch, JAX and CuPy arrays have in common."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: list[int], /) -> Array: ...


def is_array(value: object) -> TypeGuard[Array]:
    return hasattr(type(value), "shape") and hasattr(type(value), "dtype")


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    return isinstance(tensor_type, type) and isinstance(value, tensor_type)  # a mock of torch has no such class


def is_leaf(value: object) -> TypeGuard[object]:
    """Says whether `value` is something that the walker cannot look inside."""
    return _parts(value) is None


def is_array_or_leaf(value: object) -> TypeGuard[object]:
    return is_array(value) or is_leaf(value)


def leaves(value: object, is_wanted: Callable[[object], TypeGuard[Leaf]], depth: int = 0) -> Iterator[Leaf]:
    """Gives the wanted values inside tuples, lists, mappings and dataclasses, in order."""
    if is_wanted(value):
        yield value
    elif depth < _DEEPEST and (parts := _parts(value)):
        for item in parts[0]:
            yield from leaves(item, is_wanted, depth + 1)


def leaves_with_paths(
    value: object, is_wanted: Callable[[object], TypeGuard[Leaf]], path: Path = ()
) -> Iterator[tuple[Path, Leaf]]:
    """Gives the same values as `leaves`, each with the keys, field names or positions that lead to it."""
    if is_wanted(value):
        yield path, value
    elif len(path) < _DEEPEST and (parts := _parts(value)):
        for step, item in zip(_steps_into(value) or itertools.count(), parts[0], strict=False):
            yield from leaves_with_paths(item, is_wanted, (*path, step))


def _steps_into(value: Any) -> Iterable[Hashable] | None:
    """Gives the keys or the field names of a container, or None if its items have only positions."""
    if isinstance(value, Mapping):
        return list(value)
    if dataclasses.is_dataclass(value):
        return list(_set_fields(value))
    return getattr(value, "_fields", None)


def mapped(
    function: Callable[[Leaf], object], value: Tree, is_wanted: Callable[[object], TypeGuard[Leaf]], depth: int = 0
) -> Tree:
    """Copies the containers in `value`, with `function` applied to each wanted value inside them."""
    if is_wanted(value):
        return cast(Tree, function(value))
    if depth >= _DEEPEST or not (parts := _parts(value)):
        return value
    items, rebuild = parts
    new_items = [mapped(function, item, is_wanted, depth + 1) for item in items]
    is_unchanged = all(new is old for new, old in zip(new_items, items, strict=True))
    if is_unchanged and type(value) not in (list, dict):  # a user's own class is rebuilt only when it must be
        return value
    return cast(Tree, rebuild(new_items))


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    return filter(is_tensor, leaves(value, _is_tensor_or_long_list_of_scalars))


def tensors_among(values: Sequence[object]) -> list[torch.Tensor]:
    """Lists the tensors in an operator's arguments or results, which nest no deeper than one list. It is quick."""
    tensors, tensor_type = [], sys.modules["torch"].Tensor
    for value in values:
        if isinstance(value, tensor_type):
            tensors.append(value)
        elif type(value) is list and value and type(value[0]) is not int:
            tensors += [item for item in value if isinstance(item, tensor_type)]
    return tensors


def _is_tensor_or_long_list_of_scalars(value: object) -> TypeGuard[object]:
    """Stops the walk at the result of `tolist()` too, which would take longer than the call that returned it."""
    is_long = isinstance(value, tuple | list) and len(value) > _LONG and type(value[0]) in _NUMBERS_AND_TEXT
    return is_long or is_tensor(value)


def with_loose_arrays_mapped(function: Callable[[Array], object], value: Tree) -> Tree:
    """Applies `function` to arrays as `mapped` does, but only inside plain tuples, lists and dicts.

    Another class may have rules for its arrays. The `batch_sizes` of a `PackedSequence` must stay on the CPU.
    """

    def is_not_plain(item: object) -> TypeGuard[object]:
        return item is not value and type(item) not in (tuple, list, dict)

    return mapped(lambda item: function(item) if is_array(item) else item, value, is_not_plain)


def with_copied_arrays(value: Tree) -> Tree:
    """Copies each array in `value`. One that appears twice stays one, since self-attention is faster then."""
    copies: dict[int, object] = {}

    def copy_of(array: Array) -> object:
        if id(array) not in copies:
            if is_tensor(array):
                copies[id(array)] = array.detach().clone().requires_grad_(array.requires_grad)
            else:
                copies[id(array)] = copy.copy(array)
        return copies[id(array)]

    return mapped(copy_of, value, is_array)


def _parts(value: object) -> Parts | None:
    """Takes a container apart, into its items and a function that rebuilds it. Gives None for anything else."""
    if type(value) in _SCALARS:
        return None
    if isinstance(value, tuple | list):
        return value, functools.partial(_sequence_with, value)
    if isinstance(value, Mapping):
        return list(value.values()), functools.partial(_mapping_with, value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = list(_set_fields(value))
        return [getattr(value, name) for name in names], functools.partial(_object_with, value, names)
    return _registered_parts(value)


def _sequence_with(original: tuple[object, ...] | list[object], items: list[object]) -> object:
    """Rebuilds a tuple or a list, without calling a subclass's constructor, which may take other arguments."""
    if isinstance(original, list):
        changed = copy.copy(original)
        changed[:] = items
        return changed
    if hasattr(original, "n_fields"):  # made in C, such as what `torch.max` returns
        return type(original)(items)
    rebuilt = tuple.__new__(type(original), items)
    getattr(rebuilt, "__dict__", {}).update(getattr(original, "__dict__", {}))
    return rebuilt


def _mapping_with(original: Mapping[Any, object], items: list[object]) -> object:
    entries = dict(zip(original, items, strict=True))
    if dataclasses.is_dataclass(original):  # such as the output of a transformers model
        return type(original)(**entries)
    changed = copy.copy(original) if isinstance(original, MutableMapping) else {}
    changed.update(entries)
    return changed


def _set_fields(value: Any) -> Iterator[str]:
    """Names the fields of a dataclass that have a value, without running a `__getattr__`, which may raise anything."""
    for field in dataclasses.fields(value):
        with contextlib.suppress(AttributeError):
            object.__getattribute__(value, field.name)
            yield field.name


def _object_with(original: object, names: list[str], items: list[object]) -> object:
    changed = copy.copy(original)
    for name, item in zip(names, items, strict=True):
        object.__setattr__(changed, name, item)  # the dataclass may be frozen
    return changed


def _registered_parts(value: object) -> Parts | None:
    """Takes apart a library's own container, if the library has told torch's pytree how to."""
    registry = compat.PYTREE_NODES.get({})
    if not isinstance(registry, Mapping) or (entry := registry.get(type(value))) is None:  # torch may be a mock
        return None
    items, context = entry.flatten_fn(value)
    return items, lambda new_items: entry.unflatten_fn(new_items, context)
