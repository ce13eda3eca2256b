"""What the layer tracer found."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from greenprof.results.records.layers import Exactness, LayerRow, Span
from greenprof.results.records.notes import Note
from greenprof.tracing.modules.call_tree import CallSite, CallTree
from greenprof.tracing.modules.module_tree import ModuleInfo

if TYPE_CHECKING:
    import torch
    from torch.nn import Module


@dataclass
class LayerFlops:
    """What the operators of one layer did."""

    flops: int = 0
    moved_bytes: int = 0
    has_uncounted: bool = False  # an operator with products, but without a formula


class FlopCount(NamedTuple):
    """What the FLOP counter found."""

    flops: int
    exactness: Exactness
    by_site: dict[CallSite, LayerFlops]
    device: str | None  # where most of them were computed
    dtype: torch.dtype | None
    has_several_gpus: bool
    depends_on_values: bool
    notes: list[Note]


@dataclass(frozen=True)
class LayerTrace:
    """Its tables are made when they are first asked for. It holds no module or tensor alive."""

    outside_s: float | None
    phases: dict[str, float]
    traced_share: float
    overhead_s: float
    notes: list[Note]
    calls: CallTree
    sites: Sequence[CallSite]
    gpu_timed: Mapping[CallSite, CallSite]  # copies of the sites with a GPU's times, if one was used
    has_backward: bool
    make_other_rows: Callable[[set[str]], list[LayerRow]]  # given the names that torch's models have taken
    make_spans: Callable[[dict[CallSite, int]], list[Span]]

    counted: FlopCount | None = None

    @property
    def formula_macs(self) -> int | None:
        """The MACs of the forward passes, in the layers that have a formula."""
        return sum(site.macs() or 0 for site in self.sites if site.output_bytes >= 0) or None

    @functools.cached_property
    def rows(self) -> list[LayerRow]:
        rows = self._table.rows
        return rows + self.make_other_rows({row.model for row in rows})

    def spans(self) -> list[Span]:
        return self.make_spans(self._table.row_of)

    def row_at(self, site: CallSite) -> LayerRow | None:
        number = self._table.row_of.get(site)
        return None if number is None else self.rows[number]

    def name_of(self, owner: CallSite | ModuleInfo | None) -> tuple[str | None, str | None]:
        """Its model and its layer, as the layer table has them."""
        if isinstance(owner, CallSite) and (row := self.row_at(owner)):
            return row.model, row.layer
        return name_without_table(owner, self._table.names)

    def row_of(self, modules: list[Module]) -> int | None:
        """The row of the last of `modules`, when each of them was called by the one before."""
        site = self.calls.known_site(modules)
        return self._table.row_of.get(site) if site else None

    def rows_of(self, module: Module) -> set[int]:
        """A module has a row under each parent that called it."""
        return self._rows_by_member.get(self.calls.modules.find(module), set())

    @functools.cached_property
    def _table(self) -> LayerTable:
        by_site = self.counted.by_site if self.counted else None
        return LayerTable(self.sites, self.gpu_timed, by_site, has_backward=self.has_backward)

    @functools.cached_property
    def _rows_by_member(self) -> dict[object, set[int]]:
        rows: dict[object, set[int]] = {}
        for site, row in self._table.row_of.items():
            rows.setdefault(site.member, set()).add(row)
        return rows


def name_without_table(
    owner: CallSite | ModuleInfo | None, models: dict[ModuleInfo, str] | None = None
) -> tuple[str | None, str | None]:
    if owner is None:
        return None, None
    member = owner.member if isinstance(owner, CallSite) else owner
    root = member.root()
    return (models or {}).get(root) or next(iter(root.names), root.type), member.path()


# Turns the call tree into the layer table: a row for each path in each model.

Number = TypeVar("Number", int, float)
Weights = dict[Hashable, int]  # the elements of each weight, under a key that tied weights share


class _PathNode:
    """A path in a model, and the sites whose calls are charged to it."""

    __slots__ = ("children", "member", "model", "params", "sites", "total_params")

    def __init__(self, member: ModuleInfo | None, model: ModuleInfo) -> None:
        self.member, self.model = member, model
        self.children: dict[str, _PathNode] = {}
        self.sites: list[CallSite] = []
        self.params = self.total_params = 0

    def child(self, step: str, member: ModuleInfo | None = None) -> _PathNode:
        if step not in self.children:
            member = member or (self.member.children.get(step) if self.member else None)
            self.children[step] = _PathNode(member, self.model)
        return self.children[step]


class LayerTable:
    """`rows` has each model in the order of its tree, and `row_of` gives the number of a site's row."""

    def __init__(
        self,
        sites: Sequence[CallSite],
        timed: Mapping[CallSite, CallSite],
        counted: Mapping[CallSite, LayerFlops] | None,
        *,
        has_backward: bool,
    ) -> None:
        """`timed` has copies of the sites with a GPU's times, if one was used."""
        self.names: dict[ModuleInfo, str] = {}  # of the models
        self.rows: list[LayerRow] = []
        self.row_of: dict[CallSite, int] = {}
        self._has_backward, self._timed, self._counted = has_backward, timed, counted
        self._models: dict[ModuleInfo, _PathNode] = {}
        self._weights: dict[ModuleInfo, Weights] = {}
        self._site_counts = Counter(site.member for site in sites if site.outermost is not site)
        self._called = {site.member for site in sites if site.calls}

        places: dict[CallSite, _PathNode] = {}
        for site in sites:
            caller = places.get(site.caller) if site.caller else None
            places[site] = place = places[site.original] if site.original else self._place_of(site, caller)
            if site.calls:
                place.sites.append(site)
        in_use = {place.model for place in places.values() if place.sites}
        # A nameless module without weights, such as a transform, comes after the real models.
        models = [model for model in self._models if model in in_use]
        models.sort(key=lambda model: not model.names and not self._weights_in(model))
        for model, name in zip(models, _distinct_names(models), strict=True):
            self.names[model] = name
            ordered: list[tuple[_PathNode, str, int]] = []
            self._visit(self._models[model], "", 0, None, set(), ordered)
            for place, path, depth in ordered:
                self._add_row(place, name, path, depth)

    def _place_of(self, site: CallSite, caller: _PathNode | None) -> _PathNode:
        member = site.member
        if caller is None:
            return self._home_of(member)
        if site.steps and (len(site.steps) == 1 or not self._would_hide_under_another_caller(site)):
            for step in site.steps:
                caller = caller.child(step)
            return caller
        model = member.root()
        if model is not caller.model and model.names and self._weights_in(model):
            return self._home_of(member)  # another model, such as a teacher
        label = member.step if member.step and not member.step.isdigit() else member.type
        return caller.child(f"<{label}>", member)

    def _would_hide_under_another_caller(self, site: CallSite) -> bool:
        """Whether the path from this site's caller leads through a module that may also call it."""
        assert site.steps and site.caller
        between: ModuleInfo | None = site.caller.member
        for step in site.steps[:-1] if self._site_counts[site.member] > 1 else ():
            between = between.children.get(step) if between else None
            if between in self._called:
                return True
        return False

    def _home_of(self, member: ModuleInfo) -> _PathNode:
        if member.parent is not None:
            return self._home_of(member.parent).child(member.step, member)
        return self._models.setdefault(member, _PathNode(member, member))

    def _weights_in(self, member: ModuleInfo) -> Weights:
        if not member.children:
            return member.weights
        if member not in self._weights:
            self._weights[member] = weights = dict(member.weights)  # stored first, since a child may hold its parent
            for child in member.children.values():
                weights |= self._weights_in(child)
        return self._weights[member]

    def _visit(
        self,
        place: _PathNode,
        path: str,
        depth: int,
        owner: _PathNode | None,
        counted: set[Hashable],
        ordered: list[tuple[_PathNode, str, int]],
    ) -> None:
        """Lists the places that were called. The weights of a module that never was are its nearest owner's."""
        member = place.sites[0].member if place.sites else place.member
        if place.sites:
            owner = place
            ordered.append((place, path, depth))
        if member is not None:
            if owner is not None and member.weights and (place.sites or member not in self._called):
                for key, size in member.weights.items():
                    owner.params += 0 if key in counted else size
                counted.update(member.weights)
            if place.sites:
                place.total_params = sum(self._weights_in(member).values())
        held = member.children if member else {}
        for step in (held | place.children) if place.children else held:
            if step in place.children or (owner is not None and held[step].parent is member):
                child = place.child(step, held.get(step))
                self._visit(child, f"{path}.{step}" if path else step, depth + 1, owner, counted, ordered)

    def _add_row(self, place: _PathNode, model: str, path: str, depth: int) -> None:
        sites = place.sites
        for site in sites:
            self.row_of[site] = len(self.rows)
        timed = [self._timed.get(site, site) for site in sites]
        site = timed[0] if len(timed) == 1 else _merged(timed)
        self_s = max(0.0, site.gross_s - site.children_s)
        has_output = site.output_bytes >= 0
        macs = site.macs() if has_output else None
        work = None if self._counted is None else [self._counted.get(one, LayerFlops()) for one in sites]
        is_counted = work is not None and not any(part.has_uncounted for part in work)
        self.rows.append(
            LayerRow(
                model=model,
                layer=path,
                type=site.member.type,
                depth=depth,
                calls=site.calls,
                total_s=site.gross_s - site.reentered_s,
                self_s=self_s,
                backward_s=site.backward_s if self._has_backward else None,
                params=place.params,
                total_params=place.total_params,
                output_shape=site.output_shape,
                output_bytes=site.output_bytes if has_output else None,
                saved_bytes=site.saved_bytes,
                allocated_growth_bytes=site.allocated_growth_bytes,
                macs=macs,
                flops=sum(part.flops for part in work) if work and is_counted else None,
                moved_bytes=None if work is None else sum(part.moved_bytes for part in work),
                flops_per_s=2 * macs / self_s if macs and self_s else None,
                device=str(site.device or "cpu"),
                training=site.training if has_output else None,
                requires_grad=site.requires_grad if has_output else None,
                time_source="sampled" if site.is_sampled else "measured",
            )
        )


