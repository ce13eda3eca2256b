"""Defines the errors that a user can cause, and words other errors for messages and notes."""

import contextlib
import difflib
import importlib
import signal
import traceback
import warnings
from collections.abc import Iterable, Iterator
from types import ModuleType

_SIGNALS = signal.valid_signals()


class GreenprofError(Exception):
    """Every error that greenprof raises on purpose derives from this one."""


class ArgumentError(GreenprofError, ValueError):
    """An argument has a wrong type or value."""


class NotApplicableError(GreenprofError):
    """What was asked for does not exist on this machine, or does not fit this model."""


class FileError(GreenprofError):
    """A file cannot be read or written, or is not what it should be."""


class MissingDependencyError(GreenprofError, ImportError):
    """An optional package is needed and not installed."""


def suggestion(wrong: object, known: Iterable[str]) -> str:
    """Gives the nearest right spelling as a sentence, or else the choices."""
    known = list(known)
    if close := difflib.get_close_matches(str(wrong), known, n=1):
        return f"Did you mean {close[0]!r}?"
    listed = ", ".join(map(repr, known[:12])) + (", ..." if len(known) > 12 else "")
    return f"Choose from: {listed}." if known else "There are none."


def require(module: str, package: str) -> ModuleType:
    """Imports an optional module, or says how to install the `package` that holds it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingDependencyError(
            f"This needs {package}, which cannot be imported ({error}). Run: pip install {package}"
        ) from error


def describe(error: BaseException) -> str:
    """Words an exception as one short line."""
    try:
        lines = str(error).strip().splitlines()
    except Exception as failure:  # the user's exception has a broken __str__, which must not hide it
        lines = [f"(its message raised {type(failure).__name__})"]
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def describe_failure(error: Exception) -> str:
    """Describes an exception that was caught in greenprof's own work, and that is to become a note.

    A signal's handler runs wherever the program happens to be. What it raises, such as a timeout, is the user's
    exception, and is raised again here.
    """
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    for handler in filter(callable, map(signal.getsignal, _SIGNALS)):
        function = getattr(handler, "func", handler)  # of a partial
        if getattr(function, "__code__", getattr(type(function).__call__, "__code__", None)) in codes:
            raise error
    return describe(error)


def is_out_of_memory(error: BaseException) -> bool:
    """Says whether an error means that memory ran out. torch and ONNX Runtime say so only in words."""
    words = ("out of memory", "outofmemory", "can't allocate", "cannot allocate", "failed to allocate", "bad_alloc")
    return isinstance(error, MemoryError) or any(map(describe(error).lower().__contains__, words))


@contextlib.contextmanager
def warnings_ignored() -> Iterator[None]:
    """Hides warnings. After `warnings.catch_warnings`, every warning that Python shows only once would show again."""
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    before = filters.copy()
    filters.insert(0, ("ignore", None, Warning, None, 0))
    try:
        yield
    finally:
        filters[:] = before
