"""Reads running frames, and other threads' stacks, without changing them and without crashing.

Python 3.11 makes a frame's object when it is first asked for, and that can start a garbage collection. A finalizer may
then let the other thread run on and free the frame, while Python still points into it.
"""

import contextlib
import ctypes
import functools
import gc
import inspect
import itertools
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

Answer = TypeVar("Answer")


def other_threads() -> dict[int, FrameType]:
    """Each one's innermost frame."""
    frames = _without_collecting(sys._current_frames)
    frames.pop(threading.get_ident(), None)  # our own frame would be in a cycle that keeps the others alive
    return frames


def outward_from(frame: FrameType) -> list[FrameType]:
    """The frame, and then its callers."""
    callers = itertools.accumulate(itertools.repeat("f_back"), getattr, initial=frame)
    return _without_collecting(functools.partial(list, itertools.takewhile(bool, callers)))


def stack_of(thread: int) -> list[FrameType]:
    """From the innermost frame outward. It is empty if the thread has ended."""
    frame = sys._getframe(1) if thread == threading.get_ident() else other_threads().get(thread)
    return outward_from(frame) if frame else []


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's variables.

    Before Python 3.13, reading a function's `f_locals` rewrites the dict that `locals()` gave it, undoes a debugger's
    assignments, and keeps deleted tensors alive. So there each variable is read where the function keeps it.
    """
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    variables = {}
    for slot, name in enumerate(dict.fromkeys(code.co_varnames + code.co_cellvars + code.co_freevars)):
        with contextlib.suppress(NameError, ValueError):  # it has no value now
            variables[name] = _variable(frame, slot, name)
    return variables


if sys.version_info >= (3, 12):
    _get_variable = ctypes.PYFUNCTYPE(*[ctypes.py_object] * 3)(("PyFrame_GetVar", ctypes.pythonapi))

    def _variable(frame: FrameType, slot: int, name: str) -> object:
        return _get_variable(frame, name)

else:
    _VALUE = operator.attrgetter("interpreter_frame.contents.value")

    def _variable(frame: FrameType, slot: int, name: str) -> object:
        """Python 3.11 has no function for this."""
        value = _without_collecting(functools.partial(_VALUE, _frame_layout(slot).from_address(id(frame))))
        is_shared = name in frame.f_code.co_cellvars or name in frame.f_code.co_freevars
        return value.cell_contents if is_shared else value

    @functools.cache
    def _frame_layout(slot: int) -> type[ctypes.Structure]:
        """CPython 3.11's `PyFrameObject` and `_PyInterpreterFrame`, as far as one variable."""

        class InterpreterFrame(ctypes.Structure):
            _fields_ = (
                ("specials", ctypes.c_void_p * 8),
                ("stacktop", ctypes.c_int),
                ("is_entry_and_owner", ctypes.c_char * 2),
                ("earlier_variables", ctypes.c_void_p * slot),
                ("value", ctypes.py_object),
            )

        class Frame(ctypes.Structure):
            _fields_ = (
                ("head", ctypes.c_char * object.__basicsize__),
                ("back", ctypes.c_void_p),
                ("interpreter_frame", ctypes.POINTER(InterpreterFrame)),
            )

        return Frame


def _without_collecting(builtin: Callable[[], Answer]) -> Answer:
    """All the steps run within one call into C, so no other thread sees the collector off, or can switch it."""
    answers: list[Any] = []
    if_it_was_on = itertools.compress([gc.enable], answers)
    try:
        answers.extend(map(operator.call, itertools.chain([gc.isenabled, gc.disable, builtin], if_it_was_on)))
    except BaseException:
        if answers[:1] == [True]:
            gc.enable()
        raise
    return answers[2]


# What the calling code knows about a module: the variables that hold it.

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
