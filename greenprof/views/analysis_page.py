"""The page of an `Analysis`."""

from collections import Counter

from greenprof.results.analysis import LOWER_BOUNDS, Analysis
from greenprof.results.frames import PlainRow as Row
from greenprof.results.result import notes_of, plain_rows
from greenprof.results.units import quantity, shown
from greenprof.views import advice_blocks, charts
from greenprof.views.machine_blocks import all_figures
from greenprof.views.page import Block, Chart, Explorer, Figure, Grid, Note, Page, Tab

_TOP, _MOST_POINTS = 8, 400
_LABELS = {"name": "Layer", "op": "Operator", "share": "Share of FLOPs", "output_shape": "Output", "params": "Params"}


def analysis_page(analysis: Analysis) -> Page:
    def shared(rows: list[Row]) -> list[Row]:
        total = analysis.flops
        return [row | {"share": row["flops"] / total if total and row["flops"] is not None else None} for row in rows]

    layers = shared([row | {"name": row["layer"]} for row in plain_rows(analysis, "layers")])
    ranked = sorted(layers, key=lambda row: -(row["flops"] or 0))
    by_op, unknown = shared(plain_rows(analysis, "by_op")), plain_rows(analysis, "unknown")
    inputs = [f"{name} {shown('', shape)}" for name, shape in analysis.input_shapes.items()]
    rest = f"{len(ranked) - _TOP:,} more: {quantity(sum(row['share'] or 0 for row in ranked[_TOP:]), 'share')}"
    columns = ["name", "op", "macs", "share", "params", "output_shape"]
    tabs = [
        Tab("Layers", lambda: _layer_blocks(layers, ranked, by_op)),
        Tab("Operators", lambda: _operator_blocks(by_op)),
        Tab("Memory", lambda: [*_memory_blocks(layers), all_figures(analysis)]),
    ]
    if unknown:
        tabs.append(
            Tab("Unknown", lambda: [Explorer(Grid("Not counted", ["layer", "op", "reason"], unknown, _LABELS))])
        )
    return Page(
        title=analysis.name,
        subtitle=" · ".join([analysis.model_format, *inputs[:4], *([f"{len(inputs) - 4} more"] if inputs[4:] else [])]),
        figures=_figures(analysis),
        notes=_notes(analysis, unknown) + advice_blocks.notes(analysis),
        lead=[Grid("Top layers by FLOPs", columns, ranked[:_TOP], _LABELS, rest if ranked[_TOP:] else "")],
        tabs=tabs,
    )


def _figures(analysis: Analysis) -> list[Figure]:
    def figure(label: str, tag: str, detail: str) -> Figure:
        is_whole = analysis.complete or tag not in LOWER_BOUNDS
        value = ("" if is_whole else "≥ ") + shown(tag, getattr(analysis, tag))
        return Figure(label, value, "counted" if is_whole else "partial", detail)

    bits = f"{8 * analysis.param_bytes / analysis.params:.3g} bits each" if analysis.params else ""
    intensity = f"{analysis.flops / analysis.moved_bytes:.3g} per byte moved" if analysis.moved_bytes else ""
    return [
        figure("MACs", "macs", f"{analysis.macs:,}"),
        figure("FLOPs", "flops", intensity),
        figure("Parameters", "params", f"{analysis.params:,}"),
        figure("Weights", "param_bytes", bits),
        figure("Activations", "peak_activation_bytes", "at their peak"),
    ]


def _notes(analysis: Analysis, unknown: list[Row]) -> list[Note]:
    notes = [Note(note.text, is_warning=note.severity == "warning") for note in notes_of(analysis)]
    if unknown:
        first, counts = unknown[0], Counter(row["op"] for row in unknown)
        listed = ", ".join(f"{op} ({count:,})" for op, count in counts.most_common(5)) + (", …" * (len(counts) > 5))
        text = f"Incomplete. Not counted: {listed}. The first is {first['layer']}: {first['reason']}"
        notes.insert(0, Note(text, is_warning=True))
    return notes


def _layer_blocks(layers: list[Row], ranked: list[Row], by_op: list[Row]) -> list[Block]:
    columns = ["name", "op", "macs", "flops", "params", "moved_bytes", "flops_per_byte", "output_shape", "output_bytes"]
    columns += ["calls"] if any(row["calls"] != 1 for row in layers) else []
    table = Explorer(
        Grid("All layers", columns, layers, _LABELS, stacked={"name": "op", "output_shape": "output_bytes"})
    )
    top = [(row["name"], row["flops"], row["op"]) for row in ranked[:12] if row["flops"]]
    kinds = [row["op"] for row in by_op]
    return [Chart("Top layers by FLOPs", lambda: charts.bars(top, "flops", kinds)), table] if top else [table]


def _operator_blocks(by_op: list[Row]) -> list[Block]:
    def chart(title: str, tag: str) -> list[Block]:
        rows = sorted((row for row in by_op if row[tag]), key=lambda row: -row[tag])[:8]
        return (
            [Chart(title, lambda: charts.bars([(r["op"], r[tag], "operator") for r in rows], tag, ["operator"]))]
            if rows
            else []
        )

    columns = ["op", "layer_count", "macs", "flops", "share", "params", "moved_bytes", "flops_per_byte"]
    return [
        *chart("FLOPs by operator", "flops"),
        *chart("Bytes moved by operator", "moved_bytes"),
        Grid("By operator", columns, by_op, _LABELS),
    ]


def _memory_blocks(layers: list[Row]) -> list[Block]:
    points = [(n, row["name"], row["live_bytes"]) for n, row in enumerate(layers, 1) if row["live_bytes"] is not None]
    if not points:
        return []
    step = -(-len(points) // _MOST_POINTS)
    thinned = [max(points[n : n + step], key=lambda point: point[2]) for n in range(0, len(points), step)]
    _, name, peak = max(points, key=lambda point: point[2])
    caption = f"The peak is {quantity(peak, 'B')}, at {name}."
    return [Chart("Activations alive along the graph", lambda: charts.along(thinned, "live_bytes"), caption)]
