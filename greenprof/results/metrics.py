"""Declares every metric once. Tables, axes and summaries all read this registry."""

import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

Numbers = dict[str, int | float]
_LONGEST_PART = 64  # MLflow takes keys of up to 250 characters


@dataclass(frozen=True)
class Metric:
    """Describes one kind of figure. Its `tag` is the name of the attribute or column that holds it."""

    tag: str
    label: str
    unit: str
    better: Literal["lower", "higher"] | None = "lower"
    aggregation: Literal["sum", "max", "mean"] = "sum"
    source: Literal["measured", "attributed", "counted", "estimated"] = "measured"


METRICS = {
    metric.tag: metric
    for metric in [
        # Time
        Metric("wall_s", "Wall time", "s"),
        Metric("cpu_s", "CPU time", "s"),
        Metric("children_cpu_s", "CPU time of child processes", "s"),
        Metric("server_cpu_s", "CPU time of local servers", "s"),
        Metric("outside_s", "Time outside models", "s"),
        Metric("overhead_s", "Profiler overhead", "s", source="estimated"),
        Metric("time_s", "Time", "s", None, "max"),
        Metric("items", "Items", "count", None, source="counted"),
        Metric("items_per_s", "Throughput", "items/s", "higher", "mean"),
        Metric("cpu_percent", "CPU use", "%", None, "mean"),
        Metric("forward_s", "Forward", "s"),
        Metric("backward_s", "Backward", "s"),
        Metric("optimizer_s", "Optimizer step", "s"),
        Metric("data_s", "Waiting for data", "s"),
        Metric("other_s", "Everything else", "s"),
        Metric("compile_s", "Compiling", "s"),
        Metric("wait_s", "Waiting for other ranks", "s"),
        # Steps and functions
        Metric("step_s", "Time per step", "s", aggregation="mean"),
        Metric("round_s", "Time per round", "s", aggregation="mean"),
        Metric("samples", "Samples", "count", None, source="counted"),
        Metric("count", "Steps", "count", None, source="counted"),
        Metric("mfu", "MFU", "share", "higher", "mean"),
        Metric("error_s", "Sampling error (±)", "s", source="estimated"),
        Metric("copies", "Copies", "count", None, source="counted"),
        # Repeated calls
        Metric("latency_s", "Time per call", "s", aggregation="mean"),
        Metric("median_s", "Median", "s", aggregation="mean"),
        Metric("median_low_s", "Median, low", "s", aggregation="mean"),
        Metric("median_high_s", "Median, high", "s", aggregation="mean"),
        Metric("mean_s", "Mean", "s", aggregation="mean"),
        Metric("std_s", "Deviation", "s", aggregation="mean"),
        Metric("min_s", "Fastest", "s", aggregation="mean"),
        *(Metric(f"p{percent}_s", f"p{percent}", "s", aggregation="mean") for percent in (90, 95, 99)),
        Metric("max_s", "Slowest", "s", aggregation="max"),
        Metric("first_call_s", "First call", "s", aggregation="mean"),
        Metric("traced_call_s", "A traced call", "s", aggregation="mean"),
        Metric("cpu_per_call_s", "CPU time per call", "s", aggregation="mean"),
        Metric("warmup_calls", "Warm-up calls", "count", None),
        Metric("first_token_s", "First token", "s", aggregation="mean"),
        Metric("first_token_p99_s", "First token, p99", "s", aggregation="mean"),
        Metric("inter_token_s", "Between tokens", "s", aggregation="mean"),
        Metric("inter_token_p99_s", "Between tokens, p99", "s", aggregation="mean"),
        Metric("tokens_per_s", "Tokens", "tokens/s", "higher", "mean"),
        Metric("requests_per_s", "Requests", "requests/s", "higher", "mean"),
        Metric("goodput_per_s", "Goodput", "requests/s", "higher", "mean"),
        Metric("errors", "Errors", "count", source="counted"),
        Metric("prefill_s", "Prefill", "s"),
        Metric("decode_s", "Decoding", "s"),
        Metric("tokens", "Tokens generated", "count", None, source="counted"),
        Metric("kv_cache_bytes", "KV cache", "B", aggregation="max", source="counted"),
        Metric("model_bytes", "Model size", "B", source="counted"),
        Metric("accuracy", "Accuracy", "", "higher", "mean"),
        # Comparisons and advice
        Metric("speedup", "Speed-up", "×", "higher", "mean"),
        Metric("speedup_low", "Speed-up, low", "×", "higher", "mean"),
        Metric("speedup_high", "Speed-up, high", "×", "higher", "mean"),
        Metric("break_even_calls", "Calls until it pays", "count", aggregation="max"),
        Metric("energy_ratio", "Energy over the baseline's", "×", aggregation="mean"),
        Metric("energy_ratio_low", "Energy ratio, low", "×", aggregation="mean"),
        Metric("energy_ratio_high", "Energy ratio, high", "×", aggregation="mean"),
        Metric("baseline_median_s", "Baseline", "s", aggregation="mean"),
        Metric("mean_abs_error", "Mean error", "", aggregation="mean"),
        Metric("max_abs_error", "Largest error", "", aggregation="max"),
        Metric("relative_error", "Relative error", "", aggregation="max"),
        Metric("cosine", "Cosine", "", "higher", "mean"),
        Metric("top1_agreement", "Top-1 agreement", "share", "higher", "mean"),
        # Memory
        Metric("rss_bytes", "Memory (RSS)", "B", aggregation="max"),
        Metric("peak_rss_bytes", "Peak memory", "B", aggregation="max"),
        Metric("peak_rss_delta_bytes", "Peak above start", "B", aggregation="max"),
        Metric("rss_growth_bytes", "Memory kept at the end", "B"),
        Metric("children_rss_bytes", "Child processes", "B", aggregation="max"),
        Metric("children_peak_rss_bytes", "Peak memory of child processes", "B", aggregation="max"),
        Metric("peak_tensor_bytes", "Peak of tensors", "B", aggregation="max"),
        Metric("bytes", "Size", "B"),
        Metric("own_bytes", "Not shared", "B"),
        Metric("held_bytes", "Held by variables", "B"),
        Metric("needed_bytes", "Memory needed", "B", aggregation="max", source="estimated"),
        Metric("limit_bytes", "Limit", "B", None, "max"),
        Metric("saving_bytes", "Saves", "B", "higher"),
        Metric("batch_size", "Batch size", "count", None, "max", "counted"),
        Metric("max_batch_size", "Largest batch", "count", "higher", "max", "estimated"),
        # GPUs
        Metric("gpu_percent", "GPU use", "%", None, "mean"),
        Metric("gpu_memory_bytes", "GPU memory", "B", aggregation="max"),
        Metric("peak_allocated_bytes", "Peak allocated", "B", aggregation="max"),
        Metric("peak_reserved_bytes", "Peak reserved", "B", aggregation="max"),
        Metric("used_bytes", "Used", "B", aggregation="max"),
        Metric("free_bytes", "Free", "B", "higher", "mean"),
        Metric("total_bytes", "Total", "B", None),
        # Energy
        Metric("energy_j", "Energy", "J"),
        Metric("process_energy_j", "Energy of this process", "J", source="attributed"),
        Metric("server_energy_j", "Energy of local servers", "J", source="attributed"),
        Metric("uncertainty_j", "Uncertainty (±)", "J", source="estimated"),
        Metric("energy_per_item_j", "Energy per item", "J", aggregation="mean"),
        Metric("energy_estimate_j", "CPU energy estimate", "J", source="estimated"),
        Metric("energy_estimate_low_j", "CPU energy estimate, low", "J", source="estimated"),
        Metric("energy_estimate_high_j", "CPU energy estimate, high", "J", source="estimated"),
        Metric("energy_per_call_j", "Energy per call", "J"),
        Metric("energy_per_token_j", "Energy per token", "J", aggregation="mean"),
        Metric(
            "energy_estimate_per_token_j", "Estimated energy per token", "J", aggregation="mean", source="estimated"
        ),
        Metric("energy_delay_js", "Energy × delay", "J·s", aggregation="mean"),
        Metric("power_w", "Power", "W", aggregation="mean"),
        Metric("idle_w", "Idle power", "W", aggregation="mean"),
        Metric("above_idle_j", "Energy above idle", "J"),
        Metric("attributed_energy_j", "Energy, by time", "J", source="attributed"),
        Metric("layers_energy_j", "Energy of the layers", "J"),
        Metric("unexplained_energy_j", "Unexplained energy", "J", None),
        Metric("cpu_share", "Share of the CPU's busy time", "share", None, "mean"),
        Metric("carbon_g", "CO2e", "g", source="attributed"),
        Metric("carbon_estimate_g", "CO2e of the CPU estimate", "g", source="estimated"),
        Metric("cost", "Cost", "", source="attributed"),
        # Layers
        Metric("layer_count", "Layers", "count", None, source="counted"),
        Metric("share", "Share", "share", None),
        Metric("calls", "Calls", "count", None),
        Metric("total_s", "Total time", "s"),
        Metric("self_s", "Self time", "s"),
        Metric("params", "Parameters", "count", source="counted"),
        Metric("total_params", "Parameters with children", "count", aggregation="max", source="counted"),
        Metric("output_bytes", "Output size", "B", aggregation="max"),
        Metric("flops_per_s", "FLOP/s", "FLOP/s", "higher", "mean"),
        Metric("saved_bytes", "Kept for backward", "B"),
        Metric("allocated_growth_bytes", "GPU memory growth", "B", aggregation="max"),
        Metric("peak_flops_per_s", "Compute ceiling", "FLOP/s", "higher", "max"),
        Metric("peak_bytes_per_s", "Bandwidth ceiling", "B/s", "higher", "max"),
        Metric("dispatch_s", "Cost of starting an operation", "s", aggregation="mean"),
        Metric("traced_share", "Share of calls traced", "share", None, "mean"),
        # Graphs
        Metric("macs", "MACs", "count", source="counted"),
        Metric("flops", "FLOPs", "count", source="counted"),
        Metric("param_bytes", "Weights", "B", source="counted"),
        Metric("constant_bytes", "Other constants", "B", source="counted"),
        Metric("peak_activation_bytes", "Peak activations", "B", aggregation="max", source="counted"),
        Metric("live_bytes", "Activations alive", "B", aggregation="max", source="counted"),
        Metric("moved_bytes", "Bytes moved", "B", source="counted"),
        Metric("flops_per_byte", "FLOPs per byte", "", "higher", "mean", "counted"),
    ]
}


