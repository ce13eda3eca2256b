"""The parts of a page about what bounds each layer."""

from collections import defaultdict
from functools import partial

from greenprof.results.frames import PlainRow as Row
from greenprof.results.run import Run
from greenprof.results.units import quantity
from greenprof.views.charts import scatter
from greenprof.views.page import Block, Chart, Figure, Table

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
