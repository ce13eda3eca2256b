"""Renders a notebook's outputs for a report: printed text, rich data, plots and widgets."""

import contextlib
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterator
from html import escape
from pathlib import Path
from typing import Any

from nbconvert.filters import Highlight2HTML, ansi2html, strip_ansi
from nbformat import NotebookNode, from_dict

from greenprof.reports import cleaning, markdown
from greenprof.reports.cleaning import IMAGE_TYPES, PLACEHOLDER_MIME, Pictures, data_url, placeholder
from greenprof.reports.markdown import Typesetter
from greenprof.results.migrations import own_widget
from greenprof.views.renderers import viewer

_SAYS_NOTHING = re.compile(r"(<[\w.]+( object)?( at 0x[0-9a-fA-F]+)?>)?")
_SETS_COLOURS = re.compile(r'style="[^"]*(color|background)|<svg|<font')
_SCRIPT = "This output's script is left out, since a report runs none."
_PLOTLY = "application/vnd.plotly.v1+json"
_ERASE_LINE = re.compile(r"\x1b\[[02]?K")
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_WIDGET_STATE = "application/vnd.jupyter.widget-state+json"
_REFERENCE = "IPY_MODEL_"
_PROGRESS_TEXT = re.compile(r"\d+%\|.*\||\[00:00[,<]")
_SETTING = re.compile(r"(Bounded)?(Int|Float)\w*|Checkbox|ToggleButton|Text|Textarea|Combobox")  # never a Password
_OWN_WIDGETS = {
    "picker": "The widget for comparing results works only in a running notebook. "
    "To put a comparison in a report, show it in a cell: gp.compare([first, second]).",
    "suite form": "The form for running suites works only in a running notebook. "
    'To put a suite in a report, run it in a cell: gp.suite("suite.yaml").',
}


class OutputRenderer:
    """Renders one notebook's Markdown cells and outputs as HTML that runs and loads nothing."""

    def __init__(self, notebook: Any, folder: Path) -> None:
        self._folder, self._typesetter = folder, Typesetter()
        self._widgets = _WidgetRenderer(notebook, self._clean, self._outputs)

    def markdown_cell(self, cell: Any) -> str:
        markup = markdown.as_html(cell.source, self._typesetter)
        cleaned = cleaning.clean(markup, Pictures(self._folder, cell.get("attachments", {})))
        return cleaned + (placeholder("A script is left out.") if cleaning.has_script(markup) else "")

    def output(self, output: Any) -> str:
        if output.output_type == "stream":
            return _boxed(_printed(output.text), "nb-stderr" if output.name == "stderr" else "")
        if output.output_type == "error":
            text = "\n".join(output.traceback) or f"{output.ename}: {output.evalue}"
            return _boxed(_printed(text), "nb-error")
        data = output.get("data", {})
        if PLACEHOLDER_MIME in data:
            return _boxed(placeholder(data[PLACEHOLDER_MIME]))
        if _WIDGET_VIEW in data:
            view = self._widgets.view(data[_WIDGET_VIEW].get("model_id"), data.get("text/plain", ""))
            if view is not None:
                return _boxed(view)
        return _altair_chart(data) or self._rich(data, output.get("metadata", {}))

    def _rich(self, data: dict[str, Any], metadata: dict[str, Any]) -> str:
        """Renders the richest form of an output that a report can show, in Jupyter's order."""
        markup, picture = data.get("text/html", ""), _picture(data, metadata)
        has_script = cleaning.has_script(markup)
        if not picture and (missing := _plot_placeholder(data)):
            return _boxed(missing)
        if "-repr-fallback" in markup and "text/plain" in data:  # scikit-learn and xarray mark their plain form so
            return _boxed(_printed(data["text/plain"]) + placeholder("This output's diagram is left out."))
        if markup and not (has_script and picture) and not cleaning.is_blank(cleaned := self._html(markup)):
            # Colours that an output sets for itself were chosen for a light page.
            shown = _boxed(cleaned, "nb-paper" if _SETS_COLOURS.search(cleaned) else "")
            return shown + _boxed(placeholder(_SCRIPT)) * has_script
        if "text/markdown" in data:
            return _boxed(self._clean(markdown.as_html(data["text/markdown"], self._typesetter)), "nb-text")
        if "text/latex" in data:
            return _boxed(self._latex(data["text/latex"]))
        if picture:
            return _boxed(picture, "nb-picture")
        if "application/json" in data:
            text = json.dumps(data["application/json"], indent=2, ensure_ascii=False)
            return _boxed(Highlight2HTML("json")(text))
        return _boxed(_plain(data, has_script=has_script))

    def _html(self, markup: str) -> str:
        has_opted_out = "mathjax_ignore" in markup or "tex2jax_ignore" in markup
        return self._clean(markup if has_opted_out else self._typesetter.in_html(markup))

    def _latex(self, text: str) -> str:
        markup = self._typesetter.in_text(text)
        if markup == escape(text) and "\\" in text:  # a formula that was given without its delimiters
            markup = self._typesetter.formula(text, is_block=True)
        return self._clean(markup)

    def _clean(self, markup: str) -> str:
        return cleaning.clean(markup, Pictures(self._folder))

    def _outputs(self, outputs: list[Any]) -> str:
        return "".join(map(self.output, joined_streams([from_dict(output) for output in outputs])))


