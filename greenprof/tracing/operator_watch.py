"""Shows a listener each operator that runs in a thread, through a dispatch mode that can be switched on and off."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from greenprof import torch_compat
from greenprof.nested import tensors_in
from greenprof.tracing.tracebacks import hide_this_frame


class OperatorListener(Protocol):
    @property
    def failed(self) -> Callable[[Exception], None]: ...
    @property
    def operator_ran(
        self,
    ) -> Callable[[torch_compat.Operator, Sequence[object], Mapping[str, object], object], None]: ...
    @property
    def is_listening(self) -> bool: ...

    def wants_whole(self, operator: torch_compat.Operator) -> bool:
        """Otherwise it is shown the parts of an operator that is made of others."""


class OperatorWatch:
    """It is not entered as other modes are. Compiled code would notice that, and compile again or run eagerly."""

    def __init__(self, listener: OperatorListener) -> None:
        self._mode = _mode_class()(listener)

    def switch(self, is_on: bool) -> bool:
        """For the calling thread. Gives whether it was on."""
        return torch_compat.place_dispatch_mode(self._mode, is_on)


@functools.cache
def _mode_class() -> Callable[[OperatorListener], object]:
    swap_compiler_callback = torch_compat.compiler_callback_swapper()

    class Mode(torch_compat.quiet_dispatch_mode_class()):  # type: ignore[misc]
        def __init__(self, listener: OperatorListener) -> None:
            super().__init__()
            self.listener = listener

        def __torch_dispatch__(
            self, operator: Any, types: Sequence[type], args: Sequence[object] = (), kwargs: Any = None
        ) -> object:
            listener, kwargs = self.listener, kwargs or {}
            compiler = swap_compiler_callback(None)  # or dynamo would compile the listener's code
            try:
                if listener.is_listening and (parts := _in_parts(operator, args, listener)):
                    torch_compat.place_dispatch_mode(self, True)
                    try:
                        return parts(*args, **kwargs)
                    finally:
                        torch_compat.place_dispatch_mode(self, False)
                result = operator(*args, **kwargs)
                if listener.is_listening:
                    try:
                        listener.operator_ran(operator, args, kwargs, result)
                    except Exception as error:
                        listener.failed(error)
                return result
            except BaseException as error:
                hide_this_frame(error)
                raise
            finally:
                swap_compiler_callback(compiler)

    torch_compat.hide_from_dynamo(Mode.__torch_dispatch__)
    return Mode


def _in_parts(operator: Any, args: Sequence[object], listener: OperatorListener) -> Callable[..., object] | None:
    """Autograd takes such operators apart, but inference mode passes autograd by."""
    parts = _composite_kernel(operator)
    if parts is None or listener.wants_whole(operator):
        return None
    torch = sys.modules["torch"]
    is_plain = (type(one) in (torch.Tensor, torch.nn.Parameter) and not one.is_nested for one in tensors_in(args))
    return parts if all(is_plain) else None


@functools.lru_cache(maxsize=4096)
def _composite_kernel(operator: Any) -> Callable[..., object] | None:
    is_aten = getattr(operator, "namespace", None) == "aten"
    has_one_form = is_aten and not torch_compat.has_device_kernel(operator)
    return torch_compat.composite_kernel(operator) if has_one_form else None
