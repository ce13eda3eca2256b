"""Asks torch about CUDA and MPS. Nothing here imports torch or initialises CUDA."""

import contextlib
import sys
from types import ModuleType

from greenprof.torch_utils import compat


def loaded_torch() -> ModuleType | None:
    """Gives torch, if the user's code has finished importing it. A test's stub or mock of it does not count."""
    torch = sys.modules.get("torch")
    is_importing = getattr(getattr(torch, "__spec__", None), "_initializing", False)
    return torch if compat.is_real(torch) and not is_importing else None


def _torch_with_cuda() -> ModuleType | None:
    torch = loaded_torch()
    return torch if torch is not None and torch.cuda.is_initialized() else None


def cuda() -> ModuleType:
    return sys.modules["torch"].cuda


def cuda_devices_in_use() -> list[int]:
    """Lists the GPUs that have a context. Touching any other would create one, which takes its memory."""
    if (torch := _torch_with_cuda()) is None:
        return []
    has_context = compat.HAS_CUDA_CONTEXT.get(lambda index: index == torch.cuda.current_device())
    return [index for index in range(torch.cuda.device_count()) if has_context(index)]


def can_record_events() -> bool:
    """Says whether CUDA is in use and no CUDA graph is being captured, which an event would spoil."""
    torch = _torch_with_cuda()
    return torch is not None and not torch.cuda.is_current_stream_capturing()


def cuda_uuids() -> list[str]:
    """Lists the UUIDs of the visible NVIDIA devices in torch's order. It is empty until CUDA is initialised."""
    torch = _torch_with_cuda()
    if torch is None or torch.version.hip:
        return []
    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]


def may_queue_work() -> bool:
    """Says whether `synchronize` can have anything to wait for."""
    return _torch_with_cuda() is not None or (sys.platform == "darwin" and loaded_torch() is not None)


def is_distributed() -> bool:
    """Says whether this process is one of several ranks."""
    distributed = getattr(loaded_torch(), "distributed", None)
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def synchronize() -> None:
    """Waits for queued GPU work."""
    for index in cuda_devices_in_use():
        if not cuda().is_current_stream_capturing():
            cuda().synchronize(index)
    if sys.platform == "darwin" and has_mps() and sys.modules["torch"].mps.current_allocated_memory():
        wait_for_mps()


def has_mps() -> bool:
    return bool((torch := loaded_torch()) and torch.backends.mps.is_available())


def wait_for_mps() -> None:
    sys.modules["torch"].mps.synchronize()


def release_cache() -> None:
    """Gives the unused memory in torch's CUDA cache back to the driver."""
    with contextlib.suppress(Exception):
        if torch := _torch_with_cuda():
            torch.cuda.empty_cache()
