"""Defines what every result shares: its records, and the frames, files and displays that are made from them."""

from __future__ import annotations

import copy
import dataclasses
import datetime
import functools
import json
import math
import sys
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, dataclass_transform, overload

from greenprof._util.files import PathLike, write_atomically
from greenprof._version import __version__
from greenprof.errors import ArgumentError, GreenprofError, suggestion
from greenprof.results import upward
from greenprof.results.metrics import METRICS, known_numbers
from greenprof.results.records import loadable, plain, record
from greenprof.results.records.notes import UNCODED, Finding, Note, warning
from greenprof.results.records.spending import Spending

if TYPE_CHECKING:
    import pandas as pd
    from IPython.lib.pretty import RepresentationPrinter


# A new optional field or column needs no new version. A changed meaning does, with a step in `migrations`.
FORMAT_VERSION = 1

# Records that are saved in a way of their own, or in the case of a sweep's `values` not at all.
_SAVED_APART = ("note_details", "spent", "results", "values")

ResultClass = TypeVar("ResultClass", bound=type)
PlainRow = dict[str, Any]  # as JSON and pandas hold a row


def now() -> str:
    """Gives the time in UTC, as ISO text."""
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
def result_class(cls: ResultClass) -> ResultClass:
    """Makes a dataclass whose defaults stay off the class, so that an unfinished run cannot show them as figures."""
    dataclasses.dataclass(kw_only=True, eq=False, repr=False)(loadable(cls))
    for field in dataclasses.fields(cls):
        if field.name in vars(cls):
            delattr(cls, field.name)
    return cls


@record
class Records:
    """Holds the tables and the coded notes of a result. Each kind of result adds its own tables."""

    note_details: Sequence[Note] = ()
    spent: Sequence[Spending] = ()  # all the work that it took, where its own figures are of only a part


@record
class SummaryRow:
    """Holds one figure of a result, with where it came from and what a reader must know about it."""

    metric: str
    label: str
    value: float | None
    unit: str
    source: str
    note: str | None


