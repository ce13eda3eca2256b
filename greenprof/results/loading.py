"""Reads a saved result back, and checks every value against its declared type."""

import dataclasses
import functools
import json
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from greenprof._util.files import FileKind, read_text, within_memory
from greenprof._version import __version__
from greenprof.errors import FileError
from greenprof.results.benchmark import Benchmark
from greenprof.results.comparison import Comparable, Comparison
from greenprof.results.graph_analysis import Analysis
from greenprof.results.memory import MemoryInUse, MemoryPlan
from greenprof.results.migrations import migrated
from greenprof.results.result import FORMAT_VERSION, Frame, frames_of
from greenprof.results.run import Run
from greenprof.results.server_benchmark import ServerBenchmark
from greenprof.results.suite import Suite
from greenprof.results.sweep import Sweep
from greenprof.results.total import Total

if TYPE_CHECKING:
    import pydantic

AnyResult = Run | Benchmark | Comparison | Analysis | Sweep | Suite | MemoryPlan | MemoryInUse | Total | ServerBenchmark
KINDS: dict[str, type[AnyResult]] = {kind.kind: kind for kind in get_args(AnyResult)}

# The analysis of a graph with the most nodes that greenprof counts takes about 400 MB.
SAVED_RESULT = FileKind("a greenprof result", 500_000_000, re.compile(r'"format"\s*:\s*"greenprof"').search)
_DEEPEST = 50
_MOST_COLUMNS, _MOST_GAPS = 10_000, 1_000_000


def load_saved(path: Path) -> AnyResult:
    """Reads a file that `save` wrote."""
    with within_memory(path):
        return from_json(read_text(path, SAVED_RESULT), str(path))


def from_json(text: str, source: str) -> AnyResult:
    """Builds a result from saved JSON. `source` names it in errors."""
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileError(f"{source} is damaged or cut short: it is not valid JSON ({error}).") from error
    return from_dict(data, source)


def from_dict(data: object, source: str) -> AnyResult:
    """Builds a result from parsed JSON of this or any earlier release. `source` names it in errors."""
    if not isinstance(data, dict) or data.get("format") != "greenprof":
        raise FileError(f'{source} is not a greenprof result: it lacks "format": "greenprof".')
    kind = _kind_of(data, source)
    data = migrated(data)
    for name in ("notes", "created", *frames_of(kind)):
        if name not in data:
            raise FileError(f"{source} is damaged: {name} is missing.")
    result = validated(kind, data, source)
    if isinstance(result, Comparison):
        result.records = dataclasses.replace(result.records, results=_members(data.get("results"), source))
    return result


def validated(kind: type[AnyResult], data: dict[str, Any], source: str) -> AnyResult:
    """Builds a result from the flat form that files hold, in which its tables stand beside its figures."""
    import pydantic

    records: dict[str, object] = data | {"results": {}, "values": None}
    for name, frame in frames_of(kind).items():
        if "metrics" in frame.fields and isinstance(data.get(name), list):
            _check_shape(data[name], f"{source} is damaged: {name}")
            records[name] = [_with_metrics_gathered(row, frame) for row in data[name]]
    figures = {name: value for name, value in data.items() if name in kind.__dataclass_fields__}
    for name, value in figures.items():
        if not is_plain(value):
            raise FileError(f"{source} is damaged: {name} holds NaN or infinity, or is nested over {_DEEPEST} deep.")
    try:
        return _validator(kind.kind).validate_python(figures | {"records": records})
    except pydantic.ValidationError as error:
        raise FileError(f"{source} is damaged: {_first_problem(error)}.") from error


def is_plain(value: object, depth: int = 0) -> bool:
    """Says whether a value can be saved again. Parts such as `system` have no type that would say so."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return depth < _DEEPEST and all(is_plain(item, depth + 1) for item in items)
    return not isinstance(value, float) or math.isfinite(value)


def _kind_of(data: dict[str, object], source: str) -> type[AnyResult]:
    version, kind = data.get("format_version"), data.get("kind")
    if type(version) is not int or version < 1:
        raise FileError(f"{source} is damaged: its format version is {version!r:.40}.")
    if not isinstance(kind, str):
        raise FileError(f"{source} is damaged: it does not say what kind of result it holds.")
    if version > FORMAT_VERSION or kind not in KINDS:
        raise FileError(
            f"{source} is from a newer version of greenprof (a {kind!r:.40} in format {version}; greenprof "
            f"{__version__} reads {', '.join(KINDS)} up to format {FORMAT_VERSION}). Upgrade to open it."
        )
    return KINDS[kind]


@functools.cache
def _validator(kind: str) -> "pydantic.TypeAdapter[AnyResult]":
    import pydantic

    return pydantic.TypeAdapter(KINDS[kind])


def _check_shape(table: list[object], subject: str) -> None:
    """Refuses rows with too many unlike keys. Each key becomes a column, so a small file could fill the memory."""
    rows = [row for row in table if isinstance(row, dict)]
    columns = len(set().union(*rows))
    if columns > _MOST_COLUMNS or columns * len(rows) - sum(map(len, rows)) > _MOST_GAPS:
        raise FileError(f"{subject} has too many columns ({columns:,}).")


def _with_metrics_gathered(row: object, frame: Frame) -> object:
    if not isinstance(row, dict):
        return row
    return row | {"metrics": {tag: value for tag, value in row.items() if tag not in frame.fields}}


def _first_problem(error: "pydantic.ValidationError") -> str:
    problem = error.errors()[0]
    steps = [step for step in problem["loc"] if step not in ("records", "metrics")]
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")
    if not place:
        return problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "missing" or problem["input"] is None:
        return f"{place} is missing"
    return f"{place} cannot be {problem['input']!r:.60}"


def _members(data: object, source: str) -> dict[str, Comparable]:
    """Builds the results that a saved comparison holds."""
    if not isinstance(data, dict):
        raise FileError(f"{source} is damaged: results is missing.")
    members = {}
    for name, saved in data.items():
        where = f"The result {name!r:.40} in {source}"
        is_nested = isinstance(saved, dict) and "results" in saved
        if is_nested or not isinstance(member := from_dict(saved, where), Comparable):
            raise FileError(f"{where} is not a run, a benchmark or an analysis.")
        members[name] = member
    return members
