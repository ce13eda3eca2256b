"""The most recent results of this process."""

from collections import deque
from typing import Any, overload

from greenprof.errors import ArgumentError, suggestion
from greenprof.results.upward import later

HISTORY_LENGTH = 100

_history: deque[Any] = deque(maxlen=HISTORY_LENGTH)


class RunList(list[Any]):
    """A list of results that shows itself as a table."""

    def __repr__(self) -> str:
        return later("views.text").table(later("views.pages").history_table(self)) if self else "No runs yet."

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str | None:
        return later("views.html").standalone_table(later("views.pages").history_table(self)) if self else None


def remember(result: Any) -> None:
    _history.append(result)


@overload
def runs() -> RunList: ...
@overload
def runs(name: str) -> Any: ...
def runs(name: str | None = None) -> Any:
    """This process's last 100 results, oldest first; or the latest one called `name`."""
    kept = RunList(_history)
    if name is None:
        return kept
    latest = {result.name: result for result in kept}
    if not isinstance(name, str) or name not in latest:
        raise ArgumentError(f"No run is called {name!r}. {suggestion(name, reversed(latest))}")
    return latest[name]
