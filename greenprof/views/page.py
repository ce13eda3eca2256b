"""Describes what a view shows, before it is HTML, Markdown or text. Every string here is plain text."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from greenprof.results.metrics import METRICS, label_of
from greenprof.results.records.notes import Note
from greenprof.results.result import PlainRow as Row
from greenprof.results.units import UNKNOWN, shown
from greenprof.totals.summing import known_sum

# Colours that suit both light and dark pages.
PALETTE = ["#2e9e6b", "#4a8fdb", "#e39a2d", "#a577d6", "#e0685c", "#35b0bd", "#c77aa3"]
GREEN, BLUE, AMBER, VIOLET, RED, TEAL, PINK = PALETTE
GREY, SAND, INK = "#a9b1ba", "#c4b8a0", "#7f8791"
PART_COLOURS = {"setup": SAND, "compile": RED, "wait": INK, "rollout": PINK, "evaluation": TEAL}
PHASE_COLOURS = {"data_s": VIOLET, "forward_s": GREEN, "backward_s": BLUE, "optimizer_s": AMBER, "other_s": GREY}

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")

MOST_FIGURES, MOST_BARS = 4, 5
# The notes that change a page's answer, by code. The others wait behind one quiet line.
_CHANGE_THE_ANSWER = """unfinished cpu_starved gpu_throttled queue_times xla xpu ranks_missing provider_fell_back
inputs_differ machines_differ one_forward_pass analysis_incomplete open_dims memory_incomplete plan_depends_on_values
nothing_feasible tokens_slowed client_limited requests_failed build_changed trials_reused not_acceptable"""


@dataclass(frozen=True)
class Figure:
    """Holds one headline number, already worded, with a badge that says where it came from."""

    label: str
    value: str
    badge: str  # where the number came from
    detail: str = ""
    is_detail: bool = False  # it is left to the tabs, where there are any


@dataclass(frozen=True)
class Paragraph:
    """Holds a note, a warning or a piece of advice."""

    text: str
    is_warning: bool = False  # in a headline, such a note stands out
    lead: str = ""  # set on advice: the finding

    @property
    def whole(self) -> str:
        return f"{self.lead}. {self.text}" if self.lead else self.text


@dataclass(frozen=True)
class Code:
    """Holds code for the reader to copy."""

    title: str
    source: str


@dataclass(frozen=True)
class Table:
    """Holds a table whose columns are keys of its rows. A share is drawn as a bar, which is full at 100%."""

    title: str
    columns: list[str]
    rows: list[Row]
    labels: dict[str, str] = field(default_factory=dict)
    footer: str = ""
    code: str = ""  # a column that holds source code
    formats: Mapping[str, Callable[[Any], str]] = field(default_factory=dict)  # for amounts that are not metrics

    def headings(self) -> list[str]:
        return [self.labels.get(column) or label_of(column) for column in self.columns]

    def cell(self, row: Row, column: str) -> str:
        """Words one value, by its column's format or its metric's unit."""
        value = row.get(column)
        if column in self.formats and value is not None:
            return self.formats[column](value)
        return shown(column, value, row.get("source"))

    def cells(self, row: Row) -> list[str]:
        return [self.cell(row, column) for column in self.columns]

    def is_numeric(self) -> list[bool]:
        return [column in METRICS or column in self.formats for column in self.columns]


@dataclass(frozen=True)
class Tree:
    """Holds rows that also have a `parent` (the number of an earlier row, or None), a short `step` and a `colour`."""

    table: Table
    caption: str
    colours_parents: bool = False  # otherwise only rows without children show their colour


@dataclass(frozen=True)
class Explorer:
    """Holds a long table that the reader can filter. They can also group it, by the first column of `grouped`."""

    table: Table
    grouped: Table | None = None
    tree: Tree | None = None
    order: str = ""  # a column to sort by at first, largest on top


@dataclass(frozen=True)
class Chart:
    """Describes a plot that has not been drawn yet."""

    title: str
    build: partial[Any]  # gives an Altair chart, and can be pickled for the process that draws it
    caption: str = ""


Block = Paragraph | Code | Table | Explorer | Chart


@dataclass(frozen=True)
class Tab:
    """Holds a tab, whose blocks are built only when it is shown."""

    title: str
    build: Callable[[], Sequence[Block]]


@dataclass(frozen=True)
class Slice:
    """Holds one part of a `Split`."""

    name: str
    value: float
    colour: str


@dataclass(frozen=True)
class Split:
    """Holds a whole and its parts, drawn as one bar."""

    title: str
    metric: str
    parts: list[Slice]

    def as_table(self) -> Table:
        whole = sum(part.value for part in self.parts)
        rows = [{"part": part.name, self.metric: part.value, "share": part.value / whole} for part in self.parts]
        return Table(self.title, ["part", self.metric, "share"], rows)


@dataclass(frozen=True)
class Rank:
    """Holds one bar of a `Ranking`."""

    name: str
    value: float
    label: str  # the value in words
    colour: str = GREY


@dataclass(frozen=True)
class Ranking:
    """Holds a few things on one scale, drawn as a bar each."""

    title: str
    bars: list[Rank]


@dataclass(frozen=True, kw_only=True)
class Page:
    """Holds all that is shown of one result: a headline that fits one screen, and then tabs.

    The headline is the answer and its first reason, four figures, one picture, the next step, and the notes.
    """

    title: str
    subtitle: str = ""
    answer: str = ""  # one sentence
    reasons: Sequence[str] = ()  # further sentences, the most telling first
    figures: Sequence[Figure] = ()
    picture: Split | Ranking | None = None
    next_step: str = ""
    notes: Sequence[Paragraph] = ()
    tabs: Sequence[Tab] = ()
    opens: str = ""  # the tab that the answer is about, if not the first
    tables: Sequence[Table] = ()  # what matters most in the tabs, for a view that has none
    quotes_code: bool = False  # its sentences do, between backticks. Otherwise those belong to a name of the user's.
    missing_sensor: str = ""  # why no energy was measured

    def main_figures(self) -> list[Figure]:
        return [figure for figure in self.figures if not figure.is_detail][:MOST_FIGURES]

    def sentences(self) -> str:
        return " ".join(filter(None, [self.answer, *self.reasons, self.next_step]))

    def all_tables(self) -> list[Table]:
        """Gives its tables, with its split as one more, for a view that has no pictures."""
        return [self.picture.as_table(), *self.tables] if isinstance(self.picture, Split) else list(self.tables)

    def charts(self) -> list[Chart]:
        return [block for tab in self.tabs for block in tab.build() if isinstance(block, Chart)]


def known_columns(columns: list[str], rows: list[Row]) -> list[str]:
    """Gives the columns that have a value in some row."""
    return [column for column in columns if any(row.get(column) is not None for row in rows)]


def grouped(rows: list[Row], key: str, metrics: list[str]) -> list[Row]:
    """Gives a row for each value of the column `key`, with the sums of these metrics and the number of its rows."""
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return [
        {key: name, "layer_count": len(members)} | {tag: known_sum(row.get(tag) for row in members) for tag in metrics}
        for name, members in groups.items()
    ]


def printable(value: str) -> str:
    """Spells out control characters, so that a name cannot break a line or drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], value)


