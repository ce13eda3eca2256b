"""Works out what tensors' memory is made of, by kind and by layer, and what tensors do not explain."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from greenprof.analysis.blocks import pattern_of
from greenprof.results.records.memory import KINDS, MemoryRow, bytes_by_kind
from greenprof.results.run import Run

_NAMED_SHARE = 0.02


class GpuOverhead(NamedTuple):
    """Splits the memory of a GPU that a run's own tensors do not explain. A part may come out below zero."""

    allocated_bytes: int  # by torch, for earlier tensors and kernels' workspace
    cached_bytes: int  # reserved by torch, and free
    foreign_bytes: int  # CUDA's context and other processes, from samples


def bytes_by_part(rows: Sequence[MemoryRow], device: str) -> dict[str, int]:
    """Sums a device's tensors by kind. Of the kind "other", each large `detail` is a part of its own."""
    details = Counter[str | None]()
    for row in rows:
        if row.device == device:
            details[row.detail] += row.bytes
    named = {name: size for name, size in details.most_common() if name and size >= _NAMED_SHARE * details.total()}
    sizes = bytes_by_kind(rows, device)
    parts: dict[str, int] = {kind: sizes[kind] for kind in KINDS if kind != "other"}
    parts |= named | {"other": sizes["other"] - sum(named.values())}
    return {part: size for part, size in parts.items() if size}


def bytes_by_layer(rows: Sequence[MemoryRow], device: str, *, joins_copies: bool) -> dict[str, Counter[str]]:
    """Sums a device's tensors by layer and kind, largest first. The copies of a repeated layer may count as one."""
    owned = [row for row in rows if row.device == device and row.model is not None]
    has_several_models = len({row.model for row in owned}) > 1
    sizes: dict[str, Counter[str]] = defaultdict(Counter)
    paths: dict[str, set[str]] = defaultdict(set)
    for row in owned:
        path = ".".join(filter(None, [row.model if has_several_models or not row.layer else None, row.layer]))
        is_repeated = joins_copies and not pattern_of(path).endswith("*")  # a Sequential numbers unlike layers
        name = pattern_of(path) if is_repeated else path
        sizes[name][row.kind] += row.bytes
        paths[name].add(path)
    ranked = sorted(sizes, key=lambda name: -sizes[name].total())
    return {name if len(paths[name]) > 1 else min(paths[name]): sizes[name] for name in ranked}


def gpu_overhead(run: Run, device: str) -> GpuOverhead | None:
    """Gives what else a GPU held at a run's peak, or None if torch's allocator reported nothing for it."""
    labels = (device, device.replace("cuda:", "gpu"))
    gpu = next((gpu for gpu in run.records.gpus if gpu.gpu in labels and gpu.peak_allocated_bytes), None)
    if gpu is None:
        return None
    tensors = bytes_by_kind(run.records.memory, device).total()
    allocated, reserved = gpu.peak_allocated_bytes or 0, gpu.peak_reserved_bytes or 0
    used = max((point.metrics.get(f"{gpu.gpu}:gpu_memory_bytes") or 0 for point in run.records.timeline), default=0)
    return GpuOverhead(allocated - tensors, reserved - allocated, int(used) - reserved)
