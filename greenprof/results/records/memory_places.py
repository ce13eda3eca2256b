"""A point in the user's program, in words."""

from greenprof._util.privacy import masked
from greenprof.results.records.memory import Place, SourceLine

_PHASES = {
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer's step",
    "data": "loading data",
    "other": "",
}
_LONGEST_CODE = 60


def in_words(place: Place) -> str:
    """Such as "in the forward pass of `blocks.3.mlp`, at line 4 (`out = model(x)`)". Empty if nothing is known."""
    layer = place.layer or place.model
    phase = _PHASES[place.phase] + (f" of {quoted(layer)}" if layer and place.phase in ("forward", "backward") else "")
    lines = ", called from ".join(map(_line, reversed(place.lines)))
    return ", ".join(filter(None, [phase, lines and f"at {lines}"]))


def quoted(code: str) -> str:
    return as_code(code if len(code) <= _LONGEST_CODE else code[: _LONGEST_CODE - 1] + "…")


def as_code(code: str) -> str:
    return "`" + code.replace("`", "'") + "`"


def _line(line: SourceLine) -> str:
    file = f" of {line.file}" if line.file else ""
    return f"line {line.number}{file}" + (f" ({quoted(masked(line.text))})" if line.text else "")
