"""Describes what tensors take at the peak, where that was, and what was alive when memory ran out."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, get_args

from greenprof._util.names import shortened
from greenprof._util.privacy import masked
from greenprof.results.records import record

MemoryKind = Literal["weights", "gradients", "optimizer", "activations", "cache", "other"]
KINDS: tuple[MemoryKind, ...] = get_args(MemoryKind)
PhaseName = Literal["forward", "backward", "optimizer", "data", "other"]

# What is known about some of the tensors of the kind "other".
INPUTS, WEIGHT_COPIES, TEMPORARIES = "inputs", "copies of weights", "optimizer's temporaries"
EARLIER_ERROR = "kept by an earlier error"
_PHASES = {
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer's step",
    "data": "loading data",
    "other": "",
}


@record
class MemoryRow:
    """Holds the size of the tensors of one kind that one layer has on one device."""

    device: str
    kind: MemoryKind
    model: str | None = None
    layer: str | None = None
    detail: str | None = None
    bytes: int


@record
class SourceLine:
    """Quotes one line of the user's code."""

    file: str | None  # None in the profiled block itself
    number: int
    text: str


@record
class Place:
    """Locates a point in the user's program, by its phase, its layer and its lines."""

    phase: PhaseName
    model: str | None = None
    layer: str | None = None
    lines: Sequence[SourceLine] = ()  # the block's own, and then the innermost of the user's code if that is another


@record
class MemoryPoint:
    """Holds the size of each kind of tensor at one point of a step."""

    position: float  # from 0 to 1, in the order of the step's allocations
    phase: PhaseName
    bytes: list[int]  # in the order of `KINDS`


@record
class Peak:
    """Says where tensors peaked, and how they grew over that step, on the fullest GPU or else on the CPU."""

    device: str
    place: Place | None
    step: Sequence[MemoryPoint]


@record
class OutOfMemory:
    """Records the allocation that failed, what was alive then, and the settings that the advice needs."""

    device: str
    asked_bytes: int | None
    capacity_bytes: int | None
    used_bytes: int | None  # tensors and everything else
    place: Place
    alive: Sequence[MemoryRow]
    batch_size: int | None
    is_training: bool
    records_graph: bool
    has_fp32_weights: bool
    has_fp32_activations: bool
    uses_checkpoints: bool


def bytes_by_kind(rows: Iterable[MemoryRow], device: str) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for row in rows:
        if row.device == device:
            sizes[row.kind] += row.bytes
    return sizes


def main_device(sizes: dict[str, int]) -> str | None:
    """Picks the fullest GPU, or else the CPU."""
    return max(sizes, key=lambda device: (device != "cpu", sizes[device]), default=None)


def in_words(place: Place) -> str:
    """Words a place, such as "in the forward pass of `mlp`, at line 4 (`out = model(x)`)". It may be empty."""
    layer = place.layer or place.model
    phase = _PHASES[place.phase] + (f" of {quoted(layer)}" if layer and place.phase in ("forward", "backward") else "")
    lines = ", called from ".join(map(_line, reversed(place.lines)))
    return ", ".join(filter(None, [phase, lines and f"at {lines}"]))


def quoted(code: str, widest: int = 60) -> str:
    """Puts code between backticks, shortened to this many characters."""
    return as_code(shortened(code, widest))


def as_code(code: str) -> str:
    """Puts code between backticks."""
    return "`" + code.replace("`", "'") + "`"


def _line(line: SourceLine) -> str:
    file = f" of {line.file}" if line.file else ""
    return f"line {line.number}{file}" + (f" ({quoted(masked(line.text))})" if line.text else "")
