"""Finds a model's repeated modules, and splits their time into parts such as attention and the MLP."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from greenprof.results.records.layers import BlockRow, LayerRow

ATTENTION, MLP = "Attention", "MLP"
_NORM = re.compile(r"norm|^ln(_|\d|$)", re.IGNORECASE)
_ATTENTION = re.compile(r"attention|attn", re.IGNORECASE)
_MLP = re.compile(r"mlp|ffn|feed_?forward|moe|LayerFF|^ff$", re.IGNORECASE)
# Some transformers have no module round their MLP, and hold its pieces in the block itself.
_MLP_PIECE = re.compile(r"fc\d|linear\d|intermediate|output|activation(_fn)?")
_LEAST_SHARE = 0.2  # of the model's time, for its blocks to be the headline


def pattern_of(layer: str) -> str:
    """Gives the path that a layer shares with its copies, such as `layers.*.mlp` for `layers.3.mlp`."""
    return ".".join("*" if step.isdecimal() else step for step in layer.split("."))


def paths_down_to(layer: str) -> Iterator[str]:
    """Gives the paths of a layer's ancestors and then its own, starting below the model."""
    steps = layer.split(".")
    return (".".join(steps[:depth]) for depth in range(1, len(steps) + 1))


def blocks_of(layers: Sequence[LayerRow]) -> list[BlockRow]:
    """Sums each repeated module over its copies and with its children, in the order of the model's tree."""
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


class BlockParts(NamedTuple):
    """Describes the block that a model is made of. `times_s` has its parts, costliest first, and may be empty."""

    type: str
    copies: int
    time_s: float
    times_s: dict[str, float]
    rest: list[LayerRow]  # the layers that are in no part, and hold no others


def composite_blocks(layers: Sequence[LayerRow]) -> list[BlockRow]:
    """Gives the repeated modules that have children. A repeated lone layer says no more than its type does."""
    parents = {(row.model, pattern_of(path)) for row in layers for path in list(paths_down_to(row.layer))[:-1]}
    return [block for block in blocks_of(layers) if (block.model, block.block) in parents]


def block_parts(layers: Sequence[LayerRow]) -> BlockParts | None:
    """Splits a model's time by the parts of its blocks, or gives None if it is not made of repeated blocks."""
    types = {(row.model, row.layer): row.type for row in layers}
    blocks = blocks_of(layers)
    repeated = {(block.model, block.block, block.type) for block in blocks}
    composite = composite_blocks(layers)
    if (unit := _unit(composite, sum(row.time_s for row in layers))) is None:
        return None
    has_attention = any(_role(block.block, block.type) == ATTENTION for block in blocks)
    patterns = {(block.model, block.block) for block in composite}
    times_s: dict[str, float] = defaultdict(float)
    rest = []
    for row in layers:
        chain = [(path, types.get((row.model, path), "")) for path in paths_down_to(row.layer)]
        chain = [(path, kind) for path, kind in chain if (row.model, pattern_of(path), kind) in repeated]
        if has_attention:
            name = next(filter(None, (_role(path, kind) for path, kind in chain)), None)
        else:
            name = _child_of_unit(chain, unit[0], {pattern for model, pattern in patterns if model == row.model})
        if name:
            times_s[name] += row.time_s
        else:
            rest.append(row)
    parents = {(row.model, path) for row in layers for path in ["", *paths_down_to(row.layer)][:-1] if row.layer}
    leaves = [row for row in layers if (row.model, row.layer) not in parents]
    rest = [row for row in rest if (row.model, row.layer) not in parents]
    ranked = dict(sorted(times_s.items(), key=lambda pair: -pair[1]))
    # A ResNet's block is nearly all one part, and then the types of its layers say more.
    is_split = len(ranked) > 1 and list(ranked.values())[1] >= _LEAST_SHARE * max(ranked.values())
    return BlockParts(*unit, ranked, rest) if has_attention or is_split else BlockParts(*unit, {}, leaves)


def _unit(composite: list[BlockRow], model_s: float) -> tuple[str, int, float] | None:
    """Gives the type, copies and time of the main block: of the costliest types, the most numerous."""
    numbered = [block for block in composite if block.block.endswith("*")]
    copies: dict[str, int] = defaultdict(int)
    times_s: dict[str, float] = defaultdict(float)
    for block in numbered:
        is_inside_its_like = any(
            (other.model, other.type) == (block.model, block.type) and block.block.startswith(other.block + ".")
            for other in numbered
        )
        if not is_inside_its_like:
            copies[block.type] += block.copies
            times_s[block.type] += block.time_s
    if not times_s or max(times_s.values()) <= _LEAST_SHARE * model_s:
        return None
    kind = max((kind for kind in times_s if times_s[kind] >= 0.9 * max(times_s.values())), key=copies.__getitem__)
    return kind, copies[kind], times_s[kind]


def _role(path: str, kind: str) -> str | None:
    """Says whether a module is attention or an MLP, by its name and its type."""
    name = path.rpartition(".")[2]
    if _NORM.search(name) or kind.endswith("Norm"):
        return None
    is_whole_block = name == "*" or name.isdecimal()
    if is_whole_block and kind.endswith(("Block", "Layer")):  # such as a ResidualAttentionBlock, which has an MLP too
        return None
    if _ATTENTION.search(name) or _ATTENTION.search(kind):
        return ATTENTION
    return MLP if _MLP.search(name) or _MLP.search(kind) or _MLP_PIECE.fullmatch(name) else None


def is_attention(row: LayerRow) -> bool:
    """Says whether a layer is attention itself, and not one of the projections inside it."""
    return _role(row.layer, row.type) == ATTENTION


def _child_of_unit(chain: list[tuple[str, str]], unit_type: str, composite: set[str]) -> str | None:
    """Names the block's own part that holds a layer, if that part is more than a lone layer."""
    kinds = [kind for _, kind in chain]
    if unit_type not in kinds[:-1]:
        return None
    path = chain[kinds.index(unit_type) + 1][0]
    name = path.rpartition(".")[2]
    return name if pattern_of(path) in composite and not name.isdecimal() else None
