"""Reads the stacks of other threads without crashing.

Python 3.11 makes a frame's object when it is first asked for, and that can start a garbage collection. A finalizer may
then let the other thread run on and free the frame, while Python still points into it.
"""

import functools
import gc
import itertools
import operator
import sys
import threading
from collections.abc import Callable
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
