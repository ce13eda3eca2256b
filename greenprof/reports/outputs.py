"""Chooses the richest form of each output that a report can show, in Jupyter's order."""

import json
import re
from html import escape
from pathlib import Path
from typing import Any

from nbconvert.filters import Highlight2HTML
from nbformat import from_dict

from greenprof.reports import cleaning, images, images_placeholders, markdown, outputs_plots, outputs_streams, widgets
from greenprof.reports.images_placeholders import placeholder
from greenprof.reports.markdown_formulas import Typesetter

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
            return _boxed(outputs_streams.as_html(output.text), "nb-stderr" if output.name == "stderr" else "")
        if output.output_type == "error":
            text = "\n".join(output.traceback) or f"{output.ename}: {output.evalue}"
            return _boxed(outputs_streams.as_html(text), "nb-error")
        data = output.get("data", {})
        if images_placeholders.MIME in data:
            return _boxed(placeholder(data[images_placeholders.MIME]))
        if widgets.VIEW in data:
            view = self._widgets.view(data[widgets.VIEW].get("model_id"), data.get("text/plain", ""))
            if view is not None:
                return _boxed(view)
        return outputs_plots.altair(data) or self._rich(data, output.get("metadata", {}))

    def _rich(self, data: dict[str, Any], metadata: dict[str, Any]) -> str:
        markup, picture = data.get("text/html", ""), _picture(data, metadata)
        has_script = cleaning.has_script(markup)
        if not picture and (stand_in := outputs_plots.plot_as_html(data)):
            return _boxed(stand_in)
        if "-repr-fallback" in markup and "text/plain" in data:  # scikit-learn and xarray mark their plain form so
            return _boxed(
                outputs_streams.as_html(data["text/plain"]) + placeholder("This output's diagram is left out.")
            )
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
        return "".join(map(self.output, outputs_streams.joined([from_dict(output) for output in outputs])))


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
    shown = "" if is_stand_in else outputs_streams.as_html(text)
    if has_script or "application/javascript" in data:
        return shown + placeholder(_SCRIPT)
    if richer and (not shown or text.startswith("<")):  # such as "<Figure size 640x480>" for a PDF
        return shown + placeholder(f"An output of type {richer[0]} is left out.")
    return shown
