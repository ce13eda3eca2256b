"""Writes the report of a notebook or of some results."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from greenprof._util.files import Destination, PathLike, as_path, free_destination
from greenprof.errors import ArgumentError, GreenprofError
from greenprof.formats.load import load
from greenprof.reports import layout
from greenprof.results.result import Result
from greenprof.totals.total import total


def report(
    source: Any,
    path: PathLike | None = None,
    *,
    title: str | None = None,
    execute: bool = False,
    profile_all: bool = False,
) -> Path:
    """Writes one HTML file that opens with no Python and no network, and gives its path.

    A notebook's Markdown, formulas, text, tables, pictures and Altair charts are kept. Scripts, Plotly figures and
    remote pictures get a placeholder, and widgets show their last state.

    source: the path of a notebook; or a result, the path of a saved one, or a list of those.
    path: by default the notebook's with .html, or report.html. If another program's file has that name, a number is
        added.
    title: by default the notebook's first heading, or else its name.
    execute: run the notebook first. Its file is not changed.
    profile_all: run it, and profile every cell.

    >>> gp.report([gp.analyze(model, batch)], "model.html", title="Our model").name
    'model.html'
    """
    sources = list(
        source.values() if isinstance(source, Mapping) else source if isinstance(source, list | tuple) else [source]
    )
    files = [as_path(one) for one in sources if isinstance(one, str | os.PathLike)]
    is_notebook = any(file.suffix.lower() == ".ipynb" for file in files)
    if is_notebook and len(sources) > 1:
        raise ArgumentError("A report is of one notebook, or of any number of results.")
    if not is_notebook and (execute or profile_all or not sources):
        raise ArgumentError("Only a notebook can be executed." if sources else "There are no results to report.")
    target = destination_of(None if path is None else as_path(path), files[0] if is_notebook else None, files)
    if is_notebook:
        _of_notebook(files[0], target, title, execute or profile_all, profile_all)
    else:
        results = [one if isinstance(one, Result) else load(one) for one in sources]
        target.write(layout.results_report(title or "greenprof report", results, total(results)))
    return target.path


def destination_of(named: Path | None, notebook: Path | None, inputs: Sequence[Path] = ()) -> Destination:
    """Decides where a report goes. It raises if the report cannot be written there."""
    if named and named.suffix.lower() == ".ipynb":
        raise ArgumentError("The report would overwrite a notebook. Give it a name that ends in .html.")
    usual = notebook.with_suffix(".html") if notebook else Path("report.html")
    target = Destination(named, inputs=inputs) if named else free_destination(usual, inputs)
    target.check()
    return target


def _of_notebook(source: Path, target: Destination, title: str | None, execute: bool, profile_all: bool) -> None:
    from greenprof.formats import notebooks
    from greenprof.reports import notebook_cells

    notebook = notebooks.read(source)
    failure = notebooks.execute(notebook, source.parent, profile_all=profile_all) if execute else None
    target.write(notebook_cells.notebook_report(notebook, source, title, [failure] if failure else []))
    if failure:
        raise GreenprofError(f"{failure} The report up to there is in {target.path}.")
