"""Records as plain rows and as DataFrames."""

from __future__ import annotations

import functools
import math
import typing
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self, overload

if TYPE_CHECKING:
    import pandas as pd


PlainRow = dict[str, Any]  # as JSON and pandas hold a row


class _HasRecords(Protocol):
    @property
    def records(self) -> object: ...


class Frame:
    """A result's attribute that reads its records of the same name as a DataFrame.

    Each read gives a new DataFrame, so changing one never changes the result.
    """

    def __init__(
        self, row_type: type, *, without: Sequence[str] = (), metrics: Sequence[str] = (), index: str | None = None
    ) -> None:
        """`without` names fields that this frame leaves out, and `metrics` the metric columns that it always has."""
        self.row_type = row_type
        self._without, self._metrics, self._index = without, metrics, index

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, result: None, owner: type) -> Self: ...
    @overload
    def __get__(self, result: _HasRecords, owner: type) -> pd.DataFrame: ...
    def __get__(self, result: _HasRecords | None, owner: type) -> Self | pd.DataFrame:
        return self if result is None else self.of(getattr(result.records, self.name))

    @functools.cached_property
    def fields(self) -> dict[str, object]:
        return {name: kind for name, kind in typing.get_type_hints(self.row_type).items() if name not in self._without}

    def columns(self, records: Iterable[object] = ()) -> dict[str, object]:
        """The type of each column, in order."""
        columns: dict[str, object] = {}
        for name, kind in self.fields.items():
            if name == "metrics":
                tags = [*self._metrics, *(tag for row in records for tag in vars(row)["metrics"])]
                columns |= dict.fromkeys(tags, float | None)
            else:
                columns[name] = kind
        return columns

    def plain_rows(self, records: Sequence[object]) -> list[PlainRow]:
        columns = self.columns(records)
        flat = (vars(row) | vars(row).get("metrics", {}) for row in records)
        return [{name: row.get(name) for name in columns} for row in flat]

    def of(self, records: Sequence[object]) -> pd.DataFrame:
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
