"""What the layer tracer found."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from greenprof.results.records.layers import LayerRow, Span
from greenprof.results.records.notes import Note
from greenprof.tracing.flop_counter import FlopCount
from greenprof.tracing.layer_rows import LayerTable
from greenprof.tracing.modules.call_tree import CallSite, CallTree
from greenprof.tracing.modules.module_tree import ModuleInfo

if TYPE_CHECKING:
    from torch.nn import Module


@dataclass(frozen=True)
class LayerTrace:
    """Its tables are made when they are first asked for. It holds no module or tensor alive."""

    outside_s: float | None
    phases: dict[str, float]
    traced_share: float
    overhead_s: float
    notes: list[Note]
    formula_macs: int | None  # forward only, and only of the layers that have a formula
    counted: FlopCount | None
    calls: CallTree
    make_table: Callable[[], LayerTable]
    make_other_rows: Callable[[set[str]], list[LayerRow]]  # given the names that torch's models have taken
    make_spans: Callable[[dict[CallSite, int]], list[Span]]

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
        return self.make_table()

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
