"""How fast this machine can compute, move memory, and start an operation: the roofline's ceilings."""

import functools
import time
from collections.abc import Callable
from typing import Any

from greenprof.system import torch_devices


def of(device: str, dtype: Any) -> dict[str, float]:
    """Measured once per process for each device, type and number of threads."""
    torch = torch_devices.loaded_torch()
    device = {"tensorrt": "cuda"}.get(device, device)
    if torch is None and device != "cpu":
        raise RuntimeError("a GPU's ceilings are measured with torch, which is not imported")
    return _measured(device, dtype, torch and torch.get_num_threads())


@functools.cache
def _measured(device: str, dtype: Any, threads: int | None) -> dict[str, float]:
    side, elements = (1024, 32 << 20) if device == "cpu" else (4096, 64 << 20)
    if torch := torch_devices.loaded_torch():
        library, make = torch, functools.partial(torch.ones, device=device, dtype=dtype)
    else:
        import numpy

        library, make = numpy, functools.partial(numpy.ones, dtype="float32")
    square, product, source, target, tiny = map(make, [(side, side), (side, side), (elements,), (elements,), (1,)])
    call = functools.partial(torch.nn.ReLU() if torch else library.abs, tiny)
    return {
        "peak_flops_per_s": 2 * side**3 / _best_s(lambda: library.matmul(square, square, out=product)),
        "peak_bytes_per_s": 2 * source.nbytes / _best_s(lambda: library.negative(source, out=target)),
        "dispatch_s": _best_s(lambda: [call() for _ in range(100)]) / 100,
    }


def _best_s(work: Callable[[], Any]) -> float:
    times: list[float] = []
    end = time.perf_counter() + 0.3
    while len(times) < 3 or time.perf_counter() < end:
        began = time.perf_counter()
        work()
        torch_devices.synchronize()
        times.append(time.perf_counter() - began)
    return min(times)


def bound_of(row: dict[str, Any], ceilings: dict[str, float]) -> str | None:
    """Which of the three sets the longest floor under a layer's time."""
    if row.get("flops") is None or not row.get("moved_bytes"):
        return None
    floors = {
        "compute": row["flops"] / ceilings["peak_flops_per_s"],
        "memory": row["moved_bytes"] / ceilings["peak_bytes_per_s"],
        "python": row["calls"] * ceilings["dispatch_s"],
    }
    return max(floors, key=floors.__getitem__)
