"""Reads cells and numbers from a CSV file, however a spreadsheet or a person saved it."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from greenprof._util.files import FileKind
from greenprof.errors import FileError

Line = tuple[int, list[str]]
_MOST_BYTES, _MOST_LINES, _MOST_CELLS = 100_000_000, 1_100_000, 15_000_000  # a spreadsheet has 1,048,576 rows
_LONGEST_HEADER = 100_000
_DELIMITERS = ";\t|,"
_GROUPING = re.compile(r"(?<=\d)[\s'’](?=\d{3}\b)")
_END = "\uffff"  # no text has this character
_MISSING = ("", "-", "–", "na", "n/a", "#n/a", "nan", "null", "none")


class CsvTable(NamedTuple):
    """Holds a CSV file's header and rows, as text."""

    delimiter: str
    header: list[str]
    lines: list[Line]  # the rows under the header, with their line numbers
    above: int  # how many lines with text come before the header


def kind(name: str, known_headings: Callable[[list[str]], int]) -> FileKind:
    """Describes a kind of CSV file, which is known by its headings. `known_headings` scores a line as the header."""

    def begins_well(start: str) -> bool:
        return _header(io.StringIO(start, newline=None).readlines(), known_headings) is not None

    return FileKind(name, _MOST_BYTES, begins_well)


def table(text: str, source: str, known_headings: Callable[[list[str]], int]) -> CsvTable | None:
    """Splits a CSV into its header and rows, or gives None if no line near the top has known headings."""
    if max(map(text.count, "\r\n")) > _MOST_LINES or max(map(text.count, _DELIMITERS)) > _MOST_CELLS:
        raise FileError(f"{source} has over {_MOST_LINES:,} lines or {_MOST_CELLS:,} cells, the limits for a CSV.")
    lines = io.StringIO(text, newline=None).readlines()
    try:
        if not (found := _header(lines, known_headings)):
            return None
        number, mark, header = found
        above = sum(bool(title.strip(f"{mark} \t\n")) for title in lines[:number])
        return CsvTable(mark, header, _rows(lines[number + 1 :], number + 1, mark, len(header)), above)
    except csv.Error as error:
        raise FileError(f"{source} is not a greenprof result, nor a readable CSV ({error}).") from error


def _header(lines: list[str], known_headings: Callable[[list[str]], int]) -> tuple[int, str, list[str]] | None:
    """Finds the first line that has known headings, and the delimiter that reveals most of them.

    A sniffer knows no headings, and takes the commas in `Latency, ms;Energy, mJ` for delimiters.
    """
    for number, line in enumerate(lines[:50]):
        if len(line) > _LONGEST_HEADER:
            continue
        splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in _DELIMITERS}
        mark, header = max(splits.items(), key=lambda split: (known_headings(split[1]), len(split[1])))
        if known_headings(header):
            return number, mark, header
    return None


def _rows(lines: list[str], offset: int, mark: str, width: int) -> list[Line]:
    """Splits lines into cells. It refuses a quote that is not closed, which would swallow the rows after it."""
    reader = csv.reader(
        [*lines[:-1], *(line.rstrip("\n") + "\n" for line in lines[-1:]), _END], delimiter=mark, skipinitialspace=True
    )
    rows, first = [], offset + 1
    for row in reader:
        swallowed = [line for cell in row for line in cell.split("\n")[1:]]
        if any(_END in line or (line.count(mark) >= width - 1 and _has_a_number(line, mark)) for line in swallowed):
            raise csv.Error(f"line {first} opens a quote that it does not close")
        if row != [_END] and any(cell.strip() for cell in row):
            rows.append((first, [cell.strip() for cell in row]))
        first = offset + reader.line_num + 1
    return rows


def _has_a_number(line: str, mark: str) -> bool:
    return any(re.fullmatch(r"\s*[\d.,]*\d\s*", cell) for cell in line.split(mark))


def decimal_mark(cells: Iterable[str], delimiter: str, source: str) -> str:
    """Finds whether a file's decimal mark is a point or a comma. One number that reads only one way settles it."""
    doubtful: dict[str, str] = {}
    for cell in cells:
        marks = re.findall(r"[.,]", cell)
        if len(marks) > 1:
            return marks[-1] if marks[0] != marks[-1] else ".,"[marks[0] == "."]
        if marks and not re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell):
            return marks[0]
        doubtful |= dict.fromkeys(marks, cell)
    if "," in doubtful and (delimiter != ";" or "." in doubtful):
        raise FileError(f"{source} is ambiguous: is the comma in {doubtful[',']} a decimal mark? Use a decimal point.")
    return "," if "," in doubtful else "."


def number(cell: str, mark: str) -> float | None:
    """Reads a cell as a number. It gives None for an empty cell, and raises ValueError for one that is no number."""
    if cell.lower() in _MISSING:
        return None
    text, other = _GROUPING.sub("", cell.removesuffix("%").strip()), "." if mark == "," else ","
    if other in text and not re.fullmatch(rf"\d{{1,3}}(\{other}\d{{3}})+(\{mark}\d*)?", text):
        raise ValueError
    value = float(text.replace(other, "").replace(mark, "."))
    if not math.isfinite(value) or not 0 <= value < 1e30:
        raise ValueError
    return value / 100 if cell.endswith("%") else value
