"""Sees to it that the sampling thread gets a core and the GIL when a sample is due."""

import ctypes
import os
import sys

_SWITCH_INTERVAL_S = 2e-5
_TIME_SLICE_NS = 100_000  # the shortest that Linux allows
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # the system call's number. `sched_getattr` has the next.

_samplers: set[object] = set()  # those that want the short interval
_usual_s = _ours_s = sys.getswitchinterval()


class _SchedAttr(ctypes.Structure):
    """Linux's `struct sched_attr`, in its first version."""

    _fields_ = (
        ("size", ctypes.c_uint32),
        ("policy", ctypes.c_uint32),
        ("flags", ctypes.c_uint64),
        ("nice", ctypes.c_int32),
        ("priority", ctypes.c_uint32),
        ("runtime_ns", ctypes.c_uint64),
        ("deadline_ns", ctypes.c_uint64),
        ("period_ns", ctypes.c_uint64),
    )


def shorten_time_slice() -> bool:
    """Asks for short time slices for this thread, and says whether it got them. Linux grants them from 6.12 on.

    Such a thread gets a busy core as soon as it wakes, and no larger share of it. Any other waits until the work gives
    a core up, so that while torch fills them all, its samples fall in the sleeps and the waits.
    """
    if sys.platform != "linux" or sys.maxsize < 2**32 or not (set_attr := _SCHED_SETATTR.get(os.uname().machine)):
        return False
    try:
        syscall, attributes = ctypes.PyDLL(None).syscall, _SchedAttr()
    except (OSError, AttributeError):  # a statically linked Python
        return False
    if syscall(set_attr + 1, 0, ctypes.byref(attributes), ctypes.sizeof(attributes), 0) or not attributes.runtime_ns:
        return False
    attributes.runtime_ns = _TIME_SLICE_NS
    return attributes.policy == os.SCHED_OTHER and not syscall(set_attr, 0, ctypes.byref(attributes), 0)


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