def paragraphs_of(notes: Iterable[Note]) -> list[Paragraph]:
    """Marks the notes that stand out. Of several that have one code, the first is enough."""
    unseen, paragraphs = set(_CHANGE_THE_ANSWER.split()), []
    for note in notes:
        paragraphs.append(Paragraph(note.text, is_warning=note.code in unseen))
        unseen.discard(note.code)
    return paragraphs


def first_of_each(groups: Sequence[Sequence[Figure]]) -> list[Figure]:
    """Gives the first figure of each group for the headline, and then the others as details."""
    others = [dataclasses.replace(figure, is_detail=True) for group in groups for figure in group[1:]]
    return [*(group[0] for group in groups if group), *others]


def layer_label(path: str, kind: str | None = None) -> str:
    """Names a layer. A bare number, as in a Sequential, says nothing without the layer's type."""
    if not re.fullmatch(r"[\d.*]+", path):
        return path
    return f"{path} ({kind})" if kind else f"layer {path}"


def metric_figure(tag: str, value: float | None, detail: str = "", badge: str = "measured", label: str = "") -> Figure:
    """Gives the figure of a metric, worded by its unit and marked as an estimate if its badge says so."""
    if value is None:
        return Figure(label or label_of(tag), UNKNOWN, "unknown", detail)
    text = shown(tag, value, badge)
    return Figure(label or label_of(tag), f"≈ {text}" if badge == "estimated" else text, badge, detail)


def capitalised(clause: str) -> str:
    """Starts a clause with a capital letter. Unlike `str.capitalize`, it leaves the other letters alone."""
    return clause[:1].upper() + clause[1:]
