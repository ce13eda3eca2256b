"""The parts of a page about layers."""

from collections import defaultdict
from dataclasses import dataclass, field

from greenprof.results.frames import PlainRow as Row
from greenprof.results.metrics import METRICS
from greenprof.results.units import quantity
from greenprof.views import charts
from greenprof.views.page import Block, Chart, Explorer, Grid, Note, known_columns

_STACKED = {
    "name": "type",
    "output_shape": "output_bytes",
    "macs": "flops_per_s",
    "self_s": "total_s",
    "backward_s": "saved_bytes",
}
_MOST_BOXES, _THINNEST_BOX = 400, 0.004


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


def _title(subject: str, layers: list[Row]) -> str:
    measure = "forward and backward time" if any(row["backward_s"] for row in layers) else "self time"
    return f"{subject} by {measure}" + _sampling_mark(layers)


def _sampling_mark(layers: list[Row]) -> str:
    return " (sampled)" if any(row["time_source"] == "sampled" for row in layers) else ""


def top_layers(layers: list[Row], outside_s: float | None, wall_s: float, count: int = 8) -> Grid:
    ranked = sorted(layers, key=lambda row: -row["time_s"])
    backward_s = sum(row["backward_s"] or 0.0 for row in layers)
    parts = []
    if rest := ranked[count:]:
        parts.append(f"{len(rest):,} more: {_time_and_share(sum(row['time_s'] for row in rest), wall_s)}")
    if outside_s is not None:
        rest_s = max(0.0, wall_s - sum(row["time_s"] for row in layers)) if backward_s else outside_s
        parts.append(f"Outside any model: {_time_and_share(rest_s, wall_s)}")
    columns = known_columns(["name", "type", "calls", "self_s", "backward_s", "share", "output_shape"], layers)
    labels = _LABELS | ({"self_s": "Forward"} if backward_s else {})
    return Grid(_title("Top layers", layers), columns, ranked[:count], labels, " · ".join(parts))


_LABELS = {"name": "Layer", "share": "Share of time", "output_shape": "Output", "params": "Params"}


def _time_and_share(time_s: float, wall_s: float) -> str:
    return f"{quantity(time_s, 's')} ({quantity(time_s / wall_s if wall_s else None, 'share')})"


def blocks(layers: list[Row], outside_s: float | None) -> list[Block]:
    if not layers:
        reason = "Layers were not traced." if outside_s is None else "No torch.nn.Module was called."
        return [Note(reason)]
    columns = [
        "name",
        "type",
        "calls",
        "self_s",
        "total_s",
        "share",
        "backward_s",
        "saved_bytes",
        "params",
        "macs",
        "flops_per_s",
    ]
    columns += ["output_shape", "output_bytes", "allocated_growth_bytes"]
    labels = _LABELS | {
        "share": "Share",
        "saved_bytes": "Kept for it" if layers[0]["backward_s"] is not None else "",
        "allocated_growth_bytes": "GPU growth",
    }
    types = grouped(
        layers,
        "type",
        known_columns(["calls", "self_s", "share", "backward_s", "saved_bytes", "params", "macs"], layers),
    )
    types.sort(key=lambda row: -row["self_s"] - (row.get("backward_s") or 0.0))
    uncounted = "A module without MACs here does its own arithmetic. `gp.analyze(model, inputs)` counts all of it."
    kinds = [row["type"] for row in types]
    top = sorted(layers, key=lambda row: -row["time_s"])[:12]
    caption = "Width is total time. A module's children lie below it; the gap under it is its own work."
    backward = [(row["name"], row["backward_s"], row["type"]) for row in layers if row["backward_s"]]
    backward = sorted(backward, key=lambda bar: -bar[1])[:8]
    is_tree = any(row["depth"] for row in layers)
    return [
        *(
            [Chart("Module tree" + _sampling_mark(layers), lambda: charts.icicle(_boxes(layers), kinds), caption)]
            if is_tree
            else []
        ),
        Chart(
            _title("Top layers", layers),
            lambda: charts.bars([(row["name"], row["time_s"], row["type"]) for row in top], "time_s", kinds),
        ),
        *[
            Chart(
                "Top layers by backward time" + _sampling_mark(layers),
                lambda: charts.bars(backward, "backward_s", kinds),
            )
        ]
        * bool(backward),
        Explorer(
            Grid(
                "All layers" + _sampling_mark(layers), known_columns(columns, layers), layers, labels, stacked=_STACKED
            ),
            Grid("By type", list(types[0]), types, labels),
        ),
        *([Note(uncounted)] if any(row["macs"] is None and row["training"] is not None for row in layers) else []),
    ]


def grouped(rows: list[Row], key: str, metrics: list[str]) -> list[Row]:
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)

    def total(members: list[Row], tag: str) -> float | None:
        values = [row[tag] for row in members if row.get(tag) is not None]
        return (max if METRICS[tag].aggregation == "max" else sum)(values) if values else None

    return [
        {key: name, "layer_count": len(members)} | {tag: total(members, tag) for tag in metrics}
        for name, members in groups.items()
    ]


@dataclass
class _Branch:
    """A step of a path. Its width sums self times, so that children always fit under their parent."""

    type: str = "not called"
    width_s: float = 0.0
    children: dict[str, "_Branch"] = field(default_factory=dict)


def _boxes(layers: list[Row]) -> list[charts.Box]:
    top = _Branch()
    for row in layers:
        branch = top
        top.width_s += row["time_s"]
        for step in [row["model"], *filter(None, row["layer"].split("."))]:
            branch = branch.children.setdefault(step, _Branch())
            branch.width_s += row["time_s"]
        branch.type = row["type"]
    boxes: list[charts.Box] = []
    queue = [(top, "", 0.0, 0)]
    for parent, path, start_s, depth in queue:  # breadth first, so that the cap costs the deepest levels
        if len(boxes) > _MOST_BOXES:
            break
        thin = []
        for step, branch in parent.children.items():
            if branch.width_s <= top.width_s * _THINNEST_BOX:
                thin.append(branch.width_s)
                continue
            name = f"{path}.{step}" if depth > 1 else step
            kind = "container" if branch.children else branch.type
            boxes.append(charts.Box(name, step, branch.type, kind, depth, start_s, branch.width_s))
            queue.append((branch, name, start_s, depth + 1))
            start_s += branch.width_s
        if sum(thin) > top.width_s * _THINNEST_BOX:
            label = f"{len(thin):,} small layers"
            boxes.append(charts.Box(label, label, "various", "other", depth, start_s, sum(thin)))
    return boxes
