"""A result that fills in while it is being made. Outside a notebook this does nothing."""

import contextlib
import sys
import time
from collections.abc import Callable
from typing import Any, Self

from greenprof.views import display
from greenprof.views.charts.drawing import DrawingError
from greenprof.views.page import Page
from greenprof.views.pages.registry import page_of
from greenprof.views.renderers import html, viewer

_EVERY_S = 2.0


def _pictures(page: Page) -> str:
    pictures = []
    with contextlib.suppress(DrawingError):  # the finished result's panel says why
        for chart in page.charts():
            image = viewer.as_image(chart)["svg"]
            pictures.append(f'<div>{html.heading(chart.title)}<div class="gp-chart">{image}</div></div>')
    return html.wrap(f'<div class="gp-charts">{"".join(pictures)}</div>')


class Live:
    """Set `result` at the end. It is shown after the cell, unless it is the cell's value."""

    def __init__(self) -> None:
        self.result: Any = None
        self._is_on = sys.modules.get("IPython") is not None and display.in_notebook()
        self._handle: Any = None
        self._next_at = 0.0

    def __enter__(self) -> Self:
        return self

    def update(self, make: Callable[[], Any]) -> None:
        if not self._is_on or time.perf_counter() < self._next_at:
            return
        from IPython.display import DisplayHandle

        page = page_of(make())
        markup = f"<style>{viewer.style()}</style>{html.summary(page)}{_pictures(page)}"
        data = {"text/html": markup, "text/plain": "Running…"}
        is_first, self._handle = self._handle is None, self._handle or DisplayHandle()
        (self._handle.display if is_first else self._handle.update)(data, raw=True)
        self._next_at = time.perf_counter() + _EVERY_S

    def __exit__(self, *exception: Any) -> None:
        if self._handle:
            self._handle.update({}, raw=True)
        if self._is_on and self.result is not None:
            events = sys.modules["IPython"].get_ipython().events

            def after_cell(outcome: Any) -> None:
                events.unregister("post_run_cell", after_cell)
                if outcome is None or outcome.result is not self.result:
                    display.show(self.result)

            events.register("post_run_cell", after_cell)
