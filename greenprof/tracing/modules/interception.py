"""The one interception of module calls: a wrapper on `Module.__call__`, in place only while somebody listens.

torch's global hooks cost many times more, and break a strict `torch.export`. Hooks on each module would turn off
fused fast paths.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from greenprof._util.patching import ImportWatcher, Patch, hide_this_frame, is_wrapper
from greenprof.errors import describe_failure
from greenprof.torch_utils import compat
from greenprof.tracing.modules.phase_hooks import Ending, Phase, PhaseHooks

if TYPE_CHECKING:
    from torch.nn import Module

ModuleCall = Callable[..., Any]


class EndedCall(NamedTuple):
    args: tuple[object, ...]
    kwargs: dict[str, object]
    output: object
    has_raised: bool


class Listener:
    """Is told of every module call. Override `before` and `after`, or `wrap` where every microsecond counts."""

    is_listening = False
    failure: str | None = None  # the first exception that one of its methods raised

    def prepare(self, torch: ModuleType) -> None:
        """Called once, as soon as torch is there."""

    def before(self, module: Module) -> None:
        """A module's call begins."""

    def after(self, module: Module, call: EndedCall) -> None:
        """It has ended."""

    def phase_begins(self, phase: Phase, subject: object) -> Ending | None:
        """Gives what to call when the phase ends."""
        return None

    def failed(self, error: Exception) -> None:
        """Notes that one of the above raised. The user's work goes on."""
        cause = describe_failure(error)
        self.failure = self.failure or cause

    def wrap(self, inner: ModuleCall) -> ModuleCall:
        """The function that takes the place of `Module.__call__`, which is now `inner`."""
        listener = self
        is_dynamo_tracing = sys.modules["torch"].compiler.is_dynamo_compiling
        is_capturing = capture_check()

        def __call__(self: Module, /, *args: object, **kwargs: object) -> object:
            if is_dynamo_tracing():
                return inner(self, *args, **kwargs)
            is_heard = listener.is_listening and _contained(listener, is_capturing) is False
            has_raised, output = True, None
            try:
                if is_heard:
                    _contained(listener, listener.before, self)
                output = inner(self, *args, **kwargs)
                has_raised = False
                return output
            except BaseException as error:
                hide_this_frame(error)
                raise
            finally:
                if is_heard:
                    _contained(listener, listener.after, self, EndedCall(args, kwargs, output, has_raised))

        return __call__


def capture_check() -> Callable[[], bool]:
    """A function that says whether torch is capturing a graph, or running the Python between a graph's parts."""
    compiler_callback = compat.compiler_callback_reader()
    jit_state = compat.JIT_TRACING_STATE.get(type(None))
    compiler, flag = vars(compat.COMPILING_FLAG.owner()), compat.COMPILING_FLAG.name

    def is_capturing() -> bool:
        return compiler_callback() is not None or bool(compiler.get(flag)) or jit_state() is not None

    compat.hide_from_dynamo(is_capturing)
    return is_capturing


def _contained(listener: Listener, method: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    try:
        return method(*args, **kwargs)
    except Exception as error:
        listener.failed(error)
        return None


def _keep_dynamo_in_step(old: ModuleCall, new: ModuleCall) -> None:
    """dynamo may also have been imported inside a block, and so have taken one of our wrappers for torch's own."""
    known = compat.module_call_known_to_dynamo()
    if known is old or is_wrapper(known):
        compat.tell_dynamo_of_module_call(new)


class Interception:
    """Each listener's wrapper goes round the one before it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting: list[Listener] = []
        self._listeners: tuple[Listener, ...] = ()
        self._patches: dict[Listener, Patch] = {}
        self._phase_hooks = PhaseHooks(self._announce)
        self._torch_watcher = ImportWatcher("torch", self._start_waiting_listeners)

    def subscribe(self, listener: Listener) -> None:
        """Start calling `listener`: now, or as soon as the user's code has imported torch."""
        with self._lock:
            self._waiting.append(listener)
            if compat.is_real(torch := sys.modules.get("torch")) and hasattr(torch, "compiler"):
                self._start_waiting_listeners()
            else:
                self._torch_watcher.start()

    def unsubscribe(self, listener: Listener) -> None:
        with self._lock:
            listener.is_listening = False
            self._waiting = [other for other in self._waiting if other is not listener]
            self._remove_what_is_unused()

    def _start_waiting_listeners(self) -> None:
        if not compat.is_real(torch := sys.modules["torch"]):
            return
        with self._lock:
            starting, self._waiting = self._waiting, []
            for listener in starting:
                _contained(listener, self._start, listener, torch)
            self._remove_what_is_unused()

    def _start(self, listener: Listener, torch: ModuleType) -> None:
        def wrap(inner: ModuleCall, _: object) -> ModuleCall:  # a listener's wrapper asks `is_listening` instead
            wrapper = listener.wrap(inner)
            compat.hide_from_dynamo(wrapper)
            return wrapper

        compat.hide_from_dynamo(_contained)
        listener.prepare(torch)
        self._patches[listener] = patch = Patch(torch.nn.Module, "__call__", wrap, _keep_dynamo_in_step)
        patch.apply()
        self._listeners += (listener,)
        listener.is_listening = True
        self._phase_hooks.install(torch)

    def _remove_what_is_unused(self) -> None:
        self._listeners = tuple(listener for listener in self._listeners if listener.is_listening)
        if not self._waiting:
            self._torch_watcher.stop()
        for listener in [listener for listener in self._patches if not listener.is_listening]:
            self._patches.pop(listener).undo()
        if not self._listeners:
            self._phase_hooks.remove()

    def _announce(self, phase: Phase, subject: object) -> Ending:
        begun = [(one, _contained(one, one.phase_begins, phase, subject)) for one in self._listeners]

        def end() -> None:
            while begun:
                listener, ending = begun.pop()
                if ending and listener.is_listening:
                    _contained(listener, ending)

        return end

    def forget_parent(self) -> None:
        """A forked child, such as a DataLoader's worker, is not part of the profile."""
        self._lock, self._waiting = threading.RLock(), []
        for listener in self._listeners:
            listener.is_listening = False
        self._remove_what_is_unused()


INTERCEPTION = Interception()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=INTERCEPTION.forget_parent)
