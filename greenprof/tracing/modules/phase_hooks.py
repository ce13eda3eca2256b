"""Tells when a backward pass, an optimizer step, its closure or a wait for a DataLoader begins and ends."""

import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from greenprof._util.patching import Function, Patch, hide_this_frame
from greenprof.torch_utils import compat

if TYPE_CHECKING:
    from torch.utils.hooks import RemovableHandle

_HOOK_KEY = -1  # torch counts up from 0

Phase = Literal["backward", "data", "optimizer", "closure"]
Ending = Callable[[], object]  # calling one twice does no harm
Announce = Callable[[Phase, object], Ending]


class HookedCall(NamedTuple):
    """The subject of a backward pass, a wait for data or a closure: what the function was called with."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class PhaseHooks:
    """Calls `announce` as each phase begins, and calls what that gives as the phase ends.

    torch has hooks only for optimizers, so for the other phases its functions are wrapped.
    """

    def __init__(self, announce: Announce) -> None:
        self._announce = announce
        self._undo: contextlib.ExitStack | None = None
        self._steps = _OpenSteps()

    def install(self, torch: ModuleType) -> None:
        if self._undo is not None:
            return
        self._undo = undo = contextlib.ExitStack()
        self._is_compiling = torch.compiler.is_compiling
        self._wrap(compat.RUN_BACKWARD, "backward", undo)
        self._wrap(compat.NEXT_BATCH, "data", undo)
        self._wrap(compat.START_LOADER, "data", undo)
        optimizers = sys.modules["torch.optim.optimizer"]
        _keep_under_our_key(optimizers.register_optimizer_step_pre_hook(self._step_begins), undo)
        _keep_under_our_key(optimizers.register_optimizer_step_post_hook(self._step_ends), undo)
        for function in (PhaseHooks._step_begins, PhaseHooks._step_ends, _StepKeywords.__del__, _begin, _end):
            compat.hide_from_dynamo(function, with_callees=True)
        compat.hide_from_dynamo(_Closure.__call__)

    def remove(self) -> None:
        if self._undo is not None:
            self._undo.close()
            self._undo = None

    def _wrap(self, function: compat.Private, phase: Phase, undo: contextlib.ExitStack) -> None:
        announce, is_compiling = self._announce, self._is_compiling

        def wrap(original: Function, is_active: Callable[[], bool]) -> Function:
            @functools.wraps(original)
            def wrapper(*args: object, **kwargs: object) -> object:
                if is_compiling():
                    return original(*args, **kwargs)
                end = _begin(announce, phase, args, kwargs) if is_active() else bool
                try:
                    return original(*args, **kwargs)
                except BaseException as error:
                    hide_this_frame(error)
                    raise
                finally:
                    _end(end)

            compat.hide_from_dynamo(wrapper)
            return wrapper

        if function.get() is not None:
            undo.enter_context(Patch(function.owner(), function.name, wrap))

    def _step_begins(self, optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """Announces an optimizer's step, and replaces its arguments so that its closure and its failure are seen."""
        if self._is_compiling():
            return None
        endings, frame_id = self._steps.endings, id(sys._getframe(1))
        if endings:
            self._steps.end_those_that_raised()

        def end_step() -> None:
            if endings.get(frame_id) is end_step:
                del endings[frame_id]
                end()

        kwargs = watched = _StepKeywords(kwargs)
        if callable(kwargs.get("closure")):
            kwargs["closure"] = _Closure(kwargs["closure"], self._announce, end_step)
        elif len(args) == 2 and callable(args[1]) and _takes_closure(optimizer):
            args = (args[0], _Closure(args[1], self._announce, end_step))
        end = self._announce("optimizer", optimizer)
        endings[frame_id] = end_step
        watched.step_code, watched.end_step = sys._getframe(1).f_code, end_step
        return args, kwargs

    def _step_ends(self, *_: object) -> None:
        if not self._is_compiling() and self._steps.endings:
            next(reversed(self._steps.endings.values()))()


def _keep_under_our_key(handle: "RemovableHandle", undo: contextlib.ExitStack) -> None:
    """Moves a hook to a fixed key. Compiled code depends on the keys, and would compile again for each profile."""
    hooks = handle.hooks_dict_ref()
    assert hooks is not None
    hooks[_HOOK_KEY] = hooks.pop(handle.id)
    undo.callback(hooks.pop, _HOOK_KEY, None)


def _begin(announce: Announce, phase: Phase, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Ending:
    """Announces a phase. dynamo is told to skip this and `_end`, and still compiles the user's code between them."""
    return announce(phase, HookedCall(args, kwargs))


def _end(end: Ending) -> None:
    end()


def _takes_closure(optimizer: Any) -> bool:
    """Says whether the step's first argument is a closure, and not a model or some other callable."""
    step = type(optimizer).step
    while hasattr(step, "__wrapped__"):
        step = step.__wrapped__
    code = getattr(step, "__code__", None)
    return code is None or code.co_argcount < 2 or "closure" in code.co_varnames[1]


class _OpenSteps(threading.local):
    """The optimizer steps that one thread is in, each with the function that ends it."""

    def __init__(self) -> None:
        self.endings: dict[int, Ending] = {}  # by the `id` of the frame of torch's wrapper round the step

    def end_those_that_raised(self) -> None:
        """Ends the steps that are no longer on the stack. A stored exception keeps their frames alive."""
        running = {id(frame) for frame, _ in traceback.walk_stack(sys._getframe())}
        for frame_id, end in reversed(list(self.endings.items())):
            if frame_id not in running:
                end()


class _StepKeywords(dict[str, Any]):
    """The keyword arguments of an optimizer's step, which end the phase when they are freed.

    torch runs no hook after a step that raised, but it does drop these.
    """

    step_code: CodeType | None = None
    end_step: Ending | None = None

    def __del__(self) -> None:
        dropped_in = sys._getframe().f_back
        was_replaced_by_a_hook = dropped_in is not None and dropped_in.f_code is self.step_code
        if self.end_step and not was_replaced_by_a_hook:
            self.end_step()


class _Closure:
    """Wraps the function that `optimizer.step(closure)` calls, whose work is not the optimizer's."""

    def __init__(self, closure: Callable[..., object], announce: Announce, end_step: Ending) -> None:
        self.__wrapped__, self._announce, self._end_step = closure, announce, end_step

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        end = _begin(self._announce, "closure", args, kwargs)
        try:
            return self.__wrapped__(*args, **kwargs)
        except BaseException as error:
            _end(end)
            _end(self._end_step)  # the error ends the step too
            hide_this_frame(error)
            raise
        finally:
            _end(end)
