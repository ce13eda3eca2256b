"""Finds the file of the notebook that this kernel runs. Another notebook in a report could give away private work."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from greenprof.errors import FileError, GreenprofError
from greenprof.formats import notebooks
from greenprof.notebook import front_ends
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
    served = front_ends.open_in_jupyter()
    if len(served) == 1:
        return served[0]
    names = served or front_ends.named_at_start(shell)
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
