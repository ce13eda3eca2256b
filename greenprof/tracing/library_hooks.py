"""Wraps methods of a library while somebody listens, from the moment that the user's code has imported it."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, Generic, TypeVar

from greenprof.tracing.imports import ImportWatcher

Listener = TypeVar("Listener")
Method = Callable[..., Any]
Wrappers = list[tuple[type, str, Callable[[Method], Method]]]  # a class, a method's name, and what wraps that method


class LibraryHooks(Generic[Listener]):
    def __init__(self, module: str, wrappers_for: Callable[[ModuleType], Wrappers]) -> None:
        self.listeners: tuple[Listener, ...] = ()
        self._module, self._wrappers_for = module, wrappers_for
        self._lock = threading.RLock()
        self._undo: contextlib.ExitStack | None = None
        self._ours: set[tuple[type, str]] = set()  # the methods that have a wrapper of ours, perhaps under another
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
            with contextlib.suppress(AttributeError):  # a version of the library that lacks the class
                for owner, name, wrap in self._wrappers_for(sys.modules[self._module]):
                    if name in vars(owner) and (owner, name) not in self._ours:
                        original = vars(owner)[name]
                        setattr(owner, name, wrapper := functools.wraps(original)(wrap(original)))
                        self._ours.add((owner, name))
                        self._undo.callback(self._put_back, owner, name, wrapper, original)

    def _put_back(self, owner: type, name: str, wrapper: Method, original: Method) -> None:
        if vars(owner).get(name) is wrapper:  # somebody may have wrapped ours in turn
            setattr(owner, name, original)
        self._ours.discard((owner, name))

    def _remove(self) -> None:
        self._watcher.stop()
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()

    def _forget_parent(self) -> None:
        self._lock, self.listeners = threading.RLock(), ()
        self._remove()
