"""Waits for the user's code to import a module, since importing it ourselves would take seconds."""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any


class ImportWatcher:
    """A finder that lets the others find the module `name`, and calls `then` once it has loaded."""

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
