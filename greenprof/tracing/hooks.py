"""One pair of global module hooks, in place only while somebody listens."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from greenprof.tracing import phase_hooks
from greenprof.tracing.imports import ImportWatcher

# The same key and functions every time, so that code compiled in one block is reused in the next.
_KEY = -0x6770
_RAISED = object()
_EXPORT = "torch.export._trace"


class Listener:
    def prepare(self, torch: Any) -> None:
        """Called once, as soon as torch is there."""

    def before(self, module: Any, args: tuple[Any, ...]) -> None:
        """A module's call begins."""

    def after(self, module: Any, args: tuple[Any, ...], kwargs: Any, output: Any) -> None:
        """It has ended. If it raised, `kwargs` and `output` are None."""

    def phase_changed(self, phase: str, step: int, subject: Any) -> None:
        """A phase begins (1) or ends (-1). A backward pass's subject is where it starts from."""

    def failed(self, error: Exception) -> None:
        """One of the above raised. The user's work goes on."""


_lock = threading.RLock()
_listeners: tuple[Listener, ...] = ()
_waiting: list[Listener] = []
_undo = contextlib.ExitStack()
_entries: list[tuple[dict[int, Any], Any]] = []
_gate: Any = None
_compiler: dict[str, Any] = {}  # the variables of `torch.compiler`, whose `is_compiling` takes two calls
_is_dynamo_tracing: Callable[[], bool] = bool
_is_jit_tracing: Callable[[], Any] = bool


def _before(module: Any, args: tuple[Any, ...]) -> None:
    if _is_dynamo_tracing() or _compiler.get("_is_compiling_flag") or _is_jit_tracing():
        return
    for listener in _listeners:
        try:
            listener.before(module, args)
        except Exception as error:
            listener.failed(error)


def _after(module: Any, args: tuple[Any, ...], kwargs: Any, output: Any = _RAISED) -> None:
    if _is_dynamo_tracing():  # the cheapest check will do: listeners ignore an end that had no start
        return
    if output is _RAISED:  # torch leaves the keywords out when the forward pass raised
        kwargs = output = None
    for listener in _listeners:
        try:
            listener.after(module, args, kwargs, output)
        except Exception as error:
            listener.failed(error)


def traced_call(module: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    """What torch would do for a module whose only hooks are ours."""
    _before(module, args)
    try:
        output = module.forward(*args, **kwargs)
    except BaseException:
        _after(module, args, None)
        raise
    _after(module, args, kwargs, output)
    return output


def subscribe(listener: Listener) -> None:
    """Start calling `listener`: now, or as soon as the user's code has imported torch."""
    with _lock:
        end_sampling()
        _waiting.append(listener)
        if hasattr(sys.modules.get("torch"), "compiler"):
            _start_waiting_listeners()
        else:
            _torch_watcher.start()


def unsubscribe(listener: Listener) -> None:
    global _listeners
    with _lock:
        _waiting[:] = [other for other in _waiting if other is not listener]
        _listeners = tuple(other for other in _listeners if other is not listener)
        _remove_what_is_unused()


def _start_waiting_listeners() -> None:
    global _listeners
    with _lock:
        starting, _waiting[:] = list(_waiting), []
        for listener in starting:
            try:
                listener.prepare(sys.modules["torch"])
                if not _listeners:
                    _install(sys.modules["torch"])
                _listeners += (listener,)
            except Exception as error:
                listener.failed(error)
        _remove_what_is_unused()


def _remove_what_is_unused() -> None:
    if not _listeners:
        _undo.close()
    if not _waiting:
        _torch_watcher.stop()


def _install(torch: Any) -> None:
    global _compiler, _is_dynamo_tracing, _is_jit_tracing
    _compiler, _is_jit_tracing = vars(torch.compiler), torch._C._get_tracing_state
    _is_dynamo_tracing = torch.compiler.is_dynamo_compiling
    hide_from_dynamo(torch, _before, _after, with_callees=True)
    home = torch.nn.modules.module
    # torch.compile warns on every call while any global hook exists; ours are written for it.
    if has_any_hook := getattr(home, "_has_any_global_hook", None):
        tables = _hook_tables(home)
        home._has_any_global_hook = lambda: any(key != _KEY for table in tables for key in table)
        _undo.callback(setattr, home, "_has_any_global_hook", has_any_hook)
    _entries[:] = [
        (home._global_forward_hooks_with_kwargs, True),
        (home._global_forward_hooks_always_called, True),
        (home._global_forward_hooks, _after),
        (home._global_forward_pre_hooks, _before),
    ]
    _hook()
    _undo.callback(_entries.clear)
    for table, _ in _entries:
        _undo.callback(table.pop, _KEY, None)
    _undo.callback(end_sampling)
    phase_hooks.install(torch, _announce, _undo)
    _stand_aside_for_export()


@functools.cache
def _hook_tables(home: Any) -> list[dict[int, Any]]:
    tables = [table for name, table in vars(home).items() if name.startswith("_global_") and "ward_" in name]
    return [table for table in tables if isinstance(table, dict)]


def _hook() -> None:
    for table, value in _entries:
        table[_KEY] = value


def _unhook() -> None:
    for table, _ in _entries[2:]:  # the first two only describe the hooks, and a call under way may still read them
        table.pop(_KEY, None)


def begin_sampling(listener: Listener, make_gate: Callable[[], Any]) -> Any:
    """Take the hooks off and put a gate in, unless somebody else is listening too."""
    global _gate
    with _lock:
        if _listeners == (listener,) and _gate is None:
            _gate = make_gate()
            resume_sampling()
            return _gate
    return None


def pause_sampling() -> bool:
    """The hooks come on for one call. False if sampling has ended."""
    with _lock:
        if _gate is not None:
            _hook()
        return _gate is not None


def resume_sampling() -> None:
    with _lock:
        if _gate is not None:
            _unhook()


def end_sampling() -> None:
    global _gate
    with _lock:
        if _gate is not None:
            _gate.close()
            _gate = None
            _hook()


def _announce(phase: str, step: int, subject: Any) -> None:
    for listener in _listeners:
        try:
            listener.phase_changed(phase, step, subject)
        except Exception as error:
            listener.failed(error)


def hide_from_dynamo(torch: Any, *functions: Any, with_callees: bool) -> None:
    """After a graph break our functions run as plain Python, and dynamo would try to compile them."""
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        skip, usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if with_callees else usual)
        for function in functions:
            frames.set_code_exec_strategy(function.__code__, strategy)


def _stand_aside_for_export() -> None:
    """A strict `torch.export` fails while any global hook exists."""
    with _lock:
        if hasattr(home := sys.modules.get(_EXPORT), "_export") and _entries:
            phase_hooks.wrap(home, "_export", lambda export: _unhooked()(export), _undo)
        elif _entries:
            _export_watcher.start()
            _undo.callback(_export_watcher.stop)


@contextlib.contextmanager
def _unhooked() -> Iterator[None]:
    with _lock:
        _unhook()
    try:
        yield
    finally:
        with _lock:
            _hook()
            resume_sampling()


def _forget_parent() -> None:
    global _lock, _listeners
    _lock, _listeners = threading.RLock(), ()
    _waiting.clear()
    _remove_what_is_unused()


_torch_watcher = ImportWatcher("torch", _start_waiting_listeners)
_export_watcher = ImportWatcher(_EXPORT, _stand_aside_for_export)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
