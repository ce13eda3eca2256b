"""A page's tabs as ipywidgets. Each is built when it is first opened."""

import itertools
from collections import deque
from typing import Any

import ipywidgets as widgets

from greenprof.errors import describe
from greenprof.results.history import HISTORY_LENGTH
from greenprof.views import charts, html
from greenprof.views.explorer import ExplorerWidget
from greenprof.views.page import Block, Chart, Explorer, Note, Page, Tab

_open_panels: deque[widgets.Widget] = deque()


class Panel(widgets.Tab):
    def __init__(self, tabs: list[Tab], selected: int = 0) -> None:
        self._unbuilt = dict(enumerate(tabs))
        layout = widgets.Layout()  # shared, since each one adds 1.5 kB to a saved notebook
        boxes = [widgets.VBox(layout=layout) for _ in tabs]
        super().__init__(boxes, titles=[tab.title for tab in tabs], layout=layout, selected_index=selected)
        self.add_class("gp-panel")
        self.observe(self._build_selected, "selected_index")
        self._build_selected()
        # ipywidgets keeps every widget alive until it is closed.
        _open_panels.append(self)
        while len(_open_panels) > HISTORY_LENGTH:
            close(_open_panels.popleft())

    def _build_selected(self, change: Any = None) -> None:
        if (tab := self._unbuilt.pop(self.selected_index, None)) is None:
            return
        box = self.children[self.selected_index]
        try:
            box.children = _widgets_of(tab.build(), self.layout)
        except Exception as error:  # Jupyter would hide it in a log, and leave the tab blank
            note = Note(f"This tab cannot be drawn ({describe(error)}).", is_warning=True)
            box.children = _widgets_of([note], self.layout)

    def __repr__(self) -> str:
        return f"(Tabs in a running notebook: {', '.join(self.titles)})"


class ResultView(widgets.VBox):
    """A place inside a widget that shows one page at a time, its headline and its tabs. The open tab stays open."""

    def show(self, page: Page) -> None:
        selected = self.children[1].selected_index if self.children else 0
        self.clear()
        self.children = [widgets.HTML(html.summary(page)), Panel(page.tabs, min(selected, len(page.tabs) - 1))]

    def clear(self) -> None:
        for child in self.children:
            close(child)
        self.children = []


def close(widget: widgets.Widget) -> None:
    for part in [
        *getattr(widget, "children", ()),
        getattr(widget, "layout", None),
        getattr(widget, "style", None),
    ]:
        if isinstance(part, widgets.Widget):
            close(part)
    widget.close()


def _widgets_of(blocks: list[Block], layout: widgets.Layout) -> list[widgets.Widget]:
    """Neighbouring text shares one widget, since each adds over 1 kB to a saved notebook."""
    parts: list[Any] = []
    for block in blocks:
        if isinstance(block, Chart):
            parts += filter(None, [html.heading(block.title, block.caption), _chart(block, layout)])
        else:
            parts.append(ExplorerWidget(block, layout) if isinstance(block, Explorer) else html.plain_block(block))
    made: list[widgets.Widget] = []
    for is_text, group in itertools.groupby(parts, lambda part: isinstance(part, str)):
        members = list(group)
        made += [widgets.HTML(html.wrap("".join(members)), layout=layout)] if is_text else members
    return made


def _chart(chart: Chart, layout: widgets.Layout) -> widgets.Widget:
    spec = charts.specification(chart.draw())
    bundle = {"application/vnd.vegalite.v5+json": spec, "image/svg+xml": charts.image(spec)}
    metadata = {"application/vnd.vegalite.v5+json": {"embed_options": {"actions": False, "renderer": "svg"}}}
    return widgets.Output(
        outputs=({"output_type": "display_data", "data": bundle, "metadata": metadata},), layout=layout
    )
