"""The device that a plan is for, and the memory that it may use there."""

import math
import numbers
import re

import torch

from greenprof.errors import ArgumentError
from greenprof.results.units import factor_of
from greenprof.system import memory_limit
from greenprof.torch_utils.tensors import storages_of

_AMOUNT = re.compile(r"\s*(\d[\d_]*\.?\d*|\.\d+)\s*([A-Za-z]*)\s*")


def parse_limit(limit: object) -> int | None:
    size: float | None = None
    if limit is None:
        return None
    if isinstance(limit, str) and (match := _AMOUNT.fullmatch(limit)) and (factor := factor_of(match[2] or "B", "B")):
        size = float(match[1]) * factor
    elif isinstance(limit, numbers.Real) and not isinstance(limit, bool):
        size = float(limit)
    if size is None or not 1 <= size < math.inf:
        raise ArgumentError(
            f'limit must be a number of bytes, or text such as "24 GB" or "512 MiB", not {limit!r:.60}.'
        )
    return int(size)


def device_for(model: torch.nn.Module, asked: object) -> str:
    """By default where the weights are. A model on the meta device is planned for this machine's GPU, if it has one."""
    if asked is None:
        places = [weight.device for weight in model.parameters() if not weight.is_meta]
        fallback = "cpu" if places or not torch.cuda.is_available() else "cuda"
        asked = next((place for place in places if place.type != "cpu"), fallback)
    match = re.fullmatch(r"cpu(?::0)?|(cuda)(?::(\d+))?", str(asked))
    if match is None:
        raise ArgumentError(f'Memory can be planned for device="cpu" or "cuda", but not for {str(asked)!r:.40}.')
    return f"cuda:{match[2] or 0}" if match[1] else "cpu"


def free_bytes(model: torch.nn.Module, device: str) -> int | None:
    """With what the model already takes there, since a plan counts that too. None if there is no such device."""
    gradients = (weight.grad for weight in model.parameters() if weight.grad is not None)
    tensors = (*model.parameters(), *model.buffers(), *gradients)
    storages = {id(one): one for tensor in tensors for one in storages_of(tensor)}
    # Weights that are mapped from a file cannot be resized. They are in the file cache, which counts as free.
    taken = sum(one.nbytes() for one in storages.values() if str(one.device) == device and one.resizable())
    if device == "cpu":
        return memory_limit.read().free_bytes + taken
    if int(device.partition(":")[2]) >= torch.cuda.device_count():
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached + taken
