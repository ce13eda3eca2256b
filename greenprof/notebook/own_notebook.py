"""Finds the file of the notebook that this kernel runs. Another notebook in a report could give away private work."""

import http.client
import json
import os
import re
import sys
import urllib.request
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from greenprof.errors import FileError, GreenprofError
from greenprof.formats import notebooks
from greenprof.notebook.journal import Journal
from greenprof.reports.notebook_cells import identities_in
from greenprof.results.embedding import fingerprint

# Lines that any two notebooks may have in common.
_COMMONPLACE = re.compile(
    r"\s*($|#|import\s|from\s+\S+\s+import\s|[%!](\w*load_ext|autoreload|matplotlib|pip|cd|greenprof|greenreport)\b)"
)
_SHORTEST_RANDOM_ID = 8  # a script may number its cells, and then their ids identify nothing


@dataclass(frozen=True)
class _Evidence:
    """What a file has in common with this kernel."""

    path: Path
    results: int
    cells_run: int
    cells_saved: int
    cells_shared: int

    @property
    def strength(self) -> tuple[int, int]:
        return self.results, self.cells_shared


def find(shell: Any, journal: Journal) -> Path | None:
    """None if there is no file to be had. Raises if a file might be the notebook, and that is not sure."""
    served = open_in_jupyter()
    if len(served) == 1:
        return served[0]
    names = served or named_at_start(shell)
    named = [path for path in names if path.is_file()]
    folders = [] if served else [*(path.parent for path in names), Path(shell.starting_dir), Path.cwd()]
    files = dict.fromkeys([*named, *(path.resolve() for folder in set(folders) for path in folder.glob("*.ipynb"))])
    fitting = [one for one in _evidence(files, journal) if _fits(one, named)]
    best = sorted(one.path for one in fitting if one.strength == max(other.strength for other in fitting))
    if len(best) == 1:
        return best[0]
    if best and names:
        raise _unsure(f"{' and '.join(path.name for path in best)} hold the same cells")
    if named:
        raise _unsure(f"This kernel was started for {named[0].name}, but that file does not hold the cells that it ran")
    return None


def _fits(evidence: _Evidence, named: list[Path]) -> bool:
    if evidence.results:
        return True
    if evidence.path in named:
        return 2 * evidence.cells_shared > min(evidence.cells_run, evidence.cells_saved)
    # While the named file exists, it may be the notebook, not yet saved, with cells that were copied from this one.
    return not named and 0 < evidence.cells_shared == evidence.cells_run


def _evidence(files: Iterable[Path], journal: Journal) -> Iterable[_Evidence]:
    made = set(map(fingerprint, journal.results()))
    executions = journal.executions()
    for path in files:
        try:
            cells = notebooks.code_cells(notebooks.read(path))
        except FileError:
            continue
        ids = {cell.id for cell in cells if len(cell.get("id", "")) >= _SHORTEST_RANDOM_ID}
        saved = {cell.source.strip() for cell in cells if _is_telling(cell.source)}
        by_id = {one.source.strip() for one in executions if one.cell_id in ids}
        run = by_id | {one.source.strip() for one in executions if _is_telling(one.source)}
        shared = by_id | (run & saved)
        held = {identity for cell in cells for identity in identities_in(cell)} if shared and made else set()
        yield _Evidence(path, len(held & made), len(run), len(saved), len(shared))


def _is_telling(source: str) -> bool:
    return not all(map(_COMMONPLACE.match, source.splitlines()))


def _unsure(reason: str) -> GreenprofError:
    return GreenprofError(
        f"It is not sure which file is this notebook, so no report was written. {reason}. "
        "Save the notebook and try again, or name its file: %greenreport --notebook PATH"
    )


# What the program that started this kernel can tell about its notebook.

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
