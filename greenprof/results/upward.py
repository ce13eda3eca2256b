"""The one place where a result reaches the later stages, and only when asked to."""

import importlib
from typing import Any


def later(module: str) -> Any:
    return importlib.import_module(f"greenprof.{module}")
