"""Figures as the flat dict that an experiment tracker takes."""

import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence

from greenprof.results.metrics import METRICS

Numbers = dict[str, int | float]

_LONGEST_PART = 64  # MLflow takes keys of up to 250 characters


def known_numbers(values: Mapping[str, object]) -> Numbers:
    """The metrics among `values` that are known and finite, as Python's own ints and floats."""
    known: Numbers = {}
    for tag, value in values.items():
        if tag not in METRICS or isinstance(value, bool):
            continue
        if isinstance(value, numbers.Integral):
            known[tag] = int(value)
        elif isinstance(value, numbers.Real) and math.isfinite(value):
            known[tag] = float(value)
    return known


def under_names(members: Iterable[tuple[Sequence[str], Mapping[str, object]]]) -> Numbers:
    """Each member's figures as `its/names/metric`. Members whose names come out alike are numbered."""
    flat: Numbers = {}
    taken: set[str] = set()
    for names, values in members:
        prefix = wanted = "/".join(map(_as_part_of_key, names))
        copies = 1
        while prefix in taken:
            copies += 1
            prefix = f"{wanted}_{copies}"
        taken.add(prefix)
        flat |= {f"{prefix}/{tag}": value for tag, value in known_numbers(values).items()}
    return flat


def _as_part_of_key(name: str) -> str:
    """MLflow is the strictest tracker: it takes few signs, and reads a key as a path, in which dots may climb."""
    return re.sub(r"[^\w.-]+", "_", name)[:_LONGEST_PART].strip("._") or "unnamed"
