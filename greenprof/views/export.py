"""Writes a result in each file format: JSON, CSV, Markdown, HTML and Perfetto's trace."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from greenprof._util.files import Destination, PathLike, as_path
from greenprof.results.metrics import METRICS
from greenprof.results.result import Result, as_json, plain_rows
from greenprof.results.run import Run
from greenprof.views.pages.registry import page_of
from greenprof.views.renderers import viewer
from greenprof.views.renderers.text import as_markdown

if TYPE_CHECKING:
    import pandas as pd


# By the ending of its files, which is how the command line's --output finds it. Each takes a result and the name of
# the frame that was asked for.
EXPORTERS: dict[str, Callable[[Any, str], str]] = {
    "json": lambda result, _: as_json(result),
    "csv": lambda result, table: _table_as_csv(result, table),
    "md": lambda result, _: as_markdown(page_of(result)),
    "html": lambda result, _: viewer.as_document(page_of(result)),
    "trace": lambda run, _: _as_trace(run),
}


def export(result: Result, file_format: str, path: PathLike | None, table: str) -> str:
    """Gives a result in one of the formats, and also writes it to `path` if given."""
    text = EXPORTERS[file_format](result, table)
    if path is not None:
        Destination(as_path(path), file_format).write(text)
    return text


def _table_as_csv(result: Result, table: str) -> str:
    frame = getattr(result, table)
    frame = frame.reset_index(drop=frame.index.name is None)
    if table == "summary":
        frame.insert(0, "name", result.name)
    return as_csv(frame)


def as_csv(frame: "pd.DataFrame") -> str:
    """Gives a frame as CSV that a spreadsheet opens without running any of it."""
    return frame.map(_as_text).rename(columns=_as_text).to_csv(index=False, lineterminator="\r\n")


def _as_text(value: Any) -> Any:
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n"))
    return f"'{value}" if is_formula else value


def _as_trace(run: Run) -> str:
    """Gives a run in the Trace Event format, which Perfetto and chrome://tracing open."""
    layers, spans = plain_rows(run, "layers"), plain_rows(run, "spans")
    is_whole = len(spans) >= sum(row["calls"] for row in layers)
    title = run.name if is_whole else f"{run.name} ({len(spans):,} of its module calls)"
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "args": {"name": title}},
        {"ph": "X", "name": run.name, "cat": "run", "tid": 1, "ts": 0, "dur": _microseconds(run.wall_s)},
    ]
    for span in sorted(spans, key=lambda span: (span["start_s"], -span["end_s"])):
        layer = layers[span["row"]] if 0 <= span["row"] < len(layers) else {"layer": "", "model": "?", "type": "?"}
        start, end = _microseconds(span["start_s"]), _microseconds(span["end_s"])
        event = {"ph": "X", "name": layer["layer"] or layer["model"], "cat": layer["type"], "tid": span["thread"] + 1}
        events.append(event | {"ts": start, "dur": end - start})
    since_s = 0.0
    for row in plain_rows(run, "timeline"):  # a point holds for the interval that it ends
        for column, value in row.items():
            device, _, tag = column.rpartition(":")
            if tag in METRICS and tag != "time_s" and value is not None:
                name = f"{device} {METRICS[tag].label} ({METRICS[tag].unit})".strip()
                events.append({"ph": "C", "name": name, "ts": _microseconds(since_s), "args": {"value": value}})
        since_s = row["time_s"]
    return json.dumps({"traceEvents": [{"pid": 1, "tid": 1} | event for event in events]}, separators=(",", ":"))


def _microseconds(seconds: float) -> int:
    """Gives whole microseconds, so that rounding cannot make a child outlast its parent."""
    return round(seconds * 1e6)
