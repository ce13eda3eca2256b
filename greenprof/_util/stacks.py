"""Reads running frames, their variables and other threads' stacks, without changing them and without crashing.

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
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from greenprof._util.origins import package_of

Answer = TypeVar("Answer")

_LOOK_INSIDE = 64  # items of a list, a dict or an object
_CODE, _LINE = operator.attrgetter("f_code"), operator.attrgetter("f_lineno")


def other_threads() -> dict[int, FrameType]:
    """Gives the innermost frame of every other thread, by the thread's id. Without the GIL that is unsafe."""
    if not has_gil():
        return {}
    frames = _without_collecting(sys._current_frames)
    frames.pop(threading.get_ident(), None)  # our own frame would be in a cycle that keeps the others alive
    return frames


def outward_from(frame: FrameType) -> list[FrameType]:
    """Lists the frame, and then its callers."""
    return _with_callers([frame])


def _with_callers(innermost: Iterable[Any]) -> list[FrameType]:
    """Takes one frame from `innermost`, and lists it and its callers, all within one call into C."""
    callers = itertools.accumulate(itertools.chain(innermost, itertools.repeat("f_back")), getattr)
    return _without_collecting(functools.partial(list, itertools.takewhile(bool, callers)))


# A frame's code, the line that it was on, and its id. The frame itself would keep a finished call's variables alive.
Call = tuple[CodeType, int | None, int]


def call_of(frame: FrameType) -> Call:
    return frame.f_code, frame.f_lineno, id(frame)


class Snapshot(NamedTuple):
    """One thread's stack and state, and the innermost frame of each remaining thread, all at one moment."""

    frames: dict[int, FrameType]
    stack: list[Call]  # from the innermost call outward; empty if the thread has ended
    state: int


def snapshot_after(wait: Callable[[], Answer], thread: int, read_state: Callable[[], int]) -> tuple[Answer, Snapshot]:
    """Waits, and then reads the stacks and calls the builtin `read_state`, all within one call into C.

    With a single bytecode in between, the work could take the GIL back, and a long call that had kept us waiting would
    be charged to the line or the phase after it.
    """
    answers: list[Any] = []
    innermost = map(operator.methodcaller("pop", thread, None), itertools.islice(answers, 3, 4))
    callers = itertools.accumulate(itertools.chain(innermost, itertools.repeat("f_back")), getattr)
    frames: list[FrameType] = []
    calls = zip(map(_CODE, frames), map(_LINE, frames), map(id, frames), strict=True)
    read_frames = functools.partial(frames.extend, itertools.takewhile(bool, callers))
    reading = [sys._current_frames, read_frames, functools.partial(list, calls), frames.clear, read_state]
    if_it_was_on = itertools.compress([gc.enable], itertools.islice(answers, 1, 2))
    steps: Iterator[Any] = itertools.chain([wait, gc.isenabled, gc.disable], reading, if_it_was_on)
    try:
        answers.extend(map(operator.call, steps))
    except BaseException:
        if answers[1:2] == [True]:
            gc.enable()
        raise
    answers[3].pop(threading.get_ident(), None)  # our own frame would be in a cycle that keeps the others alive
    return answers[0], Snapshot(answers[3], answers[5], answers[7])


def frame_of(coroutine: object) -> FrameType | None:
    """Gives the frame of a coroutine that another thread may resume, or None for anything else."""
    return _without_collecting(functools.partial(getattr, coroutine, "cr_frame", None))


def stack_of(thread: int) -> list[FrameType]:
    """Lists a thread's frames from the innermost outward. The list is empty if the thread has ended."""
    if thread == threading.get_ident():
        return outward_from(sys._getframe(1))
    if not has_gil():
        return []
    # The frame is fetched lazily, since a generator that yielded before the walk would have no caller.
    return _with_callers(map(operator.methodcaller("get", thread), map(operator.call, [sys._current_frames])))


def has_ended(frame: FrameType) -> bool:
    """Says whether a function's frame has returned or raised. It needs no look at another thread's stack."""
    return gc.is_tracked(frame)  # CPython hands a frame to the collector as it ends


def has_gil() -> bool:
    """Says whether the GIL is on. A free-threaded Python may run without it."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def find_frame(call: Call, frames: list[FrameType]) -> FrameType | None:
    """Gives the frame behind a call, if it is still among these."""
    return next((frame for frame in frames if id(frame) == call[2] and frame.f_code is call[0]), None)


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Gives a copy of a frame's variables.

    Before Python 3.13, reading a function's `f_locals` rewrites the dict that `locals()` gave it, undoes a debugger's
    assignments, and keeps deleted tensors alive. So there each variable is read where the function keeps it.
    """
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    return _variables(frame, list(dict.fromkeys(code.co_varnames + code.co_cellvars + code.co_freevars)))


