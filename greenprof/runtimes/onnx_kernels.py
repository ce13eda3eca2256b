"""Time per kernel from ONNX Runtime's own profiler, joined to the static counts."""

import json
import math
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from greenprof.results.graph_analysis import Analysis, NodeRow
from greenprof.results.records import Shape
from greenprof.results.records.layers import LayerRow
from greenprof.runtimes.recipes import onnx_steps
from greenprof.runtimes.recipes.onnx_steps import Feeds, Session, Source

Event = dict[str, Any]  # an entry in the JSON that ONNX Runtime's profiler writes

_PRODUCTS = ("Conv", "Gemm", "MatMul")


def kernel_rows(
    session: Session, source: Source, feeds: Feeds, calls: int, model: str, analysis: Analysis | None
) -> tuple[list[LayerRow], bool]:
    """A row per node, for one call; and whether the GPU's own times were recorded."""
    events = _profile(session, source, feeds, calls + 1)
    by_name = node_events(events)
    nodes = _Nodes(analysis, set(by_name))
    found = [_row(model, name, runs, calls + 1, nodes) for name, runs in by_name.items()]
    return found, any(event.get("cat") == "Kernel" for event in events)


def node_events(events: list[Event]) -> dict[str, list[Event]]:
    """On a GPU, a node's event covers only its launch. The events of its kernels follow it, and give the true time."""
    has_kernels = any(event.get("cat") == "Kernel" for event in events)
    by_name: dict[str, list[Event]] = defaultdict(list)
    latest: Event | None = None
    for event in events:
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            is_on_gpu = has_kernels and not event["args"]["provider"].startswith("CPU")
            latest = event | {"dur": 0} if is_on_gpu else None
            by_name[event["name"].removesuffix("_kernel_time")].append(latest or event)
        elif (
            event.get("cat") == "Kernel"
            and latest
            and event["args"].get("parent_name", latest["name"]) == latest["name"]
        ):
            latest["dur"] += event["dur"]
    return by_name


def _profile(session: Session, source: Source, feeds: Feeds, calls: int) -> list[Event]:
    """Profiling can be asked for only when a session is made, so this makes a second one with the same settings."""
    ort = onnx_steps.runtime()
    options, original = ort.SessionOptions(), session.get_session_options()
    for setting in ("intra_op_num_threads", "inter_op_num_threads", "graph_optimization_level", "execution_mode"):
        setattr(options, setting, getattr(original, setting))
    settings = session.get_provider_options()
    providers = [
        (name, {key: value for key, value in settings[name].items() if key == "device_id"})
        for name in session.get_providers()
    ]
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling, options.log_severity_level = True, 3
        options.profile_file_prefix = str(Path(folder) / "profile")
        twin = ort.InferenceSession(source if isinstance(source, bytes) else str(source), options, providers)
        for _ in range(calls):
            twin.run(None, feeds)
        return list(json.loads(Path(twin.end_profiling()).read_bytes()))


class _Nodes:
    """Finds a kernel's node by name; or, for a product that fusion renamed, by shapes that leave no doubt."""

    def __init__(self, analysis: Analysis | None, kernel_names: set[str]) -> None:
        self._by_name = {node.layer: node for node in analysis.records.layers} if analysis else {}
        self._by_shapes: dict[tuple[Shape | None, Shape | None], list[NodeRow]] = defaultdict(list)
        for node in self._by_name.values():
            if node.macs and node.layer not in kernel_names:
                self._by_shapes[node.input_shapes[0], node.output_shape].append(node)

    def find(self, name: str, kind: str, input_shape: Shape | None, output_shape: Shape | None) -> NodeRow | None:
        unfused = name.removeprefix("fused ").removesuffix("/MatMulAddFusion")
        if node := self._by_name.get(name) or self._by_name.get(unfused):
            return node
        alike = self._by_shapes[input_shape, output_shape] if any(product in kind for product in _PRODUCTS) else []
        return alike[0] if len({node.macs for node in alike}) == 1 else None


def _row(model: str, name: str, events: list[Event], model_calls: int, nodes: _Nodes) -> LayerRow:
    facts, calls = events[-1]["args"], math.ceil(len(events) / model_calls)
    warm = events[calls:] or events
    time_s = calls * statistics.median(event["dur"] for event in warm) / 1e6
    input_shape, output_shape = (_first_shape(facts.get(f"{side}_type_shape")) for side in ("input", "output"))
    node = nodes.find(name, facts["op_name"], input_shape, output_shape)
    return LayerRow(
        time_source="measured",
        model=model,
        layer=name,
        type=facts["op_name"],
        depth=0,
        calls=calls,
        total_s=time_s,
        self_s=time_s,
        params=node.params if node else None,
        output_shape=output_shape,
        output_bytes=int(facts["output_size"]) if "output_size" in facts else None,
        macs=node.macs if node else None,
        flops=node.flops if node else None,
        moved_bytes=node.moved_bytes if node else None,
        device=facts["provider"].removesuffix("ExecutionProvider").lower(),
    )


def _first_shape(described: list[dict[str, list[int]]] | None) -> Shape | None:
    return tuple(next(iter(described[0].values()))) if described else None
