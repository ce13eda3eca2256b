"""How fast this machine can compute, move memory and start an operation, and which of those bounds a layer."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from greenprof.errors import describe
from greenprof.results.records.layers import LayerRow
from greenprof.results.records.notes import Note, warning
from greenprof.runtimes.protocol import ModelFacts
from greenprof.system import torch_devices

if TYPE_CHECKING:
    import torch


class Ceilings(NamedTuple):
    flops_per_s: float
    bytes_per_s: float
    dispatch_s: float


def ceilings_for(facts: ModelFacts, notes: list[Note]) -> Ceilings | None:
    """Measured once per process for each device, type and number of threads."""
    torch = torch_devices.loaded_torch()
    device = "cuda" if facts.device == "tensorrt" else facts.device or "cpu"
    try:
        if torch is None and device != "cpu":
            raise RuntimeError("a GPU's ceilings are measured with torch, which is not imported")
        return _measured(device, facts.dtype, torch.get_num_threads() if torch else None)
    except (RuntimeError, MemoryError, AssertionError) as error:  # torch asserts that it was built with CUDA
        notes.append(warning("roofline_missing", f"The roofline is missing ({describe(error)})."))
        return None


def bound_of(row: LayerRow, ceilings: Ceilings, facts: ModelFacts) -> str | None:
    """Which of the three sets the highest floor under a layer's time."""
    if row.flops is None or not row.moved_bytes:
        return None
    floors = {
        "compute": row.flops / ceilings.flops_per_s,
        "memory": row.moved_bytes / ceilings.bytes_per_s,
        "python": row.calls * ceilings.dispatch_s if facts.runs_layers_from_python else 0.0,
    }
    return max(floors, key=floors.__getitem__)


@functools.cache
def _measured(device: str, dtype: torch.dtype | None, threads: int | None) -> Ceilings:
    side, elements = (1024, 32 << 20) if device == "cpu" else (4096, 64 << 20)
    if torch := torch_devices.loaded_torch():
        library, make = torch, functools.partial(torch.ones, device=device, dtype=dtype)
    else:
        import numpy

        library, make = numpy, functools.partial(numpy.ones, dtype="float32")
    square, product = make((side, side)), make((side, side))
    source, target = make((elements,)), make((elements,))
    tiny_call = functools.partial(torch.nn.ReLU() if torch else library.abs, make((1,)))
    return Ceilings(
        flops_per_s=2 * side**3 / _best_s(lambda: library.matmul(square, square, out=product)),
        bytes_per_s=2 * source.nbytes / _best_s(lambda: library.negative(source, out=target)),
        dispatch_s=_best_s(lambda: [tiny_call() for _ in range(100)]) / 100,
    )


def _best_s(work: Callable[[], object]) -> float:
    times: list[float] = []
    end = time.perf_counter() + 0.3
    while len(times) < 3 or time.perf_counter() < end:
        began = time.perf_counter()
        work()
        torch_devices.synchronize()
        times.append(time.perf_counter() - began)
    return min(times)
