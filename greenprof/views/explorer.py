"""A long table as widgets. The kernel filters and sorts, and sends one page of rows at a time."""

import dataclasses
from typing import Any

import ipywidgets as widgets

from greenprof.results.frames import PlainRow as Row
from greenprof.views import html
from greenprof.views.page import Explorer, Grid

PAGE_ROWS = 12


class ExplorerWidget(widgets.VBox):
    def __init__(self, explorer: Explorer, layout: widgets.Layout) -> None:
        self._explorer, self._first_row = explorer, 0
        self._filter = widgets.Text(placeholder="Filter by name or type", layout=layout)
        self._sort = widgets.Dropdown(description="Sort by", style={"description_width": "initial"}, layout=layout)
        self._group = widgets.Checkbox(description="Group by type", indent=False, layout=layout)
        self._previous = widgets.Button(description="‹", tooltip="Previous rows", layout=layout)
        self._next = widgets.Button(description="›", tooltip="Next rows", layout=layout)
        self._table = widgets.HTML(layout=layout)
        controls = [self._filter, self._sort, *([self._group] if explorer.grouped else [])]
        bar = widgets.HBox([*controls, self._previous, self._next], layout=layout).add_class("gp-controls")
        heading = widgets.HTML(html.wrap(html.heading(explorer.grid.title)), layout=layout)
        super().__init__([heading, bar, self._table], layout=layout)
        self._offer_columns()
        self._group.observe(self._offer_columns, "value")
        self._filter.observe(self._show_first_page, "value")
        self._sort.observe(self._show_first_page, "value")
        self._previous.on_click(lambda _: self._show(self._first_row - PAGE_ROWS))
        self._next.on_click(lambda _: self._show(self._first_row + PAGE_ROWS))

    @property
    def _grid(self) -> Grid:
        return self._explorer.grouped if self._group.value and self._explorer.grouped else self._explorer.grid

    def _offer_columns(self, change: Any = None) -> None:
        chosen, grid = self._sort.value, self._grid
        self._sort.options = [("Default order", ""), *zip(grid.headings(), grid.columns, strict=True)]
        self._sort.value = chosen if chosen in grid.columns else ""
        self._show(0)

    def _show_first_page(self, change: Any) -> None:
        self._show(0)

    def _matching_rows(self) -> list[Row]:
        grid, wanted, column = self._grid, self._filter.value.strip().lower(), self._sort.value
        rows = [
            row
            for row in grid.rows
            if not wanted or any(isinstance(row.get(c), str) and wanted in row[c].lower() for c in grid.columns)
        ]
        if column not in grid.columns:
            return rows
        known = [row for row in rows if row.get(column) is not None]
        known.sort(key=lambda row: row[column], reverse=grid.is_numeric()[grid.columns.index(column)])
        return known + [row for row in rows if row.get(column) is None]

    def _show(self, first_row: int) -> None:
        rows = self._matching_rows()
        self._first_row = first_row = max(0, first_row) if first_row < len(rows) else 0
        page = rows[first_row : first_row + PAGE_ROWS]
        footer = f"Rows {first_row + 1:,} to {first_row + len(page):,} of {len(rows):,}" if rows else "No match."
        self._table.value = html.wrap(html.table(dataclasses.replace(self._grid, title="", rows=page, footer=footer)))
        self._previous.disabled = first_row == 0
        self._next.disabled = first_row + PAGE_ROWS >= len(rows)
