"""The files that a suite writes, and the copies that its history keeps."""

import dataclasses
import datetime
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from greenprof._util.files import Destination, numbered, write_atomically
from greenprof.errors import FileError
from greenprof.results.loading import load_saved
from greenprof.results.records import Facts
from greenprof.results.records.notes import warning
from greenprof.results.result import add_notes, as_json
from greenprof.results.suite import CaseRow, Suite, SuiteRecords
from greenprof.suites import summary_csv
from greenprof.views.charts import drawing, rendering
from greenprof.views.page import Chart
from greenprof.views.pages import suite

_PLOTS = {"latency_plot.png": "median_s", "error_plot.png": "mean_abs_error"}


def usual() -> Path:
    """The folder for a suite that names none: results, or results-2 if that holds another program's files."""
    folders = (folder for folder in numbered(Path("results")) if folder.is_dir() or not folder.exists())
    return next(folder for folder in folders if not any(one.obstacle() for one in _destinations(folder).values()))


def check(folder: Path, inputs: Sequence[Path] = ()) -> None:
    for destination in _destinations(folder, inputs).values():
        if obstacle := destination.obstacle():
            reason = obstacle.partition(". ")[0]
            raise FileError(f"Cannot write {destination.path}: {reason}. Give another output_dir, or move that file.")
        destination.check()


def _destinations(folder: Path, inputs: Sequence[Path] = ()) -> dict[str, Destination]:
    """A suite.json that greenprof wrote vouches for the other files that a suite writes beside it."""
    try:
        is_ours = (folder / "suite.json").is_file() and isinstance(load_saved(folder / "suite.json"), Suite)
    except FileError:
        is_ours = False
    names = ("suite.json", "summary.csv", "report.md", *_PLOTS)
    return {name: Destination(folder / name, inputs=inputs, is_vouched_for=is_ours) for name in names}


def write(result: Suite, source: str, *, keep: bool) -> Path:
    """Gives the folder of the copy that is kept, or else the output folder."""
    plots: dict[str, bytes] = {}
    try:
        plots = {name: _png(suite.bar_chart(result, tag, 60)) for name, tag in _PLOTS.items()}
    except drawing.DrawingError as error:
        add_notes(result, [warning("plots_missing", f"The plots are left out. {error}")])
    files: dict[str, str | bytes] = {
        "suite.json": as_json(result),  # first, so that it vouches for whatever a killed process leaves
        "summary.csv": summary_csv.render(result.records.table, summary_csv.SUMMARY),
        "report.md": result.to_markdown() + "".join(f"\n![{name}]({name})\n" for name in plots),
        **plots,
    }
    folders = [Path(result.output_dir or ".")]
    if keep:
        folders.append(_new_history_folder(folders[0]))
        write_atomically(folders[-1] / "suite.yaml", source)
    for folder in folders:
        destinations = _destinations(folder)
        for name, content in files.items():
            destinations[name].write(content)
    return folders[-1]


def earlier(folder: Path) -> list[Path]:
    """The runs that were kept, newest first."""
    return sorted((file.parent for file in folder.glob("runs/*/summary.csv")), reverse=True)


def _png(chart: Chart) -> bytes:
    return drawing.worker().call(rendering.png, chart.build, f"{chart.title}. {chart.caption}")


def _new_history_folder(output: Path) -> Path:
    stamp = datetime.datetime.now().strftime("%Y%m%d-%H%M%S")
    paths = (output / "runs" / (f"{stamp}-{number}" if number else stamp) for number in itertools.count())
    return next(path for path in paths if not path.exists())


# Two suites' output folders side by side.


def compare_folders(baseline: Path, candidate: Path) -> Suite:
    before, after = _rows_in(baseline), _rows_in(candidate)
    rows = []
    for key, row in (before | after).items():
        old_s, new_s = _median_s(before.get(key)), _median_s(after.get(key))
        if key not in after:
            row = _without_figures(row)
        if key not in before or key not in after:
            row = dataclasses.replace(row, reason=f"It is only in {candidate if key in after else baseline}.")
        elif _are_of_different_sizes(before[key], row):
            old_s, row = None, dataclasses.replace(row, reason=f"Its size differs: it was {before[key].inputs}.")
        rows.append(
            dataclasses.replace(row, baseline_median_s=old_s, speedup=old_s / new_s if old_s and new_s else None)
        )
    text = "These were measured at different times, so a difference under about 20% may be only the machine's drift."
    notes = [warning("not_interleaved", text)]
    old_system, new_system = _system_of(baseline), _system_of(candidate)
    is_different = any(old_system.get(fact) != new_system.get(fact) for fact in ("cpu", "gpus", "usable_cores"))
    if old_system and new_system and is_different:
        notes.append(warning("machines_differ", "They were measured on different machines."))
    return Suite(
        name=f"{candidate} against {baseline}",
        baseline=str(baseline),
        system=new_system,
        records=SuiteRecords(table=rows, note_details=notes),
    )


def files_read_in(folder: Path) -> list[Path]:
    return [folder / "summary.csv", folder / "suite.json"]


def write_comparison(result: Suite, folder: Path) -> str:
    """Writes comparison.csv and comparison.md, and gives their names. If either is taken, both get a number."""
    stems = numbered(folder / "comparison")
    pairs = ([Destination(stem.with_suffix(ending)) for ending in (".csv", ".md")] for stem in stems)
    table, page = next(pair for pair in pairs if not any(one.obstacle() for one in pair))
    table.write(summary_csv.render(result.records.table, summary_csv.COMPARISON))
    page.write(result.to_markdown())
    return f"{table.path.name} and {page.path.name}"


def _rows_in(folder: Path) -> dict[tuple[str, ...], CaseRow]:
    """From summary.csv, so that TinyEdgeBench's own folders can be read too. It calls our `cpu` `numpy_cpu`."""
    rows = summary_csv.read(folder / "summary.csv")
    return {(row.name, row.operator, row.precision, row.backend.replace("numpy_cpu", "cpu")): row for row in rows}


def _are_of_different_sizes(first: CaseRow, second: CaseRow) -> bool:
    """By the numbers alone, since TinyEdgeBench words a size in its own way."""
    ours, theirs = (re.findall(r"\d+", row.inputs) for row in (first, second))
    return bool(ours and theirs) and ours != theirs


def _median_s(row: CaseRow | None) -> float | None:
    return row.median_s if row and row.status == "ok" else None


def _without_figures(row: CaseRow) -> CaseRow:
    case = {field: getattr(row, field) for field in (*summary_csv.KEY, "inputs", "simulated")}
    return CaseRow(status="skipped", **case)


def _system_of(folder: Path) -> Facts:
    saved = load_saved(folder / "suite.json") if (folder / "suite.json").exists() else None
    return saved.system if isinstance(saved, Suite) else {}
