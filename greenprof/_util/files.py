"""Reading and writing the user's files, with errors that name the cause."""

import contextlib
import functools
import itertools
import json
import os
import platform
import re
import shutil
import stat
import sys
import tempfile
import time
import traceback
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from greenprof.errors import ArgumentError, FileError

PathLike = str | os.PathLike[str]

_SMALL_BYTES = 1_000_000  # a file's start, which is enough to tell what it is
_WRITE_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+")
_DRAFT = re.compile(r"\.greenprof-(?:(?P<machine>\w+)-(?P<process>\d{1,9})-)?[0-9a-f]{12}\.tmp")
_ABANDONED_AFTER_S = 3600
# How the files that any release wrote begin: results and checkpoints, sensor traces, Perfetto traces, pages and
# reports, Markdown, and the tables that the command line gives.
_OUR_BEGINNINGS = (
    rb'\{\s*"format":\s*"greenprof( sensor trace)?"',
    rb'\{"traceEvents":\[\{"pid":1,"tid":1,"ph":"M","name":"process_name"',
    rb'<!DOCTYPE html>\r?\n<html lang="en"><head>(<\w+ [^<>]*>)+<title>[^<]* \xc2\xb7 greenprof</title><style>\.gp',
    rb"# .*\r?\n\r?\n([^\r\n]+\r?\n\r?\n){0,2}\| Figure +\| Value +\| Source +\| Detail +\|",
    rb"name,metric,label,value,unit,source,note\r?\n",
    rb"name,median_s,speedup,speedup_low,speedup_high,verdict,",
    rb"model,layer,type,depth,calls,total_s,self_s,",
    rb"name,operator,precision,backend,inputs,simulated,status,",
    rb"name,operator,precision,backend,baseline_latency_ms,candidate_latency_ms,speedup,max_abs_error,reason\r?\n",
)

_files_read: set[tuple[int, ...]] = set()


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        raise ArgumentError(f"Expected a file path, got {path!r:.80}.")
    return Path(os.path.expanduser(path))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Opens a file to read. A folder, an empty file, a Git LFS pointer or a failure becomes a `FileError`."""
    try:
        if path.is_dir():
            raise FileError(f"{path} is a folder, not a file.")
        with path.open("rb") as file:
            head = file.peek(1024)
            if head.startswith(b"version https://git-lfs"):
                raise FileError(f"{path} is a Git LFS pointer, not the file itself. Run: git lfs pull")
            if len(head) < 1024 and not head.strip():
                raise FileError(f"{path} is empty.")
            _files_read.add(_identity(os.fstat(file.fileno())))
            yield file
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from error


@dataclass(frozen=True)
class FileKind:
    """A kind of input, with the largest size that greenprof reads."""

    name: str  # with its article
    most_bytes: int
    begins_well: Callable[[str], object]  # from the start of a file's text


def read_text(path: Path, *kinds: FileKind) -> str:
    """Reads a text file. A large one must begin as one of these kinds does, and be within that kind's limit."""
    with opened(path) as file:
        head = file.read(_SMALL_BYTES)
        if len(head) < _SMALL_BYTES:  # whatever parses it can say more exactly what is wrong
            return decoded(head)
        start = head.decode(json.detect_encoding(head), "replace")
        kind = next((kind for kind in kinds if kind.begins_well(start)), None)
        if kind is None:
            raise FileError(f"{path} is not {', nor '.join(kind.name for kind in kinds)}.")
        content = bytearray(head)
        while max(os.fstat(file.fileno()).st_size, len(content)) <= kind.most_bytes:  # a pipe has no size
            if not (more := file.read(_SMALL_BYTES)):
                return decoded(bytes(content))
            content += more
    raise too_large(path, kind.name, kind.most_bytes)


def too_large(source: object, kind: str, most_bytes: int) -> FileError:
    return FileError(f"{source} is over {most_bytes // 10**6:,} MB, the limit for {kind}.")


@contextlib.contextmanager
def within_memory(source: object) -> Iterator[None]:
    """Turns a `MemoryError` into a `FileError`. A file within its limit may still not fit, as under a `ulimit`."""
    try:
        yield
    except MemoryError as error:
        traceback.clear_frames(error.__traceback__)  # they hold all that was read
        raise FileError(f"There is not enough free memory to read {source}.") from None


def decoded(content: bytes) -> str:
    """Decodes text as editors and spreadsheets save it: UTF-8 or UTF-16, with or without a BOM, or Windows-1252."""
    from bs4.dammit import UnicodeDammit

    # Unlike a statistical detector, this tries the encodings in order, so valid UTF-8 is always read as UTF-8.
    encodings = [json.detect_encoding(content), "cp1252", "latin-1"]  # five bytes are undefined in Windows-1252
    return UnicodeDammit(content, user_encodings=encodings).unicode_markup or ""


