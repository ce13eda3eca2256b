"""Turns the tracer's call tree into the layer table, which has a row for each path in each model."""

from __future__ import annotations

import dataclasses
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


Amount = TypeVar("Amount", int, float)
Weights = dict[Hashable, int]  # the elements of each weight, under a key that tied weights share


@dataclass(frozen=True)
class LayerTrace:
    """The layer tracer's result. Its table is made when it is first asked for. It holds no module or tensor alive."""

    outside_s: float | None
    phases: dict[str, float]
    traced_share: float
    overhead_s: float
    recurring_overhead_s: float  # the part of it that every call pays, and not only the first
    notes: list[Note]
    calls: CallTree
    sites: Sequence[CallSite]
    gpu_timed: Mapping[CallSite, CallSite]  # copies of the sites with a GPU's times, if one was used
    has_backward: bool
    session_rows: list[LayerRow]  # of ONNX Runtime
    make_spans: Callable[[dict[CallSite, int]], list[Span]]
    counted: FlopCount | None = None

    @property
    def formula_macs(self) -> int | None:
        """Gives the MACs of the forward passes, in the layers that have a formula."""
        return sum(site.macs() or 0 for site in self.sites if site.output_bytes >= 0) or None

    @property
    def rows(self) -> list[LayerRow]:
        return self._table.rows

    def spans(self) -> list[Span]:
        return self.make_spans(self._table.row_of)

    def row_at(self, site: CallSite) -> LayerRow | None:
        number = self._table.row_of.get(site)
        return None if number is None else self.rows[number]

    def name_of(self, owner: CallSite | ModuleInfo | None) -> tuple[str | None, str | None]:
        """Gives the names of a site's or a module's model and layer, as the layer table has them."""
        if isinstance(owner, CallSite) and (row := self.row_at(owner)):
            return row.model, row.layer
        return name_without_table(owner, self._table.names)

    def row_of(self, modules: list[Module]) -> int | None:
        """Gives the number of the row of the last of `modules`, when each was called by the one before."""
        site = self.calls.known_site(modules)
        return self._table.row_of.get(site) if site else None

    def rows_of(self, module: Module) -> set[int]:
        """Gives the numbers of a module's rows. It has one under each parent that called it."""
        return self._rows_by_member.get(self.calls.modules.find(module), set())

    @functools.cached_property
    def _table(self) -> _LayerTable:
        return _LayerTable(self)

    @functools.cached_property
    def _rows_by_member(self) -> dict[object, set[int]]:
        rows: dict[object, set[int]] = {}
        for site, row in self._table.row_of.items():
            rows.setdefault(site.member, set()).add(row)
        return rows


@dataclass
class LayerFlops:
    """The FLOPs and the memory traffic of one layer's operators."""

    flops: int = 0
    moved_bytes: int = 0
    has_uncounted: bool = False  # an operator with products, but without a formula


class FlopCount(NamedTuple):
    """The FLOP counter's result: the total, how exact it is, and where the work ran."""

    flops: int
    exactness: Exactness
    by_site: dict[CallSite, LayerFlops]
    device: str | None  # where most of them were computed
    dtype: torch.dtype | None
    has_several_gpus: bool
    depends_on_values: bool
    notes: list[Note]


def name_without_table(
    owner: CallSite | ModuleInfo | None, models: dict[ModuleInfo, str] | None = None
) -> tuple[str | None, str | None]:
    """Gives the names of a site's or a module's model and layer, before there is a layer table."""
    if owner is None:
        return None, None
    member = owner.member if isinstance(owner, CallSite) else owner
    root = member.root()
    return (models or {}).get(root) or next(iter(root.variables), root.type), member.path()


class _PathNode:
    """A path in a model, and the sites whose calls are charged to it."""

    __slots__ = ("children", "member", "model", "params", "sites", "total_params")

    def __init__(self, member: ModuleInfo | None, model: ModuleInfo) -> None:
        self.member, self.model = member, model
        self.children: dict[str, _PathNode] = {}
        self.sites: list[CallSite] = []
        self.params = self.total_params = 0

    def child(self, name: str, member: ModuleInfo | None = None) -> _PathNode:
        if name not in self.children:
            member = member or (self.member.children.get(name) if self.member else None)
            self.children[name] = _PathNode(member, self.model)
        return self.children[name]


