"""Wraps other libraries' functions and unwraps them again. No other code in greenprof does so."""

import contextlib
import functools
import importlib.util
import os
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, Generic, Protocol, Self, TypeVar

Function = Callable[..., Any]
# Makes the wrapper, given the original and a function that says whether this wrapper is still in use.
Wrap = Callable[[Function, Callable[[], bool]], Function]


@dataclass(eq=False)
class _Wrapper:
    """The record of one wrapper of ours, and of the function under it."""

    patch: "Patch | None"  # None once the wrapper is out of use
    original: Function
    was_inherited: bool  # the owner did not have the attribute itself, so restoring it means deleting it

    def is_active(self) -> bool:
        return self.patch is not None


class Patch:
    """Wraps the function `name` of a class, module or object, from the first `apply` to the matching last `undo`.

    If somebody else wraps over ours, ours cannot be taken out. It must then pass calls straight on, which its
    `is_active` tells it. A later `apply` adds a new wrapper on top, so that no call is seen twice. A forked child
    starts with every patch undone. `on_change` is given the old function and the new one, for a library that keeps a
    copy of it.
    """

    def __init__(
        self, owner: object, name: str, wrap: Wrap, on_change: Callable[[Function, Function], None] | None = None
    ) -> None:
        self._owner, self._name, self._wrap, self._on_change = owner, name, wrap, on_change
        self._users = 0
        self._wrapper: _Wrapper | None = None

    def __enter__(self) -> Self:
        self.apply()
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def apply(self) -> None:
        with _lock:
            if not self._users:
                self._put(self._wrapped(*self._in_use(*self._current())), is_inherited=False)
                _applied.append(self)
            self._users += 1

    def undo(self) -> None:
        """Takes back one `apply`. It does nothing if the patch is not applied."""
        with _lock:
            if not self._users:
                return
            self._users -= 1
            if not self._users:
                _applied.remove(self)
                self._retire()
                self._put(*self._in_use(*self._current()))

    def _current(self) -> tuple[Function, bool]:
        """Gives the owner's function as it is now, and says whether the owner only inherits it."""
        return getattr(self._owner, self._name), self._name not in vars(self._owner)

    def _wrapped(self, original: Function, was_inherited: bool) -> Function:
        """Makes a new wrapper round `original`, which retires this patch's earlier one."""
        wrapper = _Wrapper(self, original, was_inherited)
        function = self._wrap(original, wrapper.is_active)
        self._retire()
        self._wrapper = _wrappers[function] = wrapper
        return function

    def _retire(self) -> None:
        if self._wrapper:
            self._wrapper.patch, self._wrapper = None, None

    def _in_use(self, function: Function, is_inherited: bool) -> tuple[Function, bool]:
        """Gives the function without our retired wrappers. A wrapper above one of those is made anew."""
        if is_inherited or not is_wrapper(function):
            return function, is_inherited
        wrapper = _wrappers[function]
        below = self._in_use(wrapper.original, wrapper.was_inherited)
        if wrapper.patch is None:
            return below
        return function if below[0] is wrapper.original else wrapper.patch._wrapped(*below), False

    def _put(self, function: Function, is_inherited: bool) -> None:
        current, was_inherited = self._current()
        if is_inherited and not was_inherited:
            delattr(self._owner, self._name)
        elif not is_inherited and function is not current:
            setattr(self._owner, self._name, function)
        if self._on_change:
            self._on_change(current, function)


def is_wrapper(function: object) -> bool:
    """Says whether a patch made this function."""
    return isinstance(function, FunctionType) and function in _wrappers


def _undo_all_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    for patch in _applied[::-1]:
        patch._users = 1
        patch.undo()


_lock = threading.RLock()
_applied: list[Patch] = []
_wrappers: weakref.WeakKeyDictionary[Function, _Wrapper] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_undo_all_in_child)


def hide_this_frame(error: BaseException) -> None:
    """Keeps the calling wrapper out of the traceback of the user's error.

    Call it in the wrapper's `except` clause, and follow it with a bare `raise`, which adds no frame.
    """
    if traceback := error.__traceback__:
        BaseException.with_traceback(error, traceback.tb_next)


class _HookListener(Protocol):
    """A subscriber to `LibraryHooks`, which is told if the library cannot be wrapped."""

    def failed(self, error: Exception) -> None: ...


Listener = TypeVar("Listener", bound=_HookListener)
Wrappers = list[tuple[object, str, Wrap]]  # a class or a module, the name of a function of it, and what wraps that


class LibraryHooks(Generic[Listener]):
    """Wraps methods of a library while somebody listens, from the moment that the user's code has imported it."""

    def __init__(self, module: str, wrappers_for: Callable[[ModuleType], Wrappers]) -> None:
        self.listeners: tuple[Listener, ...] = ()
        self._module, self._wrappers_for = module, wrappers_for
        self._lock = threading.RLock()
        self._undo: contextlib.ExitStack | None = None
        self._watcher = ImportWatcher(module, self._install)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_parent)

    def subscribe(self, listener: Listener) -> None:
        with self._lock:
            self.listeners += (listener,)
            if self._module in sys.modules:
                self._install()
            else:
                self._watcher.start()

    def unsubscribe(self, listener: Listener) -> None:
        with self._lock:
            self.listeners = tuple(other for other in self.listeners if other is not listener)
            if not self.listeners:
                self._remove()

    def _install(self) -> None:
        with self._lock:
            self._watcher.stop()
            if self._undo is not None or not self.listeners:
                return
            self._undo = contextlib.ExitStack()
            try:
                for owner, name, wrap in self._wrappers_for(sys.modules[self._module]):
                    if name in vars(owner):
                        self._undo.enter_context(Patch(owner, name, functools.partial(_with_originals_name, wrap)))
            except Exception as error:  # a version of the library that lacks the class, or a mock of it
                for listener in self.listeners:
                    listener.failed(error)

    def _remove(self) -> None:
        self._watcher.stop()
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()

    def _forget_parent(self) -> None:
        self._lock, self.listeners = threading.RLock(), ()
        self._remove()


def _with_originals_name(wrap: Wrap, original: Function, is_active: Callable[[], bool]) -> Function:
    return functools.wraps(original)(wrap(original, is_active))


class ImportWatcher:
    """Calls `then` once the user's code has imported the module `name`, which would take us seconds to import.

    It is a finder on `sys.meta_path` that leaves the finding to the others.
    """

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then
        self._is_searching = False

    def start(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:

            def exec_module(module: Any) -> None:
                del spec.loader.exec_module
                spec.loader.exec_module(module)
                self._then()

            spec.loader.exec_module = exec_module
        return spec
