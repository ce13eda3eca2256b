"""A known load on every core and every CUDA device. Neither keeps the GIL from the threads that read sensors."""

import contextlib
import functools
import hashlib
import importlib.util
import threading
from collections.abc import Callable, Iterator
from typing import Any

from greenprof.system.machine import usable_cores

_BLOCK = 1 << 22


def cuda_devices() -> list[str]:
    if importlib.util.find_spec("torch") is None:
        return []
    import torch

    return [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []


def on_cpu() -> list[Callable[[], object]]:
    return [functools.partial(hashlib.sha256, bytes(_BLOCK))] * usable_cores()


def on_gpu(device: str) -> Callable[[], object]:
    """It runs once here, so that a failure shows now, and the start of CUDA is over before the rest is measured."""
    import torch

    matrix = torch.randn(4096, 4096, device=device)

    def multiply() -> Any:
        for _ in range(8):
            product = matrix @ matrix
        return product[0, 0].item()  # this waits for the GPU

    multiply()
    return multiply


@contextlib.contextmanager
def running(loads: list[Callable[[], object]]) -> Iterator[None]:
    done = threading.Event()

    def repeat(load: Callable[[], object]) -> None:
        while not done.is_set():
            load()

    threads = [threading.Thread(target=repeat, args=(load,), name="load", daemon=True) for load in loads]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()
