"""Lays out the page of an `Analysis`."""

from collections import Counter
from functools import partial

from greenprof.results.graph_analysis import DEPENDS_ON_DATA, Analysis
from greenprof.results.records.notes import Note, warning
from greenprof.results.result import PlainRow as Row
from greenprof.results.result import notes_of, plain_rows
from greenprof.results.units import quantity, shown
from greenprof.views.charts import series
from greenprof.views.page import (
    PALETTE,
    SAND,
    Block,
    Chart,
    Explorer,
    Figure,
    Page,
    Slice,
    Split,
    Tab,
    Table,
    grouped,
    layer_label,
    metric_figure,
    paragraphs_of,
)
from greenprof.views.sections import headline
from greenprof.views.sections.machine import all_figures

_TOP, _MOST_POINTS = 5, 400
_LABELS = {"name": "Layer", "op": "Operator", "share": "Share of FLOPs", "output_shape": "Output", "params": "Params"}


def analysis_page(analysis: Analysis) -> Page:
    def shared(rows: list[Row]) -> list[Row]:
        total = analysis.flops
        return [row | {"share": row["flops"] / total if total and row["flops"] is not None else None} for row in rows]

    layers = shared([row | {"name": layer_label(row["layer"], row["op"])} for row in plain_rows(analysis, "layers")])
    ranked = sorted(layers, key=lambda row: -(row["flops"] or 0))
    by_op, unknown = shared(plain_rows(analysis, "by_op")), plain_rows(analysis, "unknown")
    inputs = [f"{name} {shown('', shape)}" for name, shape in analysis.input_shapes.items()]
    rest = f"{len(ranked) - _TOP:,} more: {quantity(sum(row['share'] or 0 for row in ranked[_TOP:]), 'share')}"
    columns = ["name", "op", "flops", "share", "macs", "params", "output_shape"]
    tabs = [
        Tab("Layers", lambda: _layer_blocks(layers)),
        Tab("Operators", lambda: _operator_blocks(by_op)),
        Tab("Memory", lambda: [*_memory_blocks(layers), *_weights(analysis, layers), all_figures(analysis)]),
    ]
    if unknown:
        tabs.append(
            Tab("Unknown", lambda: [Explorer(Table("Not counted", ["layer", "op", "reason"], unknown, _LABELS))])
        )
    usual = "To see what that costs in time on this machine, use `gp.benchmark`."
    advice = headline.advice_on(analysis, None, usual)
    split = _split(by_op)
    return Page(
        title=analysis.name,
        subtitle=" · ".join([analysis.model_format, *inputs[:4], *([f"{len(inputs) - 4} more"] if inputs[4:] else [])]),
        answer=_dominant(analysis, split, layers),
        quotes_code=True,
        figures=_figures(analysis),
        picture=split,
        next_step=advice.next_step,
        notes=paragraphs_of(_notes(analysis, unknown)) + advice.notes,
        opens="Operators",
        tables=[Table("Top layers by FLOPs", columns, ranked[:_TOP], _LABELS, rest if ranked[_TOP:] else "")],
        tabs=tabs,
    )


def _figures(analysis: Analysis) -> list[Figure]:
    def figure(label: str, tag: str, detail: str) -> Figure:
        if getattr(analysis, tag) is None:
            return metric_figure(tag, None, label=label)
        is_whole = not analysis.is_lower_bound(tag)
        value = ("" if is_whole else "≥ ") + shown(tag, getattr(analysis, tag))
        return Figure(label, value, "counted" if is_whole else "partial", detail)

    bits = f"{8 * analysis.param_bytes / analysis.params:.3g} bits each" if analysis.params else ""
    intensity = (
        f"{analysis.flops / analysis.moved_bytes:.3g} per byte moved" if analysis.flops and analysis.moved_bytes else ""
    )
    return [
        figure("MACs", "macs", f"{analysis.macs or 0:,}"),
        figure("FLOPs", "flops", intensity),
        figure("Weights", "param_bytes", f"{shown('params', analysis.params)} parameters{bits and ', '}{bits}"),
        figure("Activations", "peak_activation_bytes", "at their peak"),
        figure("Parameters", "params", f"{analysis.params:,}"),
    ]


