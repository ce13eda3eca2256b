"""The parts of a page about layers."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from greenprof.analysis.blocks import blocks_of, composite_blocks, paths_down_to, pattern_of
from greenprof.results.records.layers import SESSION, BlockRow, LayerRow
from greenprof.results.result import PlainRow as Row
from greenprof.results.run import Run
from greenprof.results.units import quantity
from greenprof.views.charts import scatter
from greenprof.views.page import Block, Chart, Explorer, Figure, Paragraph, Table, Tree, known_columns
from greenprof.views.sections.headline import sampling_mark, type_colours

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


# Layers as a tree. A module's time sums its own and its descendants', so that children always fit under it.

_COLUMNS = """name time_s share forward_s backward_s self_s type calls total_params macs output_shape saved_bytes
allocated_growth_bytes"""
_TREE_LABELS = {
    "name": "Layer",
    "total_params": "Params",
    "macs": "Own MACs",
    "output_shape": "Output",
    "allocated_growth_bytes": "GPU growth",
}
_OWN = ("type", "calls", "total_params", "macs", "output_shape", "saved_bytes", "allocated_growth_bytes")


def tree_of(layers: list[Row]) -> Tree:
    colours = type_colours(layers)
    has_backward = any(row["backward_s"] for row in layers)
    summed = {"time_s": "time_s", "share": "share"}
    summed |= {"forward_s": "self_s", "backward_s": "backward_s"} if has_backward else {}
    nodes: list[Row] = []
    places: dict[tuple[int | None, str], int] = {}
    for row in layers:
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
    grid = Table(
        "Module tree" + sampling_mark(layers), known_columns(_COLUMNS.split(), nodes), nodes, _TREE_LABELS, footer
    )
    return Tree(grid, caption)


def _container(nodes: list[Row], parent: int | None, step: str) -> Row:
    """A module such as a ModuleList has children, and is never called itself."""
    name = step if parent is None else f"{nodes[parent]['name']}.{step}"
    return {"parent": parent, "step": step, "name": name, "type": "(container)", "colour": None}


# The parts of a page about what bounds each layer.

_MOST_POINTS = 200
_IN_WORDS = {"compute": "compute-bound", "memory": "memory-bound", "python": "bound by Python's overhead"}


def bound(layers: list[Row]) -> str:
    """A sentence for the headline, if the bounds were measured."""
    top = next((row for row in _by_bound(layers) if row["bound"] in _IN_WORDS), None)
    if top is None:
        return ""
    return f"The model is {_IN_WORDS[top['bound']]} for {quantity(top['share'], 'share')} of its time."


def figures(run: Run) -> list[Figure]:
    """Only with `roofline=True`. The lower bound that a plain profile has is left to the System tab."""
    exactness = run.records.flops_exactness
    if run.flops is None or run.peak_flops_per_s is None or exactness is None:
        return []
    flops, mark = (
        quantity(run.flops, "FLOP/s").replace("FLOP/s", "FLOPs"),
        {"lower bound": "≥ ", "estimated": "≈ "}.get(exactness, ""),
    )
    if run.mfu is None:
        return [Figure("FLOPs", mark + quantity(run.flops, "count"), exactness)]
    badge = "measured" if exactness == "counted" else exactness
    detail = f"of {quantity(run.peak_flops_per_s, 'FLOP/s')} · {flops} in all"
    return [Figure("MFU", mark + quantity(run.mfu, "share"), badge, detail)]


def roofline_blocks(layers: list[Row], peak_flops_per_s: float, peak_bytes_per_s: float) -> list[Block]:
    ceilings = f"{quantity(peak_flops_per_s, 'FLOP/s')} and {quantity(peak_bytes_per_s, 'B/s')}"
    caption = f"The ceilings are {ceilings}. A layer whose data stays in cache can lie above the slope."
    caption += " Each layer's forward and backward passes are taken together." * any(
        row["backward_s"] for row in layers
    )
    points = [
        scatter.RooflineLayer(
            name=f"{row['name']} {row['type']}" if row["name"].isdecimal() else row["name"],
            bound=row["bound"],
            flops_per_byte=row["flops"] / row["moved_bytes"],
            flops_per_s=row["flops"] / row["time_s"],
            time_s=row["time_s"],
        )
        for row in sorted(layers, key=lambda row: -row["time_s"])
        if row["bound"] and row["flops"] and row["time_s"]
    ]
    build = partial(scatter.roofline, points[:_MOST_POINTS], peak_flops_per_s, peak_bytes_per_s)
    table = Table("Time by what bounds it", ["bound", "self_s", "share"], _by_bound(layers), {"bound": "Bound by"})
    return [Chart("Roofline", build, caption), table] if points else [table]


def _by_bound(layers: list[Row]) -> list[Row]:
    times_s: dict[str, float] = defaultdict(float)
    for row in layers:
        times_s[row["bound"] or "no work of its own that was counted"] += row["time_s"]
    whole_s = sum(times_s.values()) or 1
    rows: list[Row] = [{"bound": name, "self_s": time_s, "share": time_s / whole_s} for name, time_s in times_s.items()]
    return sorted(rows, key=lambda row: -row["self_s"])