@result_class
class Result:
    """Holds what greenprof measured or computed. On a cell's last line it shows its panel, and `print` gives text.

    Figures are in seconds, bytes, joules and watts, and their names end in the unit. An unknown one is None, or NaN in
    a frame.

    name, created, notes: its name, its time in UTC, and its warnings.
    summary: a frame indexed by metric, with `label`, `value`, `unit`, `source` and `note`.
    charts: the Altair charts of its panel, by title, to restyle or save.
    """

    kind: ClassVar[str]

    name: str
    created: str = dataclasses.field(default_factory=now)
    notes: list[str] = dataclasses.field(default_factory=list)
    records: Records

    def __post_init__(self) -> None:
        self.notes = self.notes or [note.text for note in self.records.note_details]

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if name in self.__dataclass_fields__:
                raise GreenprofError("This run is still being measured. Read it after its block has ended.")
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in ("kind", "records")]  # those are not public

    @property
    def summary(self) -> pd.DataFrame:
        """Gives a row per metric: its value, unit, source and note."""
        import pandas as pd

        # Left to itself, pandas keeps a column of counts whole, and gives text its own string type.
        rows = [vars(row) | ({"value": math.nan} if row.value is None else {}) for row in self._summary_rows()]
        return pd.DataFrame(rows, columns=[field.name for field in dataclasses.fields(SummaryRow)]).set_index("metric")

    @property
    def charts(self) -> dict[str, Any]:
        """Gives the panel's plots by title, as Altair charts to restyle or save."""
        return upward.charts(self)

    def metrics(self) -> dict[str, int | float]:
        """Gives the known figures of `summary` as a flat dict of plain numbers, for any experiment tracker.

        A comparison adds `candidate/metric`, and a suite `case/precision/backend/metric`. So that MLflow takes every
        key, a name keeps only 64 of its letters, digits, `_`, `-` and `.`.
        """
        return known_numbers({row.metric: row.value for row in self._summary_rows()})

    def to_dict(self) -> dict[str, Any]:
        """Gives everything that the result holds, as plain values. `save` writes this."""
        return copy.deepcopy(contents_of(self))

    def save(self, path: PathLike) -> None:
        """Writes versioned JSON that `greenprof.load` reads back."""
        write_atomically(path, as_json(self))

    def to_csv(self, path: PathLike | None = None, *, table: str = "summary") -> str:
        """Gives the summary, or the frame that `table` names, as CSV, and also writes it to `path` if given."""
        if table not in (tables := self._frame_names()):
            raise ArgumentError(f"There is no table {table!r}. {suggestion(table, tables)}")
        return upward.export(self, "csv", path, table)

    def to_markdown(self, path: PathLike | None = None) -> str:
        """Gives the figures and main tables as Markdown, and also writes them to `path` if given."""
        return upward.export(self, "md", path)

    def to_html(self, path: PathLike | None = None) -> str:
        """Gives one page that needs no network or Python, and also writes it to `path` if given."""
        return upward.export(self, "html", path)

    def __repr__(self) -> str:
        return upward.as_text(self) if is_finished(self) else f"<{type(self).__name__}, still being measured>"

    def _repr_pretty_(self, printer: RepresentationPrinter, cycle: bool) -> None:
        printer.text(repr(self))

    def _ipython_display_(self) -> None:
        if is_finished(self):
            upward.show(self)
        else:
            print(self)

    def _display_(self) -> object:
        """Shows the result in marimo, which runs a page's scripts only inside a frame."""
        marimo = sys.modules.get("marimo")
        return marimo.iframe(self.to_html()) if marimo and is_finished(self) else repr(self)

    def _frame_names(self) -> list[str]:
        return ["summary", *frames_of(type(self))]

    def _caveat(self, tag: str) -> str | None:
        """Says what a reader of this metric must know: why it is unknown, or what it leaves out."""
        return None

    def _note_text(self, *codes: str) -> str | None:
        """Gives the text of the first note that has one of these codes."""
        return next((note.text for note in self.records.note_details if note.code in codes), None)

    def _summary_rows(self) -> list[SummaryRow]:
        return self._metric_rows({tag: getattr(self, tag) for tag in METRICS if tag in self.__dataclass_fields__})

    def _metric_rows(self, values: Mapping[str, Any]) -> list[SummaryRow]:
        rows = []
        for tag in filter(METRICS.__contains__, values):
            metric, value, note = METRICS[tag], values[tag], self._caveat(tag)
            if value is not None or note:
                source = "unknown" if value is None else metric.source
                rows.append(
                    SummaryRow(metric=tag, label=metric.label, value=value, unit=metric.unit, source=source, note=note)
                )
        return rows

    def _extra_contents(self, leave_out: str | None) -> dict[str, object]:
        """Gives what is saved beside the fields and the records."""
        return {}


class Advised(Result):
    """Adds `advice` to the kinds of result that have rules."""

    def _frame_names(self) -> list[str]:
        return [*super()._frame_names(), "advice"]

    @property
    def advice(self) -> pd.DataFrame:
        """Gives a row per finding: its evidence, the most that it could save, and what to do."""
        return Frame(Finding).of(upward.findings(self))


class Tabular(Result):
    """Makes `to_csv` give the frame `table` by default, for the results that consist of one."""

    def to_csv(self, path: PathLike | None = None, *, table: str = "table") -> str:
        """Gives the frame that `table` names as CSV, and also writes it to `path` if given."""
        return super().to_csv(path, table=table)


def frames_of(kind: type[Result]) -> dict[str, Frame]:
    """Gives the frames that a kind of result has, by name."""
    return {name: value for name, value in vars(kind).items() if isinstance(value, Frame)}


def is_finished(result: Result) -> bool:
    """Says whether a result has its figures. A run has none until its block ends."""
    return "records" in vars(result)


def summary_of(result: Result) -> list[SummaryRow]:
    """Gives the rows of `summary` without importing pandas."""
    return result._summary_rows()


def with_sources(rows: list[SummaryRow], sources: Mapping[str, str]) -> list[SummaryRow]:
    """Replaces the source of the known figures that did not come about in their metric's usual way."""
    return [
        row if row.value is None else dataclasses.replace(row, source=sources.get(row.metric, row.source))
        for row in rows
    ]


