"""Finds where in the user's program something happened: its phase, its layer and its lines."""

from __future__ import annotations

import linecache
import os
from collections.abc import Callable, Iterable
from types import FrameType
from typing import NamedTuple

from greenprof._util import stacks
from greenprof._util.origins import is_users
from greenprof.results.records.memory import PhaseName, Place, SourceLine
from greenprof.tracing.modules.call_tree import CallSite
from greenprof.tracing.modules.module_tree import ModuleInfo
from greenprof.tracing.stacks.source import Source

Namer = Callable[[CallSite | ModuleInfo | None], tuple[str | None, str | None]]  # gives the model and the layer

_LONGEST_TEXT = 120


class CodeLine(NamedTuple):
    """A line of the user's code, before its text has been looked up."""

    file: str
    number: int
    is_in_block: bool


class Location(NamedTuple):
    """A point in the user's program. `as_place` names its layer and reads its lines, for a result."""

    phase: PhaseName
    owner: CallSite | ModuleInfo | None
    lines: list[CodeLine]

    def as_place(self, name_of: Namer) -> Place:
        model, layer = name_of(self.owner)
        return Place(phase=self.phase, model=model, layer=layer, lines=list(map(_with_text, self.lines)))


class LineFinder:
    """Picks the user's lines out of a stack. It keeps only the block's extent, since a `Source` may hold a frame."""

    def __init__(self, block: Source | None) -> None:
        self._file = block.filename if block else None
        self._numbers = range(block.first, block.first + len(block.lines)) if block else range(0)

    def lines_in_thread(self, thread: int) -> list[CodeLine]:
        return self.lines_in([(frame, frame.f_lineno) for frame in stacks.stack_of(thread)])

    def lines_in(self, frames: Iterable[tuple[FrameType, int]]) -> list[CodeLine]:
        """Gives the profiled block's line and then the user's innermost, from frames that come innermost first."""
        innermost = outermost = None
        for frame, number in frames:
            file = frame.f_code.co_filename
            if file == self._file and number in self._numbers:
                outermost = CodeLine(file, number, True)
                innermost = innermost or outermost
            elif innermost is None and is_users(file):
                innermost = CodeLine(file, number or 0, False)
        return list(dict.fromkeys(filter(None, (outermost, innermost))))


def _with_text(line: CodeLine) -> SourceLine:
    name = os.path.basename(line.file)
    is_a_cell = "ipykernel" in line.file or name.startswith("<ipython-input")
    file = None if line.is_in_block else "an earlier cell" if is_a_cell else name
    text = linecache.getline(line.file, line.number).strip()[:_LONGEST_TEXT]
    return SourceLine(file=file, number=line.number, text=text)
