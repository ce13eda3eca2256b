"""Holds the rules about memory, and the remedies for running out of it."""

import itertools
from collections import Counter
from collections.abc import Iterator

from greenprof.analysis.advice.registry import WORTH_BYTES, ProfiledWork, graph_rule, rule
from greenprof.results.benchmark import Benchmark
from greenprof.results.graph_analysis import Analysis
from greenprof.results.records.memory import EARLIER_ERROR, INPUTS, TEMPORARIES, OutOfMemory, bytes_by_kind
from greenprof.results.records.notes import Finding
from greenprof.results.run import Run
from greenprof.results.units import quantity

_LEAST_SHARE = 0.01  # of the tensors that were alive
_KEPT_WITH_CHECKPOINTS = 0.2  # of the activations: each block's input, and all of one block
_IN_CHUNKS = "Work in chunks, or use a narrower dtype."
_SEE_HOLDERS = "`%greenprof memory` or `gp.memory_in_use()` lists who holds them, with the line that frees each."


@rule
def growing_memory(work: ProfiledWork) -> Finding | None:
    """Finds memory that grows throughout repeated work. Work that runs once may only be loading a model."""
    if isinstance(work.result, Run) and work.result.records.ops:  # torch.profiler's own records grow
        return None
    levels = [(point.time_s, point.rss_bytes) for point in work.result.records.timeline if point.rss_bytes]
    kept = work.result.rss_growth_bytes or 0
    is_repeated = work.is_repeated or not work.layers or max(row.calls for row in work.layers) >= 8
    if kept < 2 * WORTH_BYTES or len(levels) < 6 or not is_repeated:
        return None
    end_s = levels[-1][0]
    peaks = [max((size for time_s, size in levels if time_s <= end_s * n / 4), default=0) for n in range(5)]
    if not all(later - earlier > kept / 10 for earlier, later in itertools.pairwise(peaks)):
        return None
    return Finding(
        finding="Memory keeps growing",
        evidence=f"It rose in every quarter of the run, and {quantity(kept, 'B')} were still held at the end.",
        saving_bytes=kept,
        action="Look for a list or a running sum that holds tensors, and store their `.item()` or `.detach()` instead.",
    )


@rule
def wide_weights(work: ProfiledWork) -> Finding | None:
    """Finds a benchmarked model whose weights are fp32."""
    return _if_fp32(work.result.params, work.result.model_bytes) if isinstance(work.result, Benchmark) else None


@graph_rule
def wide_weights_in_a_graph(analysis: Analysis) -> Finding | None:
    """Finds an analysed model whose weights are fp32."""
    return _if_fp32(analysis.params, analysis.param_bytes)


def _if_fp32(params: int | None, size: int | None) -> Finding | None:
    if not params or not size or size < WORTH_BYTES or size / params <= 3.5:
        return None
    return Finding(
        finding="The weights are fp32",
        evidence=f"{quantity(params, 'count')} parameters take {quantity(size, 'B')}.",
        saving_bytes=size - params,
        action="Quantise them to INT8, which takes a quarter of that. `gp.optimize` measures its speed and its error.",
    )


def remedies(failure: OutOfMemory) -> list[Finding]:
    """Suggests what to do about running out of memory. The largest estimated saving comes first."""
    least = _LEAST_SHARE * sum(row.bytes for row in failure.alive)
    found = [remedy for remedy in _remedies(failure) if (remedy.saving_bytes or 0) > least]
    found.sort(key=lambda remedy: -(remedy.saving_bytes or 0))
    if failure.asked_bytes is None and failure.place.phase in ("other", "data"):
        evidence = "It was made outside any model, and the error does not give its size."
        found.insert(0, Finding(finding="Make this allocation smaller", evidence=evidence, action=_IN_CHUNKS))
    return found


