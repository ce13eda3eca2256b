"""The timeline of a run, as one chart per quantity."""

from functools import partial

from greenprof.results.frames import PlainRow as Row
from greenprof.results.records.usage import peak_column
from greenprof.views.charts.series import Reading, timeline
from greenprof.views.colours import PALETTE
from greenprof.views.page import Block, Chart, Paragraph

# Each chart's title and caption, its metric, and the other metrics that share its axis.
_CHARTS = [
    ("Memory", "The process's resident memory (RSS).", "rss_bytes", ["children_rss_bytes"]),
    ("CPU use", "100% is one core.", "cpu_percent", []),
    ("Power", "", "power_w", []),
    ("GPU use", "", "gpu_percent", []),
    ("GPU memory", "", "gpu_memory_bytes", []),
]


def blocks(rows: list[Row]) -> list[Block]:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    found: list[Block] = []
    has_peaks = False
    for (title, caption, metric, others), colour in zip(_CHARTS, PALETTE, strict=False):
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
    """A row holds for the interval that it ends, so a series that starts late gets that interval's start."""
    points: list[Reading] = []
    for before, row in zip([None, *rows], rows, strict=False):
        if (value := row.get(column)) is not None:
            peak = row.get(peak_column(column)) or value
            if before is not None and not points:
                points.append(Reading(before["time_s"], value, peak))
            points.append(Reading(row["time_s"], value, peak))
    return points
