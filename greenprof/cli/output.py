"""Prints a command's messages, and writes its result to the terminal or a file."""

from __future__ import annotations

import contextlib
import enum
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from greenprof.results.result import Result


class Format(enum.StrEnum):
    """The values of `--format`."""

    json = "json"
    csv = "csv"


def say(text: str, *, style: str | None = None, to_errors: bool = False) -> None:
    """Prints text for a person, in colour on a terminal, and without any control characters that it holds."""
    from rich.console import Console
    from rich.text import Text

    from greenprof.views.renderers.text import for_stream, printable

    lines = "\n".join(map(printable, text.split("\n")))
    shown = Text(for_stream(lines, sys.stderr if to_errors else sys.stdout), style=style or "")
    if style is None and "\n" in text:
        shown.highlight_regex(r"\A.*", "bold")
        shown.highlight_regex(r"\bmeasured\b(?=  |\n)|\bfaster\b", "green")
        shown.highlight_regex(r"\b(estimated|partial|sampled|slower)\b", "yellow")
    Console(stderr=to_errors, soft_wrap=True).print(shown)


@contextlib.contextmanager
def prints_to_stderr(form: Format | None) -> Iterator[None]:
    """Sends what a model or a script prints to standard error if a format is asked for, so that the data stay clean."""
    if form is None:
        yield
        return
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def write_data(text: str) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode("utf-8", "backslashreplace"))


class ResultWriter:
    """Shows or saves a command's result. Make it before the work, so that a path that cannot be written costs none."""

    def __init__(self, path: Path | None, form: Format | None, *inputs: Path | str | None) -> None:
        from greenprof._util.files import Destination, as_path
        from greenprof.views.export import EXPORTERS

        ending = path.suffix.lower().lstrip(".") if path else ""
        self.file_format = form or (ending if ending in EXPORTERS else "json")
        self._destination: Destination | None = None
        self._path, self._form = path, form
        if path:
            sources = [Path(os.path.abspath(os.path.expanduser(source))) for source in inputs if source]
            Destination(as_path(path), self.file_format, sources).check()
            # A script or a model's factory may change the working folder.
            self._destination = Destination(as_path(path).absolute(), self.file_format, sources)

    def write(self, result: Result, *, table: str = "summary") -> None:
        from greenprof.views.export import EXPORTERS

        if not self._form:
            say(repr(result) + (f"\n\n{_all_layers(result)}" if table == "layers" else ""))
        if self._destination:
            self._destination.write(EXPORTERS[self.file_format](result, table))
            say(f"Wrote {self._path}", to_errors=True)
        elif self._form:
            write_data(EXPORTERS[self.file_format](result, table))


def _all_layers(result: Result) -> str:
    from greenprof.results.result import plain_rows
    from greenprof.views.page import Table, known_columns
    from greenprof.views.renderers import text
    from greenprof.views.sections.layers import labelled

    layers = plain_rows(result, "layers")
    call_s = getattr(result, "traced_call_s", None) or sum(row["self_s"] + (row["backward_s"] or 0) for row in layers)
    rows = labelled(layers, call_s)
    costs = ["self_s", "backward_s", "share", "energy_per_call_j", "params", "macs"]
    columns = known_columns(["name", "type", "calls", *costs, "output_shape"], rows)
    return text.table(Table("All layers", columns, rows, {"name": "Layer"})) if rows else "There are no layers."