@dataclass(frozen=True)
class Destination:
    """A file that is to be written. Every write goes through here, and `obstacle` decides whether it may."""

    path: Path
    file_format: str | None = None  # such as "csv". Give it only if the user chose the name.
    inputs: Sequence[Path] = ()  # the files that the work reads
    is_vouched_for: bool = False  # another file shows that greenprof wrote this one

    def obstacle(self, content: bytes = b"") -> str | None:
        """Says why what is at the path must stay, and what to do. `content` is the new content, if that is known."""
        path = self.path
        if not os.path.exists(path) or is_a_stream(path):
            return None
        if not path.is_file():
            return f"it is a {'folder' if path.is_dir() else 'device or a socket'}. Give the path of a file."
        status = path.stat()
        is_an_input = "it is an input, which would be lost. Give another path."
        if any(os.path.exists(source) and path.samefile(source) for source in self.inputs):
            return is_an_input
        # A rename would replace even a read-only file. Its mode counts for root too, as whom containers often run.
        if not (status.st_mode & _WRITE_BITS and os.access(path, os.W_OK)):
            return "it is read-only. Give another path, or make it writable."
        is_vouched_for = self.is_vouched_for and not path.is_symlink()  # a link can lead to any file
        if not status.st_size or is_vouched_for or self._is_ours(content):
            return None
        endings = {Path(name).suffix.lower() for name in (path, os.path.realpath(path))}
        if self.file_format in ("csv", "md") and endings == {f".{self.file_format}"}:
            return is_an_input if _identity(status) in _files_read else None  # as in load("a.csv").to_csv("a.csv")
        return "it holds something that greenprof did not write. Give another path, or delete the file first."

    def check(self) -> None:
        """Raises now if the write would fail, so call it before long work. It makes the file's folder, and no file."""
        with self._allowed():
            if not is_a_stream(self.path):
                tempfile.TemporaryFile(dir=_real_path_in_folder(self.path).parent).close()

    def write(self, text: str | bytes) -> None:
        """Replaces the file whole or not at all."""
        content = text if isinstance(text, bytes) else text.encode("utf-8", "backslashreplace")
        with self._allowed(content):
            if is_a_stream(self.path):
                with self.path.open("ab") as stream:
                    stream.write(content)
            else:
                _replace(_real_path_in_folder(self.path), content)

    @contextlib.contextmanager
    def _allowed(self, content: bytes = b"") -> Iterator[None]:
        try:
            if obstacle := self.obstacle(content):
                raise FileError(f"Cannot write {self.path}: {obstacle}")
            yield
        except OSError as error:
            raise FileError(f"Cannot write {self.path}: {error.strerror}.") from error

    def _is_ours(self, content: bytes) -> bool:
        """Says whether greenprof wrote the file. A CSV has no mark, so it counts if its headings are the new ones."""
        if not os.access(self.path, os.R_OK):
            return False
        with self.path.open("rb") as file:
            head = file.read(_SMALL_BYTES)
        headings = content[: content.find(b"\n") + 1] if self.file_format == "csv" else b""
        return any(re.match(ours, head) for ours in _OUR_BEGINNINGS) or (bool(headings) and head.startswith(headings))


def write_atomically(path: PathLike, text: str | bytes) -> None:
    Destination(as_path(path)).write(text)


def numbered(path: Path) -> Iterator[Path]:
    """Gives the names to try in turn where greenprof chooses one: report.html, report-2.html, and so on."""
    yield path
    for number in itertools.count(2):
        yield path.with_stem(f"{path.stem}-{number}")


def free_destination(path: Path, inputs: Sequence[Path] = ()) -> Destination:
    """Gives a destination for a name of greenprof's own choosing, with a number added if that name is taken."""
    candidates = (Destination(name, inputs=inputs) for name in numbered(path))
    return next(one for one in candidates if not one.obstacle())


def is_a_stream(path: Path) -> bool:
    """Says whether a path is a pipe, a terminal or standard output, which is added to and never replaced."""
    if not os.path.exists(path):
        return False
    return path.is_fifo() or path.is_char_device() or bool(_DESCRIPTOR.fullmatch(os.path.abspath(path)))


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _real_path_in_folder(path: Path) -> Path:
    """Resolves symlinks, so that a write goes through them and not over them, and makes the folder."""
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def _replace(target: Path, content: bytes) -> None:
    _remove_abandoned_drafts(target.parent)
    draft = target.parent / f".greenprof-{_machine_tag()}-{os.getpid()}-{os.urandom(6).hex()}.tmp"
    try:
        if not _write_without_name(draft, content):
            with draft.open("xb") as file:
                _write_to_disk(file, content)
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def _write_without_name(draft: Path, content: bytes) -> bool:
    """Fills a file before naming it, so that a kill leaves nothing behind. Gives False where Linux cannot."""
    if sys.platform == "linux":
        flags = os.O_TMPFILE | os.O_WRONLY
        with contextlib.suppress(OSError), os.fdopen(os.open(draft.parent, flags, 0o666), "wb") as file:
            _write_to_disk(file, content)
            # Python follows the link only if it is given a descriptor, which Linux ignores beside an absolute path.
            os.link(f"/proc/self/fd/{file.fileno()}", draft, src_dir_fd=file.fileno())
            return True
    return False


def _write_to_disk(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.flush()
    os.fsync(file.fileno())


@functools.lru_cache(maxsize=256)  # listing a large folder for every file would be slow
def _remove_abandoned_drafts(folder: Path) -> None:
    """Deletes the temporary files that killed processes have left in a folder."""
    import psutil

    with contextlib.suppress(OSError):
        for draft in filter(None, map(_DRAFT.fullmatch, os.listdir(folder))):
            is_orphan = draft["machine"] == _machine_tag() and not psutil.pid_exists(int(draft["process"]))
            if is_orphan or time.time() - (folder / draft[0]).stat().st_mtime > _ABANDONED_AFTER_S:
                (folder / draft[0]).unlink()


def _machine_tag() -> str:
    """Identifies this machine in a draft's name. A process id means nothing on another that shares the folder."""
    return f"{zlib.crc32(os.fsencode(platform.node())):08x}"
