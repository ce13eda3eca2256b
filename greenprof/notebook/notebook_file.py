"""Reads a notebook, and runs it."""

import json
from pathlib import Path
from typing import Any

import nbformat

from greenprof.errors import FileError, describe, require, warnings_ignored
from greenprof.files import decoded, read_bytes


def read(path: Path) -> Any:
    return parse(decoded(read_bytes(path)), str(path))


def parse(text: str, name: str) -> Any:
    try:
        with warnings_ignored():
            notebook = nbformat.convert(nbformat.reader.reads(text), 4)
            nbformat.validate(nbformat.validator.normalize(notebook)[1], relax_add_props=True)
    except Exception as error:
        cause = "it is not valid JSON" if isinstance(error.__cause__, json.JSONDecodeError) else describe(error)
        raise FileError(f"{name} is not a notebook, or is damaged: {cause}.") from error
    return notebook


def code_cells(notebook: Any) -> list[Any]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def execute(notebook: Any, folder: Path, *, profile_all: bool) -> str | None:
    """Run the notebook in memory. Gives why it stopped, if it did."""
    nbclient = require("nbclient", "nbclient")
    from jupyter_client.kernelspec import find_kernel_specs

    for cell in code_cells(notebook):
        cell.outputs, cell.execution_count = [], None
    notebook.metadata.pop("widgets", None)
    name = notebook.metadata.get("kernelspec", {}).get("name")
    lines = ["%load_ext greenprof", "%greenprof on"] * profile_all
    client = nbclient.NotebookClient(
        notebook,
        kernel_name=name if name in find_kernel_specs() else "python3",
        extra_arguments=[f"--IPKernelApp.exec_lines={line}" for line in lines],
        timeout=None,
    )
    try:
        client.execute(cwd=str(folder))
    except (nbclient.exceptions.CellExecutionError, nbclient.exceptions.DeadKernelError) as error:
        number = max((cell.get("execution_count") or 0 for cell in notebook.cells), default=0)
        cause = f"{error.ename}: {error.evalue}" if hasattr(error, "ename") else "the kernel died"
        return f"The notebook stopped at cell {number} ({cause.splitlines()[0][:200]})."
    return None
