"""Lays out the parts of a page about tensors, by kind, by layer and over a step, and about running out of memory."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from greenprof.analysis.memory import bytes_by_layer, bytes_by_part, gpu_overhead
from greenprof.results.records.memory import KINDS, MemoryRow, OutOfMemory, Peak, Place, bytes_by_kind, in_words
from greenprof.results.result import PlainRow as Row
from greenprof.results.result import summary_of
from greenprof.results.run import Run
from greenprof.results.units import quantity
from greenprof.views.charts import series
from greenprof.views.charts.series import MEMORY_STYLES
from greenprof.views.page import (
    SAND,
    Block,
    Chart,
    Explorer,
    Figure,
    Paragraph,
    Slice,
    Split,
    Table,
    capitalised,
    layer_label,
)

_TOP_LAYERS, _MOST_LAYERS = 5, 60
_VISIBLE_SHARE = 0.002
_SUBJECTS = {"cache": "the KV cache", "other": "other tensors", "optimizer": "optimizer state"}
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


def size(value: float | None) -> str:
    """Words a number of bytes."""
    return quantity(value, "B")


def _slices(rows: Sequence[MemoryRow], device: str) -> list[Slice]:
    slices = []
    for part, part_bytes in bytes_by_part(rows, device).items():
        name, colour = MEMORY_STYLES.get(part, (part.capitalize(), SAND))
        slices.append(Slice(name, part_bytes, colour))
    return slices


def split_by_kind(title: str, rows: Sequence[MemoryRow], device: str) -> Split | None:
    """Gives a device's tensors as a bar with a part for each kind."""
    parts = _slices(rows, device)
    whole = sum(part.value for part in parts)
    return Split(title, "bytes", [part for part in parts if part.value >= _VISIBLE_SHARE * whole]) if parts else None


def largest_parts(rows: Sequence[MemoryRow], device: str) -> str:
    """Says which one or two kinds of tensor take most of the peak."""
    sizes = Counter(bytes_by_part(rows, device))
    if not sizes:
        return ""
    (first, share), *others = ((part, part_bytes / sizes.total()) for part, part_bytes in sizes.most_common(2))
    verb = "takes" if first in ("cache", "optimizer") else "take"
    text = f"{capitalised(_SUBJECTS.get(first, first))} {verb} {quantity(share, 'share')} of the peak"
    for part, share in others:
        text += f", and {_SUBJECTS.get(part, part)} {quantity(share, 'share')}" if share >= 0.05 else ""
    return text + "."


def where(peak: Peak) -> str:
    """Gives a clause that says where in the program the peak was, with its comma."""
    place = in_words(peak.place) if peak.place else "at the start"
    return place and f", {place}"


def by_kind(
    title: str, rows: Sequence[MemoryRow], device: str, rest: Sequence[tuple[str, int]] = (), footer: str = ""
) -> Table:
    """Lists a device's tensors by kind, or else beside the `rest`, which is the memory that they do not explain."""
    sizes = [(part.name, part.value) for part in _slices(rows, device)]
    if rest:  # the headline has the kinds, as shares of another whole
        sizes = [("Tensors", sum(value for _, value in sizes)), *rest]
    whole = sum(value for _, value in sizes)
    table = [{"name": name, "bytes": value, "share": value / whole} for name, value in sizes]
    return Table(title, ["name", "bytes", "share"], table, {"name": "Kind", "share": "Share of these"}, footer)


def timeline(peak: Peak, title: str) -> list[Block]:
    """Charts the tensors over the step that holds the peak."""
    caption = "This step holds the peak, which the triangle marks."
    return [Chart(title, partial(series.by_kind, list(peak.step)), caption)] if len(peak.step) > 1 else []


def all_layers(rows: Sequence[MemoryRow], device: str) -> list[Block]:
    """Lists the layers that hold most tensors, for the reader to filter."""
    return [Explorer(table, order="bytes") for table in _layers("By layer", rows, device, is_grouped=False)]


def _layers(title: str, rows: Sequence[MemoryRow], device: str, *, is_grouped: bool) -> list[Table]:
    layers, whole = bytes_by_layer(rows, device, joins_copies=is_grouped), bytes_by_kind(rows, device).total()
    table: list[Row] = [
        {
            "name": layer_label(name),
            "bytes": sizes.total(),
            "share": sizes.total() / whole,
            **{kind: sizes[kind] for kind in KINDS},
        }
        for name, sizes in list(layers.items())[: _TOP_LAYERS if is_grouped else _MOST_LAYERS]
    ]
    kinds: list[str] = [kind for kind in KINDS if any(row[kind] for row in table)]
    kinds = kinds if len(kinds) > 1 else []
    footer = "A * stands for all copies of a repeated layer." if any("*" in row["name"] for row in table) else ""
    if len(table) < len(layers) and not is_grouped:
        footer += f" These are the largest. The memory table has all {len(layers):,}."
    labels = {
        "name": "Layer",
        "bytes": "Total",
        "share": "Share of the tensors",
        **{kind: MEMORY_STYLES[kind][0] for kind in kinds},
    }
    columns, formats = ["name", "bytes", "share", *kinds], dict.fromkeys(kinds, size)
    return [Table(title, columns, table, labels, footer.strip(), formats=formats)] if table else []


