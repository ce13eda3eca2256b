"""What a result holds, declared as annotations and `Table`s, and the check of data against that."""

from __future__ import annotations

import math
import types
import typing
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, Any]
Shape = tuple[int, ...]


class SchemaError(ValueError):
    """Data does not fit its declaration. The message names the place."""


def conform(value: Any, kind: Any, where: str) -> Any:
    """A copy of `value` as the annotation `kind`, or a SchemaError."""
    if kind is Any or (type(value) is kind and kind is not float):
        return value
    if type(kind) is types.UnionType and (value is None or (type(value) is kind.__args__[0] is not float)):
        return value
    if kind is float and type(value) is float and -1e300 < value < 1e300:
        return value
    origin = getattr(kind, "__origin__", None)
    arguments: Any = getattr(kind, "__args__", ())
    if origin is typing.Union or type(kind) is types.UnionType:
        return None if value is None else conform(value, arguments[0], where)
    if origin is typing.Literal and value in arguments:
        return value
    if origin in (list, tuple) and isinstance(value, list | tuple):
        return origin(conform(item, arguments[0], where) for item in value)
    if origin is dict and isinstance(value, dict):
        if arguments[1] is Any:
            return dict(value)
        return {key: conform(item, arguments[1], f"{where}.{key}") for key, item in value.items()}
    if kind is float and type(value) in (int, float) and abs(value) < 1e300:
        return float(value)
    raise SchemaError(f"{where} is missing" if value is None else f"{where} cannot be {value!r:.60}")


class Table:
    """A result's attribute that is stored as rows and read as a DataFrame.

    Each read gives a new frame, so changing one never changes the result.
    """

    def __init__(
        self, columns: dict[str, Any], *, extra: Any = None, index: str | None = None, optional: bool = False
    ) -> None:
        self.columns = columns
        self.extra = extra  # the type of undeclared columns, where their names depend on the machine
        self.index = index
        self.optional = optional  # a file may lack it

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, result: Any, owner: type) -> pd.DataFrame:
        return self if result is None else self.frame(result._rows(self.name))  # type: ignore[return-value]

    def conform(self, rows: Any) -> list[Row]:
        if rows == [] or (rows is None and self.optional):
            return []
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            raise SchemaError(f"{self.name} is not a list of rows")
        columns = self._columns_of(rows).items()
        return [
            {name: conform(row.get(name), kind, f"{self.name}[{number}].{name}") for name, kind in columns}
            for number, row in enumerate(rows)
        ]

    def complete(self, rows: Any) -> Any:
        """A function that makes whole rows is kept as it is."""
        if callable(rows):
            return rows
        blank = dict.fromkeys(self.columns)
        size = -1 if self.extra else len(blank)  # with no other columns, a row of full length lacks none
        return [row if len(row) == size else blank | row for row in rows or ()]

    def frame(self, rows: list[Row]) -> pd.DataFrame:
        import pandas as pd

        series = {}
        for name, kind in self._columns_of(rows).items():
            values = [row.get(name) for row in rows]
            if kind in (float, float | None) or (kind == int | None and None in values):
                series[name] = pd.Series([math.nan if v is None else v for v in values], dtype="float64")
            elif kind in (int, int | None, bool):
                series[name] = pd.Series(values, dtype=None if values else "bool" if kind is bool else "int64")
            else:
                series[name] = pd.Series(values, dtype="object")
        frame = pd.DataFrame(series)
        return frame.set_index(self.index) if self.index else frame

    def _columns_of(self, rows: list[Row]) -> dict[str, Any]:
        if self.extra is None:
            return self.columns
        return self.columns | {name: self.extra for row in rows for name in row if name not in self.columns}
