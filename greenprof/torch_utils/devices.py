"""What torch knows about CUDA and MPS. Nothing here imports torch or initialises CUDA."""

import contextlib
import sys
from types import ModuleType

from greenprof.torch_utils import compat


def loaded_torch() -> ModuleType | None:
    """torch, if the user's code has finished importing it. A test's stub or mock of it does not count."""
    torch = sys.modules.get("torch")
    is_importing = getattr(getattr(torch, "__spec__", None), "_initializing", False)
    return torch if compat.is_real(torch) and not is_importing else None


def _torch_with_cuda() -> ModuleType | None:
    torch = loaded_torch()
    return torch if torch is not None and torch.cuda.is_initialized() else None


def _devices_in_use(torch: ModuleType) -> list[int]:
    """Synchronising any other device would create a context on it, which takes its memory."""
    has_context = compat.HAS_CUDA_CONTEXT.get(lambda index: index == torch.cuda.current_device())
    return [index for index in range(torch.cuda.device_count()) if has_context(index)]


def cuda() -> ModuleType:
    return sys.modules["torch"].cuda


def cuda_devices_in_use() -> list[int]:
    torch = _torch_with_cuda()
    return _devices_in_use(torch) if torch else []


def can_record_events() -> bool:
    """An event that is recorded or read while a CUDA graph is being captured would spoil the graph."""
    torch = _torch_with_cuda()
    return torch is not None and not torch.cuda.is_current_stream_capturing()


def cuda_uuids() -> list[str]:
    """The visible NVIDIA devices in torch's order; empty until CUDA is initialised."""
    torch = _torch_with_cuda()
    if torch is None or torch.version.hip:
        return []
    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]


def may_queue_work() -> bool:
    """Whether `synchronize` can have anything to wait for."""
    return _torch_with_cuda() is not None or (sys.platform == "darwin" and loaded_torch() is not None)


def synchronize() -> None:
    """Wait for queued GPU work."""
    if torch := _torch_with_cuda():
        for index in _devices_in_use(torch):
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.synchronize(index)
    if sys.platform == "darwin" and (torch := loaded_torch()) and torch.backends.mps.is_available():
        torch.mps.synchronize()


def release_cache() -> None:
    with contextlib.suppress(Exception):
        if torch := _torch_with_cuda():
            torch.cuda.empty_cache()
