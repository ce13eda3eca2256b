"""The form that `suite()` shows when it is given no file."""

import base64
import io
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import ipywidgets

from greenprof._util.files import decoded
from greenprof._util.privacy import masked
from greenprof.errors import GreenprofError
from greenprof.results.history import remember
from greenprof.results.loading import load_saved
from greenprof.results.publishing import published
from greenprof.results.result import as_json
from greenprof.results.suite import Suite
from greenprof.suites import output_folder, presets, suite_file
from greenprof.suites.backends import RUNNABLE
from greenprof.suites.cases import FAMILY, PRECISIONS
from greenprof.suites.presets import PRESETS
from greenprof.suites.running import run_and_keep
from greenprof.views import widgets
from greenprof.views.pages.registry import page_of
from greenprof.views.renderers import html


class Form(widgets.TitledForm):
    """A widget that drafts or takes a suite file, runs it, and compares runs.

    `result` is the `Suite` that it shows now, or None. Every run is kept under `folder`, whatever the file says.
    """

    def __init__(self, folder: Path, *, energy: bool) -> None:
        self.result: Suite | None = None
        self._folder, self._energy = folder, energy
        self._drafted: str | None = ""  # None while the text is the user's own, which no choice may replace

        self._message, self._view = widgets.Message(), widgets.ResultView()
        self._choices = _Choices()
        self._origin, self._progress, self._download = ipywidgets.HTML(), ipywidgets.HTML(), ipywidgets.HTML()
        self._own_text = widgets.row(self._origin, widgets.Button("Discard it and use the choices", self._use_choices))
        self._text = widgets.field(ipywidgets.Textarea(description="Suite file", rows=10, continuous_update=False))
        self._actions = widgets.row(
            widgets.Button("Run", self._run, is_main=True),
            widgets.Upload("Upload YAML", self._take_upload, self._message, accept=".yaml,.yml"),
            self._progress,
        )
        self._before, self._after = (
            widgets.field(ipywidgets.Dropdown(description=label), is_wide=True)
            for label in ("Compare it with", "Kept run")
        )
        self._comparing = widgets.row(self._before, widgets.Button("Compare", self._compare))
        self._history = widgets.section(widgets.row(self._after, widgets.Button("Open", self._open)), self._comparing)
        super().__init__(
            "Run a suite",
            "Time operators and small networks in each precision and on each backend. Choose below, or upload a file.",
            [
                self._choices,
                # What an edit brings up comes after Run, which would otherwise move from under a click.
                widgets.section(self._text, self._actions, self._own_text, self._message),
                self._history,
                self._download,
                self._view,
            ],
        )
        for control in self._choices.inputs:
            control.observe(self._on_choice, "value")
        self._text.observe(self._on_edit, "value")
        self._use_choices()
        self._offer_runs()

    def __repr__(self) -> str:
        return "(A widget for running suites. It needs a running notebook; elsewhere, give suite() a file.)"

    def _on_choice(self, change: Any) -> None:
        with self._message.showing_errors():
            self._draft()

    def _on_edit(self, change: Any) -> None:
        if self._text.value != self._drafted:
            self._set_origin("You have edited this file, so the choices above are off.")

    def _take_upload(self, files: Mapping[str, bytes]) -> None:
        for name, content in files.items():
            suite_file.parse(text := decoded(content), name, Path())  # a file that is refused replaces nothing
            self._take_text(text, f"This file is {name}, so the choices above are off.")

    def _take_text(self, text: str, origin: str) -> None:
        if text != self._drafted:
            self._text.value = text
            self._set_origin(origin)

    def _use_choices(self) -> None:
        with self._message.showing_errors():
            self._set_origin("")
            self._draft()

    def _set_origin(self, origin: str) -> None:
        """Says where the user's own text came from. With an empty `origin`, the text follows the choices again."""
        self._drafted = None if origin else ""
        self._origin.value = widgets.hint(origin)
        widgets.set_visible(self._own_text, bool(origin))
        for control in self._choices.inputs:
            control.disabled = bool(origin)

    def _draft(self) -> None:
        if self._drafted is not None:
            self._drafted = self._choices.draft(self._folder)
            self._text.value = self._drafted

    def _offer_runs(self) -> None:
        runs = [(path.name, path) for path in output_folder.kept_runs(self._folder)]
        widgets.set_visible(self._history, bool(runs))
        widgets.set_visible(self._comparing, len(runs) >= 2)
        if runs:
            self._after.options = self._before.options = runs
            self._after.index, self._before.index = 0, min(1, len(runs) - 1)

    def _run(self) -> None:
        with self._message.showing_errors():
            self._draft()  # a wrong choice must stop the run, or an older draft would run in its place
            suite_file.parse(self._text.value, "The suite", Path())
            output_folder.check(self._folder)
            self._measure(self._text.value)

    def _measure(self, text: str) -> None:
        try:
            self._show(*run_and_keep(text, self._report, self._folder, energy=self._energy))
        finally:
            self._progress.value = ""
        self._offer_runs()

    def _open(self) -> None:
        with self._message.showing_errors():
            if not isinstance(result := load_saved(self._after.value / "suite.json"), Suite):
                raise GreenprofError(f"{self._after.label} holds no suite.")
            self._show(result, self._after.value)

    def _report(self, share: float, step: str) -> None:
        self._progress.value = html.wrap(f'<progress value="{share:.3f}"></progress>{html.text(masked(step))}')

    def _compare(self) -> None:
        with self._message.showing_errors():
            if self._before.value == self._after.value:
                raise GreenprofError("Pick two different runs. Each run that you make here is kept.")
            result = output_folder.compare_folders(self._before.value, self._after.value)
            output_folder.write_comparison(result, self._after.value)
            self._show(result, self._after.value)

    def _show(self, result: Suite, folder: Path) -> None:
        remember(result)
        self.result = result
        link = f'<a class="gp-button" download="suite.zip" href="{_zip_address(folder)}">Download ZIP</a>'
        self._download.value = f'<div class="gp-form-download">{link}{widgets.hint(f"Kept in {folder}")}</div>'
        self._view.show(page_of(result))


