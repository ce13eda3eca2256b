"""Stand-ins that the model's own code has stored outside the model. Real work would fail on them."""

import functools
import gc
import itertools
from typing import Any

from greenprof.results.records.notes import Note, warning
from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import tensors_in
from greenprof.torch_utils.tensors_instances import all_instances, instances_of

_CACHE = type(functools.cache(bool))


def clear(fake_mode: Any) -> list[Note]:
    """Takes this plan's stand-ins out of the functions' caches, and says so if others are left."""
    if not _left(fake_mode):
        return []
    cached = set().union(*(_evict(cache, fake_mode) for cache in instances_of({_CACHE})))
    text = (
        "The model's code stored some of the plan's tensors, which have no data, where greenprof could not take them "
        "back. Clear whatever holds them before you run the model."
    )
    return [warning("stand_ins_kept", text)] if _left(fake_mode) - cached else []


def _evict(cache: Any, fake_mode: Any) -> set[int]:
    """Forgets the entries that hold stand-ins, and gives the `id` of those. `cache_clear` would lose the real ones too.

    The garbage collector shows a cache's dict. A bounded cache hides its results from that dict, and shows each one
    after its key. It lets go of a forgotten result only when that becomes its oldest.
    """
    parts = gc.get_referents(cache)
    size, is_bounded = cache.cache_info().currsize, cache.cache_info().maxsize is not None
    tables = [part for part in parts if type(part) is dict and part is not vars(cache) and len(part) == size]
    if not size or not tables:
        return set()
    entries = tables[-1] if is_bounded else tables[0]
    pairs = itertools.pairwise(parts) if is_bounded else entries.items()
    found: set[int] = set()
    keys = set(map(id, entries))
    for key, result in [pair for pair in pairs if id(pair[0]) in keys]:
        if stand_ins := {id(one) for one in tensors_in([key, result]) if _is_of(one, fake_mode)}:
            entries.pop(key, None)
            found |= stand_ins
    return found


def _left(fake_mode: Any) -> set[int]:
    gc.collect()
    return {id(one) for one in all_instances().tensors if _is_of(one, fake_mode)}


def _is_of(tensor: object, fake_mode: Any) -> bool:
    return compat.is_fake(tensor) and vars(tensor).get("fake_mode") is fake_mode
