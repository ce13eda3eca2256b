"""Shared memory in which a child process leaves its latest report for its parent.

Unlike a pipe, it never blocks the child, and what it holds outlives a child that is killed.
"""

import mmap
import os
import pickle
import secrets
import struct
import sys
import tempfile
from typing import Any

_SLOT_BYTES = 16 << 20  # only the pages that are written take memory
_HEADER = 8
_SIZE = _HEADER + 2 * _SLOT_BYTES
_LENGTH = struct.Struct("I")
_IS_WANTED_NOW, _HAS_BEGUN, _IS_FINAL, _LATEST = range(4)


class Mailbox:
    """Holds one report. There are two slots, so that a child that dies while it writes leaves the one before whole."""

    def __init__(self, memory: mmap.mmap | None = None) -> None:
        self._memory = memory or mmap.mmap(-1, _SIZE)  # a forked child shares this
        self._descriptor: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Moves to memory that a spawned child can open. If that fails, the child gets None, and starts as usual."""
        try:
            return _opened, (self._shared_handle(),)
        except Exception:
            return type(None), ()

    def _shared_handle(self) -> object:
        if sys.platform == "win32":
            self._memory = mmap.mmap(-1, _SIZE, tagname=(name := f"greenprof-{secrets.token_hex(8)}"))
            return name
        from multiprocessing import context, reduction

        assert context.get_spawning_popen() is not None
        if hasattr(os, "memfd_create"):  # /dev/shm may be full of a DataLoader's batches
            self._descriptor = os.memfd_create("greenprof")
        else:
            with tempfile.TemporaryFile() as file:
                self._descriptor = os.dup(file.fileno())
        os.ftruncate(self._descriptor, _SIZE)
        self._memory = mmap.mmap(self._descriptor, _SIZE)
        return reduction.DupFd(self._descriptor)

    def close(self) -> None:
        self._memory.close()
        self.child_has_started()

    def child_has_started(self) -> None:
        """Closes the descriptor that a spawned child has been given a copy of."""
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    # The parent's side

    def ask_for_final(self) -> None:
        self._memory[_IS_WANTED_NOW] = 1

    @property
    def is_awaited(self) -> bool:
        return bool(self._memory[_HAS_BEGUN]) and not self.is_final

    @property
    def is_final(self) -> bool:
        return bool(self._memory[_IS_FINAL])

    def read(self) -> Any:
        """Gives the latest report, or None if there has been none."""
        if not (slot := self._memory[_LATEST]):
            return None
        start = _HEADER + (slot - 1) * _SLOT_BYTES + _LENGTH.size
        (length,) = _LENGTH.unpack_from(self._memory, start - _LENGTH.size)
        return pickle.loads(self._memory[start : start + length])

    # The child's side

    def begin(self) -> None:
        self._memory[_HAS_BEGUN] = 1

    @property
    def is_wanted_now(self) -> bool:
        return bool(self._memory[_IS_WANTED_NOW])

    def write(self, report: object) -> None:
        content, slot = pickle.dumps(report), 2 if self._memory[_LATEST] == 1 else 1
        if _LENGTH.size + len(content) <= _SLOT_BYTES:
            start = _HEADER + (slot - 1) * _SLOT_BYTES
            self._memory[start : start + _LENGTH.size + len(content)] = _LENGTH.pack(len(content)) + content
            self._memory[_LATEST] = slot

    def end(self) -> None:
        self._memory[_IS_FINAL] = 1


def _opened(handle: Any) -> Mailbox | None:
    try:
        if sys.platform == "win32":
            return Mailbox(mmap.mmap(-1, _SIZE, tagname=handle))
        with open(handle.detach(), "r+b", buffering=0) as file:
            return Mailbox(mmap.mmap(file.fileno(), _SIZE))
    except Exception:
        return None
