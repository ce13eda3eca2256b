"""Defines the notes and findings on a result. Code acts on a note's `code` and `severity`, never on its wording."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeVar

from greenprof.errors import describe_failure
from greenprof.results.records import loadable, record

Severity = Literal["info", "warning"]
Answer = TypeVar("Answer")

# The code of a note that a user added, or that a file holds only as text.
UNCODED = "uncoded"


@loadable
@dataclass(frozen=True)
class Note:
    """Tells the reader of a result something that they must know."""

    code: str
    severity: Severity
    text: str

    def about(self, subject: str) -> "Note":
        """Gives the same note, for a result that holds several candidates or ranks."""
        return Note(self.code, self.severity, f"{subject}: {self.text}")


def info(code: str, text: str) -> Note:
    """Makes a note on how a figure was obtained."""
    return Note(code, "info", text)


def warning(code: str, text: str) -> Note:
    """Makes a note that a figure is missing, or may mislead."""
    return Note(code, "warning", text)


class Failures:
    """Forms the boundary round a measurement's optional parts.

    Whatever a part raises costs only that part's figures, and becomes a note. It never reaches the user's code.
    """

    _MOST = 10

    def __init__(self) -> None:
        self.notes: list[Note] = []

    def add(self, action: str, error: Exception) -> None:
        """Notes that `action`, such as "Reading the GPUs", failed with this error."""
        cause = describe_failure(error)
        note = warning("measurement_failed", f"{action} failed, so its figures may be missing ({cause}).")
        if note not in self.notes and len(self.notes) < self._MOST:
            self.notes.append(note)

    @contextlib.contextmanager
    def contained(self, action: str) -> Iterator[None]:
        """Turns whatever the block raises into a note."""
        try:
            yield
        except Exception as error:
            self.add(action, error)

    def attempt(self, action: str, function: Callable[..., Answer], *args: object) -> Answer | None:
        """Gives the function's answer, or None if it failed."""
        with self.contained(action):
            return function(*args)
        return None


@record
class Finding:
    """Holds one piece of advice: what was found, the evidence, and what to do.

    `cost_s` is the time that the finding is about. A saving is an estimate, or None where it cannot be foreseen.
    """

    finding: str
    evidence: str
    cost_s: float | None = None
    saving_s: float | None = None
    saving_bytes: int | None = None
    action: str
