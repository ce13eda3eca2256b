"""The raw readings of a check, and their file."""

import json
from collections.abc import Sequence
from pathlib import Path

from greenprof._util.files import FileKind, read_text
from greenprof.errors import FileError
from greenprof.results.loading import is_plain
from greenprof.results.records import Facts, plain, record

_FORMAT, _VERSION = "greenprof sensor trace", 1
_FILE = FileKind("a trace from `system-info --check --output`", 20_000_000, lambda start: f'"{_FORMAT}"' in start)


@record
class Readings:
    """Of a counter in joules, or of power in watts. Times count from the start of the check."""

    times_s: Sequence[float] = ()
    costs_s: Sequence[float] = ()
    values: Sequence[float] = ()
    failures: int = 0
    reason: str | None = None  # of the latest failure
    fix: str | None = None

    def __post_init__(self) -> None:
        if not len(self.times_s) == len(self.costs_s) == len(self.values):
            raise ValueError("a sensor's times, costs and values differ in number")


@record
class SensorTrace:
    sensor: str
    domain: str
    part: str
    is_counted: bool
    is_loaded: bool  # the check's load ran on it
    may_rest: bool = False
    wrap_j: float | None = None
    joules: Readings
    watts: Readings


@record
class CrossCheck:
    """One of greenprof's figures beside an independent reading."""

    device: str
    what: str
    unit: str = ""
    ours: float | None = None
    theirs: float | None = None
    method: str  # how the independent reading was taken, or why there is none
    tolerance: float = 0.0


@record
class CheckTrace:
    system: Facts
    load_from_s: float
    load_until_s: float
    sensors: Sequence[SensorTrace]
    cross_checks: Sequence[CrossCheck] = ()


def as_json(trace: CheckTrace) -> str:
    return json.dumps({"format": _FORMAT, "format_version": _VERSION} | plain(trace)) + "\n"


def read(path: Path) -> CheckTrace:
    import pydantic

    text = read_text(path, _FILE)
    try:
        content = json.loads(text)
        if content["format"] == _FORMAT and content["format_version"] <= _VERSION:
            if not is_plain(content["system"]):
                raise ValueError("its system cannot be saved again")
            return pydantic.TypeAdapter(CheckTrace).validate_python(content)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise FileError(f"{path} is damaged, or is not a trace from `system-info --check --output`.") from error
    raise FileError(f"{path} is not a trace from `system-info --check --output`, or is from a newer greenprof.")
