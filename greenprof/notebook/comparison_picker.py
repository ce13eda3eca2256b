"""The widget that `compare()` shows when given nothing: pick results, and see them side by side."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from greenprof.benchmarking import verdicts as comparing
from greenprof.errors import GreenprofError
from greenprof.files import write_atomically
from greenprof.importing.load import load, parse
from greenprof.names import distinct
from greenprof.results.history import runs
from greenprof.results.metrics import label_of
from greenprof.views import document, html, panel
from greenprof.views.comparison_page import comparison_page, default_axes, metrics_of
from greenprof.views.controls import button, dropdown, errors_shown_in
from greenprof.views.page import Note

_COMPARABLE = ("run", "benchmark", "analysis")


class Picker(widgets.VBox):
    """`comparison` is the `Comparison` that it shows now, or None."""

    def __init__(self) -> None:
        self.comparison: Any = None
        self._results: dict[str, Any] = {}
        self._is_updating = False
        self._choice = widgets.SelectMultiple(rows=6, layout={"width": "270px"})
        self._baseline, self._metric, self._x, self._y = map(dropdown, ("Baseline", "Metric", "Pareto x", "Pareto y"))
        self._path = widgets.Text(placeholder="Path of a saved result", layout={"width": "200px"})
        self._upload = widgets.FileUpload(multiple=True, layout={"width": "120px"})
        self._message, self._view = widgets.HTML(), panel.ResultView()
        settings = widgets.VBox([widgets.HBox([self._baseline, self._metric]), widgets.HBox([self._x, self._y])])
        actions = [button("Load", self._load), self._upload, button("Refresh", self._refresh)]
        heading = html.heading("Compare results", "Ctrl-click or ⌘-click to pick several.")
        super().__init__(
            [
                widgets.HTML(html.style() + html.wrap(heading)),
                widgets.HBox([self._choice, settings]),
                widgets.HBox([self._path, *actions, button("Export HTML", self._export)]),
                self._message,
                self._view,
            ]
        )
        self.add_class("gp-panel")
        for control in (self._choice, self._baseline, self._metric, self._x, self._y):
            control.observe(lambda _: self._draw(), "value")
        self._upload.observe(lambda _: self._take_uploads(), "value")
        self._refresh()

    def __repr__(self) -> str:
        return "(A widget for comparing results. It needs a running notebook; elsewhere, give compare() a list.)"

    def _refresh(self) -> None:
        self._offer(runs(), select=not self._choice.value)

    def _load(self) -> None:
        with self._reporting():
            self._offer([load(self._path.value.strip())], select=True)

    def _take_uploads(self) -> None:
        with self._reporting():
            self._offer([parse(bytes(file.content), file.name) for file in self._upload.value], select=True)

    def _offer(self, results: list[Any], *, select: bool) -> None:
        members = [one for result in results for one in getattr(result, "results", {"": result}).values()]
        new = [one for one in members if one.kind in _COMPARABLE and one not in self._results.values()]
        names = distinct([*self._results, *(result.name for result in new)])[len(self._results) :]
        self._results |= dict(zip(names, new, strict=True))
        alike = [
            n for n, one in zip(names, new, strict=True) if (one.kind == "analysis") == (new[-1].kind == "analysis")
        ]
        chosen, self._is_updating = (*self._choice.value, *(alike[-2:] if select else ())), True
        self._choice.options = list(self._results)
        self._choice.value, self._is_updating = chosen, False
        self._draw()

    def _draw(self) -> None:
        if self._is_updating:
            return
        self.comparison, self._message.value = None, ""
        self._is_updating = True
        with self._reporting():
            chosen = list(self._choice.value)
            if len(chosen) < 2:
                self._baseline.options = []
                self._view.clear()
                raise GreenprofError("Pick two or more results. Profile some cells, or load saved ones.")
            _set_options(self._baseline, {name: name for name in chosen}, chosen[0])
            self.comparison = comparing.of_results(
                {name: self._results[name] for name in (self._baseline.value, *chosen)}
            )
            metrics = metrics_of(self.comparison)
            for control, default in zip(
                (self._metric, self._x, self._y), (metrics[0], *default_axes(metrics)), strict=True
            ):
                _set_options(control, {label_of(tag): tag for tag in metrics}, default)
            self._page = comparison_page(self.comparison, self._metric.value, (self._x.value, self._y.value))
            self._view.show(self._page)

    def _export(self) -> None:
        with self._reporting():
            if self.comparison is None:
                raise GreenprofError("There is nothing to export yet.")
            paths = (Path(f"comparison{f'-{n}' if n > 1 else ''}.html") for n in itertools.count(1))
            path = next(path for path in paths if not path.exists())
            write_atomically(path, document.render(self._page))
            self._message.value = html.wrap(html.note(Note(f"Saved as {path.resolve()}")))

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            with errors_shown_in(self._message):
                yield
        finally:
            self._is_updating = False


def _set_options(control: widgets.Dropdown, options: dict[str, str], default: str) -> None:
    value = control.value if control.value in options.values() else default
    if list(options.items()) != list(control.options):
        control.options = list(options.items())
    control.value = value
