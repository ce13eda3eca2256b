"""A benchmark's layer table, from calls that are not among the timed ones, joined to the static counts."""

import contextlib
import gc
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from greenprof.benchmarking.timer import Sampler
from greenprof.benchmarking.workload import Target
from greenprof.errors import describe
from greenprof.results.analysis import Analysis
from greenprof.results.schema import Row
from greenprof.runtimes import onnx_kernels as onnx_nodes
from greenprof.runtimes.inputs import Arguments
from greenprof.runtimes.recipes import onnx_steps
from greenprof.static.analyze import counted
from greenprof.tracing.layers import LayerTracer

_PASS_S, _MOST_CALLS = 0.3, 20
_NEVER = 1 << 30
_COUNTS = ("macs", "flops", "moved_bytes")


def figures(sampler: Sampler, name: str, *, with_layers: bool) -> dict[str, Any]:
    target = sampler.target
    found: dict[str, Any] = {"layers": []}
    calls = max(1, min(_MOST_CALLS, int(_PASS_S / sampler.usual_s)))
    source = onnx_steps.source_of(target.session) if target.session is not None else None
    analysis = _analysis(target, source) if source or (with_layers and target.is_module) else None
    if analysis:
        found["macs"] = analysis.macs if analysis.complete else None
    if analysis and source:
        found |= {"params": analysis.params, "model_bytes": analysis.param_bytes + analysis.constant_bytes}
    try:
        if with_layers and source:
            rows = onnx_nodes.kernel_rows(onnx_steps.runtime(), target.session, source, target.feeds, calls)
            found["layers"] = _joined_kernels([row | {"model": name} for row in rows], analysis)
            _note_stray_kernels(target, rows)
        elif with_layers and target.session is None:
            found |= _traced(target, calls, name)
            _join_modules(found["layers"], analysis, type(target.module).__name__)
    except Exception as error:
        target.notes.append(f"The layer table is missing ({describe(error)}).")
    for row in found["layers"]:
        row["flops_per_s"] = 2 * row["macs"] / row["self_s"] if row.get("macs") and row["self_s"] else None
    return found


def _analysis(target: Target, source: Path | bytes | None) -> Analysis | None:
    try:
        if isinstance(source, bytes):
            import onnx

            return counted(onnx.load_from_string(source), target.feeds)
        if source:
            return counted(source, target.feeds)
        return counted(target.module, Arguments(target.args, target.kwargs))
    except Exception as error:
        target.notes.append(f"Its MACs could not be counted ({describe(error)}).")
        return None


@contextlib.contextmanager
def _without_full_collections() -> Iterator[None]:
    """One can take longer than the model, and would count as the time of whichever layer it fell in."""
    thresholds = gc.get_threshold()
    if thresholds[2] == _NEVER:  # another thread's pass has raised it, and will put it back
        yield
        return
    gc.set_threshold(*thresholds[:2], _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _traced(target: Target, calls: int, name: str) -> dict[str, Any]:
    with target.mode(), _without_full_collections():
        tracer = LayerTracer()
        try:
            began = time.perf_counter()
            for _ in range(calls):
                if target.changes_inputs:
                    target.renew_inputs()
                target.call()
            ended = time.perf_counter()
        finally:
            tracer.detach()
    trace = tracer.report(began, ended, cut_short=False)
    target.notes += trace.notes
    for row in trace.rows:
        row |= {tag: row[tag] / calls for tag in ("total_s", "self_s", "backward_s") if row.get(tag) is not None}
        row |= {"calls": max(1, round(row["calls"] / calls)), "macs": row["macs"] and row["macs"] // calls}
        if target.is_module and row["model"] == trace.rows[0]["model"]:
            row["is_own"] = True
    for row in trace.rows:
        row["model"] = name if row.get("is_own") else row["model"]
    times = {"traced_call_s": ended - began, "outside_s": trace.outside_s, "backward_s": trace.phases.get("backward")}
    found = {"layers": trace.rows, "find_layer": tracer.find if trace.rows else None}
    return found | {tag: time_s and time_s / calls for tag, time_s in times.items() if trace.rows}


def _join_modules(rows: list[Row], analysis: Analysis | None, root: str) -> None:
    """An operator belongs to the nearest module that has a row: a fused or compiled one hides its children."""
    by_path = {row["layer"]: row for row in rows if row.get("is_own")}
    if analysis is None or "" not in by_path:
        return
    for row in by_path.values():
        row |= dict.fromkeys(_COUNTS, 0)
    for operator in analysis._rows("layers"):
        path = "" if operator["layer"] == root else operator["layer"]
        while path not in by_path:
            path = path.rpartition(".")[0]
        row = by_path[path]
        row |= {tag: None if None in (row[tag], operator[tag]) else row[tag] + operator[tag] for tag in _COUNTS}


def _joined_kernels(rows: list[Row], analysis: Analysis | None) -> list[Row]:
    """By name; or, for a product that fusion renamed, by its shapes where those leave no doubt."""
    nodes = {row["layer"]: row for row in analysis._rows("layers")} if analysis else {}
    names = {row["layer"] for row in rows}
    by_shapes: dict[Any, list[Row]] = defaultdict(list)
    for product in nodes.values():
        if product["macs"] and product["layer"] not in names:
            by_shapes[product["input_shapes"][0], product["output_shape"]].append(product)
    for row in rows:
        node = nodes.get(row["layer"]) or nodes.get(
            row["layer"].removeprefix("fused ").removesuffix("/MatMulAddFusion")
        )
        if node is None and any(kind in row["type"] for kind in ("Conv", "Gemm", "MatMul")):
            alike = by_shapes.get((row["input_shape"], row["output_shape"]), [])
            node = alike[0] if len({other["macs"] for other in alike}) == 1 else None
        row |= {tag: node[tag] for tag in (*_COUNTS, "params")} if node else {}
    return rows


def _note_stray_kernels(target: Target, rows: list[Row]) -> None:
    on_cpu = [row for row in rows if row["device"] == "cpu"]
    if on_cpu and (device := onnx_steps.device_of(target.session)) != "cpu":
        kinds = ", ".join(sorted({row["type"] for row in on_cpu})[:5])
        target.notes.append(f"{len(on_cpu)} of {len(rows)} kernels fell back from {device} to the CPU ({kinds}).")
