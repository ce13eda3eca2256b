"""Names for things that the user did not name, or named twice."""

import os
import re
from collections.abc import Iterable
from pathlib import Path


def default_name(model: object) -> str:
    if isinstance(model, str | os.PathLike):
        return Path(model).name
    return str(getattr(model, "__name__", None) or type(model).__name__)


def distinct(names: Iterable[str]) -> list[str]:
    """Numbers each name that is repeated, as in "model #2"."""
    found: dict[str, None] = {}
    for name in names:
        candidate, number = name, 1
        while candidate in found:
            number += 1
            candidate = f"{name} #{number}"
        found[candidate] = None
    return list(found)


def is_automatic(name: str) -> bool:
    """Says whether a profile got this name because the user gave none."""
    return re.fullmatch(r"(cell|run) \d+", name) is not None


def shortened(text: str, widest: int) -> str:
    return text if len(text) <= widest else text[: widest - 1] + "…"
