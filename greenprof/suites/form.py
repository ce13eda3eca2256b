"""The widget that `suite()` shows when given nothing."""

import base64
import contextlib
import io
import shlex
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import ipywidgets as widgets

from greenprof.errors import GreenprofError
from greenprof.files import decoded
from greenprof.results.history import remember
from greenprof.results.suite import Suite
from greenprof.suites import drafts, folder_comparison, output_folder, running
from greenprof.suites import suite_file as plans
from greenprof.suites.backends import RUNNABLE
from greenprof.suites.cases import FAMILY, PRECISIONS
from greenprof.suites.presets import PRESETS
from greenprof.views import html, panel
from greenprof.views.controls import button, dropdown, errors_shown_in
from greenprof.views.pages import page_of


def _choice(
    title: str, options: Iterable[str], chosen: tuple[str, ...], width: int
) -> tuple[widgets.SelectMultiple, widgets.VBox]:
    control = widgets.SelectMultiple(options=list(options), value=chosen, rows=6, layout={"width": f"{width}px"})
    return control, widgets.VBox([widgets.HTML(html.wrap(html.heading(title))), control])


class Form(widgets.VBox):
    """`result` is the `Suite` that it shows now, or None. Every run is kept under `folder`, whatever the file says."""

    def __init__(self, folder: Path) -> None:
        self.result: Suite | None = None
        self._folder = folder
        self._presets, presets = _choice("Presets", PRESETS, ("tiny_cnn",), 260)
        self._precisions, precisions = _choice("Precisions", PRECISIONS, ("fp32", "int8_sim"), 150)
        self._backends, backends = _choice("Backends", RUNNABLE, ("cpu",), 210)
        self._operator, self._before, self._after = map(dropdown, ("Operator", "Baseline", "Candidate"))
        self._operator.options = [("none", ""), *((name, name) for name in sorted(FAMILY))]
        self._operator.value = ""
        self._sizes = widgets.Text(
            description="Sizes", disabled=True, style={"description_width": "40px"}, layout={"width": "220px"}
        )
        self._runs = widgets.BoundedIntText(
            5, min=1, max=10**6, description="Runs", style={"description_width": "40px"}, layout={"width": "130px"}
        )
        self._text = widgets.Textarea(rows=8, layout={"width": "650px", "max_width": "98%"}).add_class("gp-yaml")
        self._upload = widgets.FileUpload(accept=".yaml,.yml", description="Upload YAML", layout={"width": "170px"})
        self._bar = widgets.FloatProgress(max=1, layout={"visibility": "hidden"})
        self._hint, self._message, self._view = (widgets.HTML(), widgets.HTML(), panel.ResultView())
        self._run_button = button("Run", self._run)
        self._run_button.button_style = "success"
        super().__init__(
            [
                widgets.HTML(
                    html.style() + html.wrap(html.heading("Run a suite", "Ctrl-click or ⌘-click to pick several."))
                ),
                widgets.HBox([presets, precisions, backends]),
                widgets.HBox([self._operator, self._sizes, self._runs]),
                self._hint,
                self._text,
                widgets.HBox([self._run_button, self._upload, self._bar]),
                widgets.HBox([self._before, self._after, button("Compare", self._compare)]),
                self._message,
                self._view,
            ]
        )
        self.add_class("gp-panel")
        for control in (self._presets, self._precisions, self._backends, self._sizes, self._runs):
            control.observe(lambda _: self._draft(), "value")
        self._operator.observe(lambda _: self._offer_sizes(), "value")
        self._upload.observe(lambda _: self._take_upload(), "value")
        self._draft()
        self._offer_runs()

    def __repr__(self) -> str:
        return "(A widget for running suites. It needs a running notebook; elsewhere, give suite() a file.)"

    def _offer_sizes(self) -> None:
        meaning, self._sizes.value = drafts.usual_sizes(self._operator.value) if self._operator.value else ("", "")
        self._sizes.disabled, self._hint.value = (
            not meaning,
            meaning and html.wrap(html.heading("", f"Sizes are {meaning}.")),
        )
        self._draft()

    def _draft(self) -> None:
        with self._reporting():
            cases = [drafts.case_of(self._operator.value, self._sizes.value)] if self._operator.value else []
            choices = self._precisions.value, self._backends.value, self._runs.value
            self._text.value = drafts.text_of(self._presets.value, cases, *choices, str(self._folder))

    def _take_upload(self) -> None:
        with self._reporting():
            for file in self._upload.value:
                self._text.value = decoded(bytes(file.content))
                plans.parse(self._text.value, file.name, Path())

    def _offer_runs(self) -> None:
        runs = [(path.name, path) for path in output_folder.earlier(self._folder)]
        for control, place in [(self._after, 0), (self._before, 1)]:
            control.options = runs
            control.index = min(place, len(runs) - 1) if runs else None

    def _run(self) -> None:
        self._run_button.disabled, self._bar.layout.visibility = True, "visible"
        try:
            with self._reporting():
                plan = plans.parse(text := self._text.value, "The suite", Path())
                command = shlex.join(["greenprof", "suite", "suite.yaml", "--output-dir", str(self._folder)])
                result = running.run(
                    plan, "suite", self._folder, command, True, lambda share, _: setattr(self._bar, "value", share)
                )
                self._show(result, output_folder.write(result, text, keep=True))
                self._offer_runs()
        finally:
            self._run_button.disabled, self._bar.layout.visibility = False, "hidden"

    def _compare(self) -> None:
        with self._reporting():
            if self._before.value is None or self._before.value == self._after.value:
                raise GreenprofError("Pick two different runs. Each run that you make here is kept.")
            result = folder_comparison.compare_folders(self._before.value, self._after.value)
            folder_comparison.write_comparison(result, self._after.value)
            self._show(result, self._after.value)

    def _show(self, result: Suite, folder: Path) -> None:
        remember(result)
        archive, page = io.BytesIO(), page_of(result)
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as files:
            for path in sorted(folder.iterdir()):
                files.write(path, path.name)
        address = f"data:application/zip;base64,{base64.b64encode(archive.getvalue()).decode()}"
        link = f'<a class="gp-download" download="suite.zip" href="{address}">Download ZIP</a>'
        self._message.value = html.wrap(f'{link} <span class="gp-dim">Kept in {html.text(str(folder))}</span>')
        self.result = result
        self._view.show(page)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        self._message.value = ""
        with errors_shown_in(self._message):
            yield