def _merged(sites: list[CallSite]) -> CallSite:
    """Several sites share a row when a layer is called both through its model and on its own."""
    largest = max(sites, key=lambda site: site.output_bytes)
    merged = CallSite()
    merged.member, merged.device = largest.member, largest.device
    merged.output_bytes, merged.output_shape = largest.output_bytes, largest.output_shape
    merged.calls = sum(site.calls for site in sites)
    merged.gross_s = sum(site.gross_s for site in sites)
    merged.children_s = sum(site.children_s for site in sites)
    merged.reentered_s = sum(site.reentered_s for site in sites)
    merged.backward_s = _sum_if_all_known([site.backward_s for site in sites])
    merged.formula_macs = _sum_if_all_known([site.macs() for site in sites])
    merged.saved_bytes = _largest_known(site.saved_bytes for site in sites)
    merged.allocated_growth_bytes = _largest_known(site.allocated_growth_bytes for site in sites)
    merged.training = any(site.training for site in sites)
    merged.requires_grad = any(site.requires_grad for site in sites)
    merged.is_sampled = any(site.is_sampled for site in sites)
    return merged


def _sum_if_all_known(values: list[Number | None]) -> Number | None:
    known = [value for value in values if value is not None]
    return sum(known[1:], known[0]) if len(known) == len(values) else None


def _largest_known(values: Iterable[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)


def _distinct_names(models: list[ModuleInfo]) -> list[str]:
    claims = Counter(name for model in models for name in model.names)
    uses: Counter[str] = Counter()
    names = []
    for model in models:
        name = min(model.names, key=claims.__getitem__, default=model.type)
        uses[name] += 1
        names.append(name if uses[name] == 1 else f"{name} #{uses[name]}")
    return names


# The first calls of a profile one by one, for a timeline such as Perfetto's.


def spans_from(log: list[Any], home: int, started_at: float, row_of: dict[CallSite, int]) -> list[Span]:
    """`log` holds each call's site, start, end and thread, one after the other. Times are cut to microseconds."""
    threads = {home: 0}
    return [
        Span(
            row=row_of[site],
            thread=threads.setdefault(thread, len(threads)),
            start_s=max(0, int((began - started_at) * 1e6)) / 1e6,
            end_s=max(0, int((ended - started_at) * 1e6)) / 1e6,
        )
        for site, began, ended, thread in zip(*[iter(log)] * 4, strict=True)
        if site in row_of
    ]
