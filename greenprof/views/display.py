"""Shows a result in IPython: HTML and a widget in a notebook, text in a terminal."""

import os
import platform
import sys
from collections.abc import Sequence
from typing import Any

from greenprof._util.shells import running_shell
from greenprof.results.embedding import MIME, pack
from greenprof.results.publishing import published
from greenprof.totals.spending import spendings_of
from greenprof.views.charts.base import safe
from greenprof.views.charts.drawing import DrawingError
from greenprof.views.page import Chart, Page
from greenprof.views.pages.registry import history_table, one_line, page_of, private_page_of
from greenprof.views.renderers import html, text, viewer

_VIEWER_METADATA = {MIME: {"viewer": True}}  # a report makes its own tabs, from the headline's data
_WIDGET_MIME = "application/vnd.jupyter.widget-view+json"


def in_notebook() -> bool:
    return getattr(running_shell(), "kernel", None) is not None


def show(result: Any) -> None:
    from IPython.display import display

    marks, result = _marks(result), published(result)
    page = page_of(result)
    # The headline is an output of its own, so that it shows at once, and wherever scripts cannot run.
    headline = {"text/html": html.style() + html.summary(page), "text/plain": text.render(page), **_data(result)}
    display(headline, metadata={MIME: marks} if marks else None, raw=True)
    if in_notebook() and page.tabs:
        _show_tabs(page)


def _show_tabs(page: Page) -> None:
    try:
        packed = viewer.pack(page.tabs)
    except KeyboardInterrupt:
        _show_viewer(viewer.pack(page.tabs, _not_drawn))
        raise
    _show_viewer(packed)


def _not_drawn(chart: Chart) -> viewer.Model:
    raise DrawingError("Drawing was stopped. To draw it, show the result again, as with `gp.runs()[-1]`.")


def _show_viewer(packed: str) -> None:
    """A plain output and its twin, a widget. The widget shows while it is alive, and the plain output otherwise."""
    from IPython.display import display

    twin = _twin(packed)
    rules = viewer.style() + (html.css("twins.css") if twin else "")
    content = f"<style>{rules}</style>{viewer.holder(packed)}{viewer.starter()}"
    markup = f'<div class="{"gp-twinned" if twin else "gp-single"}">{content}</div>'
    display({"text/html": markup, "text/plain": ""}, metadata=_VIEWER_METADATA, raw=True)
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


def show_briefly(result: Any) -> None:
    from IPython.display import display

    result = published(result)
    line = one_line(page_of(result))
    markup = f'<div style="font-size:11.5px;opacity:.7">{html.text(line)}</div>'
    display({"text/html": markup, "text/plain": line, **_data(result)}, metadata={MIME: {"brief": True}}, raw=True)


def show_summary(page: Page) -> None:
    from IPython.display import display

    display({"text/html": html.style() + html.summary(page), "text/plain": text.render(page)}, raw=True)


def _data(result: Any) -> dict[str, str]:
    """With this in the output, a report can be made from the saved notebook."""
    return {MIME: pack(result)} if in_notebook() else {}


def _marks(result: Any) -> dict[str, bool]:
    """A result that was only loaded to be looked at is no part of this notebook's total."""
    here = (platform.node(), os.getpid())
    makers = {(one.host, *one.process_ids[:1]) for one in spendings_of(result)}
    return {"made_elsewhere": True} if makers and here not in makers else {}


def as_text(result: Any) -> str:
    return text.render(page_of(result) if in_notebook() else private_page_of(result))


def charts_of(result: Any) -> dict[str, Any]:
    return {chart.title: chart.build().properties(title=safe(chart.title)) for chart in page_of(result).charts()}


def history_as_text(results: Sequence[Any]) -> str:
    return text.table(history_table(list(results)))


def history_as_html(results: Sequence[Any]) -> str:
    return html.standalone_table(history_table(list(results)))
