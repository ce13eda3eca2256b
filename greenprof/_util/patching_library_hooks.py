"""Wraps methods of a library while somebody listens, from the moment that the user's code has imported it."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Generic, Protocol, TypeVar

from greenprof._util.patching import Function, Patch, Wrap
from greenprof._util.patching_imports import ImportWatcher


class _HookListener(Protocol):
    def failed(self, error: Exception) -> None: ...


Listener = TypeVar("Listener", bound=_HookListener)
Wrappers = list[tuple[type, str, Wrap]]  # a class, a method's name, and what wraps that method


class LibraryHooks(Generic[Listener]):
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
                        self._undo.enter_context(Patch(owner, name, functools.partial(_disguised, wrap)))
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


def _disguised(wrap: Wrap, original: Function, is_active: Callable[[], bool]) -> Function:
    return functools.wraps(original)(wrap(original, is_active))
