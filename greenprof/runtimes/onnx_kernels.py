"""Time per kernel, from ONNX Runtime's own profiler."""

import json
import math
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from greenprof.results.schema import Row


def kernel_rows(runtime: Any, session: Any, source: Path | bytes, feeds: dict[str, Any], calls: int) -> list[Row]:
    """A row per kernel for one call. Profiling can only be asked for when a session is made, so this makes a twin."""
    options, original = runtime.SessionOptions(), session.get_session_options()
    for setting in ("intra_op_num_threads", "inter_op_num_threads", "graph_optimization_level", "execution_mode"):
        setattr(options, setting, getattr(original, setting))
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling, options.log_severity_level = True, 3
        options.profile_file_prefix = str(Path(folder) / "profile")
        settings = session.get_provider_options()
        providers = [
            (name, {k: v for k, v in settings[name].items() if k == "device_id"}) for name in session.get_providers()
        ]
        twin = runtime.InferenceSession(source if isinstance(source, bytes) else str(source), options, providers)
        for _ in range(calls + 1):
            twin.run(None, feeds)
        events = json.loads(Path(twin.end_profiling()).read_bytes())
    by_name: dict[str, list[Any]] = defaultdict(list)
    for event in events:
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            by_name[event["name"].removesuffix("_kernel_time")].append(event)
    return [_row(name, runs, calls + 1) for name, runs in by_name.items()]


def _row(name: str, events: list[Any], model_calls: int) -> Row:
    facts, calls = events[-1]["args"], math.ceil(len(events) / model_calls)
    time_s = calls * statistics.median(event["dur"] for event in events[calls:] or events) / 1e6
    first_input, output = (_first_shape(facts.get(f"{side}_type_shape")) for side in ("input", "output"))
    return {
        "layer": name,
        "type": facts["op_name"],
        "depth": 0,
        "calls": calls,
        "total_s": time_s,
        "self_s": time_s,
        "input_shape": first_input,
        "output_shape": output,
        "output_bytes": int(facts["output_size"]) if "output_size" in facts else None,
        "device": facts["provider"].removesuffix("ExecutionProvider").lower(),
    }


def _first_shape(described: Any) -> tuple[int, ...] | None:
    return tuple(next(iter(described[0].values()))) if described else None
