"""Waits for the libraries, other than torch, that return before their work is done."""

import sys
from collections.abc import Callable

from greenprof.torch_utils import nested


def waiter_for(output: object, inputs: object) -> Callable[[object], object] | None:
    """What to call with each output, going by the first call's. None if no such library is at work."""
    jax, cupy = sys.modules.get("jax"), sys.modules.get("cupy")
    results = jax.tree_util.tree_leaves(output) if hasattr(jax, "tree_util") and jax else []
    if jax and any(hasattr(leaf, "block_until_ready") for leaf in results):
        return jax.block_until_ready
    if _pending_in(output):
        return lambda result: [array.block_until_ready() for array in _pending_in(result)]
    if jax and (_pending_in(inputs) or (output is None and _has_live_arrays(jax))):  # it keeps its results elsewhere
        return lambda _: jax.block_until_ready(jax.live_arrays())
    if cupy and _uses_cupy(cupy, (output, inputs)):
        return lambda _: cupy.cuda.Device().synchronize()
    return None


def _pending_in(value: object) -> list:
    return list(nested.leaves(value, lambda leaf: hasattr(type(leaf), "block_until_ready")))  # type: ignore[arg-type]


def _has_live_arrays(jax: object) -> bool:
    """Asking before JAX has started would start it, and it then takes most of a GPU's memory."""
    has_started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", bool)
    return bool(has_started() and jax.live_arrays())  # type: ignore[attr-defined]


def _uses_cupy(cupy: object, values: object) -> bool:
    if any(type(array).__module__.partition(".")[0] == "cupy" for array in nested.leaves(values, nested.is_array)):
        return True
    return hasattr(cupy, "get_default_memory_pool") and cupy.get_default_memory_pool().total_bytes() > 0
