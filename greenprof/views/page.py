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

_ON_TIME = """unfinished cpu_shared cpu_starved gpu_shared gpu_throttled few_samples queue_times mps xla xpu
cupti_loaded ranks_missing inputs_changed provider_fell_back single_runs not_interleaved mixed_kinds inputs_differ
machines_differ one_forward_pass"""
_ON_ENERGY = "energy_partial energy_includes_warm_up idle_unknown cpu_watts_invalid total_unmeasured"

# By a note's code, the keys of the figures that it can stand beside. The first that the page has is taken.
_FIGURES_OF_NOTE: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_ON_TIME.split(), ("speedup", "wall_s", "median_s")),
    **dict.fromkeys(_ON_ENERGY.split(), ("energy_j", "energy_per_call_j", "energy_estimate_j")),
    **dict.fromkeys(["analysis_incomplete", "open_dims"], ("macs",)),
    **dict.fromkeys(["flops_incomplete", "flops_estimated", "mfu_unknown", "peak_disturbed"], ("mfu", "flops")),
    **dict.fromkeys(["memory_incomplete", "plan_depends_on_values"], ("peak_tensor_bytes",)),
    "total_uncovered": ("energy_estimate_j",),
    "carbon_settings_invalid": ("carbon_g", "energy_j", "energy_per_call_j", "energy_estimate_j"),
    "training_in_no_step": ("eval_step", "tokens_per_s"),
    **dict.fromkeys(["tokens_slowed", "chunks_not_tokens"], ("tokens_per_s",)),
    "largest_batch_unknown": ("max_batch_size",),
    "limit_unknown": ("limit_bytes",),
    "nothing_feasible": ("best",),
}


@dataclass(frozen=True)
class Figure:
    """Holds one headline number, already worded, with a badge that says where it came from."""

    label: str
    value: str
    badge: str  # where the number came from
    detail: str = ""
    warnings: tuple[str, ...] = ()
    is_detail: bool = False  # left out where there is room for only one line
    key: str = ""  # by which notes find it. It is its metric's tag where it has one.


@dataclass(frozen=True)
class Paragraph:
    """Holds a note, a warning or a piece of advice."""

    text: str
    is_warning: bool = False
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
    build: Callable[[], list[Block]]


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
class Page:
    """Holds all that is shown of one result: a headline with its answer, figures and notes, and then tabs."""

    title: str
    subtitle: str
    figures: list[Figure]
    notes: list[Paragraph]
    lead: list[Table]  # the tables that belong with the figures
    tabs: list[Tab]
    answer: str = ""  # what dominates, and the best next step
    split: Split | None = None
    answer_quotes_code: bool = False  # between backticks. Otherwise they belong to a name that the user chose.
    without_tabs: str = ""  # what a terminal must be told, since it has no tabs

    def tables(self) -> list[Table]:
        """Gives the headline's tables, with its bar as one more, for a view that has no pictures."""
        return [self.split.as_table(), *self.lead] if self.split else self.lead

    def figure_warnings(self) -> list[Paragraph]:
        """Gives the figures' warnings as paragraphs, for a view that cannot put them beside their figures."""
        return [Paragraph(f"{figure.label}: {text}", True) for figure in self.figures for text in figure.warnings]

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


def place_notes(figures: Sequence[Figure], notes: Iterable[Note]) -> tuple[list[Figure], list[Paragraph]]:
    """Puts each note beside the figure that it qualifies. Gives those figures, and the notes that are left."""
    keys = [figure.key for figure in figures]
    warned, rest = list(figures), []
    for note in notes:
        key = next((key for key in _FIGURES_OF_NOTE.get(note.code, ()) if key in keys), None)
        if key is None:
            rest.append(Paragraph(note.text, is_warning=note.severity == "warning"))
            continue
        place = keys.index(key)
        warned[place] = dataclasses.replace(warned[place], warnings=(*warned[place].warnings, note.text))
    return warned, rest


def metric_figure(tag: str, value: float | None, detail: str = "", badge: str = "measured", label: str = "") -> Figure:
    """Gives the figure of a metric, worded by its unit and marked as an estimate if its badge says so."""
    if value is None:
        return Figure(label or label_of(tag), UNKNOWN, "unknown", detail, key=tag)
    text = shown(tag, value, badge)
    return Figure(label or label_of(tag), f"≈ {text}" if badge == "estimated" else text, badge, detail, key=tag)


def capitalised(clause: str) -> str:
    """Starts a clause with a capital letter. Unlike `str.capitalize`, it leaves the other letters alone."""
    return clause[:1].upper() + clause[1:]
