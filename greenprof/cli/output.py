"""What a command prints or writes."""

from __future__ import annotations

import contextlib
import enum
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from greenprof.results.result import Result


class Format(enum.StrEnum):
    json = "json"
    csv = "csv"


def say(text: str, *, style: str | None = None, to_errors: bool = False) -> None:
    from rich.console import Console
    from rich.text import Text

    from greenprof.views.text import printable

    shown = Text("\n".join(map(printable, text.split("\n"))), style=style or "")
    if style is None and "\n" in text:
        shown.highlight_regex(r"\A.*", "bold")
        shown.highlight_regex(r"\bmeasured\b(?=  |\n)|\bfaster\b", "green")
        shown.highlight_regex(r"\b(estimated|partial|sampled|slower)\b", "yellow")
    if isinstance(stream := sys.stderr if to_errors else sys.stdout, io.TextIOWrapper):
        stream.reconfigure(errors="replace")
    Console(stderr=to_errors, soft_wrap=True).print(shown)


@contextlib.contextmanager
def data_only(form: Format | None) -> Iterator[None]:
    """While a format is asked for, whatever a model or a script prints goes to standard error."""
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


def writable(path: Path | None) -> Path | None:
    """Checked before the work, whose result would otherwise be lost."""
    from greenprof.files import as_path, check_writable

    if path:
        check_writable(as_path(path))
    return path


def format_of(path: Path, form: Format | None) -> str:
    from greenprof.views.exporters.registry import EXPORTERS

    ending = path.suffix.lower().lstrip(".")
    return form or (ending if ending in EXPORTERS else "json")


def is_a_stream(path: Path) -> bool:
    """Such as a pipe, which can be written only once."""
    return path.exists() and (not path.is_file() or path.parts[1:2] == ("dev",))


def deliver(result: Result, path: Path | None, form: Format | None, *, table: str = "summary") -> None:
    from greenprof.views.exporters.registry import export

    if form and not path:
        write_data(export(result, form, None, table))
        return
    if not form:
        say(repr(result) + (f"\n\n{_all_layers(result)}" if table == "layers" else ""))
    if path:
        export(result, format_of(path, form), path, table)
        say(f"Wrote {path}", to_errors=True)


def _all_layers(result: Result) -> str:
    from greenprof.results.result import plain_rows
    from greenprof.views import layer_blocks, text
    from greenprof.views.page import Grid, known_columns

    layers = plain_rows(result, "layers")
    rows = layer_blocks.labelled(
        layers,
        getattr(result, "traced_call_s", None) or sum(row["self_s"] + (row["backward_s"] or 0) for row in layers),
    )
    wanted = [
        "name",
        "type",
        "calls",
        "self_s",
        "backward_s",
        "share",
        "energy_per_call_j",
        "params",
        "macs",
        "output_shape",
    ]
    columns = known_columns(wanted, rows)
    return text.table(Grid("All layers", columns, rows, {"name": "Layer"})) if rows else "There are no layers."
