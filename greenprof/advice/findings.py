"""Findings about a result: the evidence, the most that acting on it could save, and what to do."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from greenprof.results.schema import Row
from greenprof.results.units import quantity

_WORTH_TIME_S, _WORTH_BYTES = 0.02, 20 << 20
_MODE_DEPENDENT = ("Dropout", "BatchNorm")


@dataclass(frozen=True)
class _Work:
    """A run, or one call of a benchmark."""

    result: Any
    layers: list[Row]
    time_s: float
    is_repeated: bool

    @property
    def model_s(self) -> float:
        return sum(row["self_s"] for row in self.layers)

    @property
    def matters(self) -> bool:
        return bool(self.layers) and (self.is_repeated or self.time_s >= _WORTH_TIME_S)


def findings(result: Any) -> list[Row]:
    """The largest possible saving comes first."""
    if result._kind == "analysis":
        return [*_dominant_layer(result), *_wide_weights(result.params, result.param_bytes)]
    is_benchmark = result._kind == "benchmark"
    layers = result._rows("layers")
    if not is_benchmark and (ranks := result._rows("ranks")):  # a merged run's times are its slowest rank's
        layers = [row for row in layers if row["rank"] == max(ranks, key=lambda rank: rank["wall_s"])["rank"]]
    time_s = (result.traced_call_s or result.median_s) if is_benchmark else result.wall_s
    work = _Work(result, layers, time_s, is_benchmark)
    rules = (_bottleneck, _inference_settings, _time_elsewhere, _idle_gpu, _threads)
    found = [row for rule in rules if work.matters for row in rule(work)] + list(_growth(work))
    if is_benchmark:
        found += _wide_weights(result.params, result.model_bytes)
    return sorted(found, key=lambda row: (-(row["saving_s"] or 0), -(row["saving_bytes"] or 0)))


def _finding(finding: str, evidence: str, action: str, time_s: float | None = None, size: int | None = None) -> Row:
    return {"finding": finding, "evidence": evidence, "saving_s": time_s, "saving_bytes": size, "action": action}


def _share(part: float, whole: float) -> str:
    return quantity(part / whole, "share")


def _bottleneck(work: _Work) -> Iterator[Row]:
    """Some layer is always the slowest. A bottleneck is slow out of proportion to its work, or dwarfs many others."""
    ranked = sorted(work.layers, key=lambda row: -row["self_s"])
    if len(ranked) < 3 or ranked[0]["self_s"] < 0.3 * work.time_s or ranked[0]["self_s"] < 2e-4 * ranked[0]["calls"]:
        return
    top, lead = ranked[0], ranked[0]["self_s"] / max(ranked[1]["self_s"], 1e-12)
    all_macs = sum(row["macs"] or 0 for row in ranked)
    is_inefficient = not top["macs"] or top["self_s"] / work.model_s > 3 * top["macs"] / all_macs
    if (is_inefficient and lead >= 3) or (len(ranked) > 5 and lead >= 10):
        name = top["layer"] or top["model"]
        yield _finding(
            "One layer is a bottleneck",
            f"{name} ({top['type']}) takes {_share(top['self_s'], work.time_s)} of the time, {lead:.0f}× the next.",
            "Look inside it with ops=True." if is_inefficient else "Shrink or quantise it; gp.optimize tries that.",
            top["self_s"],
        )


def _inference_settings(work: _Work) -> Iterator[Row]:
    if work.result.backward_s or getattr(work.result, "status", "ok") != "ok":
        return
    if recorded := [row for row in work.layers if row["requires_grad"]]:
        yield _finding(
            "Autograd is on, with no backward pass",
            f"{len(recorded):,} layers recorded their work for gradients that were not computed.",
            "For inference, use `with torch.inference_mode():`.",
            size=sum(row["output_bytes"] or 0 for row in recorded),
        )
    if training := [row for row in work.layers if row["training"] and any(k in row["type"] for k in _MODE_DEPENDENT)]:
        yield _finding(
            "The model is in train mode, with no backward pass",
            f"{len(training):,} dropout or batch norm layers ran as in training, which also changes the outputs.",
            "For inference, call `model.eval()`.",
            sum(row["self_s"] for row in training),
        )


def _time_elsewhere(work: _Work) -> Iterator[Row]:
    result = work.result
    data_s, optimizer_s = (getattr(result, tag, None) or 0.0 for tag in ("data_s", "optimizer_s"))
    other_s = (result.outside_s or 0.0) - (result.backward_s or 0.0) - data_s - optimizer_s
    for time_s, least, finding, action in [
        (data_s, 0.25, "The model waits for data", "Give the DataLoader `num_workers`, or prepare the data once."),
        (
            optimizer_s,
            0.3,
            "The optimizer step is costly",
            "Pass `fused=True` to the optimizer, or use larger batches.",
        ),
        (other_s, 0.5, "Most time is outside the model", "A faster model cannot help much; see which lines take it."),
    ]:
        if time_s > max(least * work.time_s, 1e-3 if work.is_repeated else _WORTH_TIME_S):
            evidence = f"That takes {quantity(time_s, 's')}, {_share(time_s, work.time_s)} of the time."
            yield _finding(finding, evidence, action, time_s)


def unused_gpus(result: Any) -> list[str]:
    """Those on which neither torch, ONNX Runtime nor anything else was seen at work."""
    if not str(getattr(result, "device", None) or "cpu").startswith("cpu") and not any(
        gpu["peak_allocated_bytes"] for gpu in result._rows("gpus")
    ):
        return []
    is_on_cpu = result._rows("layers") and all(row["device"] == "cpu" for row in result._rows("layers"))
    is_quiet = (gpu for gpu in result._rows("gpus") if is_on_cpu or not gpu["gpu_percent"])
    return [gpu["gpu"] for gpu in is_quiet if is_on_cpu or not gpu["peak_allocated_bytes"]]


def _idle_gpu(work: _Work) -> Iterator[Row]:
    unused = unused_gpus(work.result)
    if unused and len(unused) == len(work.result._rows("gpus")) and work.model_s > _WORTH_TIME_S / 2:
        evidence = f"The model ran on the CPU for {quantity(work.model_s, 's')}, and {', '.join(unused)} was not used."
        yield _finding("A GPU is unused", evidence, 'Move the model and its inputs with `.to("cuda")`.', work.model_s)


def _threads(work: _Work) -> Iterator[Row]:
    threads, cores = (work.result.system.get(fact) for fact in ("torch_threads", "usable_cores"))
    if isinstance(threads, int) and isinstance(cores, int) and threads > cores and work.layers[0]["device"] == "cpu":
        evidence = f"torch uses {threads} threads, and this process may use {cores} cores."
        yield _finding("Too many threads", evidence, f"Call `torch.set_num_threads({cores})`.", work.model_s)


def _growth(work: _Work) -> Iterator[Row]:
    """Loading a model grows memory too, so the work must have been repeated."""
    levels = [row["rss_bytes"] for row in work.result._rows("timeline") if row["rss_bytes"]]
    times = [row["time_s"] for row in work.result._rows("timeline") if row["rss_bytes"]]
    kept = work.result.rss_growth_bytes or 0
    is_repeated = work.is_repeated or not work.layers or max(row["calls"] for row in work.layers) >= 8
    if kept < 2 * _WORTH_BYTES or len(levels) < 6 or not is_repeated:
        return
    edges = (
        max(level for level, time in zip(levels, times, strict=True) if time <= times[-1] * n / 4) for n in range(5)
    )
    if all(later - earlier > kept / 10 for earlier, later in itertools.pairwise(edges)):
        yield _finding(
            "Memory keeps growing",
            f"It rose in every quarter of the run, and {quantity(kept, 'B')} were kept.",
            "Look for a list or a sum that holds tensors; keep `.item()` or `.detach()` of them.",
            size=kept,
        )


def _wide_weights(params: int | None, size: int | None) -> Iterator[Row]:
    if params and size and size >= _WORTH_BYTES and size / params > 3.5:
        yield _finding(
            "The weights are fp32",
            f"{quantity(params, 'count')} parameters take {quantity(size, 'B')}.",
            "16 bits halve that and INT8 quarters it; gp.optimize measures the speed and the error.",
            size=size - params,
        )


def _dominant_layer(analysis: Any) -> Iterator[Row]:
    ranked = sorted((row for row in analysis._rows("layers") if row["macs"]), key=lambda row: -row["macs"])
    if len(ranked) > 5 and ranked[0]["macs"] >= max(0.3 * analysis.macs, 10 * ranked[1]["macs"]):
        top = ranked[0]
        evidence = f"{top['layer']} ({top['op']}) has {_share(top['macs'], analysis.macs)} of the MACs."
        yield _finding("One layer is a bottleneck", evidence, "Shrink it, or run it on fewer positions.")
