"""The viewer as an ipywidgets widget. It holds all of its data, so it works while the kernel is busy or gone."""

from collections import deque

import anywidget
import traitlets

from greenprof.views.page import Page
from greenprof.views.renderers import html, viewer

# ipywidgets keeps a widget alive until it is closed. A closed panel gives way to the plain output beside it.
MOST_OPEN = 20
_open_panels: deque["ResultView"] = deque()


class ResultView(anywidget.AnyWidget):
    """Shows one page at a time. The open tab stays open when the page changes."""

    _esm = viewer.script() + "\nexport default { render: renderWidget };"
    _css = viewer.style()

    content = traitlets.Dict().tag(sync=True)

    def show(self, page: Page) -> None:
        self.content = {"headline": html.summary(page), "packed": viewer.pack(page.tabs)}

    def clear(self) -> None:
        self.content = {}


def of_tabs(packed: str) -> ResultView:
    """The panel under a headline that is already shown."""
    _open_panels.append(ResultView(content={"packed": packed}))
    while len(_open_panels) > MOST_OPEN:
        oldest = _open_panels.popleft()
        oldest.layout.close()
        oldest.close()
    return _open_panels[-1]
