"""What a reader of a result must know. Code acts on a note's `code` and `severity`, and never on its wording."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["info", "warning"]

# The code of a note that a user added, or that comes from a file written before notes had codes.
UNCODED = "uncoded"


@dataclass(frozen=True)
class Note:
    code: str
    severity: Severity
    text: str

    def about(self, subject: str) -> "Note":
        """The same note, for a result that holds several candidates or ranks."""
        return Note(self.code, self.severity, f"{subject}: {self.text}")


def info(code: str, text: str) -> Note:
    """A note on how a figure was obtained."""
    return Note(code, "info", text)


def warning(code: str, text: str) -> Note:
    """A note that a figure is missing, or may mislead."""
    return Note(code, "warning", text)
