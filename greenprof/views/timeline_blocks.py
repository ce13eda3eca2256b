"""The timeline of a run, as one chart per quantity."""

import functools

from greenprof.results.frames import PlainRow as Row
from greenprof.results.records.usage import peak_column
from greenprof.views import charts
from greenprof.views.page import Block, Chart, Note

# Each panel's title and metric, and the other metrics that share its axis.
_PANELS = [
    ("Memory", "rss_bytes", ["children_rss_bytes"]),
    ("CPU use (100% is one core)", "cpu_percent", []),
    ("Power", "power_w", []),
    ("GPU use", "gpu_percent", []),
    ("GPU memory", "gpu_memory_bytes", []),
]


def blocks(rows: list[Row]) -> list[Block]:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    panels = []
    for title, metric, others in _PANELS:
        series = {}
        for column in columns:
            device, _, tag = column.rpartition(":")
            if tag in (metric, *others) and (points := _points(rows, column)):
                series[device or ("children" if tag in others else "this process")] = points
        if series:
            panels.append(charts.Panel(title, metric, series))
    if not panels:
        return [Note("Nothing was sampled.")]
    caption = "The block was too short to be sampled between its ends." if len(rows) <= 2 else ""
    if any(peak > value for panel in panels for points in panel.series.values() for _, value, peak in points):
        caption = "Lines show each interval's mean, and the shade its peak."
    return [Chart("", functools.partial(charts.timeline, panels), caption)]


def _points(rows: list[Row], column: str) -> list[tuple[float, float, float]]:
    """A row holds for the interval that it ends, so a series that starts late gets that interval's start."""
    points: list[tuple[float, float, float]] = []
    for before, row in zip([None, *rows], rows, strict=False):
        if (value := row.get(column)) is not None:
            peak = row.get(peak_column(column)) or value
            if before is not None and not points:
                points.append((before["time_s"], value, peak))
            points.append((row["time_s"], value, peak))
    return points
