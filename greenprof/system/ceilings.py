"""Measures how fast this machine can compute, move memory and start an operation, and says which bounds a layer."""

from __future__ import annotations

import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from greenprof.errors import describe
from greenprof.results.records.layers import LayerRow
from greenprof.results.records.notes import Note, warning
from greenprof.torch_utils import devices

if TYPE_CHECKING:
    import torch

_SLOW_PRODUCT_S = 0.01
_LEAST_ON_A_CORE = 0.85  # of a trial's time, for it to count as undisturbed


class Ceilings(NamedTuple):
    """A device's roofline: its peak FLOP/s, its memory bandwidth, and the time to start one operation from Python."""

    flops_per_s: float
    bytes_per_s: float
    dispatch_s: float
    was_disturbed: bool = False  # other processes had the cores, so the figures come from CPU time


def ceilings_of(
    device: str, dtype: torch.dtype | None, notes: list[Note], *, is_convolutional: bool = False
) -> Ceilings | None:
    """Measures the ceilings, once per process for each device, type and number of threads. A failure adds a note."""
    torch = devices.loaded_torch()
    try:
        if torch is None and device != "cpu":
            raise RuntimeError("a GPU's ceilings are measured with torch, which is not imported")
        # cuDNN does fp32 convolutions in TF32 by default, which is several times faster than a product in fp32.
        if torch and is_convolutional and device.startswith("cuda") and dtype in (None, torch.float32):
            ceilings = _measured(device, dtype, torch.get_num_threads())
            return ceilings._replace(flops_per_s=max(ceilings.flops_per_s, _convolution_flops_per_s(device)))
        ceilings = _measured(device, dtype, torch.get_num_threads() if torch else None)
        if ceilings.was_disturbed:
            _measured.cache_clear()
            text = "Other processes kept the cores busy while the peak was measured, so it and the MFU are estimates."
            notes.append(warning("peak_disturbed", text))
        return ceilings
    except (RuntimeError, MemoryError, AssertionError) as error:  # torch asserts that it was built with CUDA
        notes.append(warning("roofline_missing", f"The roofline is missing ({describe(error)})."))
        return None


def with_bounds(layers: Sequence[LayerRow], ceilings: Ceilings, *, runs_from_python: bool = True) -> list[LayerRow]:
    """Copies the rows, with each layer's `bound` filled in."""
    return [dataclasses.replace(row, bound=_bound_of(row, ceilings, runs_from_python)) for row in layers]


def _bound_of(row: LayerRow, ceilings: Ceilings, runs_from_python: bool) -> str | None:
    """Says which of compute, memory and Python sets the highest floor under a layer's time."""
    if row.flops is None or not row.moved_bytes:
        return None
    floors = {
        "compute": row.flops / ceilings.flops_per_s,
        "memory": row.moved_bytes / ceilings.bytes_per_s,
        "python": row.calls * ceilings.dispatch_s if runs_from_python else 0.0,
    }
    return max(floors, key=floors.__getitem__)


@functools.cache
def _measured(device: str, dtype: torch.dtype | None, threads: int | None) -> Ceilings:
    """Times a large matrix product, a large copy and a tiny call. `threads` is only part of the cache's key."""
    side, elements = (1024, 32 << 20) if device == "cpu" else (4096, 64 << 20)
    if torch := devices.loaded_torch():
        library, make = torch, functools.partial(torch.ones, device=device, dtype=dtype)
    else:
        import numpy

        library, make = numpy, functools.partial(numpy.ones, dtype="float32")
    small = make((side // 4, side // 4))
    if (
        _best_s(lambda: library.matmul(small, small), 0.0, device)[0] > _SLOW_PRODUCT_S
    ):  # the processor emulates this type
        side //= 4
    square, product = make((side, side)), make((side, side))
    source, target = make((elements,)), make((elements,))
    tiny_call = functools.partial(torch.nn.ReLU() if torch else library.abs, make((1,)))
    product_s, was_disturbed = _best_s(lambda: library.matmul(square, square, out=product), 0.3, device)
    copy_s, was_copy_disturbed = _best_s(lambda: library.negative(source, out=target), 0.3, device)
    dispatch_s = _best_s(lambda: [tiny_call() for _ in range(100)], 0.3, device)[0] / 100
    return Ceilings(
        2 * side**3 / product_s, 2 * source.nbytes / copy_s, dispatch_s, was_disturbed or was_copy_disturbed
    )


@functools.cache
def _convolution_flops_per_s(device: str, channels: int = 512) -> float:
    import torch

    images, filters = (
        torch.ones(shape, device=device).contiguous(memory_format=torch.channels_last)
        for shape in [(channels // 8, channels, 32, 32), (channels, channels, 3, 3)]
    )
    return 2 * images.numel() * channels * 9 / _best_s(lambda: torch.conv2d(images, filters, padding=1), 0.3, device)[0]


def _best_s(work: Callable[[], object], least_s: float, device: str) -> tuple[float, bool]:
    """Gives the shortest time of the work, from at least three trials that last at least `least_s` together.

    If every trial on the CPU had to wait for its core, this gives the time that it ran for, and True.
    """
    walls_s: list[float] = []
    on_core_s: list[float] = []
    end = time.perf_counter() + least_s
    while len(walls_s) < 3 or time.perf_counter() < end:
        began, cpu_before_s = time.perf_counter(), time.thread_time()
        work()
        devices.synchronize()
        walls_s.append(time.perf_counter() - began)
        on_core_s.append(time.thread_time() - cpu_before_s)
    can_tell = device == "cpu" and sys.platform != "win32"  # whose CPU time moves in steps of 16 ms
    if can_tell and 0 < min(on_core_s) < _LEAST_ON_A_CORE * min(walls_s):
        return min(on_core_s), True
    return min(walls_s), False