if sys.version_info >= (3, 12):
    _get_variable = ctypes.PYFUNCTYPE(*[ctypes.py_object] * 3)(("PyFrame_GetVar", ctypes.pythonapi))

    def _variables(frame: FrameType, names: list[str]) -> dict[str, Any]:
        variables = {}
        for name in names:
            with contextlib.suppress(NameError):  # it has no value now
                variables[name] = _get_variable(frame, name)
        return variables

else:
    _ADDRESSES, _OBJECTS = (
        operator.attrgetter(f"interpreter_frame.contents.variables.{view}") for view in ("addresses", "objects")
    )

    def _variables(frame: FrameType, names: list[str]) -> dict[str, Any]:
        """Reads the variables from the frame's memory in one call into C, since Python 3.11 has no function for it."""
        layout = [_frame_layout(len(names)).from_address(id(frame))]
        is_set = itertools.chain.from_iterable(map(_ADDRESSES, layout))
        slots, again = itertools.tee(itertools.compress(range(len(names)), is_set))
        values = map(operator.getitem, itertools.cycle(map(_OBJECTS, layout)), again)
        variables: dict[str, Any] = _without_collecting(
            functools.partial(dict, zip(map(names.__getitem__, slots), values, strict=False))
        )
        for name in frame.f_code.co_cellvars + frame.f_code.co_freevars:
            try:
                variables[name] = variables[name].cell_contents
            except (KeyError, ValueError):  # it has no value now
                variables.pop(name, None)
        return variables

    @functools.cache
    def _frame_layout(count: int) -> type[ctypes.Structure]:
        """Describes CPython 3.11's two C structures for a frame with this many variables."""

        class _Variables(ctypes.Union):
            _fields_ = (("addresses", ctypes.c_void_p * count), ("objects", ctypes.py_object * count))

        class _PyInterpreterFrame(ctypes.Structure):
            _fields_ = (
                ("specials", ctypes.c_void_p * 8),
                ("stacktop", ctypes.c_int),
                ("is_entry_and_owner", ctypes.c_char * 2),
                ("variables", _Variables),
            )

        class _PyFrameObject(ctypes.Structure):
            _fields_ = (
                ("head", ctypes.c_char * object.__basicsize__),
                ("back", ctypes.c_void_p),
                ("interpreter_frame", ctypes.POINTER(_PyInterpreterFrame)),
            )

        return _PyFrameObject


def _without_collecting(builtin: Callable[[], Answer]) -> Answer:
    """Calls a builtin with the garbage collector off.

    All the steps run within one call into C, so no other thread sees the collector off, or can switch it.
    """
    answers: list[Any] = []
    if_it_was_on = itertools.compress([gc.enable], answers)
    try:
        answers.extend(map(operator.call, itertools.chain([gc.isenabled, gc.disable, builtin], if_it_was_on)))
    except BaseException:
        if answers[:1] == [True]:
            gc.enable()
        raise
    return answers[2]


def call_site() -> tuple[Any, int] | None:
    """Gives a key for the place in the calling code from which a module was called."""
    return next(((frame.f_code, frame.f_lasti) for frame in _callers()), None)


def named_in_scope(wanted: type) -> list[tuple[str, Any]]:
    """Lists the objects of this type that the calling code can name, with their names, best names first.

    The name `self` marks an object whose method is running.
    """
    frames = list(_callers())[::-1]
    is_users = [package_of(frame.f_code.co_filename) is None for frame in frames]
    scopes = [locals_of(frame) for frame in frames]
    scopes += {id(frame.f_globals): dict(frame.f_globals) for frame in itertools.compress(frames, is_users)}.values()
    direct, held = [], []
    for variables, is_users_scope in itertools.zip_longest(scopes, is_users, fillvalue=True):
        for name, value in variables.items():  # type: ignore[union-attr]
            # `type`, since `isinstance` would wake lazy proxies.
            if issubclass(type(value), wanted):
                direct.append((name if is_users_scope or name == "self" else "_", value))
            elif is_users_scope and isinstance(name, str) and not name.startswith("_") and name != "Out":
                held += [(name + step, item) for step, item in _inside(value, wanted)]
    return direct + held


def names_of(wanted: object, in_scope: list[tuple[str, Any]]) -> list[str]:
    """Picks the names that a user would know an object by, from what `named_in_scope` found."""
    names = (name for name, found in in_scope if found is wanted)
    return list(dict.fromkeys(name for name in names if name != "self" and not name.startswith("_")))


def _callers() -> Iterator[FrameType]:
    """Gives this thread's frames outward, without those of greenprof, IPython and torch's `Module.__call__`."""
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        name = str(frame.f_globals.get("__name__"))
        if name != "torch.nn.modules.module" and not name.startswith(("greenprof.", "IPython.", "ipykernel.")):
            yield frame


def _inside(value: Any, wanted: type) -> list[tuple[str, Any]]:
    """Lists the wanted items of a list, a dict or an object, each with its suffix, such as `[0]` or `.model`."""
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
