"""A real Jupyter Notebook, in the version that is installed: 7, or the classic one that Colab's image has."""

import contextlib
import importlib.metadata
import json
import os
import secrets
import subprocess
import sys
import time

import nbformat

from tests.support.kernels import lab_command, notebook_of, open_notebook


def _is_classic():
    return importlib.metadata.version("notebook").startswith("6.")


class Notebook:
    """Drives a server's pages in a browser tab."""

    def __init__(self, tab, folder, port, token):
        self._tab, self._folder = tab, folder
        self._address = f"http://127.0.0.1:{port}/notebooks/test.ipynb?token={token}"
        tab.on("dialog", lambda dialog: dialog.accept())  # the question whether to leave the page

    def run(self, *cells):
        nbformat.write(notebook_of(*cells), self._folder / "test.ipynb")
        self.open()
        self._do("Jupyter.notebook.execute_all_cells()", "notebook:run-all-cells", waits=False)

    def open(self):
        if not _is_classic():
            return open_notebook(self._tab, self._address)
        self._tab.goto(self._address)
        return self._tab.wait_for_function(
            "window.Jupyter?.notebook?.kernel?.info_reply?.status === 'ok' && Jupyter.notebook.kernel.widget_manager"
        )

    def restart(self):
        self._tab.evaluate(
            "() => new Promise((done) => Jupyter.notebook.kernel.restart(() => done()))"
            if _is_classic()
            else "async () => { await jupyterapp.shell.currentWidget.sessionContext.restartKernel() }"
        )

    def save(self):
        self._do("await Jupyter.notebook.save_notebook()", "docmanager:save", waits=True)

    def _do(self, classic_code, command, *, waits):
        if _is_classic():
            self._tab.evaluate(f"async () => {{ {classic_code} }}")
        elif waits:
            lab_command(self._tab, command)
        else:
            self._tab.evaluate("(command) => { jupyterapp.commands.execute(command) }", command)


@contextlib.contextmanager
def jupyter_notebook(tab, folder):
    home, token = folder / ".jupyter", secrets.token_hex()
    settings = home / "settings/@jupyterlab/notebook-extension/tracker.jupyterlab-settings"
    settings.parent.mkdir(parents=True)
    settings.write_text('{"windowingMode": "none"}')
    places = {"JUPYTER_RUNTIME_DIR": "runtime", "JUPYTER_DATA_DIR": "data", "JUPYTER_CONFIG_DIR": "config"}
    places |= {"JUPYTERLAB_SETTINGS_DIR": "settings", "JUPYTERLAB_WORKSPACES_DIR": "workspaces"}
    environment = os.environ | {name: str(home / place) for name, place in places.items()} | {"JUPYTER_TOKEN": token}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1"]
    # The classic server cannot be asked for any free port, but tries others when its own is taken.
    options += [] if _is_classic() else ["--port=0", "--expose-app-in-browser"]
    with (home / "log").open("w") as log:
        command = [sys.executable, "-m", "notebook", *options]
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while not (found := [text for file in home.glob("runtime/*server-*.json") if (text := file.read_text())]):
            assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.2)
        yield Notebook(tab, folder, json.loads(found[0])["port"], token)
    finally:
        server.terminate()
        server.wait(60)
