"""Stand-ins that the model's own code has stored, in a cache or through a hook. Real work would fail on them."""

import functools
import gc
from typing import Any

from greenprof import torch_compat
from greenprof.nested import tensors_in
from greenprof.results.records.notes import Note, warning
from greenprof.tracing.memory.instances import all_instances, instances_of

_CACHE = type(functools.cache(bool))


def clear(fake_mode: Any) -> list[Note]:
    """Empties the functions' caches that hold any, and says so if others are left."""
    if not _are_left(fake_mode):
        return []
    for cache in instances_of({_CACHE}):
        if any(map(torch_compat.is_fake, tensors_in(gc.get_referents(cache)))):
            cache.cache_clear()
    text = (
        "The model's code stored some of the plan's tensors, which have no data, outside the model: through a hook, "
        "or in a global variable. Clear whatever holds them before you run the model."
    )
    return [warning("stand_ins_kept", text)] if _are_left(fake_mode) else []


def _are_left(fake_mode: Any) -> bool:
    gc.collect()
    return any(torch_compat.is_fake(one) and vars(one).get("fake_mode") is fake_mode for one in all_instances().tensors)
