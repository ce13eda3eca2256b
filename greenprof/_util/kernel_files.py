"""Reads a file of /proc or /sys from a background thread, without ever touching a descriptor of the user's."""

import ctypes
import itertools
import os
import sys
from pathlib import Path

_PAGE = 4096  # the most that a sysfs attribute holds
_libc = ctypes.PyDLL(None) if sys.platform == "linux" else None  # unlike CDLL, it keeps the GIL during a call


def read_attribute(path: Path) -> bytes:
    """Gives a file's first 4 kB. No other Python thread runs while the file is open.

    Otherwise the user's code could close all descriptors and open a file of its own under the same number, which we
    would then read and close. Threads switch only between bytecodes, so `map` and `zip` make the three calls in one.
    """
    if _libc:
        buffer = ctypes.create_string_buffer(_PAGE)
        opened = map(_libc.open, [os.fsencode(path)], [os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK])
        to_read, to_close = itertools.tee(opened)
        size, _ = next(zip(map(_libc.read, to_read, [buffer], [_PAGE]), map(_libc.close, to_close), strict=True))
        if size >= 0:
            return buffer.raw[:size]
    return path.read_bytes()  # after a failure, this raises the error that says why
