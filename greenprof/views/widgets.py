"""Defines the viewer as a widget, and the controls that forms share. They work with ipywidgets 7 and 8."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import anywidget
import ipywidgets as widgets
import traitlets

from greenprof._util.privacy import masked
from greenprof.errors import FileError, GreenprofError, describe
from greenprof.views.page import Page, Paragraph
from greenprof.views.renderers import html, viewer

# ipywidgets keeps a widget alive until it is closed. A closed panel gives way to the plain output beside it.
MOST_OPEN = 20
_open_panels: deque["ResultView"] = deque()
Control = TypeVar("Control", bound=widgets.DOMWidget)


class ResultView(anywidget.AnyWidget):
    """Shows one page at a time. It holds all of its data, so it works while the kernel is busy or gone."""

    _esm = viewer.script() + "\nexport default { render: renderWidget };"
    _css = viewer.style()

    content = traitlets.Dict().tag(sync=True)

    def show(self, page: Page) -> None:
        self.content = {"headline": html.summary(page), "packed": viewer.pack(page)}

    def clear(self) -> None:
        self.content = {}


def of_tabs(packed: str) -> ResultView:
    """Makes the widget for the tabs under a headline that is already shown, and closes the oldest ones."""
    _open_panels.append(ResultView(content={"packed": packed}))
    while len(_open_panels) > MOST_OPEN:
        oldest = _open_panels.popleft()
        oldest.layout.close()
        oldest.close()
    return _open_panels[-1]


class Message(widgets.HTML):
    """Shows what the last action had to say. It takes no room while it is empty."""

    def say(self, *texts: str, is_warning: bool = False) -> None:
        notes = "".join(html.note(Paragraph(masked(text), is_warning=is_warning)) for text in texts)
        self.value = notes and html.wrap(notes)

    @contextlib.contextmanager
    def showing_errors(self) -> Iterator[None]:
        """Shows whatever the block raises. Jupyter would hide a callback's error in a log."""
        self.say()
        try:
            yield
        except KeyboardInterrupt:
            self.say("It was interrupted.", is_warning=True)
        except Exception as error:
            self.say(str(error) if isinstance(error, GreenprofError) else describe(error), is_warning=True)


class Button(anywidget.AnyWidget):
    """Runs an action, and disables itself meanwhile. The kernel could not disable an ipywidgets button in time."""

    _esm = html.asset("controls/button.js")
    label = traitlets.Unicode().tag(sync=True)
    is_main = traitlets.Bool().tag(sync=True)

    def __init__(self, label: str, action: Callable[[], None], *, is_main: bool = False) -> None:
        super().__init__(label=label, is_main=is_main)
        self._action = action
        self.on_msg(lambda *_: self.click())

    def click(self) -> None:
        try:
            self._action()
        finally:
            self.send({})


class Upload(anywidget.AnyWidget):
    """Sends files to the kernel. It replaces `FileUpload`, whose Python and JavaScript do not match in Colab."""

    _esm = html.asset("controls/upload.js")
    label = traitlets.Unicode().tag(sync=True)
    accept = traitlets.Unicode().tag(sync=True)
    multiple = traitlets.Bool().tag(sync=True)

    def __init__(
        self, label: str, take: Callable[[Mapping[str, bytes]], None], message: Message, **traits: Any
    ) -> None:
        super().__init__(label=label, **traits)
        self._take, self._message = take, message
        self.on_msg(self._receive)

    def _receive(self, _: object, content: Mapping[str, Any], buffers: Sequence[memoryview]) -> None:
        with self._message.showing_errors():
            if not content["fits"]:
                raise FileError(f"That is too much to upload at once: {', '.join(content['names'])}.")
            self._take(dict(zip(content["names"], map(bytes, buffers), strict=True)))


class Checklist(anywidget.AnyWidget):
    """Lists options to tick. `value` holds the names of those that are ticked."""

    _esm = html.asset("controls/checklist.js")
    label = traitlets.Unicode().tag(sync=True)
    options = traitlets.List(traitlets.Dict()).tag(sync=True)
    value = traitlets.List(traitlets.Unicode()).tag(sync=True)
    disabled = traitlets.Bool().tag(sync=True)


def option(name: str, *details: str, created: str | None = None) -> dict[str, object]:
    """Makes a row of a `Checklist`. `created` is an ISO time, which is shown in the browser's time zone."""
    return {"name": name, "details": list(details), "created": created}


def field(control: Control, *, is_wide: bool = False) -> Control:
    """Puts an ipywidgets control's description above it, and lets it share a row's width."""
    control.add_class("gp-field")
    if is_wide:
        control.add_class("gp-wide")
    return control


def dropdown(description: str) -> widgets.Dropdown:
    return field(widgets.Dropdown(description=description))


def row(*controls: widgets.Widget) -> widgets.Box:
    return widgets.HBox(controls).add_class("gp-form-row")


def section(*controls: widgets.Widget) -> widgets.Box:
    """Stacks controls as one part of a form."""
    return widgets.VBox(controls).add_class("gp-form-section")


def hint(text: str) -> str:
    """Renders a line of help under a control."""
    return html.wrap(f'<span class="gp-form-hint">{html.text(masked(text))}</span>') if text else ""


def set_visible(control: widgets.DOMWidget, is_visible: bool) -> None:
    control.layout.display = None if is_visible else "none"


class TitledForm(widgets.VBox):
    """Stacks controls under a title and a caption."""

    def __init__(self, title: str, caption: str, controls: Sequence[widgets.Widget]) -> None:
        style = f"{html.style()}<style>{html.asset('controls.css')}</style>"
        heading = f'<div class="gp-form-title" role="heading" aria-level="2">{html.text(title)}</div>'
        super().__init__([widgets.HTML(style + heading + hint(caption)), *controls])
        self.add_class("gp-form")
