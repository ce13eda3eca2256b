"""A real IPython kernel, and a real JupyterLab."""

import contextlib
import dataclasses
import json
import os
import secrets
import subprocess
import sys
import time

import nbformat
from jupyter_client.manager import start_new_kernel

WIDGET = "application/vnd.jupyter.widget-view+json"


@dataclasses.dataclass
class Reply:
    status: str
    messages: list

    def contents(self, kind):
        return [message["content"] for message in self.messages if message["msg_type"] == kind]

    @property
    def printed(self):
        return "".join(content["text"] for content in self.contents("stream"))

    @property
    def values(self):
        return [content["data"]["text/plain"] for content in self.contents("execute_result")]

    def shown(self, mime):
        return [content["data"][mime] for content in self.contents("display_data") if mime in content["data"]]


class Kernel:
    def __init__(self):
        self.manager, self.client = start_new_kernel()

    def run(self, code):
        return self.collect(self.client.execute(code))

    def collect(self, request):
        messages = []
        while not messages or messages[-1]["content"].get("execution_state") != "idle":
            message = self.client.get_iopub_msg(timeout=120)
            if message["parent_header"].get("msg_id") == request:
                messages.append(message)
        while (reply := self.client.get_shell_msg(timeout=120))["parent_header"]["msg_id"] != request:
            pass
        return Reply(reply["content"]["status"], messages)

    def value(self, expression):
        return json.loads(self.run(f"print(__import__('json').dumps({expression}))").printed)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@contextlib.contextmanager
def jupyter_lab(folder):
    """Yields a function that gives a notebook's address."""
    home, token = folder / ".jupyter", secrets.token_hex()
    settings = home / "settings/@jupyterlab/notebook-extension/tracker.jupyterlab-settings"
    settings.parent.mkdir(parents=True, exist_ok=True)
    settings.write_text('{"windowingMode": "none"}')
    news = home / "settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
    news.parent.mkdir(exist_ok=True)
    news.write_text('{"fetchNews": "false"}')
    places = {"JUPYTER_RUNTIME_DIR": "runtime", "JUPYTER_DATA_DIR": "data", "JUPYTER_CONFIG_DIR": "config"}
    places |= {"JUPYTERLAB_SETTINGS_DIR": "settings", "JUPYTERLAB_WORKSPACES_DIR": "workspaces"}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={token}"]
    options += ["--expose-app-in-browser", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with (home / "log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            cwd=folder,
            env=os.environ | {name: str(home / place) for name, place in places.items()},
            stdout=log,
            stderr=log,
        )
    try:
        deadline = time.monotonic() + 120
        while "is running at" not in (home / "log").read_text():
            assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.2)
        port = json.loads((home / f"runtime/jpserver-{server.pid}.json").read_text())["port"]
        yield lambda name: f"http://127.0.0.1:{port}/doc/tree/{name}?token={token}"
    finally:
        server.terminate()
        server.wait(60)


def notebook_of(*cells):
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    return nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells], metadata=metadata)


def open_notebook(tab, address):
    tab.goto(address)
    tab.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'")


def lab_command(tab, command, **arguments):
    tab.evaluate("async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [command, arguments])
