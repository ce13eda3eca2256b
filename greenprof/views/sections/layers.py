"""Lays out the parts of a page about layers: their tables, their tree and the roofline."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from greenprof.analysis.blocks import block_parts, blocks_of, composite_blocks, paths_down_to, pattern_of
from greenprof.analysis.time_split import MOST_PARTS, time_by_bound, time_by_type
from greenprof.results.records.layers import SESSION, BlockRow, LayerRow
from greenprof.results.result import PlainRow as Row
from greenprof.results.run import Run
from greenprof.results.units import quantity
from greenprof.views.charts import scatter
from greenprof.views.page import (
    PALETTE,
    Block,
    Chart,
    Explorer,
    Figure,
    Paragraph,
    Table,
    Tree,
    grouped,
    known_columns,
    layer_label,
)

_TOP = 5
_MOST_BLOCKS = 12
_LABELS = {
    "name": "Layer",
    "share": "Share of the time",
    "output_shape": "Output",
    "params": "Params",
    "allocated_growth_bytes": "GPU growth",
}
_TREE_COLUMNS = """name time_s share forward_s backward_s self_s type calls total_params macs output_shape saved_bytes
allocated_growth_bytes"""
_TREE_LABELS = {"total_params": "Params", "macs": "Own MACs"}
_OWN = ("type", "calls", "total_params", "macs", "output_shape", "saved_bytes", "allocated_growth_bytes")
_MOST_POINTS = 200
_BOUND_WORDS = {"compute": "compute-bound", "memory": "memory-bound", "python": "bound by Python's overhead"}


def labelled(layers: list[Row], wall_s: float) -> list[Row]:
    """Adds to each layer's row a name to show, its own time forward and backward, and that time's share."""
    has_several_models = len({row["model"] for row in layers}) > 1
    times_s = [row["self_s"] + (row["backward_s"] or 0.0) for row in layers]
    return [
        row | {"name": name_of(row, has_several_models), "time_s": time_s, "share": time_s / wall_s if wall_s else None}
        for row, time_s in zip(layers, times_s, strict=True)
    ]


def layer_rows(layers: Sequence[LayerRow], wall_s: float = 0.0) -> list[Row]:
    """Gives layers as the labelled rows of a table."""
    return labelled([vars(row) for row in layers], wall_s)


def sampling_mark(layers: Sequence[LayerRow]) -> str:
    """Gives the words that follow a title or a claim which rests on sampled layer times."""
    return " (sampled)" if any(row.time_source == "sampled" for row in layers) else ""


def name_of(row: Row, has_several_models: bool) -> str:
    """Names a layer by its path, which starts with its model's name only where there are several."""
    if not row["layer"]:
        return str(row["model"])
    return f"{row['model']}.{row['layer']}" if has_several_models else layer_label(row["layer"], row.get("type"))


def _time_columns(layers: Sequence[LayerRow]) -> tuple[list[str], dict[str, str]]:
    """Gives the columns of a layer's own time, and the labels that say which passes they cover."""
    if any(row.backward_s for row in layers):
        return ["time_s", "share", "self_s", "backward_s"], _LABELS | {"time_s": "Self time", "self_s": "Forward"}
    return ["time_s", "share"], _LABELS | {"time_s": "Forward time"}


def top_layers(layers: Sequence[LayerRow], wall_s: float) -> Table:
    """Gives a short table of the costliest layers."""
    ranked = sorted(layer_rows(layers, wall_s), key=lambda row: -row["time_s"])
    times, labels = _time_columns(layers)
    footer = ""
    if rest := ranked[_TOP:]:
        time_s, share = (sum(row[tag] or 0.0 for row in rest) for tag in ("time_s", "share"))
        footer = f"{len(rest):,} more: {quantity(time_s, 's')} ({quantity(share, 'share')})"
    columns = known_columns(["name", "type", "calls", *times], ranked)
    return Table("Top layers" + sampling_mark(layers), columns, ranked[:_TOP], labels, footer)


