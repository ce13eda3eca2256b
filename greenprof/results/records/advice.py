"""What the advice package says about a result."""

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
