"""ipywidgets, as they last stood. A widget's output holds only its first text, which for a progress bar is 0%."""

import contextlib
import re
import sys
from collections.abc import Callable
from html import escape
from typing import Any

from greenprof.reports.images import placeholder

VIEW = "application/vnd.jupyter.widget-view+json"
_STATE = "application/vnd.jupyter.widget-state+json"
_REFERENCE = "IPY_MODEL_"

_PROGRESS_TEXT = re.compile(r"\d+%\|.*\||\[00:00[,<]")
_SETTING = re.compile(r"(Bounded)?(Int|Float)\w*|Checkbox|ToggleButton|Text|Textarea|Combobox")  # never a Password
# Version 0.1 left its tabs, and its own progress bar, in saved notebooks.
_RELEASED = re.compile(r"\(Tabs in a running notebook.*|[^|]* {2,}00:00", re.DOTALL)
_PICKER = (
    "The widget for comparing results works only in a running notebook. "
    "To put a comparison in a report, show it in a cell: gp.compare([first, second])."
)
_FORM = (
    "The form for running suites works only in a running notebook. "
    'To put a suite in a report, run it in a cell: gp.suite("suite.yaml").'
)


def add_live_state(notebook: Any) -> None:
    """JupyterLab saves no widget state unless it is told to, but the kernel still has it."""
    if "ipywidgets" not in sys.modules:
        return
    from ipywidgets import Widget, widget_serialization
    from ipywidgets.embed import dependency_state

    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    names = [f"{_REFERENCE}{o.data[VIEW].get('model_id')}" for o in outputs if VIEW in o.get("data", {})]
    live = [widget for widget in widget_serialization["from_json"](names, None) if isinstance(widget, Widget)]
    state = _models(notebook)
    for widget in live:
        with contextlib.suppress(Exception):  # another library's widget may fail to say, and then has a placeholder
            state |= dependency_state(widget, drop_defaults=False)
    notebook.metadata["widgets"] = {_STATE: {"state": state}}


def _models(notebook: Any) -> dict[str, Any]:
    """The notebook's format does not say what this part of its metadata holds, so it may be anything."""
    with contextlib.suppress(LookupError, AttributeError, TypeError, ValueError):
        saved = notebook.metadata["widgets"][_STATE]
        return dict(saved.get("state", saved))  # Colab leaves out a level
    return {}


class Widgets:
    def __init__(self, notebook: Any, clean: Callable[[str], str], outputs: Callable[[list[Any]], str]) -> None:
        self._models, self._clean, self._outputs = _models(notebook), clean, outputs

    def view(self, model_id: str, text: str) -> str | None:
        """`text` is the output's plain form. None if nothing is known of the widget."""
        if _RELEASED.fullmatch(text):
            return ""
        if text.startswith("(A widget for"):
            return placeholder(_PICKER if "compar" in text else _FORM)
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
