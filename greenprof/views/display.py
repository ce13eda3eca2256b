"""Shows a result in IPython: HTML and widgets in a notebook, text in a terminal."""

from collections.abc import Sequence
from typing import Any

from greenprof.errors import describe
from greenprof.results.embedding import MIME, pack
from greenprof.views import html, text
from greenprof.views.page import Grid
from greenprof.views.pages import headline, history_table, page_of


def in_notebook() -> bool:
    from IPython.core.getipython import get_ipython

    return getattr(get_ipython(), "kernel", None) is not None


def show(result: Any) -> None:
    from IPython.display import display

    page = page_of(result)
    # The summary is an output of its own: a widget's fallback is not shown when its kernel has gone.
    display(
        {"text/html": html.style() + html.summary(page), "text/plain": text.render(page), **_data(result)}, raw=True
    )
    if in_notebook():
        try:
            from greenprof.views.panel import Panel
        except ImportError as error:
            print(f"The tabs are left out ({describe(error)}). Run: pip install ipywidgets")
        else:
            display(Panel(page.tabs))


def show_briefly(result: Any) -> None:
    from IPython.display import display

    line = headline(result)
    markup = f'<div style="font-size:11.5px;opacity:.7">{html.text(line)}</div>'
    display({"text/html": markup, "text/plain": line, **_data(result)}, metadata={MIME: {"brief": True}}, raw=True)


def show_table(grid: Grid) -> None:
    from IPython.display import display

    display({"text/html": html.standalone_table(grid), "text/plain": text.table(grid)}, raw=True)


def _data(result: Any) -> dict[str, str]:
    """With this in the output, a report can be made from the saved notebook."""
    return {MIME: pack(result)} if in_notebook() else {}


def as_text(result: Any) -> str:
    return text.render(page_of(result))


def history_as_text(results: Sequence[Any]) -> str:
    return text.table(history_table(list(results)))


def history_as_html(results: Sequence[Any]) -> str:
    return html.standalone_table(history_table(list(results)))
