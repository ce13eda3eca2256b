"""Names for things that the user did not name, or named twice."""

import os
from collections.abc import Iterable
from pathlib import Path


def default_name(model: object) -> str:
    if isinstance(model, str | os.PathLike):
        return Path(model).name
    return str(getattr(model, "__name__", None) or type(model).__name__)


def distinct(names: Iterable[str]) -> list[str]:
    """A name that is repeated gets a number, as in "model #2"."""
    found: dict[str, None] = {}
    for name in names:
        candidate, number = name, 1
        while candidate in found:
            number += 1
            candidate = f"{name} #{number}"
        found[candidate] = None
    return list(found)