def _boxed(content: str, kind: str = "") -> str:
    return f'<div class="{f"nb-out {kind}".strip()}">{content}</div>' if content else ""


def _picture(data: dict[str, Any], metadata: dict[str, Any]) -> str:
    kind = next((kind for kind in IMAGE_TYPES if kind in data), None)
    if kind is None:
        return ""
    given = metadata | metadata.get(kind, {})
    size = "".join(f' {side}="{escape(str(given[side]))}"' for side in ("width", "height") if side in given)
    description = escape(given.get("alt") or data.get("text/plain", ""))
    return f'<img alt="{description}"{size} src="{escape(data_url(kind, data[kind]))}">'


def _plain(data: dict[str, Any], *, has_script: bool) -> str:
    """Gives the output's text, and a word on the richer form that Jupyter would have shown."""
    text, richer = data.get("text/plain", ""), [kind for kind in data if kind not in ("text/plain", "text/html")]
    if _WIDGET_VIEW in data:
        name = re.match(r"\w+(?=\()", text)
        return placeholder(f"A widget{f' ({name[0]})' if name else ''} works only in a running notebook.")
    is_bare_repr = len(data) > 1 and _SAYS_NOTHING.fullmatch(text)
    shown = "" if is_bare_repr else _printed(text)
    if has_script or "application/javascript" in data:
        return shown + placeholder(_SCRIPT)
    if richer and (not shown or text.startswith("<")):  # such as "<Figure size 640x480>" for a PDF
        return shown + placeholder(f"An output of type {richer[0]} is left out.")
    return shown


def _altair_chart(data: dict[str, Any]) -> str | None:
    """Renders an Altair chart with the report's own Vega-Lite. It gives None for one that loads data, or no chart."""
    spec = next((value for kind, value in data.items() if kind.startswith("application/vnd.vegalite.")), None)
    markup = str(data.get("text/html", ""))
    if spec is None and "altair-viz" in markup and (start := markup.rfind("})({")) >= 0:
        with contextlib.suppress(ValueError):
            spec = json.JSONDecoder().raw_decode(markup, start + 3)[0]
    if not isinstance(spec, dict) or _names_an_address(spec) or "url(" in json.dumps(spec).lower():
        return None
    own = {key: value for key, value in spec.items() if key not in ("$schema", "usermeta")}
    return viewer.chart_mount_point({"background": "white"} | own)


def _names_an_address(part: object) -> bool:
    if isinstance(part, dict):  # the data may have a column called "url", which loads nothing
        rest = (value for key, value in part.items() if key not in ("datasets", "values"))
        return "url" in part or any(map(_names_an_address, rest))
    return isinstance(part, list) and any(map(_names_an_address, part))


def _plot_placeholder(data: dict[str, Any]) -> str | None:
    """Says what a plot that cannot be drawn was, and how to have it in a report."""
    markup = str(data.get("text/html", ""))
    if _PLOTLY in data or "plotly-graph-div" in markup:
        advice = 'To have it in a report, show it as a picture: fig.show("png").'
        return placeholder(f"{_plotly_name(data.get(_PLOTLY, {}))} is left out, since it needs a script. {advice}")
    if "altair-viz" in markup or any(kind.startswith("application/vnd.vegalite.") for kind in data):
        return placeholder("An Altair chart is left out, since it loads data or pictures from an address.")
    return None


def _plotly_name(figure: dict[str, Any]) -> str:
    title = figure.get("layout", {}).get("title") or ""
    title = re.sub(r"<[^>]*>", " ", title.get("text", "") if isinstance(title, dict) else title).strip()
    kinds = ", ".join(dict.fromkeys(trace.get("type", "scatter") for trace in figure.get("data", [])))
    return (f'The Plotly figure "{title}"' if title else "A Plotly figure") + (f" ({kinds})" if kinds else "")


def joined_streams(outputs: list[Any]) -> Iterator[Any]:
    """Joins neighbouring outputs of one stream. Each flush may be an output, and a line be redrawn across many."""
    visible = (output for output in outputs if output.get("data") != {})  # a display that was cleared
    for name, group in itertools.groupby(visible, lambda output: output.get("name")):
        if name is None:
            yield from group
        else:
            yield NotebookNode(output_type="stream", name=name, text="".join(output.text for output in group))


