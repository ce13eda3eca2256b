"""Layers as a tree. A module's time sums its own and its descendants', so that children always fit under it."""

from greenprof.results.frames import PlainRow as Row
from greenprof.views.page import Table, Tree, known_columns
from greenprof.views.sections.time_split import sampling_mark, type_colours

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
