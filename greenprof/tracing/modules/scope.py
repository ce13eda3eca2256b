"""What the calling code knows about a module: the variables that hold it."""

import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from greenprof._util.stacks import locals_of

_LOOK_INSIDE = 64  # items of a list, a dict or an object


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_plumbing(frame: FrameType) -> bool:
    name = str(frame.f_globals.get("__name__"))
    return name == "torch.nn.modules.module" or name.startswith(("greenprof.", "IPython.", "ipykernel."))


def call_site() -> tuple[Any, int] | None:
    return next(((frame.f_code, frame.f_lasti) for frame in _frames() if not _is_plumbing(frame)), None)


def named_in_scope(wanted: type) -> list[tuple[str, Any]]:
    """Each object of this type that the callers can name, best names first. `self` is one whose method is running."""
    frames = [frame for frame in _frames() if not _is_plumbing(frame)][::-1]
    is_users = [not _is_library(frame) for frame in frames]
    scopes = [locals_of(frame) for frame in frames]
    scopes += {id(frame.f_globals): dict(frame.f_globals) for frame in itertools.compress(frames, is_users)}.values()
    direct, held = [], []
    for variables, names_count in itertools.zip_longest(scopes, is_users, fillvalue=True):
        for name, value in variables.items():  # type: ignore[union-attr]
            # `type`, since `isinstance` would wake lazy proxies.
            if issubclass(type(value), wanted):
                direct.append((name if names_count or name == "self" else "_", value))
            elif names_count and isinstance(name, str) and not name.startswith("_") and name != "Out":
                held += [(name + step, item) for step, item in _inside(value, wanted)]
    return direct + held


def _is_library(frame: FrameType) -> bool:
    filename = frame.f_code.co_filename
    return "site-packages" in filename or "dist-packages" in filename or filename.startswith("<frozen")


def _inside(value: Any, wanted: type) -> list[tuple[str, Any]]:
    kind = type(value)
    if kind in (list, tuple):
        form, items = "[{}]", list(enumerate(value[:_LOOK_INSIDE]))
    elif kind is dict:
        form, items = "[{!r}]", list(itertools.islice(value.items(), _LOOK_INSIDE))
    elif kind.__dictoffset__ and kind.__module__ != "builtins" and not issubclass(kind, type):
        try:
            form, items = ".{}", list(object.__getattribute__(value, "__dict__").items())[:_LOOK_INSIDE]
        except (AttributeError, TypeError):
            return []
    else:
        return []
    return [(form.format(key), item) for key, item in items if issubclass(type(item), wanted)]