def is_time(tag: str) -> bool:
    """Says whether a metric follows from the timed calls."""
    return METRICS[tag].unit in ("s", "items/s", "tokens/s") and tag != "first_call_s"


def is_energy(tag: str) -> bool:
    """Says whether a metric follows from an energy reading."""
    return METRICS[tag].unit in ("J", "J·s", "W", "g") or tag == "cost"


def label_of(tag: str) -> str:
    """Gives the heading for a metric, or for a column that is not one."""
    return METRICS[tag].label if tag in METRICS else tag.replace("_", " ").capitalize()


def known_numbers(values: Mapping[str, object]) -> Numbers:
    """Gives the metrics among `values` that are known and finite, as Python's own ints and floats."""
    known: Numbers = {}
    for tag, value in values.items():
        if tag not in METRICS or isinstance(value, bool):
            continue
        if isinstance(value, numbers.Integral):
            known[tag] = int(value)
        elif isinstance(value, numbers.Real) and math.isfinite(value):
            known[tag] = float(value)
    return known


def under_names(members: Iterable[tuple[Sequence[str], Mapping[str, object]]]) -> Numbers:
    """Gives each member's figures as `its/names/metric`. Members whose names come out alike are numbered."""
    flat: Numbers = {}
    taken: set[str] = set()
    for names, values in members:
        prefix = wanted = "/".join(map(_as_part_of_key, names))
        copies = 1
        while prefix in taken:
            copies += 1
            prefix = f"{wanted}_{copies}"
        taken.add(prefix)
        flat |= {f"{prefix}/{tag}": value for tag, value in known_numbers(values).items()}
    return flat


def _as_part_of_key(name: str) -> str:
    """Makes a name safe for MLflow, the strictest tracker. It takes few signs, and reads a key as a path."""
    return re.sub(r"[^\w.-]+", "_", name)[:_LONGEST_PART].strip("._") or "unnamed"