def _split(by_op: list[Row]) -> Split | None:
    ranked = sorted((row for row in by_op if row["flops"]), key=lambda row: -row["flops"])
    large = [row for row in ranked[:_TOP] if row["share"] >= 0.005]
    parts = [Slice(row["op"], row["flops"], colour) for row, colour in zip(large, PALETTE, strict=False)]
    if rest := ranked[len(large) :]:
        parts.append(Slice("Other operators", sum(row["flops"] for row in rest), SAND))
    return Split("Where the FLOPs go", "flops", parts) if parts else None


def _dominant(analysis: Analysis, split: Split | None, layers: list[Row]) -> str:
    """Names the operator that does most FLOPs, and the layer that holds most weights."""
    clauses = []
    if split and analysis.flops:
        top, counted = split.parts[0], "" if analysis.complete else " that could be counted"
        clauses.append(f"{top.name} does {quantity(top.value / analysis.flops, 'share')} of the FLOPs{counted}")
    heaviest = max(layers, key=lambda row: row["params"] or 0, default=None)
    if heaviest and heaviest["params"] and analysis.params:
        share = quantity(heaviest["params"] / analysis.params, "share")
        clauses.append(f"the layer {heaviest['name']} holds the most weights ({share})")
    return ", and ".join(clauses) + "." * bool(clauses)


def _notes(analysis: Analysis, unknown: list[Row]) -> list[Note]:
    notes = notes_of(analysis)
    if unknown:
        first, counts = unknown[0], Counter(row["op"] for row in unknown)
        listed = ", ".join(f"{op} ({count:,})" for op, count in counts.most_common(5)) + (", …" * (len(counts) > 5))
        text = f"Incomplete. Not counted: {listed}. The first is {first['layer']}: {first['reason']}"
        if analysis.model_format == "ONNX" and any(row["reason"] == DEPENDS_ON_DATA for row in unknown):
            text += " To take such shapes from a real run, give real inputs and `run=True`."
        notes.insert(0, warning("flops_incomplete" if analysis.has_exact_macs else "analysis_incomplete", text))
    return notes


def _layer_blocks(layers: list[Row]) -> list[Block]:
    summed = ["flops", "share", "macs", "params", "moved_bytes"]
    columns = ["name", "op", *summed, "flops_per_byte", "output_shape", "output_bytes"]
    columns += ["calls"] if any(row["calls"] != 1 for row in layers) else []
    by_op = sorted(grouped(layers, "op", summed), key=lambda row: -(row["flops"] or 0))
    totals = Table("By operator", ["op", "layer_count", *summed], by_op, _LABELS)
    return [Explorer(Table("All layers", columns, layers, _LABELS), totals, order="flops")]


def _operator_blocks(by_op: list[Row]) -> list[Block]:
    columns = ["op", "layer_count", "flops", "share", "macs", "params", "moved_bytes", "flops_per_byte"]
    return [Table("By operator", columns, by_op, _LABELS)]


def _weights(analysis: Analysis, layers: list[Row]) -> list[Block]:
    weighted = sorted((row for row in layers if row["params"]), key=lambda row: -row["params"])
    rows = [row | {"share": row["params"] / analysis.params} for row in weighted[:10]]
    labels = _LABELS | {"share": "Share of parameters"}
    return [Table("Layers that hold the weights", ["name", "op", "params", "share"], rows, labels)] if rows else []


def _memory_blocks(layers: list[Row]) -> list[Block]:
    points = [(n, row["name"], row["live_bytes"]) for n, row in enumerate(layers, 1) if row["live_bytes"] is not None]
    if not points:
        return []
    step = -(-len(points) // _MOST_POINTS)
    thinned = [max(points[n : n + step], key=lambda point: point[2]) for n in range(0, len(points), step)]
    _, name, peak = max(points, key=lambda point: point[2])
    caption = f"The peak is {quantity(peak, 'B')}, at {name}."
    return [Chart("Activations alive along the graph", partial(series.along, thinned, "live_bytes"), caption)]
