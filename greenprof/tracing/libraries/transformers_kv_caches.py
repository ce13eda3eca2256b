"""Finds a KV cache among a model's arguments or outputs, and the storages in it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from greenprof.torch_utils.nested import is_tensor

if TYPE_CHECKING:
    from torch import UntypedStorage

_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")
_DEEPEST = 5


def cache_in(values: object) -> object:
    if not isinstance(values, Mapping):
        return None
    return next((values[name] for name in _NAMES if name in values and values[name] is not None), None)


def cache_storages(cache: object) -> list[UntypedStorage]:
    return list({id(storage): storage for storage in _storages_in(cache, _DEEPEST)}.values())


def _storages_in(value: object, depth: int) -> Iterator[UntypedStorage]:
    """Each version of transformers lays its caches out differently, but all hold tensors in attributes and lists."""
    if is_tensor(value):
        if value.dim() > 1:  # the rest are counters
            yield value.untyped_storage()
    elif depth:
        for item in _inside(value):
            yield from _storages_in(item, depth - 1)


def _inside(value: object) -> Iterable[object]:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, dict):
        return value.values()
    return vars(value).values() if type(value).__name__.endswith(("Cache", "Layer")) else ()
