"""The tables that ship with this package."""

import csv
from importlib import resources


def rows_of(file_name: str) -> list[dict[str, str]]:
    """Without the comments that give the table's source and licence."""
    text = resources.files("greenprof.energy").joinpath(file_name).read_text(encoding="utf-8")
    return list(csv.DictReader(line for line in text.splitlines() if not line.startswith("#")))
