"""A sweep's parameters and their values."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from greenprof._util.names import distinct
from greenprof.errors import ArgumentError
from greenprof.results.sweep import Sweep, parameters_at

Position = tuple[int, ...]  # which value of each parameter

_MOST_VALUES = 100_000


class Space:
    def __init__(self, given: object) -> None:
        if not isinstance(given, Mapping) or not given or not all(isinstance(name, str) for name in given):
            raise ArgumentError('A space maps names to lists of values, as in {"batch_size": [1, 8, 32]}.')
        if taken := given.keys() & (Sweep.trials.fields.keys() - {"position", "metrics"}):
            raise ArgumentError(
                f"A parameter cannot be called {taken.pop()!r}, because the sweep's table has a column of that name."
            )
        self.values = {name: _values(name, values) for name, values in given.items()}
        self.labels = {name: _labels(values) for name, values in self.values.items()}
        self.sizes = [len(values) for values in self.values.values()]
        self.size = math.prod(self.sizes)

    def at(self, position: Sequence[int]) -> dict[str, object]:
        return parameters_at(self.values, position)

    def numbers(self, name: str) -> list[float] | None:
        """A parameter's values, if all of them are numbers."""
        found = [value for value in self.values[name] if isinstance(value, int | float) and not isinstance(value, bool)]
        return found if len(found) == len(self.values[name]) else None


def _is_plain(value: object) -> bool:
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))


def _values(name: str, given: object) -> list[object]:
    if isinstance(given, str | bytes | Mapping | set | frozenset) or not isinstance(given, Iterable):
        raise ArgumentError(f"The values of {name!r} must be a list, not {given!r:.60}.")
    found: dict[object, object] = {}
    for count, value in enumerate(given):
        if count >= _MOST_VALUES:
            raise ArgumentError(f"{name!r} has more than {_MOST_VALUES:,} values.")
        value = value.item() if type(value).__module__ == "numpy" and value.ndim == 0 else value
        found.setdefault((type(value), value) if _is_plain(value) else id(value), value)
    if not found:
        raise ArgumentError(f"{name!r} has no values.")
    return list(found.values())


def _labels(values: list[object]) -> list[object]:
    """What is saved in place of each value. It must be the same in the next process, so it holds no address."""
    others = [value for value in values if not _is_plain(value)]
    texts = (getattr(value, "__name__", None) or re.sub(r" at 0x\w+|\s*\n\s*", "", repr(value)) for value in others)
    labels = iter(distinct(str(text)[:80] for text in texts))
    return [value if _is_plain(value) else next(labels) for value in values]
