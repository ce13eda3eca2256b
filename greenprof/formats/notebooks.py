"""Reads a notebook, and runs it."""

import json
import re
from pathlib import Path
from typing import Any

import nbformat

from greenprof._util.files import FileKind, read_text, within_memory
from greenprof.errors import FileError, describe, warnings_ignored

_FILE = FileKind("a notebook", 500_000_000, re.compile(r'"(cells|worksheets|nbformat)"\s*:').search)
_VERSION_KEYS = ("nbformat", "nbformat_minor")


def read(path: Path) -> Any:
    """Reads a notebook's file."""
    with within_memory(path):
        return parse(read_text(path, _FILE), str(path))


def parse(text: str, name: str) -> Any:
    """Checks a notebook's JSON, and gives the notebook in format 4. `name` names it in errors."""
    try:
        content = json.loads(text, object_hook=_with_whole_counts)
    except (ValueError, RecursionError) as error:
        raise FileError(f"{name} is not a notebook, or is damaged: it is not valid JSON ({error}).") from error
    major, minor = (content.get(key, 0) if isinstance(content, dict) else 0 for key in _VERSION_KEYS)
    if type(major) is not int or type(minor) is not int or major not in nbformat.versions:
        raise FileError(f"{name} is not a notebook, or is damaged: it has no known nbformat version.")
    try:
        with warnings_ignored():
            notebook = nbformat.convert(nbformat.versions[major].to_notebook_json(content, minor=minor), 4)
            nbformat.validate(nbformat.validator.normalize(notebook)[1], relax_add_props=True)
    except MemoryError:
        raise
    except Exception as error:
        raise FileError(f"{name} is not a notebook, or is damaged: {describe(error)}.") from error
    return notebook


def _with_whole_counts(fields: dict[str, Any]) -> dict[str, Any]:
    """Turns counts back into integers. A program that rewrites a notebook's JSON may give 4.0 for 4."""
    for key in (*_VERSION_KEYS, "execution_count"):
        if isinstance(value := fields.get(key), float) and value.is_integer():
            fields[key] = int(value)
    return fields


def code_cells(notebook: Any) -> list[Any]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def execute(notebook: Any, folder: Path, *, profile_all: bool) -> str | None:
    """Runs the notebook in memory, and gives why it stopped, if it did."""
    import nbclient
    from jupyter_client.kernelspec import find_kernel_specs
    from nbclient.exceptions import CellExecutionError, DeadKernelError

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
    except (CellExecutionError, DeadKernelError) as error:
        number = max((cell.get("execution_count") or 0 for cell in notebook.cells), default=0)
        cause = f"{error.ename}: {error.evalue}" if isinstance(error, CellExecutionError) else "the kernel died"
        return f"The notebook stopped at cell {number} ({cause.splitlines()[0][:200]})."
    return None
