"""Defines the widget that `compare()` shows when given nothing, in which the user picks results to compare."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from greenprof._util.files import write_atomically
from greenprof._util.names import distinct
from greenprof._util.privacy import masked
from greenprof.analysis import verdicts
from greenprof.errors import GreenprofError
from greenprof.formats.load import load, parse
from greenprof.results.benchmark import Benchmark
from greenprof.results.comparison import Comparable, Comparison
from greenprof.results.graph_analysis import Analysis
from greenprof.results.history import runs
from greenprof.results.metrics import label_of
from greenprof.results.publishing import published
from greenprof.results.result import Result
from greenprof.results.units import shown
from greenprof.views import widgets as controls
from greenprof.views.page import Page
from greenprof.views.pages.comparison import comparison_page, default_axes, metrics_of
from greenprof.views.renderers import viewer


class Picker(controls.TitledForm):
    """Lets the user tick results and see them side by side. `comparison` is what it shows now, or None."""

    def __init__(self) -> None:
        self.comparison: Comparison | None = None
        self._page: Page | None = None
        self._results: dict[str, Comparable] = {}  # oldest first
        self._picked: dict[widgets.Widget, Any] = {}  # what the user last chose in each control
        self._is_updating = False

        self._message, self._view = controls.Message(), controls.ResultView()
        self._choice = controls.Checklist(label="Results, newest first")
        self._path = widgets.Text(placeholder="Path of a saved result", continuous_update=False)
        # Enter sends the text, but only after its own message, so that message would load the text before it.
        self._path.observe(self._on_path, "value")
        sources = controls.row(
            controls.field(self._path, is_wide=True),
            controls.row(
                controls.Button("Load", self._load),
                controls.Upload("Upload", self._take_uploads, self._message, multiple=True),
                controls.Button("Refresh", self._refresh),
            ),
        )
        dropdowns = [controls.dropdown(label) for label in ("Baseline", "Metric", "Horizontal axis", "Vertical axis")]
        self._baseline, self._metric, self._x, self._y = dropdowns
        self._settings = controls.section(controls.row(*dropdowns, controls.Button("Export HTML", self._export)))
        super().__init__(
            "Compare results",
            "Tick two or more runs and benchmarks, or two or more analyses. Refresh lists newer results.",
            [self._choice, sources, self._message, self._settings, self._view],
        )
        for control in (self._choice, *dropdowns):
            control.observe(self._on_change, "value")
        self._refresh()

    def __repr__(self) -> str:
        return "(A widget for comparing results. It needs a running notebook; elsewhere, give compare() a list.)"

    def _on_change(self, change: Any) -> None:
        if not self._is_updating:
            self._picked[change.owner] = change.new
            with self._message.showing_errors():
                self._draw()

    def _refresh(self) -> None:
        with self._message.showing_errors():
            names = self._add(member for result in runs() for member in _members_of(result))
            self._tick([] if self._choice.value else self._alike(names)[-2:])

    def _on_path(self, change: Any) -> None:
        if change.new.strip():
            self._load()

    def _load(self) -> None:
        with self._message.showing_errors():
            if not (path := self._path.value.strip()):
                raise GreenprofError("Type the path of a file that `save` wrote, or upload one.")
            self._tick(self._add(_members_of_file(load(path), path)))

    def _take_uploads(self, files: Mapping[str, bytes]) -> None:
        names, problems = [], []
        for name, content in files.items():
            try:
                names += self._add(_members_of_file(parse(content, name), name))
            except GreenprofError as error:  # one wrong file must not cost the others
                problems.append(str(error))
        self._tick(names)
        if problems:
            self._message.say(*problems, is_warning=True)

    def _add(self, results: Iterable[tuple[str, Comparable]]) -> list[str]:
        """Lists those that are new, and gives the name that each is listed under."""
        names = []
        for label, result in results:
            name = next((name for name, listed in self._results.items() if _are_same(listed, result)), None)
            if name is None:
                # A browser cannot be sent a lone surrogate.
                name = distinct([*self._results, masked(label).encode("utf-8", "replace").decode()])[-1]
                self._results[name] = result
            names.append(name)
        self._results = dict(sorted(self._results.items(), key=lambda pair: _made_at(pair[1])))
        self._choice.options = [_option(name, result) for name, result in reversed(self._results.items())]
        return names

    def _alike(self, names: list[str]) -> list[str]:
        """Gives the names of the results that can be compared with the last."""
        is_analysis = {name: isinstance(self._results[name], Analysis) for name in names}
        return [name for name in is_analysis if is_analysis[name] == is_analysis[names[-1]]]

    def _tick(self, names: list[str]) -> None:
        if names:
            with self._updating():
                self._choice.value = self._alike([*self._choice.value, *names])
        self._draw()

    def _draw(self) -> None:
        self.comparison = self._page = None
        try:
            chosen = [name for name in self._results if name in self._choice.value]
            if len(chosen) >= 2:
                self.comparison, self._page = self._compare(chosen)
            elif len(self._results) >= 2:
                self._message.say("Pick two or more results.")
            else:
                self._message.say("Pick two or more results. Profile some cells and press Refresh, or load saved ones.")
        finally:
            controls.set_visible(self._settings, self._page is not None)
            if self._page is None:
                self._view.clear()
            else:
                self._view.show(self._page)

    def _compare(self, chosen: list[str]) -> tuple[Comparison, Page]:
        with self._updating():
            self._offer(self._baseline, {name: name for name in chosen}, chosen[0])
            comparison = verdicts.compare_results(
                {name: self._results[name] for name in (self._baseline.value, *chosen)}
            )
            metrics = metrics_of(comparison)
            defaults = (metrics[0], *default_axes(metrics))
            for control, default in zip((self._metric, self._x, self._y), defaults, strict=True):
                self._offer(control, {label_of(tag): tag for tag in metrics}, default)
        return comparison, comparison_page(published(comparison), self._metric.value, (self._x.value, self._y.value))

    def _offer(self, control: widgets.Dropdown, options: dict[str, str], default: str) -> None:
        """Sets a dropdown's options. The user's choice stays while it is among them."""
        if list(options.items()) != list(control.options):
            control.options = list(options.items())
        control.value = picked if (picked := self._picked.get(control)) in options.values() else default

    def _export(self) -> None:
        with self._message.showing_errors():
            if self._page is None:
                raise GreenprofError("There is nothing to export yet.")
            paths = (Path(f"comparison{f'-{n}' if n > 1 else ''}.html") for n in itertools.count(1))
            path = next(path for path in paths if not path.exists())
            write_atomically(path, viewer.as_document(self._page))
            self._message.say(f"Saved as {path.resolve()}")

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        """Marks our own changes to the controls, which must not redraw as the user's do."""
        self._is_updating = True
        try:
            yield
        finally:
            self._is_updating = False


