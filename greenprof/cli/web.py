"""`greenprof web` serves the suite form on localhost. Run as a program, this module is the Voilà server."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import nbformat
from traitlets.config import Config

from greenprof.cli.output import say
from greenprof.errors import ArgumentError, require
from greenprof.suites import output_folder
from greenprof.suites.background import BackgroundRun
from greenprof.views.renderers import html

_HOST = "127.0.0.1"


# For a page that could not say goodbye, as after a crash. A kernel that is connected or busy is never ended.
_ABANDONED_AFTER_S = 120


def serve(port: int, folder: Path | None, *, opens_browser: bool) -> int:
    """Serves the form from a child process until it is interrupted, and gives the exit status."""
    require("voila", "greenprof[web]")
    try:
        with socket.create_server((_HOST, port)) as trial:
            port = trial.getsockname()[1]
    except OSError as error:
        raise ArgumentError(f"Port {port} cannot be used ({error.strerror}). Give another with --port.") from error
    token = secrets.token_hex(16)  # other users of this machine can reach the port too
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="greenprof-") as home:
        nbformat.write(_notebook(folder, home), f"{home}/form.ipynb")
        options = ["form.ipynb", "--token", *([] if opens_browser else ["--no-browser"])]
        command = [sys.executable, "-m", __name__, str(port), *options]
        say(f"Serving the form at http://{_HOST}:{port}/?token={token}  (Ctrl-C stops it)")
        with subprocess.Popen(command, cwd=home, env=os.environ | {"JUPYTER_TOKEN": token}) as server:
            try:
                return server.wait()
            except KeyboardInterrupt:
                server.terminate()
                return 0
            finally:
                BackgroundRun(Path(home)).stop()


def _notebook(folder: Path | None, home: str) -> nbformat.NotebookNode:
    style = f"%%html\n<style>{html.asset('web.css')}</style>"
    form = (
        f"import os, pathlib\nos.chdir({os.getcwd()!r})\nfrom greenprof.cli.web_page import WebForm\n"
        f"WebForm(pathlib.Path({str(folder or output_folder.usual())!r}), pathlib.Path({home!r}))"
    )
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(source) for source in (style, form)],
        metadata={"kernelspec": kernel, "title": "Run a suite · greenprof"},
    )


def _set_xsrf_cookie(request: Any, notebook: Any, cwd: str) -> Any:
    """Sets the cookie without which a closing page cannot end its kernel. Reading the token sets it."""
    request.xsrf_token  # noqa: B018
    return notebook


def _configuration(port: int) -> Config:
    # Voilà's page would fetch icons from elsewhere.
    policy = f"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob: ws://{_HOST}:{port} ws://localhost:{port}"
    config = Config()
    config.Application.log_level = "ERROR"
    config.Voila.ip, config.Voila.port, config.Voila.port_retries = _HOST, port, 0
    config.Voila.tornado_settings = {"headers": {"Content-Security-Policy": policy}}
    config.VoilaConfiguration.prelaunch_hook = _set_xsrf_cookie
    config.MappingKernelManager.cull_idle_timeout = _ABANDONED_AFTER_S
    config.MappingKernelManager.cull_interval = _ABANDONED_AFTER_S // 4
    return config


if __name__ == "__main__":
    from voila.app import Voila

    port, *options = sys.argv[1:]
    Voila.launch_instance(options, config=_configuration(int(port)))