def _remedies(failure: OutOfMemory) -> Iterator[Finding]:
    sizes, details = bytes_by_kind(failure.alive, failure.device), Counter[str | None]()
    for row in failure.alive:
        details[row.detail] += row.bytes if row.kind == "other" else 0
    asked, phase = failure.asked_bytes or 0, failure.place.phase
    is_in_model = phase in ("forward", "backward")
    activations = sizes["activations"] + asked * is_in_model

    if failure.capacity_bytes and asked > failure.capacity_bytes:
        evidence = f"It alone is more than the device's {_size(failure.capacity_bytes)}."
        action = "Check the shapes on that line for a broadcast that you did not mean, or compute it in chunks."
        yield _remedy("Make this allocation smaller", evidence, asked, action)
    elif phase in ("other", "data"):
        yield _remedy("Make this allocation smaller", "It was made outside any model.", asked, _IN_CHUNKS)

    evidence = f"The traceback of an earlier error kept {_size(details[EARLIER_ERROR])} alive."
    action = "Run the line that `%greenprof memory` gives for the last traceback, and then try again."
    yield _remedy("Free the earlier error's tensors", evidence, details[EARLIER_ERROR], action)

    if is_in_model:
        yield _smaller_batch(failure, activations + sizes["cache"] + details[INPUTS])
    yield from _for_training(failure, sizes, activations) if failure.is_training else ()
    has_called_a_model = any(row.model for row in failure.alive)
    yield from _for_inference(failure, sizes, activations) if has_called_a_model and not failure.is_training else ()

    of_optimizer = sizes["optimizer"] + details[TEMPORARIES] + asked * (phase == "optimizer")
    action = "Use `torch.optim.Adafactor`, or SGD without momentum, which keep next to no state."
    yield _remedy("Use a lighter optimizer", f"The optimizer needed {_size(of_optimizer)}.", of_optimizer, action)
    yield _remedy("Free other tensors", f"{_size(details[None])} were in no model.", details[None], _SEE_HOLDERS)
    if failure.device == "cpu" and not failure.alive and failure.used_bytes:
        evidence = f"The process held {_size(failure.used_bytes)}, and none of it was in tensors."
        yield _remedy("Free arrays and DataFrames", evidence, failure.used_bytes, _SEE_HOLDERS)


def _smaller_batch(failure: OutOfMemory, size: int) -> Finding:
    if failure.batch_size == 1:
        action = "Use shorter sequences or smaller images, since the batch has only one row."
        return _remedy("Halve the input", f"{_size(size)} grow with the input.", size / 2, action)
    action = f"Use batches of {failure.batch_size // 2:,}" if failure.batch_size else "Halve the batch"
    action += ", and accumulate gradients over two of them." if failure.is_training else "."
    return _remedy("Use a smaller batch", f"{_size(size)} grow with the batch.", size / 2, action)


def _for_training(failure: OutOfMemory, sizes: Counter[str], activations: int) -> Iterator[Finding]:
    if not failure.uses_checkpoints:
        saving = sizes["activations"] * (1 - _KEPT_WITH_CHECKPOINTS)
        action = "Turn on the model's gradient checkpointing, or wrap its blocks in `torch.utils.checkpoint`."
        yield _remedy("Use gradient checkpointing", f"Activations took {_size(sizes['activations'])}.", saving, action)
    if failure.has_fp32_activations:
        device = failure.device.partition(":")[0]
        evidence = "Activations were fp32. Autocast halves most of them, and adds a bf16 copy of the weights."
        action = f'Run the forward pass under `torch.autocast("{device}", torch.bfloat16)`.'
        yield _remedy("Use mixed precision", evidence, (activations - sizes["weights"]) / 2, action)
    if (state := sizes["gradients"] + sizes["optimizer"]) > sizes["weights"] / 2:
        action = "Freeze most layers with `requires_grad_(False)`, or train a LoRA adapter."
        yield _remedy("Train fewer weights", f"Gradients and optimizer state took {_size(state)}.", 0.9 * state, action)


def _for_inference(failure: OutOfMemory, sizes: Counter[str], activations: int) -> Iterator[Finding]:
    if failure.records_graph:
        evidence = f"Activations took {_size(sizes['activations'])}, and no backward pass was seen to use them."
        action = "For inference, use `with torch.inference_mode():`, and store outputs only after `.detach()`."
        yield _remedy("Turn autograd off", evidence, sizes["activations"], action)
    if failure.has_fp32_weights:
        saving = (sizes["weights"] + activations + sizes["cache"]) / 2
        evidence = f"The weights were fp32, and took {_size(sizes['weights'])}."
        yield _remedy(
            "Use bf16 weights", evidence, saving, "Call `.to(torch.bfloat16)` on the model and on its float inputs."
        )


def _remedy(name: str, evidence: str, saving: float, action: str) -> Finding:
    return Finding(finding=name, evidence=evidence, saving_bytes=int(saving), action=action)


def _size(size: int) -> str:
    return quantity(size, "B")
