"""Tells which of the process's other threads are at work, and which only wait for some."""

import contextlib
import re
import sys
import threading
import time
from types import FrameType

from greenprof._util import stacks
from greenprof._util.origins import is_users, is_waiting

_OF_THE_KERNEL = ("greenprof", "ipykernel", "IPython", "zmq", "debugpy", "_pydevd", "pydevd", "tqdm", "execnet")
_NUMBER = re.compile(r"[-_ ]?\d+")
_BUSY = 0.1  # of a core

Position = tuple[int, int]


class OtherThreads:
    """Follows every thread but the profile's own.

    A thread that waits on a lock, a queue or a selector is idle. One that began before the profile is also idle until
    it moves on or computes, since a loop that sleeps is no part of the block's work.
    """

    def __init__(self) -> None:
        self._asleep: dict[int, tuple[Position, float | None]] = {}  # where each older thread was, and its CPU time
        self._names: dict[int, str | None] = {}  # None for one that is never sampled
        self._positions: dict[int, Position] = {}
        self.has_moved = False  # whether any was somewhere else at the look before
        for ident, frame in stacks.other_threads().items():
            self._asleep[ident] = _position(frame), None

    def busy(self, frames: dict[int, FrameType], elapsed_s: float) -> list[tuple[str, FrameType]]:
        """Gives the name and the innermost frame of each busy thread. `elapsed_s` is the time since the last look."""
        found, before, self._positions = [], self._positions, {}
        for ident in self._names.keys() - frames.keys():  # the system reuses the ids of threads that have ended
            del self._names[ident]
            self._asleep.pop(ident, None)
        for ident, frame in frames.items():
            if self._names.get(ident, "") is None or is_waiting(frame.f_code.co_qualname, frame.f_code.co_filename):
                continue
            if ident not in self._names:
                self._names[ident] = _name_of(ident, stacks.outward_from(frame))
            if (name := self._names[ident]) and self._is_awake(ident, frame, elapsed_s):
                self._positions[ident] = _position(frame)
                found.append((name, frame))
        self.has_moved = any(before.get(ident) != position for ident, position in self._positions.items())
        return found

    def _is_awake(self, ident: int, frame: FrameType, elapsed_s: float) -> bool:
        if ident not in self._asleep:
            return True
        (position, before_s), cpu_s = self._asleep[ident], _cpu_s(ident)
        self._asleep[ident] = position, cpu_s
        has_computed = cpu_s is not None and before_s is not None and cpu_s - before_s > _BUSY * elapsed_s
        return has_computed or position != _position(frame)


def _position(frame: FrameType) -> Position:
    return id(frame.f_code), frame.f_lasti


def _thread(ident: int) -> threading.Thread | None:
    return getattr(threading, "_active", {}).get(ident)  # `enumerate` takes a lock, which a fork could leave held


def _name_of(ident: int, stack: list[FrameType]) -> str | None:
    """Names a thread without its numbers, so that a pool's threads count together. Housekeeping gets no name."""
    modules = [str(frame.f_globals.get("__name__")) for frame in reversed(stack)]
    began_in = next((module for module in modules if module != "threading"), "")
    has_users_code = any(is_users(frame.f_code.co_filename) for frame in stack)
    if began_in.startswith("greenprof") or (began_in.startswith(_OF_THE_KERNEL) and not has_users_code):
        return None
    thread = _thread(ident)
    return f"thread {_NUMBER.sub('', thread.name)}".removesuffix(" Thread") if thread else "thread"


def _cpu_s(ident: int) -> float | None:
    """Gives a thread's CPU time on Linux. `pthread_getcpuclockid` could crash on a thread that has just ended."""
    if sys.platform == "linux" and (thread := _thread(ident)) and thread.native_id:
        with contextlib.suppress(OSError):
            return time.clock_gettime(~thread.native_id << 3 | 6)  # the kernel's id for that thread's clock
    return None
