"""The ipywidgets controls that the comparison picker and the suite form share."""

import contextlib
from collections.abc import Callable, Iterator

import ipywidgets as widgets

from greenprof.errors import GreenprofError, describe
from greenprof.views import html
from greenprof.views.page import Note


@contextlib.contextmanager
def errors_shown_in(message: widgets.HTML) -> Iterator[None]:
    """Jupyter would hide a callback's error in a log."""
    try:
        yield
    except Exception as error:
        text = str(error) if isinstance(error, GreenprofError) else describe(error)
        message.value = html.wrap(html.note(Note(text, is_warning=True)))


def dropdown(description: str) -> widgets.Dropdown:
    return widgets.Dropdown(description=description, style={"description_width": "70px"}, layout={"width": "250px"})


def button(description: str, action: Callable[[], None]) -> widgets.Button:
    made = widgets.Button(description=description, layout={"width": "auto"})
    made.on_click(lambda _: action())
    return made