def _made_at(result: Comparable) -> str:
    return result.created


def _members_of(result: Result) -> list[tuple[str, Comparable]]:
    if isinstance(result, Comparison):
        return list(result.results.items())
    return [(result.name, result)] if isinstance(result, Comparable) else []


def _members_of_file(result: Result, source: str) -> list[tuple[str, Comparable]]:
    if members := _members_of(result):
        return members
    raise GreenprofError(
        f"{source} holds a {result.kind}, and only runs, benchmarks and analyses can be compared here. "
        "Show it with `gp.load`."
    )


def _are_same(first: Comparable, second: Comparable) -> bool:
    """Says whether two results are one, as a result and its saved copy are."""
    if (first.name, first.created) != (second.name, second.created):
        return False
    return first is second or first.to_dict() == second.to_dict()


def _option(name: str, result: Comparable) -> dict[str, object]:
    kind = result.kind
    if isinstance(result, Analysis):
        cost = f"{shown('flops', result.flops)} FLOPs"
    elif isinstance(result, Benchmark):
        cost = f"{shown('median_s', result.median_s)} per call"
    else:
        cost = shown("wall_s", result.wall_s) + (
            f", {shown('step_s', result.step_s)} per step" if result.step_s else ""
        )
        kind += "" if result.status == "ok" else f" ({result.status})"
    return controls.option(name, kind, cost, created=result.created)
