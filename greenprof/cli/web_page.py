"""The page that `greenprof web` serves: the suite form, with runs that survive a reload, and a way to open results."""

import threading
import time
from collections.abc import Mapping
from pathlib import Path

from greenprof.formats.load import load, parse
from greenprof.results.suite import Suite
from greenprof.suites.background import BackgroundRun
from greenprof.suites.form import Form
from greenprof.views import widgets
from greenprof.views.pages.registry import page_of

_POLL_S = 0.3


class WebForm(Form):
    """A suite form whose runs are in the background. `home` is where a later page finds them again."""

    def __init__(self, folder: Path, home: Path) -> None:
        self._background, self._is_watching = BackgroundRun(home), False
        self._stop = widgets.Button("Stop", self._background.stop)
        super().__init__(folder, energy=True)
        upload = widgets.Upload("Open a saved result", self._open_upload, self._message)
        self._actions.children = (*self._actions.children[:-1], upload, self._stop, self._progress)
        widgets.set_visible(self._stop, False)
        if self._background.state():
            self._take_text(self._background.text, "This is the file of the latest run, so the choices above are off.")
            self._watch()

    def _measure(self, text: str) -> None:
        self._background.start(text, self._folder)
        self._watch()

    def _watch(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            widgets.set_visible(self._stop, True)
            threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        while (state := self._background.state()) and not state.has_ended:
            self._report(state.share, state.step)
            time.sleep(_POLL_S)
        with self._message.showing_errors():
            try:
                if state and state.folder and isinstance(result := load(Path(state.folder, "suite.json")), Suite):
                    self._offer_runs()
                    self._show(result, Path(state.folder))
                elif state and state.error:
                    self._message.say(state.error, is_warning=True)
            finally:
                self._progress.value, self._is_watching = "", False
                widgets.set_visible(self._stop, False)

    def _open_upload(self, files: Mapping[str, bytes]) -> None:
        for name, content in files.items():
            self._view.show(page_of(parse(content, name)))
            self._download.value = ""
