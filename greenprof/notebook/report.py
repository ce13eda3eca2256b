"""`report()`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from greenprof.errors import ArgumentError, GreenprofError
from greenprof.files import PathLike, as_path, write_atomically
from greenprof.importing.load import load
from greenprof.notebook.totals import total
from greenprof.results.result import Result
from greenprof.views import report as report_view


def report(
    source: Any,
    path: PathLike | None = None,
    *,
    title: str | None = None,
    execute: bool = False,
    profile_all: bool = False,
) -> Path:
    """Write one HTML file that opens with no Python and no network, and give its path.

    source: the path of a notebook; or a result, the path of a saved one, or a list of those.
    path: by default the notebook's with .html, or report.html.
    execute: run the notebook first. Its file is not changed.
    profile_all: run it, and profile every cell.
    """
    sources = list(
        source.values() if isinstance(source, Mapping) else source if isinstance(source, list | tuple) else [source]
    )
    files = [as_path(one) for one in sources if isinstance(one, str | os.PathLike)]
    is_notebook = any(file.suffix.lower() == ".ipynb" for file in files)
    target = (
        as_path(path) if path is not None else files[0].with_suffix(".html") if is_notebook else Path("report.html")
    )
    if target.suffix.lower() == ".ipynb" or any(target.resolve() == file.resolve() for file in files):
        raise ArgumentError(f"The report would overwrite {target}. Give it a name that ends in .html.")
    if is_notebook:
        if len(sources) > 1:
            raise ArgumentError("A report is of one notebook, or of any number of results.")
        return _of_notebook(files[0], target, title, execute or profile_all, profile_all)
    if execute or profile_all or not sources:
        raise ArgumentError("Only a notebook can be executed." if sources else "There are no results to report.")
    results = [one if isinstance(one, Result) else load(one) for one in sources]
    write_atomically(target, report_view.of_results(title or "greenprof report", results, total(results)))
    return target


def _of_notebook(source: Path, target: Path, title: str | None, execute: bool, profile_all: bool) -> Path:
    from greenprof.notebook import notebook_file, report_html

    notebook = notebook_file.read(source)
    failure = notebook_file.execute(notebook, source.parent, profile_all=profile_all) if execute else None
    write_atomically(
        target, report_html.render(notebook, title or source.stem, source.parent, [failure] if failure else [])
    )
    if failure:
        raise GreenprofError(f"{failure} The report up to there is in {target}.")
    return target
