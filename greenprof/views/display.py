"""Shows a result in IPython: HTML and a widget in a notebook, text in a terminal."""

import contextlib
import dataclasses
import os
import platform
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

from greenprof._util.shells import running_shell
from greenprof.results.embedding import MIME, pack
from greenprof.results.publishing import published
from greenprof.results.result import Result
from greenprof.totals.spending import spendings_of
from greenprof.views.charts.base import safe
from greenprof.views.charts.drawing import DrawingError
from greenprof.views.page import Chart, Page, Paragraph, Table, known_columns
from greenprof.views.pages.registry import one_line, page_of, private_page_of
from greenprof.views.renderers import html, text, viewer

_VIEWER_METADATA = {MIME: {"viewer": True}}  # a report makes its own tabs, from the headline's data
_WIDGET_MIME = "application/vnd.jupyter.widget-view+json"
_HISTORY_COLUMNS = "name status wall_s median_s cpu_s peak_rss_bytes energy_j energy_status macs created"
_EVERY_S = 2.0
_explained: set[str] = set()


def in_notebook() -> bool:
    return getattr(running_shell(), "kernel", None) is not None


def show(result: Result) -> None:
    """Displays a result's headline, and in a notebook its tabs."""
    from IPython.display import display

    marks, result = _marks(result), published(result)
    page = _explaining_sensors_once(page_of(result))
    # The headline is an output of its own, so that it shows at once, and wherever scripts cannot run.
    sensor = html.wrap(html.note(Paragraph(page.missing_sensor))) if page.missing_sensor else ""
    markup = html.style() + html.summary(page) + sensor
    headline = {"text/html": markup, "text/plain": text.as_text(page), **_data(result)}
    display(headline, metadata={MIME: marks} if marks else None, raw=True)
    if in_notebook() and page.tabs:
        _show_tabs(page)


def _explaining_sensors_once(page: Page) -> Page:
    """Leaves out why there is no energy sensor, if an earlier panel in this kernel has said so."""
    if not page.missing_sensor or page.missing_sensor in _explained:
        return dataclasses.replace(page, missing_sensor="")
    _explained.add(page.missing_sensor)
    return page


def _show_tabs(page: Page) -> None:
    from IPython.display import DisplayHandle

    handle, waiting = DisplayHandle(), html.wrap('<div class="gp-dim">Drawing the tabs…</div>')
    handle.display({"text/html": waiting, "text/plain": ""}, metadata=_VIEWER_METADATA, raw=True)
    try:
        packed = viewer.pack(page)
    except KeyboardInterrupt:
        _show_viewer(viewer.pack(page, _not_drawn), handle)
        raise
    _show_viewer(packed, handle)


def _not_drawn(chart: Chart, is_alone: bool) -> viewer.Model:
    raise DrawingError("Drawing was stopped. To draw it, show the result again, as with `gp.runs()[-1]`.")


def _show_viewer(packed: str, handle: Any) -> None:
    """Displays the tabs twice. A widget shows while it is alive, and its twin, a plain output, otherwise."""
    from IPython.display import display

    twin = _twin(packed)
    rules = viewer.style() + (html.css("twins.css") if twin else "")
    content = f"<style>{rules}</style>{viewer.mount_point(packed)}{viewer.starter()}"
    markup = f'<div class="{"gp-twinned" if twin else "gp-single"}">{content}</div>'
    handle.update({"text/html": markup, "text/plain": ""}, metadata=_VIEWER_METADATA, raw=True)
    if twin:
        display({_WIDGET_MIME: twin, "text/plain": ""}, metadata=_VIEWER_METADATA, raw=True)


def _twin(packed: str) -> dict[str, Any] | None:
    # Colab and VS Code keep outputs apart, so neither twin could hide the other.
    if "google.colab" in sys.modules or "VSCODE_PID" in os.environ or "VSCODE_CWD" in os.environ:
        return None
    try:
        from greenprof.views import widgets
    except ImportError:  # the plain output does all that the widget does
        return None
    return {"version_major": 2, "version_minor": 0, "model_id": widgets.of_tabs(packed).model_id}


def show_briefly(result: Result) -> None:
    """Displays a result as one line."""
    from IPython.display import display

    result = published(result)
    line = one_line(page_of(result))
    markup = f'<div style="font-size:11.5px;opacity:.7">{html.text(line)}</div>'
    display({"text/html": markup, "text/plain": line, **_data(result)}, metadata={MIME: {"brief": True}}, raw=True)


def show_summary(page: Page) -> None:
    """Displays a page without its tabs."""
    from IPython.display import display

    display(
        {"text/html": html.style() + html.summary(page, has_tabs=False), "text/plain": text.as_text(page)}, raw=True
    )


def _data(result: Result) -> dict[str, str]:
    """Gives the part of an output from which a report can be made, once the notebook has been saved."""
    return {MIME: pack(result)} if in_notebook() else {}


def _marks(result: Result) -> dict[str, bool]:
    """Marks a result that was only loaded to be looked at, and so is no part of this notebook's total."""
    here = (platform.node(), os.getpid())
    makers = {(one.host, *one.process_ids[:1]) for one in spendings_of(result)}
    return {"made_elsewhere": True} if makers and here not in makers else {}


def as_text(result: Result) -> str:
    """Gives a result's headline as text. Only outside a notebook does it keep hosts' names and whole paths."""
    return text.as_text(page_of(result) if in_notebook() else private_page_of(result))


def charts_of(result: Result) -> dict[str, Any]:
    return {chart.title: chart.build().properties(title=safe(chart.title)) for chart in page_of(result).charts()}


def history(results: Sequence[Result], *, as_html: bool) -> str:
    """Gives the table that `runs()` shows, as HTML or as text."""
    rows = [{column: getattr(result, column, None) for column in _HISTORY_COLUMNS.split()} for result in results]
    table = Table("", known_columns(_HISTORY_COLUMNS.split(), rows), published(rows))
    return html.style() + html.wrap(html.table_html(table)) if as_html else text.table(table)


def _pictures(page: Page) -> str:
    pictures = []
    with contextlib.suppress(DrawingError):  # the finished result's panel says why
        for chart in page.charts():
            image = viewer.as_image(chart)["svg"]
            pictures.append(f'<div>{html.heading(chart.title)}<div class="gp-chart">{image}</div></div>')
    return html.wrap(f'<div class="gp-charts">{"".join(pictures)}</div>')


class Live:
    """Shows a result in a notebook while it is being made.

    Set `result` at the end. It is shown after the cell, unless it is the cell's value.
    """

    def __init__(self) -> None:
        self.result: Any = None
        self._is_on = sys.modules.get("IPython") is not None and in_notebook()
        self._handle: Any = None
        self._next_at = 0.0

    def __enter__(self) -> Self:
        return self

    def update(self, make: Callable[[], Any]) -> None:
        """Shows what `make` gives, unless the last update was too recent."""
        if not self._is_on or time.perf_counter() < self._next_at:
            return
        from IPython.display import DisplayHandle

        page = page_of(make())
        markup = f"<style>{viewer.style()}</style>{html.summary(page, has_tabs=False)}{_pictures(page)}"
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
                    show(self.result)

            events.register("post_run_cell", after_cell)
