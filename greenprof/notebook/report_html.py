"""A notebook as a report, through nbconvert."""

import copy
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nbformat
from nbconvert import HTMLExporter
from pygments.formatters import HtmlFormatter

from greenprof.errors import FileError, GreenprofError, describe, require
from greenprof.files import decoded, read_bytes
from greenprof.notebook import report_outputs as outputs
from greenprof.results import embedding as packing
from greenprof.views import html, report
from greenprof.views.page import Note


def read(path: Path) -> Any:
    try:
        text = decoded(read_bytes(path))
        with warnings.catch_warnings(action="ignore"):
            notebook = nbformat.convert(nbformat.reader.reads(text), 4)
            nbformat.validate(nbformat.validator.normalize(notebook)[1], relax_add_props=True)
    except GreenprofError:
        raise
    except Exception as error:
        cause = "it is not valid JSON" if isinstance(error.__cause__, json.JSONDecodeError) else describe(error)
        raise FileError(f"{path} is not a notebook, or is damaged: {cause}.") from error
    return notebook


def execute(notebook: Any, folder: Path, *, profile_all: bool) -> str | None:
    """Run the notebook in memory. Gives why it stopped, if it did."""
    nbclient = require("nbclient", "nbclient")
    from jupyter_client.kernelspec import find_kernel_specs

    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    name = notebook.metadata.get("kernelspec", {}).get("name")
    lines = ["%load_ext greenprof", "%greenprof on"] * profile_all
    client = nbclient.NotebookClient(
        notebook,
        kernel_name=name if name in find_kernel_specs() else "python3",
        extra_arguments=[f"--IPKernelApp.exec_lines={line}" for line in lines],
        store_widget_state=False,
        timeout=None,
    )
    try:
        client.execute(cwd=str(folder))
    except (nbclient.exceptions.CellExecutionError, nbclient.exceptions.DeadKernelError) as error:
        number = max((cell.get("execution_count") or 0 for cell in notebook.cells), default=0)
        cause = f"{error.ename}: {error.evalue}" if hasattr(error, "ename") else "the kernel died"
        return f"The notebook stopped at cell {number} ({cause.splitlines()[0][:200]})."
    return None


def results_in(cell: Any) -> list[Any]:
    return [packing.unpack(o.data[packing.MIME]) for o in cell.get("outputs", []) if packing.MIME in o.get("data", {})]


def render(notebook: Any, title: str, folder: Path, notes: Sequence[str] = ()) -> str:
    notebook = copy.deepcopy(notebook)
    items: dict[str, report.Item] = {}
    notebook.metadata.pop("widgets", None)
    for number, cell in enumerate((cell for cell in notebook.cells if cell.cell_type == "code"), 1):
        cell.metadata["greenprof_place"] = f"Cell {number}"

    def rich_output(output: Any, cell: Any) -> str:
        if packing.MIME not in output.data:
            return outputs.rich(output.data)
        try:
            result = packing.unpack(output.data[packing.MIME])
        except FileError as error:
            return html.wrap(html.note(Note(str(error), is_warning=True))) + outputs.rich(output.data)
        key = packing.fingerprint(result)
        is_repeat = key in items  # shown twice, it still counts once
        item = items.setdefault(key, report.Item(result, cell.metadata["greenprof_place"], f"result-{len(items)}"))
        is_brief = output.metadata.get(packing.MIME, {}).get("brief", False)
        return report.result_html(report.Item(result) if is_repeat else item, is_folded=is_repeat or is_brief)

    exporter = HTMLExporter(raw_template=html.asset("notebook.html.j2"), template_name="basic", embed_images=True)
    for name, function in [("offline", outputs.offline), ("last_of_each_line", outputs.last_of_each_line)]:
        exporter.register_filter(name, function)
    exporter.register_filter("rich_output", rich_output)
    with warnings.catch_warnings(action="ignore"):
        body, _ = exporter.from_notebook_node(notebook, {"metadata": {"path": str(folder)}})
    return report.render(title, list(items.values()), f"<h2>Notebook</h2>{body}", notes, _code_colours())


def _code_colours() -> str:
    def rules(style: str) -> str:
        return "".join(HtmlFormatter(style=style).get_token_style_defs(".highlight"))

    light, dark = rules("default"), rules("github-dark")
    return (
        f"@media print,(prefers-color-scheme:light){{{light}}}@media screen and (prefers-color-scheme:dark){{{dark}}}"
    )
