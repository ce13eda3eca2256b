"""What a view shows, before it is HTML, widgets, Markdown or text. Every string here is plain text."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from greenprof.results.frames import PlainRow as Row
from greenprof.results.metrics import METRICS, label_of
from greenprof.results.units import shown


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    badge: str  # where the number came from
    detail: str = ""


@dataclass(frozen=True)
class Note:
    text: str
    is_warning: bool = False
    lead: str = ""  # set on advice: the finding

    @property
    def whole(self) -> str:
        return f"{self.lead}. {self.text}" if self.lead else self.text


@dataclass(frozen=True)
class Code:
    title: str
    source: str


@dataclass(frozen=True)
class Grid:
    """A table. Columns are keys of the rows; a share is drawn as a bar."""

    title: str
    columns: list[str]
    rows: list[Row]
    labels: dict[str, str] = field(default_factory=dict)
    footer: str = ""
    stacked: dict[str, str] = field(default_factory=dict)  # in HTML, a column and the one shown under it
    code: str = ""  # a column that holds source code
    formats: dict[str, Callable[[Any], str]] = field(default_factory=dict)  # for amounts that are not metrics

    def headings(self) -> list[str]:
        return [self.labels.get(column) or label_of(column) for column in self.columns]

    def cells(self, row: Row) -> list[str]:
        return [self.formats[c](row[c]) if c in self.formats else shown(c, row.get(c)) for c in self.columns]

    def is_numeric(self) -> list[bool]:
        return [column in METRICS or column in self.formats for column in self.columns]


@dataclass(frozen=True)
class Explorer:
    """A long table that the reader can filter and sort, and maybe group."""

    grid: Grid
    grouped: Grid | None = None


@dataclass(frozen=True)
class Chart:
    title: str
    draw: Callable[[], Any]  # returns an Altair chart
    caption: str = ""


Block = Note | Code | Grid | Explorer | Chart


@dataclass(frozen=True)
class Tab:
    title: str
    build: Callable[[], list[Block]]


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    figures: list[Figure]
    notes: list[Note]
    lead: list[Grid]  # the tables that belong with the figures
    tabs: list[Tab]


def known_columns(columns: list[str], rows: list[Row]) -> list[str]:
    """Those that have a value in some row."""
    return [column for column in columns if any(row.get(column) is not None for row in rows)]
