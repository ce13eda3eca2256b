"""A model's repeated modules, each summed over its copies and with its children."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from greenprof.results.records import record
from greenprof.results.records.layers import LayerRow


@record
class BlockRow:
    model: str
    block: str
    type: str
    copies: int
    calls: int
    total_s: float
    backward_s: float | None = None
    params: int | None = None
    time_source: str | None = None

    @property
    def time_s(self) -> float:
        return self.total_s + (self.backward_s or 0.0)


def pattern_of(layer: str) -> str:
    return ".".join("*" if step.isdecimal() else step for step in layer.split("."))


def paths_down_to(layer: str) -> Iterator[str]:
    """From the model's child to the layer itself."""
    steps = layer.split(".")
    return (".".join(steps[:depth]) for depth in range(1, len(steps) + 1))


def blocks_of(layers: Sequence[LayerRow]) -> list[BlockRow]:
    """In the order of the model's tree."""
    copies: dict[tuple[str, str, str], list[LayerRow]] = defaultdict(list)
    inside: dict[tuple[str, str], list[LayerRow]] = defaultdict(list)
    for row in layers:
        if (pattern := pattern_of(row.layer)) != row.layer:
            copies[row.model, pattern, row.type].append(row)
            for path in paths_down_to(row.layer):
                inside[row.model, path].append(row)
    blocks = []
    for (model, pattern, kind), rows in copies.items():
        if len(rows) < 2:
            continue
        parts = [part for row in rows for part in inside[model, row.layer]]
        backwards_s = [part.backward_s for part in parts if part.backward_s is not None]
        params = [part.params for part in parts if part.params is not None]
        is_sampled = any(part.time_source == "sampled" for part in parts)
        blocks.append(
            BlockRow(
                model=model,
                block=pattern,
                type=kind,
                copies=len(rows),
                calls=sum(row.calls for row in rows),
                total_s=sum(row.total_s for row in rows),
                backward_s=sum(backwards_s) if len(backwards_s) == len(parts) else None,
                params=sum(params) if params else None,
                time_source="sampled" if is_sampled else rows[0].time_source,
            )
        )
    return blocks