class _LayerTable:
    """Builds the rows, each model's in the order of its tree. `row_of` gives the number of a site's row."""

    def __init__(self, trace: LayerTrace) -> None:
        self.names: dict[ModuleInfo, str] = {}  # of the models
        self.rows: list[LayerRow] = []
        self.row_of: dict[CallSite, int] = {}
        self._has_backward, self._timed, sites = trace.has_backward, trace.gpu_timed, trace.sites
        self._counted = trace.counted.by_site if trace.counted else None
        self._models: dict[ModuleInfo, _PathNode] = {}
        self._weights: dict[ModuleInfo, Weights] = {}
        self._site_counts = Counter(site.member for site in sites if site.calls and site.outermost is not site)
        self._called = {site.member for site in sites if site.calls}

        nodes: dict[CallSite, _PathNode] = {}
        for site in sites:
            caller = nodes.get(site.caller) if site.caller else None
            nodes[site] = node = nodes[site.original] if site.original else self._node_of(site, caller)
            if site.calls:
                node.sites.append(site)
        in_use = {node.model for node in nodes.values() if node.sites}
        # A nameless module without weights, such as a transform, comes after the real models.
        models = [model for model in self._models if model in in_use]
        models.sort(key=lambda model: not model.variables and not self._weights_in(model))
        claims = Counter(name for model in models for name in model.variables)
        uses: Counter[str] = Counter()
        for model in models:
            name = self.names[model] = _numbered(min(model.variables, key=claims.__getitem__, default=model.type), uses)
            ordered: list[tuple[_PathNode, str, int]] = []
            self._visit(self._models[model], "", 0, None, set(), ordered)
            for node, path, depth in ordered:
                self._add_row(node, name, path, depth)
        self.rows += [dataclasses.replace(row, model=_numbered(row.model, uses)) for row in trace.session_rows]

    def _node_of(self, site: CallSite, caller: _PathNode | None) -> _PathNode:
        """Chooses the path that a site's calls are charged to, given its caller's."""
        member = site.member
        if caller is None:
            return self._node_in_own_model(member)
        if site.path and (len(site.path) == 1 or not self._would_hide_under_another_caller(site)):
            for name in site.path:
                caller = caller.child(name)
            return caller
        model = member.root()
        if model is not caller.model and model.variables and self._weights_in(model):
            return self._node_in_own_model(member)  # another model, such as a teacher
        label = member.name if member.name and not member.name.isdigit() else member.type
        return caller.child(f"<{label}>", member)

    def _would_hide_under_another_caller(self, site: CallSite) -> bool:
        """Says whether the path from this site's caller leads through a module that may also call it."""
        assert site.path and site.caller
        between: ModuleInfo | None = site.caller.member
        for name in site.path[:-1] if self._site_counts[site.member] > 1 else ():
            between = between.children.get(name) if between else None
            if between in self._called:
                return True
        return False

    def _node_in_own_model(self, member: ModuleInfo) -> _PathNode:
        if member.parent is not None:
            return self._node_in_own_model(member.parent).child(member.name, member)
        return self._models.setdefault(member, _PathNode(member, member))

    def _weights_in(self, member: ModuleInfo) -> Weights:
        """Gives the weights of a module and of all its descendants."""
        if not member.children:
            return member.weights
        if member not in self._weights:
            self._weights[member] = weights = dict(member.weights)  # stored first, since a child may hold its parent
            for child in member.children.values():
                weights |= self._weights_in(child)
        return self._weights[member]

    def _visit(
        self,
        node: _PathNode,
        path: str,
        depth: int,
        owner: _PathNode | None,
        counted: set[Hashable],
        ordered: list[tuple[_PathNode, str, int]],
    ) -> None:
        """Adds the nodes that were called to `ordered`. An uncalled module's weights go to the nearest of them."""
        member = node.sites[0].member if node.sites else node.member
        if node.sites:
            owner = node
            ordered.append((node, path, depth))
        if member is not None:
            if owner is not None and member.weights and (node.sites or member not in self._called):
                for key, size in member.weights.items():
                    owner.params += 0 if key in counted else size
                counted.update(member.weights)
            if node.sites:
                node.total_params = sum(self._weights_in(member).values())
        held = member.children if member else {}
        for name in (held | node.children) if node.children else held:
            if name in node.children or (owner is not None and held[name].parent is member):
                child = node.child(name, held.get(name))
                self._visit(child, f"{path}.{name}" if path else name, depth + 1, owner, counted, ordered)

    def _add_row(self, node: _PathNode, model: str, path: str, depth: int) -> None:
        sites = node.sites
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
                params=node.params,
                total_params=node.total_params,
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
    """Adds up the sites of one row, as of a layer that is called both through its model and on its own."""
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


def _sum_if_all_known(values: list[Amount | None]) -> Amount | None:
    known = [value for value in values if value is not None]
    return sum(known[1:], known[0]) if len(known) == len(values) else None


def _largest_known(values: Iterable[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)


def _numbered(name: str, uses: Counter[str]) -> str:
    """Tells models of one name apart, as "model", "model #2" and so on."""
    uses[name] += 1
    return name if uses[name] == 1 else f"{name} #{uses[name]}"


def spans_from(log: list[Any], home: int, started_at: float, row_of: dict[CallSite, int]) -> list[Span]:
    """Lists a profile's first calls one by one, for a timeline such as Perfetto's.

    `log` holds each call's site, start, end and thread, one after the other. Times are cut to microseconds.
    """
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
