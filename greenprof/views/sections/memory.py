"""What a run's page and a plan's share: tensors by kind, by layer and over a step."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

from greenprof.analysis.blocks import pattern_of
from greenprof.results.frames import PlainRow as Row
from greenprof.results.records.memory import KINDS, MemoryRow, Peak, bytes_by_kind
from greenprof.results.records.memory_places import in_words
from greenprof.results.units import quantity
from greenprof.views.charts import memory as charts
from greenprof.views.charts.memory import LOOKS
from greenprof.views.colours import SAND
from greenprof.views.page import Block, Chart, Explorer, Slice, Split, Table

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
    return [Chart(title, partial(charts.by_kind, list(peak.step)), caption)] if len(peak.step) > 1 else []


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
