"""What every result shares: plain data in, and frames, files and displays out."""

from __future__ import annotations

import copy
import datetime
import functools
import json
import math
import typing
from typing import TYPE_CHECKING, Any, ClassVar, Self

from greenprof._version import __version__
from greenprof.errors import ArgumentError, GreenprofError, suggestion
from greenprof.files import PathLike, write_atomically
from greenprof.results.metrics import METRICS
from greenprof.results.schema import Row, Table, conform
from greenprof.results.tables import ADVICE_COLUMNS
from greenprof.results.upward import later

if TYPE_CHECKING:
    import pandas as pd

# A new optional field or column needs no new version; a changed meaning does, with a migration.
FORMAT_VERSION = 1


class Result:
    """A subclass declares its values as annotations and its frames as `Table`s."""

    _kind: ClassVar[str]
    _stored_rows: dict[str, Any]  # each table's rows, or a function that makes them

    name: str
    created: str
    notes: list[str]

    @classmethod
    @functools.cache
    def _fields(cls) -> dict[str, Any]:
        return {name: kind for name, kind in typing.get_type_hints(cls).items() if not name.startswith("_")}

    @classmethod
    @functools.cache
    def _tables(cls) -> dict[str, Table]:
        return {name: value for name, value in vars(cls).items() if isinstance(value, Table)}

    @classmethod
    def _from(cls, data: dict[str, Any]) -> Self:
        result = cls()
        result._fill(data)
        return result

    def _fill(self, data: dict[str, Any], trusted: tuple[str, ...] = ()) -> None:
        """Checking a long table would be most of a profile's cost, so those that are `trusted` are only completed."""
        values = {name: conform(data.get(name), kind, name) for name, kind in self._fields().items()}
        rows = {
            name: (table.complete if name in trusted else table.conform)(data.get(name))
            for name, table in self._tables().items()
        }
        vars(self).update(values, _stored_rows=rows)

    def _rows(self, table: str) -> list[Row]:
        if callable(rows := self._stored_rows[table]):
            rows = self._stored_rows[table] = rows()
        return rows

    @property
    def _finished(self) -> bool:
        return "_stored_rows" in vars(self)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name == "_stored_rows" or name in self._fields():
                raise GreenprofError("This run is still being measured. Read it after its block has ended.")
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _note_on(self, tag: str) -> str | None:
        """What a reader of this metric must know: why it is unknown, or what it leaves out."""
        return None

    def _summary_rows(self) -> list[Row]:
        return self._metric_rows({tag: getattr(self, tag) for tag in sorted(self._fields(), key=_place_of)})

    def _metric_rows(self, values: Row) -> list[Row]:
        rows = []
        for tag in filter(METRICS.__contains__, values):
            metric, value, note = METRICS[tag], values[tag], self._note_on(tag)
            if value is not None or note:
                source = "unknown" if value is None else metric.source
                row = {"metric": tag, "label": metric.label, "value": value, "unit": metric.unit}
                rows.append(row | {"source": source, "note": note})
        return rows

    @property
    def summary(self) -> pd.DataFrame:
        """A row per metric: its value, unit, source and note."""
        import pandas as pd

        rows = [row | {"value": math.nan} if row["value"] is None else row for row in self._summary_rows()]
        return pd.DataFrame(rows, columns=["metric", "label", "value", "unit", "source", "note"]).set_index("metric")

    def to_dict(self) -> dict[str, Any]:
        """Everything that the result holds, as plain values. `save` writes this."""
        return copy.deepcopy(self._contents())

    def _contents(self, *, leave_out: str | None = None) -> dict[str, Any]:
        header = {
            "format": "greenprof",
            "format_version": FORMAT_VERSION,
            "greenprof_version": __version__,
            "kind": self._kind,
        }
        values = {name: getattr(self, name) for name in self._fields()}
        return header | values | {name: self._rows(name) for name in self._tables() if name != leave_out}

    def save(self, path: PathLike) -> None:
        """Write versioned JSON that `greenprof.load` reads back."""
        write_atomically(path, json.dumps(self.to_dict(), allow_nan=False, indent=1) + "\n")

    def _frames(self) -> list[str]:
        return ["summary", *self._tables()]

    def to_csv(self, path: PathLike | None = None, *, table: str = "summary") -> str:
        """The summary, or the frame that `table` names, as CSV. Also written to `path` if given."""
        if table not in (tables := self._frames()):
            raise ArgumentError(f"There is no table {table!r}. {suggestion(table, tables)}")
        frame = getattr(self, table)
        frame = frame.reset_index(drop=frame.index.name is None)
        if table == "summary":
            frame.insert(0, "name", self.name)
        return written(later("views.exporters.csv").render(frame), path)

    def to_markdown(self, path: PathLike | None = None) -> str:
        """The figures and main tables as Markdown. Also written to `path` if given."""
        return written(later("views.exporters.markdown").render(self._page()), path)

    def to_html(self, path: PathLike | None = None) -> str:
        """One page that needs no network or Python. Also written to `path` if given."""
        return written(later("views.document").render(self._page()), path)

    def _page(self) -> Any:
        return later("views.pages").page_of(self)

    def __repr__(self) -> str:
        if not self._finished:
            return f"<{type(self).__name__}, still being measured>"
        return later("views.text").render(self._page())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _ipython_display_(self) -> None:
        if self._finished:
            later("views.display").show(self)
        else:
            print(self)


class Advised(Result):
    def _frames(self) -> list[str]:
        return [*super()._frames(), "advice"]

    @property
    def advice(self) -> pd.DataFrame:
        """A row per finding: its evidence, the most that it could save, and what to do."""
        return Table(ADVICE_COLUMNS).frame(later("advice.findings").findings(self))


def _place_of(tag: str) -> int:
    return list(METRICS).index(tag) if tag in METRICS else -1


def written(text: str, path: PathLike | None) -> str:
    if path is not None:
        write_atomically(path, text)
    return text


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
