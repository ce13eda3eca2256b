"""The parts of a run's page about its tensors, and about running out of memory."""

from typing import NamedTuple

from greenprof.results.records.memory import KINDS, OutOfMemory, bytes_by_kind
from greenprof.results.records.memory_places import in_words
from greenprof.results.result import summary_of
from greenprof.results.run import Run
from greenprof.views.page import Block, Figure, Paragraph, Split, Table
from greenprof.views.sections import memory
from greenprof.views.sections.memory import size

_TO_FOLLOW = "For activations and the peak, use `%%greenprofile --memory` or `profile(memory=True)`."
_WHAT_CHANGES = (
    "Following tensors adds some microseconds to each operator, so this run's times are longer than usual. It cannot "
    "see memory that a kernel takes and gives back within one operator."
)
_REST_OF_RSS = (
    "The rest is peak RSS less these tensors: Python and its libraries, earlier variables, kernels' workspace, "
    "and freed memory that the allocator keeps."
)
_MORE_THAN_RSS = "Tensors exceed the peak RSS, because some are mapped from a file or were never written to."


class Headline(NamedTuple):
    sentence: str
    split: Split | None
    lead: list[Table]


def headline(run: Run) -> Headline | None:
    """Where memory is the question, it comes before time."""
    if failure := run.records.out_of_memory:
        split = memory.split_by_kind("Tensors that were alive", failure.alive, failure.device)
        return Headline(_ran_out(failure), split, [])
    if (peak := run.records.peak) is None:
        return None
    rows = run.records.memory
    sentence = f"Tensors peak at {size(run.peak_tensor_bytes)}{_on(peak.device)}{memory.where(peak)}. "
    return Headline(
        sentence + memory.largest_parts(rows, peak.device),
        memory.split_by_kind("What is alive at the peak", rows, peak.device),
        memory.top_layers(rows, peak.device),
    )


def _ran_out(failure: OutOfMemory) -> str:
    sentence = " ".join(filter(None, [f"Memory ran out{_on(failure.device)}", in_words(failure.place)])) + "."
    alive = sum(row.bytes for row in failure.alive)
    if failure.asked_bytes:
        sentence += f" It asked for {size(failure.asked_bytes)}"
        sentence += f", with {size(alive)} of tensors alive." if alive else "."
    return sentence


def _on(device: str) -> str:
    return "" if device == "cpu" else f" on {device}"


def figures(run: Run) -> list[Figure]:
    found = [_asked_for(failure)] if (failure := run.records.out_of_memory) else []
    if peak := run.records.peak:
        is_whole = any((row.metric, row.source) == ("peak_tensor_bytes", "measured") for row in summary_of(run))
        value = ("" if is_whole else "≥ ") + size(run.peak_tensor_bytes)
        return [
            *found,
            Figure("Peak of tensors", value, "measured" if is_whole else "partial", _on(peak.device).strip()),
        ]
    sizes = [(kind, sum(row.bytes for row in run.records.memory if row.kind == kind)) for kind in KINDS]
    sizes = [(kind, value) for kind, value in sizes if value]
    if sizes and not failure:
        label = "Weights" if len(sizes) == 1 else "Model state"
        detail = " · ".join(f"{kind}\N{NO-BREAK SPACE}{size(value)}" for kind, value in sizes) if sizes[1:] else ""
        found.append(Figure(label, size(sum(value for _, value in sizes)), "counted", detail, is_detail=True))
    return found


def _asked_for(failure: OutOfMemory) -> Figure:
    if not failure.asked_bytes:
        return Figure("Asked for", size(None), "unknown", "the error does not say")
    room = f"{size(failure.used_bytes)} of {size(failure.capacity_bytes)} were in use" if failure.used_bytes else ""
    return Figure("Asked for", size(failure.asked_bytes), "counted", room)


def has_tab(run: Run) -> bool:
    return bool(run.records.memory or (run.records.out_of_memory and run.records.out_of_memory.alive))


def blocks(run: Run) -> list[Block]:
    rows, peak, found = run.records.memory, run.records.peak, list[Block]()
    if (failure := run.records.out_of_memory) and failure.alive:
        unexplained = (failure.used_bytes or 0) - sum(row.bytes for row in failure.alive)
        name = "The rest of the process" if failure.device == "cpu" else "Cache, context and other processes"
        title, rest = f"In use when memory ran out{_on(failure.device)}", [(name, unexplained)] * (unexplained > 0)
        found.append(memory.by_kind(title, failure.alive, failure.device, rest))
        if peak is None:
            return found + memory.all_layers(failure.alive, failure.device)
    if peak:
        found += memory.timeline(peak, "Tensors over a step")
    devices = list(dict.fromkeys(row.device for row in rows))
    for device in devices:
        title = ("Alive at the peak" if peak else "What the models hold") + f" on {device}" * (devices != ["cpu"])
        rest, footer = _unexplained(run, device) if peak else ([], _TO_FOLLOW)
        found.append(memory.by_kind(title, rows, device, rest, footer))
    found += memory.all_layers(rows, peak.device if peak else devices[0]) if devices else []
    return found + [Paragraph(_WHAT_CHANGES)] * bool(peak)


def _unexplained(run: Run, device: str) -> tuple[list[tuple[str, int]], str]:
    tensors = bytes_by_kind(run.records.memory, device).total()
    if device == "cpu":
        rest = (run.peak_rss_bytes or 0) - tensors
        return ([("The rest of the process", rest)], _REST_OF_RSS) if rest > 0 else ([], _MORE_THAN_RSS)
    labels = (device, device.replace("cuda:", "gpu"))
    gpu = next((gpu for gpu in run.records.gpus if gpu.gpu in labels and gpu.peak_allocated_bytes), None)
    if gpu is None:
        return [], "What else this device held is not known."
    allocated, reserved = gpu.peak_allocated_bytes or 0, gpu.peak_reserved_bytes or 0
    used = max((point.metrics.get(f"{gpu.gpu}:gpu_memory_bytes") or 0 for point in run.records.timeline), default=0)
    parts = [
        ("Earlier tensors and kernels' workspace", allocated - tensors),
        ("Reserved by torch, and free", reserved - allocated),
        ("CUDA context and other processes (sampled)", int(used) - reserved),
    ]
    return [part for part in parts if part[1] > 0], "`gp.memory_in_use()` lists who holds the earlier tensors."
