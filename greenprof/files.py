"""Reading and writing the user's files, with errors that name the cause."""

import contextlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from greenprof.errors import ArgumentError, FileError

PathLike = str | os.PathLike[str]

_WRITE_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        raise ArgumentError(f"Expected a file path, got {path!r:.80}.")
    return Path(os.path.expanduser(path))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        if path.is_dir():
            raise FileError(f"{path} is a folder, not a file.")
        with path.open("rb") as file:
            head = file.peek(1024)
            if head.startswith(b"version https://git-lfs"):
                raise FileError(f"{path} is a Git LFS pointer, not the file itself. Run: git lfs pull")
            if len(head) < 1024 and not head.strip():
                raise FileError(f"{path} is empty.")
            yield file
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from error


def read_bytes(path: Path) -> bytes:
    with opened(path) as file:
        return file.read()


def decoded(content: bytes) -> str:
    """Text as editors and spreadsheets save it: UTF-8 or UTF-16, with or without a BOM, or else Windows-1252."""
    from bs4.dammit import UnicodeDammit

    # Unlike a statistical detector, this tries the encodings in order, so valid UTF-8 is always read as UTF-8.
    encodings = [json.detect_encoding(content), "cp1252", "latin-1"]  # five bytes are undefined in Windows-1252
    return UnicodeDammit(content, user_encodings=encodings).unicode_markup or ""


def check_not_read_only(path: Path) -> None:
    """A rename would replace even a read-only file. Its mode counts for root too, as whom containers often run."""
    with contextlib.suppress(OSError):  # writing names any other problem
        if path.is_file() and not (path.stat().st_mode & _WRITE_BITS and os.access(path, os.W_OK)):
            raise FileError(f"Cannot write {path}: it is read-only. Give another path, or make it writable.")


def check_writable(path: Path) -> None:
    """Before long work, whose result would otherwise be lost. It makes the file's folder, and no file."""
    if path.is_dir():
        raise FileError(f"Cannot write {path}: it is a folder.")
    check_not_read_only(path)
    if path.exists() and not path.is_file():  # a pipe or a device
        return
    try:
        folder = Path(os.path.realpath(path)).parent
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror}.") from error


def write_atomically(path: PathLike, text: str | bytes) -> None:
    """Replace the file whole or not at all."""
    shown = as_path(path)
    check_not_read_only(shown)
    content = text if isinstance(text, bytes) else text.encode("utf-8", "backslashreplace")
    target = Path(os.path.realpath(shown))  # write through a symlink, not over it
    draft = target.parent / f".greenprof-{os.urandom(6).hex()}.tmp"
    try:
        if shown.exists() and not shown.is_file():  # a pipe or a device cannot be replaced
            shown.write_bytes(content)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"Cannot write {shown}: {error.strerror}.") from error
