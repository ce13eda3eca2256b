"""greenprof's layer times and memory on one torch device, beside readings that do not depend on greenprof."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from greenprof.energy.self_test.trace import CrossCheck
from greenprof.errors import describe
from greenprof.profiling.profile import profile
from greenprof.results.run import Run
from greenprof.torch_utils import devices

_CALLS = 20
_BLOCK_BYTES = 256 << 20


def on_device(device: str, width: int = 4096) -> list[CrossCheck]:
    try:
        return [*_layer_times(device, width), *_memory(device)]
    except Exception as error:  # the sensors can still be checked
        return [CrossCheck(device=device, what="cross-checks", method=f"They could not run ({describe(error)}).")]


def _layer_times(device: str, width: int) -> Iterator[CrossCheck]:
    import torch

    layers = [torch.nn.Linear(width, width), torch.nn.Linear(width, width // 4)]
    model, batch = (
        torch.nn.Sequential(*layers).requires_grad_(False).to(device),
        torch.ones(width, width, device=device),
    )
    _awaited_s(model, batch)
    alone_s = [_awaited_s(layer, batch) for layer in layers]
    with profile("check", energy=False) as run:
        for _ in range(_CALLS):
            model(batch)
    ours_s = {row.layer: row.self_s for row in run.records.layers}
    for number, theirs_s in enumerate(alone_s):
        yield CrossCheck(
            device=device,
            what=f"time of layer {number}",
            unit="s",
            ours=ours_s.get(str(number)),
            theirs=theirs_s,
            method="timing the layer alone, and waiting for the device",
            tolerance=0.25,
        )


def _awaited_s(call: Callable[[Any], object], batch: object) -> float:
    devices.synchronize()
    began = time.perf_counter()
    for _ in range(_CALLS):
        call(batch)
    devices.synchronize()
    return time.perf_counter() - began


def _memory(device: str) -> Iterator[CrossCheck]:
    import torch

    def beside(what: str, ours: float | None, theirs: float, method: str, tolerance: float) -> CrossCheck:
        return CrossCheck(
            device=device, what=what, unit="B", ours=ours, theirs=float(theirs), method=method, tolerance=tolerance
        )

    is_cuda = device.startswith("cuda")
    held_bytes = torch.cuda.memory_allocated(device) if is_cuda else 0
    with profile("check", energy=False, memory=True) as run:
        torch.ones(_BLOCK_BYTES, dtype=torch.uint8, device=device).neg()
    yield beside("peak of tensors", run.peak_tensor_bytes, 2 * _BLOCK_BYTES, "the sizes of two known tensors", 0.02)
    if is_cuda:
        allocated_bytes, free_bytes = _on_gpu(run, int(device.partition(":")[2]))
        method = "what torch held before, and those two"
        yield beside("peak allocated", allocated_bytes, held_bytes + 2 * _BLOCK_BYTES, method, 0.02)
        yield beside("free memory", free_bytes, torch.cuda.mem_get_info(device)[0], "CUDA's own count", 0.05)


def _on_gpu(run: Run, index: int) -> tuple[int | None, int | None]:
    row = next((row for row in run.records.gpus if row.gpu in (f"gpu{index}", f"cuda:{index}")), None)
    return (row.peak_allocated_bytes, row.free_bytes) if row else (None, None)
