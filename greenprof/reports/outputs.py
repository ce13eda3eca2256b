"""Chooses the richest form of each output that a report can show, in Jupyter's order."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from nbconvert.filters import Highlight2HTML, ansi2html, strip_ansi
from nbformat import NotebookNode, from_dict

from greenprof.reports import cleaning, images, markdown, widgets
from greenprof.reports.images import placeholder
from greenprof.reports.markdown import Typesetter
from greenprof.views.renderers import document

_SAYS_NOTHING = re.compile(r"(<[\w.]+( object)?( at 0x[0-9a-fA-F]+)?>)?")
_SETS_COLOURS = re.compile(r'style="[^"]*(color|background)|<svg|<font')
_SCRIPT = "This output's script is left out, since a report runs none."


class OutputRenderer:
    """Serves one notebook."""

    def __init__(self, notebook: Any, folder: Path) -> None:
        self._folder, self._typesetter = folder, Typesetter()
        self._widgets = widgets.Widgets(notebook, self._clean, self._outputs)

    def markdown_cell(self, cell: Any) -> str:
        markup = markdown.as_html(cell.source, self._typesetter)
        cleaned = cleaning.clean(markup, images.Pictures(self._folder, cell.get("attachments", {})))
        return cleaned + (placeholder("A script is left out.") if cleaning.has_script(markup) else "")

    def output(self, output: Any) -> str:
        if output.output_type == "stream":
            return _boxed(as_html(output.text), "nb-stderr" if output.name == "stderr" else "")
        if output.output_type == "error":
            text = "\n".join(output.traceback) or f"{output.ename}: {output.evalue}"
            return _boxed(as_html(text), "nb-error")
        data = output.get("data", {})
        if images.MIME in data:
            return _boxed(placeholder(data[images.MIME]))
        if widgets.VIEW in data:
            view = self._widgets.view(data[widgets.VIEW].get("model_id"), data.get("text/plain", ""))
            if view is not None:
                return _boxed(view)
        return altair(data) or self._rich(data, output.get("metadata", {}))

    def _rich(self, data: dict[str, Any], metadata: dict[str, Any]) -> str:
        markup, picture = data.get("text/html", ""), _picture(data, metadata)
        has_script = cleaning.has_script(markup)
        if not picture and (stand_in := plot_as_html(data)):
            return _boxed(stand_in)
        if "-repr-fallback" in markup and "text/plain" in data:  # scikit-learn and xarray mark their plain form so
            return _boxed(as_html(data["text/plain"]) + placeholder("This output's diagram is left out."))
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
        return cleaning.clean(markup, images.Pictures(self._folder))

    def _outputs(self, outputs: list[Any]) -> str:
        return "".join(map(self.output, joined([from_dict(output) for output in outputs])))


def _boxed(content: str, kind: str = "") -> str:
    return f'<div class="{f"nb-out {kind}".strip()}">{content}</div>' if content else ""


def _picture(data: dict[str, Any], metadata: dict[str, Any]) -> str:
    kind = next((kind for kind in images.KINDS if kind in data), None)
    if kind is None:
        return ""
    given = metadata | metadata.get(kind, {})
    size = "".join(f' {side}="{escape(str(given[side]))}"' for side in ("width", "height") if side in given)
    description = escape(given.get("alt") or data.get("text/plain", ""))
    return f'<img alt="{description}"{size} src="{escape(images.address(kind, data[kind]))}">'


def _plain(data: dict[str, Any], *, has_script: bool) -> str:
    """The output's text, and a word on the richer form that Jupyter would have shown."""
    text, richer = data.get("text/plain", ""), [kind for kind in data if kind not in ("text/plain", "text/html")]
    if widgets.VIEW in data:
        name = re.match(r"\w+(?=\()", text)
        return placeholder(f"A widget{f' ({name[0]})' if name else ''} works only in a running notebook.")
    is_stand_in = len(data) > 1 and _SAYS_NOTHING.fullmatch(text)
    shown = "" if is_stand_in else as_html(text)
    if has_script or "application/javascript" in data:
        return shown + placeholder(_SCRIPT)
    if richer and (not shown or text.startswith("<")):  # such as "<Figure size 640x480>" for a PDF
        return shown + placeholder(f"An output of type {richer[0]} is left out.")
    return shown


# Interactive plots. The report has Vega-Lite for its own charts, so it can draw Altair's, and no others.

_PLOTLY = "application/vnd.plotly.v1+json"


def altair(data: dict[str, Any]) -> str | None:
    """None if the output is no such chart."""
    spec = next((value for kind, value in data.items() if kind.startswith("application/vnd.vegalite.")), None)
    markup = str(data.get("text/html", ""))
    if spec is None and "altair-viz" in markup and (start := markup.rfind("})({")) >= 0:
        with contextlib.suppress(ValueError):
            spec = json.JSONDecoder().raw_decode(markup, start + 3)[0]
    if not isinstance(spec, dict) or _names_an_address(spec) or "url(" in json.dumps(spec).lower():
        return None
    own = {key: value for key, value in spec.items() if key not in ("$schema", "usermeta")}
    return document.chart_holder({"background": "white"} | own)


def _names_an_address(part: object) -> bool:
    if isinstance(part, dict):  # the data may have a column called "url", which loads nothing
        rest = (value for key, value in part.items() if key not in ("datasets", "values"))
        return "url" in part or any(map(_names_an_address, rest))
    return isinstance(part, list) and any(map(_names_an_address, part))


def plot_as_html(data: dict[str, Any]) -> str | None:
    """For a plot that cannot be drawn: what it was, and how to have it in a report."""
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


# Printed text, as it stands once every line has been redrawn for the last time.

_ERASE_LINE = re.compile(r"\x1b\[[02]?K")


def joined(outputs: list[Any]) -> Iterator[Any]:
    """Each flush may be an output of its own, and a line may be redrawn across many."""
    visible = (output for output in outputs if output.get("data") != {})  # a display that was cleared
    for name, group in itertools.groupby(visible, lambda output: output.get("name")):
        if name is None:
            yield from group
        else:
            yield NotebookNode(output_type="stream", name=name, text="".join(output.text for output in group))


def as_html(text: str) -> str:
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
