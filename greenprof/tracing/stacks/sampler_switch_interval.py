"""Shortens the time for which a thread may keep the GIL from another, while a stack is being sampled.

At Python's 5 ms, a sample that falls due in pure Python is mostly taken later, in the next call that releases the GIL.
A helper that runs for 3 ms before each matrix product would get no time at all.
"""

import os
import sys

_SHORT_S = 2e-5

_holders: set[object] = set()
_usual_s = _ours_s = sys.getswitchinterval()


def shorten(holder: object) -> None:
    global _usual_s, _ours_s
    if not _holders:
        _usual_s = sys.getswitchinterval()
        sys.setswitchinterval(min(_SHORT_S, _usual_s))
        _ours_s = sys.getswitchinterval()
    _holders.add(holder)


def release(holder: object) -> None:
    if holder in _holders:
        _holders.discard(holder)
        if not _holders and sys.getswitchinterval() == _ours_s:  # otherwise the user has set their own
            sys.setswitchinterval(_usual_s + 1e-7)  # Python cuts it down to whole microseconds


def _forget_parent() -> None:
    for holder in list(_holders):
        release(holder)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