def top_blocks(layers: Sequence[LayerRow], wall_s: float) -> Table | None:
    """Gives a short table for a model of repeated blocks: those, their parts, and large layers outside them."""
    if block_parts(layers) is None:
        return None
    repeated = blocks_of(layers)
    patterns = {(block.model, block.block) for block in repeated}

    def depth(model: str, pattern: str) -> int:
        return sum((model, path) in patterns for path in paths_down_to(pattern))

    rows = _block_rows([block for block in repeated if depth(block.model, block.block) <= 2], layers, wall_s)
    lone = (row for row in layer_rows(layers, wall_s) if not depth(row["model"], pattern_of(row["layer"])))
    parents = {(row.model, path) for row in layers for path in ["", *paths_down_to(row.layer)] if path != row.layer}
    for row in lone:  # beside whole blocks, a parent's own time must not pass for the whole of it
        name = row["name"] + ", its own code" * ((row["model"], row["layer"]) in parents)
        rows.append(row | {"name": name, "copies": 1, "total_s": row["self_s"]})
    rows = sorted(rows, key=lambda row: -row["time_s"])[:_TOP]
    rows = [row for row in rows if row["time_s"] >= 0.02 * rows[0]["time_s"]]
    footer = "A block's time includes its children's. A * stands for every copy."
    return _block_table("Top blocks", rows, layers, footer)


def _block_rows(repeated: Sequence[BlockRow], layers: Sequence[LayerRow], wall_s: float) -> list[Row]:
    has_several_models = len({row.model for row in layers}) > 1
    names = [name_of(vars(block) | {"layer": block.block}, has_several_models) for block in repeated]
    counts = Counter(names)
    return [
        vars(block)
        | {"name": f"{name} ({block.type})" if counts[name] > 1 else name}
        | {"time_s": block.time_s, "share": block.time_s / wall_s if wall_s else None}
        for name, block in zip(names, repeated, strict=True)
    ]


def _block_table(title: str, rows: list[Row], layers: Sequence[LayerRow], footer: str, *more: str) -> Table:
    passes = ["total_s", "backward_s"] if any(row.backward_s for row in layers) else []
    labels = {"name": "Block", "total_s": "Forward", "time_s": "Time" if passes else "Forward time", "params": "Params"}
    columns = ["name", "time_s", "share", *passes, "type", "copies", *more]
    return Table(title + sampling_mark(layers), columns, rows, labels, footer)


def layers_tab(layers: Sequence[LayerRow], wall_s: float) -> list[Block]:
    """Lays out every layer as a list, by type and as a tree, and then the repeated blocks."""
    rows, (times, labels), mark = layer_rows(layers, wall_s), _time_columns(layers), sampling_mark(layers)
    summed = known_columns(["calls", *times, "params", "macs", "saved_bytes"], rows)
    others = known_columns(["flops_per_s", "output_shape", "output_bytes", "allocated_growth_bytes"], rows)
    types = sorted(grouped(rows, "type", summed), key=lambda row: -row["time_s"])
    footer = "Each figure is the layer's own, without its children's."
    table = Table("All layers" + mark, ["name", "type", *summed, *others], rows, labels, footer)
    by_type = Table("By type" + mark, list(types[0]), types, labels)
    found: list[Block] = [Explorer(table, by_type, _tree(layers, rows), order="time_s")]
    if composite_blocks(layers):
        blocks = sorted(_block_rows(blocks_of(layers), layers, wall_s), key=lambda row: -row["time_s"])
        footer = "Each repeated module, summed over its copies and with its children."
        found.append(_block_table("Blocks", blocks[:_MOST_BLOCKS], layers, footer, "params"))
    if any(row.macs is None and row.training is not None for row in layers):
        text = "A module without MACs here does its own arithmetic. `gp.analyze(model, inputs)` counts all of it."
        found.append(Paragraph(text))
    return found


def session_hint(layers: Sequence[LayerRow]) -> list[Paragraph]:
    """Says how to look inside an ONNX Runtime session, if one is among the layers."""
    name = next((row.model for row in layers if row.type == SESSION), None)
    if name is None:
        return []
    call = f"gp.benchmark({name if name.isidentifier() else 'session'}, feeds)"
    return [Paragraph(f"An ONNX Runtime session is one row. For the time of its nodes, use `{call}`.")]


