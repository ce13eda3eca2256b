"""Sets Python's switch interval so that the sampling thread gets the GIL when a sample is due."""

import os
import sys

_SWITCH_INTERVAL_S = 2e-5

_samplers: set[object] = set()  # those that want the short interval
_usual_s = _ours_s = sys.getswitchinterval()


def shorten_switch_interval(sampler: object) -> None:
    """Shortens the time for which a thread may keep the GIL from another, while a stack is being sampled.

    At Python's 5 ms, a sample that falls due in pure Python is mostly taken later, in the next call that releases the
    GIL. A helper that runs for 3 ms before each matrix product would get no time at all.
    """
    global _usual_s, _ours_s
    if not _samplers:
        _usual_s = sys.getswitchinterval()
        sys.setswitchinterval(min(_SWITCH_INTERVAL_S, _usual_s))
        _ours_s = sys.getswitchinterval()
    _samplers.add(sampler)


def restore_switch_interval(sampler: object) -> None:
    if sampler in _samplers:
        _samplers.discard(sampler)
        if not _samplers and sys.getswitchinterval() == _ours_s:  # otherwise the user has set their own
            sys.setswitchinterval(_usual_s + 1e-7)  # Python cuts it down to whole microseconds


def _forget_parent() -> None:
    for sampler in list(_samplers):
        restore_switch_interval(sampler)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