class _Choices(ipywidgets.VBox):
    """The controls from which a suite file is drafted."""

    def __init__(self) -> None:
        self._presets = _checklist("Presets", PRESETS, ["tiny_cnn"])
        self._precisions = _checklist("Precisions", PRECISIONS, ["fp32", "int8_sim"])
        self._backends = _checklist("Backends", RUNNABLE, ["cpu"])
        operators = [("none", ""), *((name, name) for name in sorted(FAMILY))]
        self._operator = widgets.field(
            ipywidgets.Dropdown(description="One more operator", options=operators, value="")
        )
        self._sizes = widgets.field(ipywidgets.Text(description="Sizes", continuous_update=False), is_wide=True)
        self._runs = widgets.field(ipywidgets.BoundedIntText(5, min=1, max=10**6, description="Timed runs"))
        self._hint = ipywidgets.HTML()
        self.inputs = [self._presets, self._precisions, self._backends, self._operator, self._sizes, self._runs]
        super().__init__([*self.inputs[:3], widgets.row(*self.inputs[3:]), self._hint])
        self.add_class("gp-form-section")
        self._operator.observe(lambda _: self._offer_sizes(), "value")
        self._offer_sizes()

    def draft(self, folder: Path) -> str:
        cases = [presets.case_of(self._operator.value, self._sizes.value)] if self._operator.value else []
        settings = self._precisions.value, self._backends.value, self._runs.value
        return presets.text_of(self._presets.value, cases, *settings, masked(str(folder)))

    def _offer_sizes(self) -> None:
        meaning, self._sizes.value = presets.usual_sizes(self._operator.value) if self._operator.value else ("", "")
        self._hint.value = widgets.hint(meaning and f"The sizes are {meaning}.")
        widgets.set_visible(self._sizes, bool(meaning))


def _checklist(label: str, names: Iterable[str], ticked: list[str]) -> widgets.Checklist:
    return widgets.Checklist(label=label, options=list(map(widgets.option, names)), value=ticked)


def _zip_address(folder: Path) -> str:
    """Packs a folder's files into a `data:` address of a ZIP archive."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as files:
        for path in sorted(folder.iterdir()):
            if path.is_file():
                files.writestr(path.name, _published_content(path))
    return f"data:application/zip;base64,{base64.b64encode(archive.getvalue()).decode()}"


def _published_content(path: Path) -> str | bytes:
    """Reads a file with private details masked, since a widget's state can be saved with the notebook."""
    if path.name == "suite.json":
        return as_json(published(load_saved(path)))
    return path.read_bytes() if path.suffix == ".png" else masked(decoded(path.read_bytes()))