def _tree(layers: Sequence[LayerRow], rows: list[Row]) -> Tree:
    """Arranges the layers as a tree. A module's time includes its descendants', so that they fit under it."""
    colours = dict(zip(time_by_type(layers), PALETTE[:MOST_PARTS], strict=False))
    has_backward = any(row.backward_s for row in layers)
    summed = {"time_s": "time_s", "share": "share"}
    summed |= {"forward_s": "self_s", "backward_s": "backward_s"} if has_backward else {}
    nodes: list[Row] = []
    places: dict[tuple[int | None, str], int] = {}
    for row in rows:
        parent = None
        for step in [row["model"], *filter(None, row["layer"].split("."))]:
            if (parent, step) not in places:
                places[parent, step] = len(nodes)
                nodes.append(_container(nodes, parent, step))
            parent = places[parent, step]
            node = nodes[parent]
            for total, own in summed.items():
                if row[own] is not None:
                    node[total] = node.get(total, 0.0) + row[own]
        node |= {tag: row[tag] for tag in _OWN} | {"self_s": row["time_s"], "colour": colours.get(row["type"])}
    caption = "Width is time, children included. Click a module to zoom in."
    caption += " Green is forward and blue is backward." if has_backward else " These are forward times."
    inclusive = "Time, share, forward and backward" if has_backward else "Time and share"
    footer = f"{inclusive} include a module's children. Self time leaves them out."
    columns, labels = known_columns(_TREE_COLUMNS.split(), nodes), _LABELS | _TREE_LABELS
    return Tree(Table("Module tree" + sampling_mark(layers), columns, nodes, labels, footer), caption)


def _container(nodes: list[Row], parent: int | None, step: str) -> Row:
    """Makes a node of the tree. It stays like this for a module that is never called itself, as a ModuleList."""
    name = step if parent is None else f"{nodes[parent]['name']}.{step}"
    return {"parent": parent, "step": step, "name": name, "type": "(container)", "colour": None}


def bound_sentence(layers: Sequence[LayerRow]) -> str:
    """Says what bounds the model for the most time, if the bounds were measured."""
    top = next((row for row in _bound_rows(layers) if row["bound"] in _BOUND_WORDS), None)
    return (
        f"The model is {_BOUND_WORDS[top['bound']]} for {quantity(top['share'], 'share')} of its time." if top else ""
    )


def flops_figures(run: Run) -> list[Figure]:
    """Gives the MFU, or else the FLOPs, of a run with `roofline=True`. A plain run's bound is in the System tab."""
    exactness = run.records.flops_exactness
    if run.flops is None or run.peak_flops_per_s is None or exactness is None:
        return []
    mark = {"lower bound": "≥ ", "estimated": "≈ "}.get(exactness, "")
    if run.mfu is None:
        return [Figure("FLOPs", mark + quantity(run.flops, "count"), exactness)]
    badge = "measured" if exactness == "counted" else exactness
    detail = f"of {quantity(run.peak_flops_per_s, 'FLOP/s')} · {quantity(run.flops, 'FLOPs')} in all"
    return [Figure("MFU", mark + quantity(run.mfu, "share"), badge, detail)]


def roofline_tab(layers: Sequence[LayerRow], peak_flops_per_s: float, peak_bytes_per_s: float) -> list[Block]:
    """Lays out the layers under the machine's ceilings, and their time by what bounds it."""
    ceilings = f"{quantity(peak_flops_per_s, 'FLOP/s')} and {quantity(peak_bytes_per_s, 'B/s')}"
    caption = f"The ceilings are {ceilings}. A layer whose data stays in cache can lie above the slope."
    if any(row.backward_s for row in layers):
        caption += " Each layer's forward and backward passes are taken together."
    points = [
        scatter.RooflineLayer(
            name=row["name"],
            bound=row["bound"],
            flops_per_byte=row["flops"] / row["moved_bytes"],
            flops_per_s=row["flops"] / row["time_s"],
            time_s=row["time_s"],
        )
        for row in sorted(layer_rows(layers), key=lambda row: -row["time_s"])
        if row["bound"] and row["flops"] and row["time_s"]
    ]
    build = partial(scatter.roofline, points[:_MOST_POINTS], peak_flops_per_s, peak_bytes_per_s)
    table = Table("Time by what bounds it", ["bound", "self_s", "share"], _bound_rows(layers), {"bound": "Bound by"})
    return [Chart("Roofline", build, caption), table] if points else [table]


def _bound_rows(layers: Sequence[LayerRow]) -> list[Row]:
    times_s = time_by_bound(layers)
    whole_s = sum(times_s.values()) or 1
    return [
        {"bound": bound or "no work of its own that was counted", "self_s": time_s, "share": time_s / whole_s}
        for bound, time_s in times_s.items()
    ]
