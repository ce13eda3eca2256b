"""A run in the Trace Event format, which Perfetto and chrome://tracing open."""

import json
from typing import Any

from greenprof.results.metrics import METRICS
from greenprof.results.result import plain_rows


def as_trace(run: Any) -> str:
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
    """Whole ones, so that rounding cannot make a child outlast its parent."""
    return round(seconds * 1e6)