def plain_rows(result: Result, table: str) -> list[PlainRow]:
    """Gives the rows of a frame as dicts. A kind of result that lacks the frame has none."""
    frame = frames_of(type(result)).get(table)
    return frame.plain_rows(getattr(result.records, table)) if frame else []


def notes_of(result: Result) -> list[Note]:
    """Gives `notes` with their codes. That list is the user's to change, so it decides which notes there are."""
    coded = {note.text: note for note in result.records.note_details}
    return [coded.get(text) or warning(UNCODED, str(text)) for text in result.notes]


def add_notes(result: Result, notes: Iterable[Note]) -> None:
    combined = [*notes_of(result), *notes]
    result.records = dataclasses.replace(result.records, note_details=combined)
    result.notes = [note.text for note in combined]


def contents_of(result: Result, *, leave_out: str | None = None) -> dict[str, Any]:
    """Gives what is saved. Unlike `to_dict`, it shares lists and dicts with the result."""
    header = {
        "format": "greenprof",
        "format_version": FORMAT_VERSION,
        "greenprof_version": __version__,
        "kind": type(result).kind,
    }
    names = [field.name for field in dataclasses.fields(result) if field.name != "records"]
    values = {name: getattr(result, name) for name in names}
    notes = {"note_details": [vars(note) for note in notes_of(result)]}
    tables = {name: plain_rows(result, name) for name in frames_of(type(result)) if name != leave_out}
    skipped = {*frames_of(type(result)), *_SAVED_APART}
    others = {name: plain(value) for name, value in vars(result.records).items() if name not in skipped}
    spent = {"spent": plain(result.records.spent)} if result.records.spent else {}
    return header | values | notes | tables | spent | others | result._extra_contents(leave_out)


def as_json(result: Result) -> str:
    return json.dumps(contents_of(result), allow_nan=False, indent=1) + "\n"


class Frame:
    """Gives a result's records of the same name as a DataFrame, when it is read as an attribute.

    Each read gives a new DataFrame, so changing one never changes the result.
    """

    def __init__(
        self, row_type: type, *, without: Sequence[str] = (), metrics: Sequence[str] = (), index: str | None = None
    ) -> None:
        """Takes the rows' class, the fields to leave out, and the metric columns that the frame always has."""
        self.row_type = row_type
        self._without, self._metrics, self._index = without, metrics, index

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, result: None, owner: type) -> Self: ...
    @overload
    def __get__(self, result: Result, owner: type) -> pd.DataFrame: ...
    def __get__(self, result: Result | None, owner: type) -> Self | pd.DataFrame:
        return self if result is None else self.of(getattr(result.records, self.name))

    @functools.cached_property
    def fields(self) -> dict[str, object]:
        return {name: kind for name, kind in typing.get_type_hints(self.row_type).items() if name not in self._without}

    def columns(self, records: Iterable[object] = ()) -> dict[str, object]:
        """Gives the type of each column, in order."""
        columns: dict[str, object] = {}
        for name, kind in self.fields.items():
            if name == "metrics":
                tags = [*self._metrics, *(tag for row in records for tag in vars(row)["metrics"])]
                columns |= dict.fromkeys(tags, float | None)
            else:
                columns[name] = kind
        return columns

    def plain_rows(self, records: Sequence[object]) -> list[PlainRow]:
        """Gives records as dicts that have every column."""
        columns = self.columns(records)
        flat = (vars(row) | vars(row).get("metrics", {}) for row in records)
        return [{name: row.get(name) for name in columns} for row in flat]

    def of(self, records: Sequence[object]) -> pd.DataFrame:
        """Gives records as a DataFrame."""
        import pandas as pd

        rows = self.plain_rows(records)
        series = {name: _series([row[name] for row in rows], kind) for name, kind in self.columns(records).items()}
        frame = pd.DataFrame(series)
        return frame.set_index(self._index) if self._index else frame


def _series(values: list[Any], kind: object) -> pd.Series:
    import pandas as pd

    if kind in (float, float | None) or (kind == int | None and None in values):
        return pd.Series([math.nan if value is None else value for value in values], dtype="float64")
    if kind is bool:
        return pd.Series(values, dtype="bool")
    if kind in (int, int | None):
        return pd.Series(values, dtype=None if values else "int64")  # a count may be too large for 64 bits
    return pd.Series(values, dtype="object")
