"""Reads greenai-profiler's JSON results, schema 1."""

from pathlib import Path
from typing import Any

from greenprof.analysis.latency import one_after_another, summarised
from greenprof.errors import FileError, describe
from greenprof.results.benchmark import Benchmark
from greenprof.results.loading import AnyResult, validated
from greenprof.results.records.notes import warning
from greenprof.results.result import now

Json = dict[str, Any]  # not checked until it has been converted to the form of a saved benchmark

_TIMES = {"mean": "mean", "median": "median", "p95": "p95", "p99": "p99", "min": "min", "max": "max", "stddev": "std"}
_FACTS = {
    "cpu_name": "cpu",
    "gpu_name": "gpus",
    "machine": "architecture",
    "os_name": "os",
    "cpu_cores_logical": "logical_cores",
    "ram_total_bytes": "memory_bytes",
    "python_version": "python",
    "pytorch_version": "torch",
}


def read(data: Json, source: str) -> AnyResult:
    """Gives a greenai-profiler result as a benchmark."""
    if not str(data["schema_version"]).startswith("1"):
        raise FileError(f"{source} has greenai-profiler's schema {data['schema_version']!r:.20}; only 1 is known.")
    try:
        return validated(Benchmark, _converted(data, source), source)
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise FileError(f"{source} is a greenai-profiler result without usable timings ({describe(error)}).") from error


def _converted(data: Json, source: str) -> Json:
    """Gives the result in the form of a saved benchmark."""
    model, hardware, run = data.get("model") or {}, data.get("hardware") or {}, data["benchmark"]
    latency, memory, energy, config = run["latency"], *(run.get(key) or {} for key in ("memory", "energy", "config"))
    items, raw = latency.get("batch_size") or 1, latency.get("raw_seconds")
    found: Json = {"samples": [], "gpus": [], "timeline": [], "energy": [], "energy_status": "unavailable"}
    if raw:
        latencies = summarised(one_after_another(raw), items)
        found |= {**latencies.distribution, "samples": [vars(sample) for sample in latencies.samples]}
    found |= {f"{ours}_s": latency.get(f"{theirs}_seconds") for theirs, ours in _TIMES.items()}
    text = "greenai-profiler measured this, with autograd on. Its memory figure is not a peak, so it is left out."
    notes = [warning("imported", text)]
    row: Json = {
        "sensor": "greenai-profiler",
        "domain": str(energy.get("method") or "none"),
        "scope": "one device",
    }
    if energy.get("status") == "measured" and (per_item_j := energy.get("energy_per_inference_joules")):
        found |= {"energy_per_item_j": per_item_j, "energy_per_call_j": per_item_j * items, "energy_status": "measured"}
        found["power_w"] = energy.get("average_power_watts")
        row |= {"energy_j": energy.get("total_energy_joules"), "counted": True, "status": "measured"}
        text = "The energy in this file includes the warm-up calls, so the energy per call is too high."
        notes.append(warning("energy_includes_warm_up", text))
    else:
        row |= {"counted": False, "status": "unavailable", "reason": energy.get("reason") or "It was not measured."}
    if memory.get("gpu_peak_allocated_bytes"):
        peaks = {f"peak_{kind}_bytes": memory.get(f"gpu_peak_{kind}_bytes") for kind in ("allocated", "reserved")}
        found["gpus"] = [{"gpu": "gpu0", "name": hardware.get("gpu_name"), **peaks}]
    shape = config.get("input_shape") or model.get("input_shape")
    return found | {
        "name": Path(source).stem,
        "created": (data.get("metadata") or {}).get("timestamp") or now(),
        "note_details": [vars(note) for note in notes],
        "items": items,
        "items_per_s": items / latency["mean_seconds"],
        "calls": latency.get("iterations"),
        "warmup_calls": latency.get("warmup"),
        "params": model.get("parameter_count"),
        "model_bytes": model.get("size_bytes"),
        "accuracy": (data.get("accuracy") or {}).get("value"),
        "device": config.get("device"),
        "inputs": "×".join(map(str, [items, *shape])) if shape else None,
        "system": {ours: hardware[theirs] for theirs, ours in _FACTS.items() if hardware.get(theirs) is not None},
        "energy": [row],
        "layers": [_layer(layer, model, config) for layer in (data.get("layers") or {}).get("layers", [])],
    }


def _layer(layer: Json, model: Json, config: Json) -> Json:
    return {
        "model": model.get("name") or "model",
        "layer": layer["name"],
        "type": layer["module_type"],
        "depth": layer["name"].count(".") + 1,
        "calls": 1,
        "total_s": layer["latency_seconds"],
        "self_s": layer["latency_seconds"],
        "params": layer.get("parameter_count"),
        "output_shape": layer.get("output_shape"),
        "device": config.get("device") or "cpu",
    }
