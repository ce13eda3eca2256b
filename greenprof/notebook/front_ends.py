"""What the program that started this kernel can tell about its notebook."""

import http.client
import json
import os
import sys
import urllib.request
from pathlib import Path
from typing import Any

import psutil

_PATIENCE_S = 5
_COLAB_PATIENCE_S = 30  # the browser sends the whole notebook


def named_at_start(shell: Any) -> list[Path]:
    """The notebook's name when the kernel started. After a rename, another notebook may have it."""
    variables = [shell.user_ns.get(name) for name in ("__vsc_ipynb_file__", "__session__")]
    names = [Path(name) for name in (*variables, os.environ.get("JPY_SESSION_NAME")) if isinstance(name, str)]
    # Some servers give a path from their own root, while the kernel starts in the notebook's folder.
    places = (place for name in names for place in (name, Path(shell.starting_dir, name.name)))
    return list(dict.fromkeys(place.resolve() for place in places if place.suffix == ".ipynb"))


def open_in_jupyter() -> list[Path]:
    """The notebooks that use this kernel now, as its Jupyter server knows them. Empty if it cannot be asked."""
    try:
        from ipykernel.connect import get_connection_file

        connection = Path(get_connection_file())
        server = _own_server(connection.parent)
        sessions = _sessions(server) if server else []
        paths = [
            Path(server["root_dir"], session["path"]).resolve()
            for session in sessions
            if session["type"] == "notebook" and connection.stem == f"kernel-{(session['kernel'] or {}).get('id')}"
        ]
    except (OSError, RuntimeError, ValueError, LookupError, TypeError, http.client.HTTPException, psutil.Error):
        return []
    return [path for path in dict.fromkeys(paths) if path.is_file()]


def _own_server(runtime_folder: Path) -> dict[str, Any]:
    """Each server describes itself in a file. Only the one that this kernel descends from is asked."""
    files = (runtime_folder / f"jpserver-{parent.pid}.json" for parent in psutil.Process().parents())
    return next((json.loads(file.read_bytes()) for file in files if file.is_file()), {})


def _sessions(server: dict[str, Any]) -> list[dict[str, Any]]:
    request = urllib.request.Request(f"{server['url'].rstrip('/')}/api/sessions")
    if server.get("token"):
        request.add_unredirected_header("Authorization", f"token {server['token']}")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # the token is not for a proxy
    with direct.open(request, timeout=_PATIENCE_S) as response:
        return list(json.load(response))


def open_in_colab() -> str | None:
    """The notebook's JSON. Colab keeps no file where the kernel could read it, but its page answers requests."""
    messages = sys.modules.get("google.colab._message")
    if messages is None:
        return None
    try:
        return json.dumps(messages.blocking_request("get_ipynb", timeout_sec=_COLAB_PATIENCE_S)["ipynb"])
    except Exception:  # the interface is Colab's own, and may change
        return None
