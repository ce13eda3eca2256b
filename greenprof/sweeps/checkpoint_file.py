"""Appends to a running sweep's checkpoint, so that each trial costs the same however many came before."""

import contextlib
import os
from pathlib import Path

from greenprof._util.files import write_atomically
from greenprof.errors import FileError
from greenprof.formats import sweep_checkpoint
from greenprof.results.sweep import Sweep


class CheckpointFile:
    def __init__(self, path: Path, so_far: Sweep) -> None:
        write_atomically(path, sweep_checkpoint.first_line(so_far))
        self._path = path
        try:
            self._file = os.open(path, os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0))
        except OSError as error:
            raise FileError(f"Cannot write {path}: {error.strerror}.") from error
        self._settled_size = os.fstat(self._file).st_size

    def append(self, line: str, *, settles: bool) -> None:
        """A line that says that a trial has begun is not settled until another says that one has ended."""
        try:
            content = line.encode()
            while content:
                content = content[os.write(self._file, content) :]
            os.fsync(self._file)
            self._settled_size = os.fstat(self._file).st_size if settles else self._settled_size
        except OSError as error:
            self.forget_unsettled()
            raise FileError(f"Cannot write {self._path}: {error.strerror}.") from error

    def forget_unsettled(self) -> None:
        """A trial that has begun and never ended would look like one that killed the process. This needs no room."""
        with contextlib.suppress(OSError):
            os.ftruncate(self._file, self._settled_size)

    def close(self) -> None:
        os.close(self._file)
