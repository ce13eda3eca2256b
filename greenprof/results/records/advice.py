"""What the advice package says about a result."""

from typing import NamedTuple

from greenprof.results.records import record


@record
class Finding:
    finding: str
    evidence: str
    saving_s: float | None = None
    saving_bytes: int | None = None
    action: str


@record
class ScorePart:
    part: str
    value: float | None
    unit: str
    best: float
    worst: float
    points: float
    most: float


@record
class ForecastRow:
    metric: str
    value: float | None = None
    low: float | None = None
    high: float | None = None
    source: str
    note: str


class Forecast(NamedTuple):
    rows: list[ForecastRow]
    doubts: list[str]  # why it should not be trusted yet
