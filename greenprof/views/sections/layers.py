"""The parts of a page about layers."""

from collections import defaultdict
from collections.abc import Sequence

from greenprof.analysis.blocks import BlockRow, blocks_of, paths_down_to, pattern_of
from greenprof.analysis.blocks_block_split import composite_blocks
from greenprof.results.frames import PlainRow as Row
from greenprof.results.records.layers import SESSION, LayerRow
from greenprof.results.units import quantity
from greenprof.views.page import Block, Explorer, Paragraph, Table, known_columns
from greenprof.views.sections.layers_layer_tree import tree_of
from greenprof.views.sections.time_split import sampling_mark

_TOP = 5
_MOST_BLOCKS = 12
_LABELS = {"name": "Layer", "output_shape": "Output", "params": "Params", "allocated_growth_bytes": "GPU growth"}


def labelled(layers: list[Row], wall_s: float) -> list[Row]:
    """The rows with a name to show, their own time forward and backward, and its share of the wall time."""
    has_several_models = len({row["model"] for row in layers}) > 1
    times_s = [row["self_s"] + (row["backward_s"] or 0.0) for row in layers]
    return [
        row | {"name": name_of(row, has_several_models), "time_s": time_s, "share": time_s / wall_s if wall_s else None}
        for row, time_s in zip(layers, times_s, strict=True)
    ]


def name_of(row: Row, has_several_models: bool) -> str:
    if not row["layer"]:
        return str(row["model"])
    return f"{row['model']}.{row['layer']}" if has_several_models else str(row["layer"])


def _time_columns(layers: list[Row]) -> tuple[list[str], dict[str, str]]:
    """The columns of a layer's own time, and the labels that say which passes they cover."""
    if any(row["backward_s"] for row in layers):
        return ["time_s", "share", "self_s", "backward_s"], _LABELS | {"time_s": "Self time", "self_s": "Forward"}
    return ["time_s", "share"], _LABELS | {"time_s": "Forward time"}


def top_layers(layers: list[Row]) -> Table:
    ranked = sorted(layers, key=lambda row: -row["time_s"])
    times, labels = _time_columns(layers)
    footer = ""
    if rest := ranked[_TOP:]:
        time_s, share = (sum(row[tag] or 0.0 for row in rest) for tag in ("time_s", "share"))
        footer = f"{len(rest):,} more: {quantity(time_s, 's')} ({quantity(share, 'share')})"
    columns = known_columns(["name", "type", "calls", *times], layers)
    return Table("Top layers" + sampling_mark(layers), columns, ranked[:_TOP], labels, footer)


def top_blocks(records: Sequence[LayerRow], layers: list[Row], wall_s: float) -> Table:
    """In place of hundreds of small layers: the outermost blocks, their parts, and large layers outside them."""
    repeated = blocks_of(records)
    patterns = {(block.model, block.block) for block in repeated}

    def depth(model: str, pattern: str) -> int:
        return sum((model, path) in patterns for path in paths_down_to(pattern))

    rows = _block_rows([block for block in repeated if depth(block.model, block.block) <= 2], layers, wall_s)
    rows += [
        row | {"copies": 1, "total_s": row["self_s"]}
        for row in layers
        if not depth(row["model"], pattern_of(row["layer"]))
    ]
    rows = sorted(rows, key=lambda row: -row["time_s"])[:_TOP]
    rows = [row for row in rows if row["time_s"] >= 0.02 * rows[0]["time_s"]]
    return _block_table(
        "Top blocks", rows, layers, "A block's time includes its children's. A * stands for every copy."
    )


def _block_rows(repeated: Sequence[BlockRow], layers: list[Row], wall_s: float) -> list[Row]:
    has_several_models = len({row["model"] for row in layers}) > 1
    return [
        vars(block)
        | {"name": name_of({"model": block.model, "layer": block.block}, has_several_models)}
        | {"time_s": block.time_s, "share": block.time_s / wall_s if wall_s else None}
        for block in repeated
    ]


def _block_table(title: str, rows: list[Row], layers: list[Row], footer: str, *more: str) -> Table:
    passes = ["total_s", "backward_s"] if any(row["backward_s"] for row in layers) else []
    labels = {"name": "Block", "total_s": "Forward", "time_s": "Time" if passes else "Forward time", "params": "Params"}
    columns = ["name", "time_s", "share", *passes, "type", "copies", *more]
    return Table(title + sampling_mark(layers), columns, rows, labels, footer)


def blocks(records: Sequence[LayerRow], layers: list[Row], wall_s: float, outside_s: float | None) -> list[Block]:
    if not layers:
        reason = "Layers were not traced." if outside_s is None else "No torch.nn.Module was called."
        return [Paragraph(reason)]
    times, labels = _time_columns(layers)
    summed = known_columns(["calls", *times, "params", "macs", "saved_bytes"], layers)
    others = known_columns(["flops_per_s", "output_shape", "output_bytes", "allocated_growth_bytes"], layers)
    types = sorted(grouped(layers, "type", summed), key=lambda row: -row["time_s"])
    mark = sampling_mark(layers)
    footer = "Each figure is the layer's own, without its children's."
    explorer = Explorer(
        Table("All layers" + mark, ["name", "type", *summed, *others], layers, labels, footer),
        Table("By type" + mark, list(types[0]), types, labels),
        tree_of(layers),
        order="time_s",
    )
    found: list[Block] = [explorer]
    if composite_blocks(records):
        rows = sorted(_block_rows(blocks_of(records), layers, wall_s), key=lambda row: -row["time_s"])[:_MOST_BLOCKS]
        footer = "Each repeated module, summed over its copies and with its children."
        found.append(_block_table("Blocks", rows, layers, footer, "params"))
    if any(row["macs"] is None and row["training"] is not None for row in layers):
        text = "A module without MACs here does its own arithmetic. `gp.analyze(model, inputs)` counts all of it."
        found.append(Paragraph(text))
    return found


def sessions(layers: list[Row]) -> list[Paragraph]:
    names = [row["model"] for row in layers if row["type"] == SESSION]
    if not names:
        return []
    name = names[0] if names[0].isidentifier() else "session"
    return [
        Paragraph(f"An ONNX Runtime session is one row. For the time of its nodes, use `gp.benchmark({name}, feeds)`.")
    ]


def grouped(rows: list[Row], key: str, metrics: list[str]) -> list[Row]:
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)

    def total(members: list[Row], tag: str) -> float | None:
        values = [row[tag] for row in members if row.get(tag) is not None]
        return sum(values) if values else None

    return [
        {key: name, "layer_count": len(members)} | {tag: total(members, tag) for tag in metrics}
        for name, members in groups.items()
    ]
