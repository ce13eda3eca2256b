"""Defines a table whose rows are made when it is first read."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar, overload

Row = TypeVar("Row")


class Deferred(Sequence[Row]):
    """Makes its rows when they are first read. Layer rows are a third of a short profile's cost, and often unread."""

    def __init__(self, make: Callable[[], Sequence[Row]]) -> None:
        self._content: Callable[[], Sequence[Row]] | list[Row] = make

    def _rows(self) -> list[Row]:
        content = self._content
        if not isinstance(content, list):
            self._content = content = list(content())
        return content

    def __len__(self) -> int:
        return len(self._rows())

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows())

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        return self._rows()[index]

    def __reduce__(self) -> tuple[type, tuple[list[Row]]]:
        return list, (self._rows(),)
