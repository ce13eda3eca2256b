"""Printed text, as it stands once every line has been redrawn for the last time."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from nbconvert.filters import ansi2html, strip_ansi
from nbformat import NotebookNode

_ERASE_LINE = re.compile(r"\x1b\[[02]?K")


def joined(outputs: list[Any]) -> Iterator[Any]:
    """Each flush may be an output of its own, and a line may be redrawn across many."""
    visible = (output for output in outputs if output.get("data") != {})  # a display that was cleared
    for name, group in itertools.groupby(visible, lambda output: output.get("name")):
        if name is None:
            yield from group
        else:
            yield NotebookNode(output_type="stream", name=name, text="".join(output.text for output in group))


def as_html(text: str) -> str:
    # nbconvert's own preprocessor erases a line at a carriage return, where Jupyter writes over it.
    lines = (_redrawn(line) if "\r" in line or "\b" in line else line for line in text.split("\n"))
    shown = "\n".join(lines)
    return f"<pre>\n{ansi2html(shown)}</pre>" if shown.strip() else ""  # a browser drops the first line break


def _redrawn(line: str) -> str:
    shown = ""
    for draft in map(_backspaced, line.split("\r")):
        if _ERASE_LINE.search(draft):
            shown = draft
        elif draft:
            width = len(strip_ansi(draft))
            shown = draft + strip_ansi(shown)[width:] if width else draft + shown
    return shown


def _backspaced(text: str) -> str:
    kept = ""
    for written, backspaces in re.findall("([^\b]*)(\b*)", text):
        kept += written
        if backspaces:
            kept = kept[: -len(backspaces)]
    return kept
