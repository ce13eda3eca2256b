"""Defines the frozen records in which measurements travel between packages. Most are also the rows of a frame."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, dataclass_transform

if TYPE_CHECKING:
    import pydantic

Class = TypeVar("Class", bound=type)


class _FromJsonValues:
    """Lets pydantic build a dataclass from a dict and a tuple from a list, while it stays strict about the values."""

    @staticmethod
    def __get_pydantic_core_schema__(source: object, handler: pydantic.GetCoreSchemaHandler) -> Any:
        schema = handler(source)
        handler.resolve_ref_schema(schema)["strict"] = False  # type: ignore[index]
        _stop_at_first_error(handler.resolve_ref_schema(schema))
        return schema


def _stop_at_first_error(schema: object) -> None:
    """Makes pydantic stop at a table's first error. One for each cell would take far more memory than the file."""
    if isinstance(schema, dict) and schema.get("type") in ("list", "tuple", "dict"):
        schema["fail_fast"] = True
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        _stop_at_first_error(part)


Shape = Annotated[tuple[int, ...], _FromJsonValues]
Facts = dict[str, object]  # plain values that describe a machine, keyed by name


def loadable(cls: Class) -> Class:
    """Tells pydantic how to check this class in a loaded file, without importing pydantic before then."""
    cls.__pydantic_config__ = {"strict": True, "allow_inf_nan": False}  # type: ignore[attr-defined]
    cls.__get_pydantic_core_schema__ = _FromJsonValues.__get_pydantic_core_schema__  # type: ignore[attr-defined]
    return cls


@dataclass_transform(frozen_default=True, kw_only_default=True)
def record(cls: Class) -> Class:
    """Makes a class a frozen dataclass. In a row, a field called `metrics` is a mapping whose keys become columns."""
    return dataclasses.dataclass(frozen=True, kw_only=True)(loadable(cls))  # type: ignore[return-value]


def plain(value: Any) -> Any:
    """Gives a record that holds other records, as dicts and lists."""
    if dataclasses.is_dataclass(value):
        return {name: plain(item) for name, item in vars(value).items()}
    if isinstance(value, dict):
        return dict(value)
    return list(map(plain, value)) if isinstance(value, Sequence) and not isinstance(value, str) else value
