"""Makes fake tensors on the CPU keep what CUDA's kernels would keep, where the two differ much."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from greenprof._util.patching import Patch
from greenprof.torch_utils import compat

EMULATED = (
    "This plan follows CUDA's fused attention and dropout, its foreach optimizers, its autocast rules and torch's "
    "caching allocator, without using a GPU. Batches of changing length fragment memory more than it allows for."
)
CUBLAS_WORKSPACE_BYTES = (8 << 20) + (128 << 10)  # torch's default
_IN_FP32_UNDER_AUTOCAST = ("layer_norm", "group_norm", "softmax", "log_softmax")
_WITHOUT_FOREACH_BY_DEFAULT = ("Adafactor",)

_is_before_ampere = contextvars.ContextVar("is_before_ampere", default=False)

Function = Callable[..., Any]


@contextlib.contextmanager
def as_on_cuda(is_before_ampere: bool) -> Iterator[None]:
    """Patches torch's functions to act as on CUDA. Real tensors, such as another thread's, pass through unchanged."""
    with contextlib.ExitStack() as stack:
        stack.callback(_is_before_ampere.reset, _is_before_ampere.set(is_before_ampere))
        for patch in _PATCHES:
            stack.enter_context(patch)
        yield


def choose_foreach(optimizer: torch.optim.Optimizer) -> None:
    """Makes an optimizer update all weights at once, as on CUDA. Its temporaries are then as large as all of them."""
    for group in optimizer.param_groups if type(optimizer).__name__ not in _WITHOUT_FOREACH_BY_DEFAULT else ():
        if group.get("foreach", False) is None and not group.get("fused"):
            group["foreach"] = True


def _for_fakes(change: Function, original: Function, is_active: Callable[[], bool]) -> Function:
    """Wraps a torch function, so that `change` runs in its place when the first argument is a fake tensor."""

    def function(*args: Any, **kwargs: Any) -> Any:
        first = next(iter((*args, *kwargs.values())), None)
        if is_active() and compat.is_fake(first):
            return change(original, *args, **kwargs)
        return original(*args, **kwargs)

    return function


def _attention(
    original: Function,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Picks the kernel that CUDA would. Its fused kernels allow dropout, and only flash takes grouped queries."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    has_flash = dtype.itemsize == 2 and attn_mask is None and not _is_before_ampere.get()
    is_grouped = kwargs.get("enable_gqa") and query.size(-3) != key.size(-3)
    if (is_grouped and not has_flash) or (dtype is torch.bfloat16 and _is_before_ampere.get()):
        with sdpa_kernel(SDPBackend.MATH):
            return original(query, key, value, attn_mask, dropout_p, *args, **kwargs)
    return original(query, key, value, attn_mask, 0.0, *args, **kwargs)


def _dropout(
    original: Function, input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    """Runs dropout with a mask of bytes, as CUDA does. The CPU keeps a mask of floats."""
    is_fused = training and 0 < p < 1 and not inplace
    return torch.native_dropout(input, p, True)[0] if is_fused else original(input, p, training, inplace)


def _in_fp32(original: Function, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Runs a function in fp32 under autocast, as CUDA does."""
    is_cast = torch.is_autocast_enabled("cpu") and input.dtype.itemsize == 2 and kwargs.get("dtype") is None
    return original(input.float() if is_cast else input, *args, **kwargs)


_CHANGES: dict[str, Function] = {
    "scaled_dot_product_attention": _attention,
    "dropout": _dropout,
    **dict.fromkeys(_IN_FP32_UNDER_AUTOCAST, _in_fp32),
}
_PATCHES = [Patch(functional, name, functools.partial(_for_fakes, change)) for name, change in _CHANGES.items()]
