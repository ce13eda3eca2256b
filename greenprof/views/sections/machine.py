"""Lays out the parts of a page about the machine: its memory, its GPUs, its software and the timeline."""

from functools import partial
from typing import Any

from greenprof.results.metered import Metered
from greenprof.results.metrics import label_of
from greenprof.results.records.usage import peak_column
from greenprof.results.result import PlainRow as Row
from greenprof.results.result import Result, plain_rows, summary_of
from greenprof.results.run import Run
from greenprof.results.units import quantity, shown
from greenprof.views.charts.series import Reading, timeline
from greenprof.views.page import PALETTE, Block, Chart, Figure, Paragraph, Table, known_columns, metric_figure

_FACT_LABELS = {
    "os": "Operating system",
    "cpu": "CPU",
    "cpu_affinity": "CPU affinity",
    "gpus": "GPUs",
    "memory_bytes": "Memory",
}
# Each chart's title and caption, its metric, and the other metrics that share its axis.
_TIMELINE_CHARTS = [
    ("Memory", "The process's resident memory (RSS).", "rss_bytes", ["children_rss_bytes"]),
    ("CPU use", "100% is one core.", "cpu_percent", []),
    ("Power", "", "power_w", []),
    ("GPU use", "", "gpu_percent", []),
    ("GPU memory", "", "gpu_memory_bytes", []),
]


def subtitle(system: dict[str, Any], created: str) -> str:
    """Says on which hardware a result was made, and when."""
    when = f"{created[:10]} {created[11:16]} {created[19:].replace('+00:00', 'UTC')}"
    return " · ".join(str(part) for part in (system.get("gpus"), system.get("cpu"), when) if part)


def in_brief(system: dict[str, Any]) -> str:
    """Describes a machine and its software in one line."""
    parts = [system.get("gpus"), system.get("cpu"), system.get("usable_cores") and f"{system['usable_cores']} cores"]
    parts += [system.get("memory_bytes") and shown("memory_bytes", system["memory_bytes"]), system.get("os")]
    parts += [f"{name} {system[name]}" for name in ("python", "torch", "onnxruntime", "greenprof") if name in system]
    return ", ".join(str(part) for part in parts if part)


def gpu_figures(result: Metered) -> list[Figure]:
    """Gives the peak of each GPU on which torch allocated anything."""
    return [
        Figure(
            f"Peak on {gpu.gpu}",
            quantity(gpu.peak_allocated_bytes, "B"),
            "sampled" if gpu.is_peak_sampled else "measured",
            f"{quantity(gpu.peak_reserved_bytes, 'B')} reserved",
        )
        for gpu in result.records.gpus
        if gpu.peak_allocated_bytes
    ]


def memory_figure(result: Metered) -> Figure:
    """Gives the peak of the process's resident memory."""
    growth = result.peak_rss_delta_bytes
    detail = "" if growth is None else f"+{quantity(growth, 'B')} above start"
    badge = "sampled" if "peak_rss_bytes" in result.records.sampled_metrics else "measured"
    return metric_figure("peak_rss_bytes", result.peak_rss_bytes or None, detail, badge)


def system_tab(result: Metered) -> list[Block]:
    blocks: list[Block] = []
    if gpus := plain_rows(result, "gpus"):
        columns = known_columns([column for column in gpus[0] if column not in ("uuid", "is_peak_sampled")], gpus)
        footer = "Allocated and reserved are torch's. The rest are NVML's, for the whole GPU; memory is at the end."
        if any(gpu["is_peak_sampled"] for gpu in gpus):
            footer += (
                " torch's peaks were sampled, because the process had used more before. "
                "For exact ones, use `memory=True`."
            )
        blocks.append(Table("GPUs", columns, gpus, {"gpu": "GPU"}, footer))
    return [*blocks, facts(result.system), all_figures(result)]


def facts(system: dict[str, Any]) -> Table:
    """Lists all that is known of the machine and its software."""
    rows = [{"fact": _fact_label(key), "value": shown(key, value)} for key, value in system.items()]
    return Table("Machine and software", ["fact", "value"], rows)


def all_figures(result: Result) -> Table:
    """Lists every figure of a result, with its source."""
    rows = [
        row | {"value": shown(row["metric"], row["value"]), "note": row["note"] or ""}
        for row in map(vars, summary_of(result))
    ]
    columns = ["label", "value", "source", *["note"] * any(row["note"] for row in rows)]
    return Table("Every figure and its source", columns, rows, {"label": "Figure"}, formats={"value": str})


def _fact_label(key: str) -> str:
    is_phrase = key.islower() and ("_" in key or key in ("host", "architecture", "python"))
    return _FACT_LABELS.get(key) or (label_of(key) if is_phrase else key)


def timeline_tab(run: Run) -> list[Block]:
    """Lays out a chart over time for each quantity that was sampled."""
    rows = plain_rows(run, "timeline")
    columns = list(dict.fromkeys(column for row in rows for column in row))
    found: list[Block] = []
    has_peaks = False
    for (title, caption, metric, others), colour in zip(_TIMELINE_CHARTS, PALETTE, strict=False):
        series = {}
        for column in columns:
            device, _, tag = column.rpartition(":")
            if tag in (metric, *others) and (readings := _readings(rows, column)):
                series[device or ("children" if tag in others else "this process")] = readings
                has_peaks |= any(one.peak > one.value for one in readings)
        if len(series) == 1 and "this process" not in series:
            title += f" of {next(iter(series))}"
        if series:
            found.append(Chart(title, partial(timeline, series, metric, rows[-1]["time_s"], colour), caption))
    if not found:
        return [Paragraph("Nothing was sampled.")]
    if has_peaks:
        found.append(Paragraph("Lines show each interval's mean, and the shade its peak."))
    elif len(rows) <= 2:
        found.append(Paragraph("The block was too short to be sampled between its ends."))
    return found


def _readings(rows: list[Row], column: str) -> list[Reading]:
    """Gives a column's readings. A row covers the interval that it ends, so a late series gets that one's start."""
    points: list[Reading] = []
    for before, row in zip([None, *rows], rows, strict=False):
        if (value := row.get(column)) is not None:
            peak = row.get(peak_column(column)) or value
            if before is not None and not points:
                points.append(Reading(before["time_s"], value, peak))
            points.append(Reading(row["time_s"], value, peak))
    return points
