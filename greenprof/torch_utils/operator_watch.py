"""Shows a listener each operator that runs in a thread, through a dispatch mode that can be switched on and off."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from greenprof._util.patching import hide_this_frame
from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import tensors_in


class OperatorListener(Protocol):
    """The owner of an `OperatorWatch`. Its errors go to `failed`, and never reach the user's code."""

    is_listening: bool

    def failed(self, error: Exception) -> None: ...


class OperatorWatch:
    """Calls `operator_ran` with each operator, its arguments, keywords and result, in the threads where it is on.

    It shows the parts of an operator that is made of others, unless `wants_whole` is true for that operator. It is not
    entered as other modes are, since compiled code would notice that, and compile again or run eagerly.
    """

    def __init__(
        self,
        listener: OperatorListener,
        operator_ran: Callable[..., None],
        wants_whole: Callable[[compat.Operator], bool] = lambda _: False,
    ) -> None:
        self._mode = mode = _mode_class()()
        mode.listener, mode.operator_ran, mode.wants_whole = listener, operator_ran, wants_whole

    def switch(self, is_on: bool) -> bool:
        """Turns the watch on or off in the calling thread, and says whether it was on."""
        return compat.place_dispatch_mode(self._mode, is_on)


@functools.cache
def _mode_class() -> Any:
    """Defines the dispatch mode, whose base class exists only once torch has been imported."""
    swap_compiler_callback = compat.compiler_callback_swapper()
    no_dispatch = sys.modules["torch"].Tensor.__torch_dispatch__
    handle_lazy_views = compat.lazy_views_switch()
    # The mode cannot do without these, so a torch in which they fail must show it before the mode is on.
    swap_compiler_callback(swap_compiler_callback(None))
    handle_lazy_views(handle_lazy_views(False))

    class Mode(compat.quiet_dispatch_mode_class()):  # type: ignore[misc]
        """Runs each operator as torch would have without a mode, and then shows it to the listener."""

        def __torch_dispatch__(
            self, operator: Any, types: Sequence[type], args: Sequence[object] = (), kwargs: Any = None
        ) -> object:
            listener, kwargs = self.listener, kwargs or {}
            # `types` may also name a subclass that runs no operator itself, such as `Parameter`.
            if types and any(kind.__torch_dispatch__ is not no_dispatch for kind in types):  # type: ignore[attr-defined]
                if compat.has_dispatch_mode():  # one of torch's own, as in `export`, which has the next turn
                    return operator(*args, **kwargs)
                return NotImplemented  # the subclass runs it as usual, and we see the operators that it calls
            compiler = swap_compiler_callback(None)  # or dynamo would compile the listener's code
            handled_lazy_views = handle_lazy_views(True)
            try:
                if listener.is_listening and (parts := _in_parts(operator, args, self)):
                    compat.place_dispatch_mode(self, True)
                    try:
                        return parts(*args, **kwargs)
                    finally:
                        compat.place_dispatch_mode(self, False)
                if (autocast := _autocast_for(operator, listener)) is None:
                    result = operator(*args, **kwargs)
                else:
                    with autocast:
                        result = operator(*args, **kwargs)
                if listener.is_listening:
                    try:
                        self.operator_ran(operator, args, kwargs, result)
                    except Exception as error:
                        listener.failed(error)
                return result
            except BaseException as error:
                hide_this_frame(error)
                raise
            finally:
                handle_lazy_views(handled_lazy_views)
                swap_compiler_callback(compiler)

    compat.hide_from_dynamo(Mode.__torch_dispatch__)
    compat.let_higher_order_operators_through(Mode)
    return Mode


def _in_parts(operator: Any, args: Sequence[object], mode: Any) -> Callable[..., object] | None:
    """Gives the kernel that runs a composite operator as its parts, or None if it is to run whole.

    Autograd takes such operators apart, but inference mode passes autograd by.
    """
    try:
        parts = _composite_kernel(operator)
        if parts is None or mode.wants_whole(operator):
            return None
        torch = sys.modules["torch"]
        is_plain = (type(one) in (torch.Tensor, torch.nn.Parameter) and not one.is_nested for one in tensors_in(args))
        return parts if all(is_plain) else None
    except Exception as error:
        mode.listener.failed(error)
        return None


def _autocast_for(operator: Any, listener: OperatorListener) -> AbstractContextManager[object] | None:
    """Gives a context that turns autocast back on, for an operator that needs it."""
    try:
        turn_on = _autocast_inside(operator)
        return turn_on() if turn_on else None
    except Exception as error:
        listener.failed(error)
        return None


_autocast_inside = functools.lru_cache(maxsize=4096)(compat.autocast_inside)
_composite_kernel = functools.lru_cache(maxsize=4096)(compat.composite_kernel)