def _printed(text: str) -> str:
    """Renders printed text as it stands once every line has been redrawn for the last time."""
    # nbconvert's own preprocessor erases a line at a carriage return, where Jupyter writes over it.
    lines = (_redrawn(line) if "\r" in line or "\b" in line else line for line in text.split("\n"))
    shown = "\n".join(lines)
    return f"<pre>\n{ansi2html(shown)}</pre>" if shown.strip() else ""  # a browser drops the first line break


def _redrawn(line: str) -> str:
    shown = ""
    for draft in map(_backspaced, line.split("\r")):
        if _ERASE_LINE.search(draft):
            shown = draft
        elif draft:
            width = len(strip_ansi(draft))
            shown = draft + strip_ansi(shown)[width:] if width else draft + shown
    return shown


def _backspaced(text: str) -> str:
    kept = ""
    for written, backspaces in re.findall("([^\b]*)(\b*)", text):
        kept += written
        if backspaces:
            kept = kept[: -len(backspaces)]
    return kept


def add_widget_state(notebook: Any) -> None:
    """Adds the kernel's widgets to a notebook's metadata. JupyterLab saves none unless it is told to."""
    if "ipywidgets" not in sys.modules:
        return
    from ipywidgets import Widget, widget_serialization
    from ipywidgets.embed import dependency_state

    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    names = [
        f"{_REFERENCE}{o.data[_WIDGET_VIEW].get('model_id')}" for o in outputs if _WIDGET_VIEW in o.get("data", {})
    ]
    live = [widget for widget in widget_serialization["from_json"](names, None) if isinstance(widget, Widget)]
    state = _models(notebook)
    for widget in live:
        with contextlib.suppress(Exception):  # another library's widget may fail to say, and then has a placeholder
            state |= dependency_state(widget, drop_defaults=False)
    notebook.metadata["widgets"] = {_WIDGET_STATE: {"state": state}}


def _models(notebook: Any) -> dict[str, Any]:
    """Gives the saved widgets by id. The notebook format does not define that metadata, so it may be anything."""
    with contextlib.suppress(LookupError, AttributeError, TypeError, ValueError):
        saved = notebook.metadata["widgets"][_WIDGET_STATE]
        return dict(saved.get("state", saved))  # Colab leaves out a level
    return {}


class _WidgetRenderer:
    """Renders ipywidgets as they last stood. An output holds only their first text, which for a progress bar is 0%."""

    def __init__(self, notebook: Any, clean: Callable[[str], str], outputs: Callable[[list[Any]], str]) -> None:
        self._models, self._clean, self._outputs = _models(notebook), clean, outputs

    def view(self, model_id: str, text: str) -> str | None:
        """Renders a widget whose output has this plain `text`, or gives None if nothing is known of it."""
        if own := own_widget(text):
            return placeholder(_OWN_WIDGETS[own]) if own in _OWN_WIDGETS else ""
        if model_id in self._models:
            return self._widget(model_id)
        if _PROGRESS_TEXT.search(text):
            return placeholder("A progress bar is left out, since the notebook does not hold its last state.")
        return None

    def _widget(self, reference: str) -> str:
        model = self._model(reference)
        kind, state = model.get("model_name", "").removesuffix("Model"), model.get("state", {})
        layout = self._model(state.get("layout") or "").get("state", {})
        if not model or layout.get("visibility") == "hidden" or layout.get("display") == "none":
            return ""
        if "children" in state:
            children = "".join(f"<div>{part}</div>" for part in map(self._widget, state["children"]) if part)
            return f'<div class="{"nb-row" if kind == "HBox" else "nb-column"}">{children}</div>' if children else ""
        if kind == "Output":
            return self._outputs(state.get("outputs", []))
        content = self._content(kind, state)
        if content is None:
            return placeholder(f"A widget ({state.get('description') or kind}) works only in a running notebook.")
        return f"{escape(state.get('description') or '')} {content}".strip()

    def _content(self, kind: str, state: dict[str, Any]) -> str | None:
        value = state.get("value")
        if kind in ("HTML", "HTMLMath"):
            return self._clean(value or "")
        if kind == "Label":
            return escape(value or "")
        if kind.endswith("Progress"):
            low, mood = state.get("min", 0), " nb-failed" * (state.get("bar_style") == "danger")
            done, total = float((value or 0) - low), float(state.get("max", 100) - low)
            return f'<progress class="nb-progress{mood}" value="{done}" max="{total}"></progress>'
        if isinstance(index := state.get("index"), int) and "_options_labels" in state:
            return f"<code>{escape(state['_options_labels'][index])}</code>"
        return f"<code>{escape(str(value))}</code>" if _SETTING.fullmatch(kind) and value is not None else None

    def _model(self, reference: str) -> dict[str, Any]:
        return self._models.get(reference.removeprefix(_REFERENCE), {})
