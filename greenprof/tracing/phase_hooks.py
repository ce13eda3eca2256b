"""Tells when a backward pass, an optimizer step, its closure or a wait for a DataLoader begins and ends."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any, Literal, NamedTuple

from greenprof import torch_compat
from greenprof.tracing.tracebacks import hide_this_frame

Phase = Literal["backward", "data", "optimizer", "closure"]
Ending = Callable[[], object]  # calling one twice does no harm
Announce = Callable[[Phase, object], Ending]


class Arguments(NamedTuple):
    """The subject of a backward pass or a wait for data: what torch's function was called with."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _OpenSteps(threading.local):
    def __init__(self) -> None:
        self.endings: list[Ending] = []


class PhaseHooks:
    """torch has hooks only for optimizers, so for the other phases its functions are wrapped."""

    def __init__(self, announce: Announce) -> None:
        self._announce = announce
        self._undo: contextlib.ExitStack | None = None
        self._steps = _OpenSteps()

    def install(self, torch: ModuleType) -> None:
        if self._undo is not None:
            return
        self._undo = undo = contextlib.ExitStack()
        self._is_compiling = torch.compiler.is_compiling
        self._wrap(torch_compat.RUN_BACKWARD, "backward", undo)
        self._wrap(torch_compat.NEXT_BATCH, "data", undo)
        self._wrap(torch_compat.START_LOADER, "data", undo)
        optimizers = sys.modules["torch.optim.optimizer"]
        undo.enter_context(optimizers.register_optimizer_step_pre_hook(self._step_begins))
        undo.enter_context(optimizers.register_optimizer_step_post_hook(self._step_ends))

    def remove(self) -> None:
        if self._undo is not None:
            self._undo.close()
            self._undo = None

    def _wrap(self, function: torch_compat.Private, phase: Phase, undo: contextlib.ExitStack) -> None:
        if (original := function.get()) is None:
            return
        announce, is_compiling = self._announce, self._is_compiling

        @functools.wraps(original)
        def wrapper(*args: object, **kwargs: object) -> object:
            if is_compiling():
                return original(*args, **kwargs)
            end = announce(phase, Arguments(args, kwargs))
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                hide_this_frame(error)
                raise
            finally:
                end()

        def put_back() -> None:
            if function.get() is wrapper:  # somebody may have wrapped ours in turn
                setattr(function.owner(), function.name, original)

        undo.callback(put_back)
        setattr(function.owner(), function.name, wrapper)

    def _step_begins(self, optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        if self._is_compiling():
            return None
        kwargs = watched = _StepKeywords(kwargs)
        if callable(kwargs.get("closure")):
            kwargs["closure"] = _Closure(kwargs["closure"], self._announce)
        elif len(args) == 2 and callable(args[1]) and _takes_closure(optimizer):
            args = (args[0], _Closure(args[1], self._announce))
        endings, end = self._steps.endings, self._announce("optimizer", None)

        def end_step() -> None:
            if end_step in endings:
                endings.remove(end_step)
                end()

        endings.append(end_step)
        watched.step_code, watched.end_step = sys._getframe(1).f_code, end_step
        return args, kwargs

    def _step_ends(self, *_: object) -> None:
        if not self._is_compiling() and self._steps.endings:
            self._steps.endings[-1]()


def _takes_closure(optimizer: Any) -> bool:
    """Whether the step's first argument is a closure, and not a model or some other callable."""
    step = type(optimizer).step
    while hasattr(step, "__wrapped__"):
        step = step.__wrapped__
    code = getattr(step, "__code__", None)
    return code is None or code.co_argcount < 2 or "closure" in code.co_varnames[1]


class _StepKeywords(dict[str, Any]):
    """torch runs no hook after a step that raised. It does drop the step's keywords, and that ends the phase."""

    step_code: CodeType | None = None
    end_step: Ending | None = None

    def __del__(self) -> None:
        dropped_in = sys._getframe().f_back
        was_replaced_by_a_hook = dropped_in is not None and dropped_in.f_code is self.step_code
        if self.end_step and not was_replaced_by_a_hook:
            self.end_step()


class _Closure:
    """Stands in for the function that `optimizer.step(closure)` calls, whose work is not the optimizer's."""

    def __init__(self, closure: Callable[..., object], announce: Announce) -> None:
        self.__wrapped__, self._announce = closure, announce

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        end = self._announce("closure", None)
        try:
            return self.__wrapped__(*args, **kwargs)
        except BaseException as error:
            hide_this_frame(error)
            raise
        finally:
            end()