class MemoryHeadline(NamedTuple):
    """Holds what replaces a run's answer about time, where memory is the question."""

    sentence: str
    reason: str
    split: Split | None
    tables: list[Table]


def memory_headline(run: Run) -> MemoryHeadline | None:
    """Gives the answer for a run that ran out of memory or followed its tensors, and None for any other."""
    if failure := run.records.out_of_memory:
        split = split_by_kind("Tensors that were alive", failure.alive, failure.device)
        return MemoryHeadline(*_ran_out(failure), split, [])
    if (peak := run.records.peak) is None:
        return None
    rows = run.records.memory
    phase, line = _phase_and_line(peak.place) if peak.place else (" at the start", "")
    sentence = f"Tensors peak at {size(run.peak_tensor_bytes)}{_on(peak.device)}{phase and ','}{phase}."
    return MemoryHeadline(
        sentence,
        f"{largest_parts(rows, peak.device)} {line}".strip(),
        split_by_kind("What is alive at the peak", rows, peak.device),
        _layers("Layers that hold most", rows, peak.device, is_grouped=True),
    )


def _ran_out(failure: OutOfMemory) -> tuple[str, str]:
    phase, line = _phase_and_line(failure.place)
    alive = sum(row.bytes for row in failure.alive)
    beside = f", with {size(alive)} of tensors alive" if alive else ""
    asked = f"It asked for {size(failure.asked_bytes)}{beside}." if failure.asked_bytes else ""
    return f"Memory ran out{_on(failure.device)}{phase}.", f"{asked} {line}".strip()


def _phase_and_line(place: Place) -> tuple[str, str]:
    """Words a place as a short clause for the answer, and a sentence on its lines."""
    phase, lines = in_words(dataclasses.replace(place, lines=())), in_words(Place(phase="other", lines=place.lines))
    return phase and f" {phase}", lines and f"That was {lines}."


def _on(device: str) -> str:
    return "" if device == "cpu" else f" on {device}"


def tensor_figures(run: Run) -> list[Figure]:
    """Gives the allocation that failed and the peak of tensors, or else the size of the models' state."""
    found = [_asked_for(failure)] if (failure := run.records.out_of_memory) else []
    if peak := run.records.peak:
        is_whole = any((row.metric, row.source) == ("peak_tensor_bytes", "measured") for row in summary_of(run))
        value = ("" if is_whole else "≥ ") + size(run.peak_tensor_bytes)
        badge = "measured" if is_whole else "partial"
        return [*found, Figure("Peak of tensors", value, badge, _on(peak.device).strip())]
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


def memory_tab(run: Run) -> list[Block]:
    rows, peak, found = run.records.memory, run.records.peak, list[Block]()
    if (failure := run.records.out_of_memory) and failure.alive:
        unexplained = (failure.used_bytes or 0) - sum(row.bytes for row in failure.alive)
        name = "The rest of the process" if failure.device == "cpu" else "Cache, context and other processes"
        title, rest = f"In use when memory ran out{_on(failure.device)}", [(name, unexplained)] * (unexplained > 0)
        found += [by_kind(title, failure.alive, failure.device, rest)] * bool(rest)
        if peak is None:
            return found + all_layers(failure.alive, failure.device)
    if peak:
        found += timeline(peak, "Tensors over a step")
    devices = list(dict.fromkeys(row.device for row in rows))
    for device in devices:
        title = ("In use at the peak" if peak else "What the models hold") + f" on {device}" * (devices != ["cpu"])
        rest, footer = _unexplained(run, device) if peak else ([], _TO_FOLLOW)
        is_in_headline = peak and device == peak.device and not rest and not failure
        found.append(Paragraph(footer) if is_in_headline else by_kind(title, rows, device, rest, footer))
    found += all_layers(rows, peak.device if peak else devices[0]) if devices else []
    return found + [Paragraph(_WHAT_CHANGES)] * bool(peak)


def _unexplained(run: Run, device: str) -> tuple[list[tuple[str, int]], str]:
    """Gives the rows for a device's memory that tensors do not explain, and the footer that goes with them."""
    if device == "cpu":
        rest = (run.peak_rss_bytes or 0) - bytes_by_kind(run.records.memory, device).total()
        return ([("The rest of the process", rest)], _REST_OF_RSS) if rest > 0 else ([], _MORE_THAN_RSS)
    if (overhead := gpu_overhead(run, device)) is None:
        return [], "What else this device held is not known."
    parts = [
        ("Earlier tensors and kernels' workspace", overhead.allocated_bytes),
        ("Reserved by torch, and free", overhead.cached_bytes),
        ("CUDA context and other processes (sampled)", overhead.foreign_bytes),
    ]
    return [part for part in parts if part[1] > 0], "`gp.memory_in_use()` lists who holds the earlier tensors."
