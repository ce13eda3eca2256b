"""What a run's page and a plan's share: tensors by kind, by layer and over a step."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from greenprof.analysis.blocks import pattern_of
from greenprof.results.records.memory import KINDS, MemoryRow, OutOfMemory, Peak, bytes_by_kind, in_words
from greenprof.results.result import PlainRow as Row
from greenprof.results.result import summary_of
from greenprof.results.run import Run
from greenprof.results.units import quantity
from greenprof.views.charts import series
from greenprof.views.charts.series import LOOKS
from greenprof.views.page import SAND, Block, Chart, Explorer, Figure, Paragraph, Slice, Split, Table

_TOP_LAYERS, _MOST_LAYERS = 5, 60
_VISIBLE_SHARE, _NAMED_SHARE = 0.002, 0.02


def size(value: float | None) -> str:
    return quantity(value, "B")


def parts_of(rows: Sequence[MemoryRow], device: str) -> list[Slice]:
    """By kind. What is known of the other tensors gets a part of its own, if it is large enough."""
    own = [row for row in rows if row.device == device]
    details = Counter[str | None]()
    for row in own:
        details[row.detail] += row.bytes
    whole, sizes = details.total(), bytes_by_kind(own, device)
    named = {name: value for name, value in details.most_common() if name and value >= _NAMED_SHARE * whole}
    sizes["other"] -= sum(named.values())
    parts = [Slice(LOOKS[kind][0], sizes[kind], LOOKS[kind][1]) for kind in KINDS]
    parts[-1:-1] = [Slice(name.capitalize(), value, SAND) for name, value in named.items()]
    return [part for part in parts if part.value]


def split_by_kind(title: str, rows: Sequence[MemoryRow], device: str) -> Split | None:
    parts = parts_of(rows, device)
    whole = sum(part.value for part in parts)
    return Split(title, "bytes", [part for part in parts if part.value >= _VISIBLE_SHARE * whole]) if parts else None


def largest_parts(rows: Sequence[MemoryRow], device: str) -> str:
    """As a sentence about the peak."""
    parts = sorted(parts_of(rows, device), key=lambda part: -part.value)
    whole = sum(part.value for part in parts)
    names = {"KV cache": "the KV cache", "Other": "other tensors"}
    large = [(names.get(part.name, part.name.lower()), part.value / whole) for part in parts[:2]]
    if not large:
        return ""
    (first, share), *others = large
    text = f"{first[0].upper()}{first[1:]} take{'' if first.endswith('s') else 's'} {quantity(share, 'share')} of it"
    return text + "".join(f", and {name} {quantity(share, 'share')}" for name, share in others if share >= 0.05) + "."


def where(peak: Peak) -> str:
    place = in_words(peak.place) if peak.place else "at the start"
    return place and f", {place}"


def by_kind(
    title: str, rows: Sequence[MemoryRow], device: str, rest: Sequence[tuple[str, int]] = (), footer: str = ""
) -> Table:
    """`rest` is the memory that tensors do not explain."""
    sizes = [*((part.name, part.value) for part in parts_of(rows, device)), *rest]
    whole = sum(value for _, value in sizes)
    table = [{"name": name, "bytes": value, "share": value / whole} for name, value in sizes]
    return Table(title, ["name", "bytes", "share"], table, {"name": "Kind"}, footer)


def timeline(peak: Peak, title: str) -> list[Block]:
    caption = "This step holds the peak, which the triangle marks."
    return [Chart(title, partial(series.by_kind, list(peak.step)), caption)] if len(peak.step) > 1 else []


def top_layers(rows: Sequence[MemoryRow], device: str) -> list[Table]:
    return _layers("Layers that hold most", rows, device, is_grouped=True)


def all_layers(rows: Sequence[MemoryRow], device: str) -> list[Block]:
    return [Explorer(grid, order="bytes") for grid in _layers("By layer", rows, device, is_grouped=False)]


def _layers(title: str, rows: Sequence[MemoryRow], device: str, *, is_grouped: bool) -> list[Table]:
    owned = [row for row in rows if row.device == device and row.model is not None]
    has_several_models = len({row.model for row in owned}) > 1
    sizes: dict[str, Counter[str]] = defaultdict(Counter)
    paths: dict[str, set[str]] = defaultdict(set)
    for row in owned:
        path = ".".join(filter(None, [row.model if has_several_models or not row.layer else None, row.layer]))
        is_repeated = is_grouped and not pattern_of(path).endswith("*")  # a Sequential numbers unlike layers
        name = pattern_of(path) if is_repeated else path
        sizes[name][row.kind] += row.bytes
        paths[name].add(path)
    whole, count = bytes_by_kind(rows, device).total(), _TOP_LAYERS if is_grouped else _MOST_LAYERS
    ranked = sorted(sizes, key=lambda name: -sizes[name].total())
    table: list[Row] = [
        {"name": name if len(paths[name]) > 1 else min(paths[name]), "bytes": sizes[name].total()}
        | {"share": sizes[name].total() / whole, **{str(kind): sizes[name][kind] for kind in KINDS}}
        for name in ranked[:count]
    ]
    kinds: list[str] = [kind for kind in KINDS if any(row[kind] for row in table)]
    kinds = kinds if len(kinds) > 1 else []
    footer = "A * stands for all copies of a repeated layer." if any("*" in row["name"] for row in table) else ""
    footer += (
        f" These are the largest. The memory table has all {len(ranked):,}."
        if ranked[count:] and not is_grouped
        else ""
    )
    labels = {"name": "Layer", "bytes": "Total", **{kind: LOOKS[kind][0] for kind in kinds}}
    columns, formats = ["name", "bytes", "share", *kinds], dict.fromkeys(kinds, size)
    return [Table(title, columns, table, labels, footer.strip(), formats=formats)] if table else []


# The parts of a run's page about its tensors, and about running out of memory.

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
        split = split_by_kind("Tensors that were alive", failure.alive, failure.device)
        return Headline(_ran_out(failure), split, [])
    if (peak := run.records.peak) is None:
        return None
    rows = run.records.memory
    sentence = f"Tensors peak at {size(run.peak_tensor_bytes)}{_on(peak.device)}{where(peak)}. "
    return Headline(
        sentence + largest_parts(rows, peak.device),
        split_by_kind("What is alive at the peak", rows, peak.device),
        top_layers(rows, peak.device),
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
        found.append(by_kind(title, failure.alive, failure.device, rest))
        if peak is None:
            return found + all_layers(failure.alive, failure.device)
    if peak:
        found += timeline(peak, "Tensors over a step")
    devices = list(dict.fromkeys(row.device for row in rows))
    for device in devices:
        title = ("Alive at the peak" if peak else "What the models hold") + f" on {device}" * (devices != ["cpu"])
        rest, footer = _unexplained(run, device) if peak else ([], _TO_FOLLOW)
        found.append(by_kind(title, rows, device, rest, footer))
    found += all_layers(rows, peak.device if peak else devices[0]) if devices else []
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
