"""Writes a suite's output folder, with TinyEdgeBench's CSV columns, and compares two such folders."""

import dataclasses
import datetime
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from greenprof._util.files import Destination, numbered, read_text, write_atomically
from greenprof.errors import FileError
from greenprof.formats import spreadsheet
from greenprof.results.loading import load_saved
from greenprof.results.records import Facts
from greenprof.results.records.notes import warning
from greenprof.results.result import add_notes, as_json
from greenprof.results.suite import CaseRow, Suite, SuiteRecords
from greenprof.suites.cases import SIMULATED
from greenprof.views import export
from greenprof.views.charts import drawing, rendering
from greenprof.views.page import Chart
from greenprof.views.pages import suite

_PLOTS = {"latency_plot.png": "median_s", "error_plot.png": "mean_abs_error"}
_KEY = ("name", "operator", "precision", "backend")


@dataclass(frozen=True)
class _Column:
    """A CSV column that holds one of a row's figures, in a unit of its own."""

    field: str
    factor: float = 1

    def __call__(self, row: CaseRow) -> float | None:
        value = getattr(row, self.field)
        return value and value * self.factor


_Columns = dict[str, Callable[[CaseRow], object]]

# TinyEdgeBench's columns in its order, and then ours.
_SUMMARY: _Columns = {
    "input_description": lambda row: row.inputs,
    "latency_ms": _Column("median_s", 1e3),
    "throughput_ops_per_s": _Column("flops_per_s"),
    "mean_abs_error": _Column("mean_abs_error"),
    "max_abs_error": _Column("max_abs_error"),
    "latency_median_ms": _Column("median_s", 1e3),
    "latency_p90_ms": _Column("p90_s", 1e3),
    "latency_std_ms": _Column("std_s", 1e3),
    "valid_runs": lambda row: row.calls,
    "failed_runs": lambda row: None if row.status == "skipped" else int(not row.calls),
    "oom_runs": lambda row: None if row.status == "skipped" else int(row.out_of_memory),
    "peak_memory_mb": _Column("peak_rss_bytes", 1e-6),
    "gpu_memory_allocated_mb": _Column("peak_allocated_bytes", 1e-6),
    "gpu_memory_reserved_mb": _Column("peak_reserved_bytes", 1e-6),
    "power_w": _Column("power_w"),
    "energy_mj": _Column("energy_per_call_j", 1e3),
    "edp_mj_ms": lambda row: row.energy_per_call_j and row.median_s and row.energy_per_call_j * row.median_s * 1e6,
    "preprocess_ms": lambda row: None,
    "inference_ms": _Column("median_s", 1e3),
    "postprocess_ms": lambda row: None,
    "status": lambda row: row.status,
    "reason": lambda row: row.reason,
    "simulated": lambda row: row.simulated,
    "energy_status": lambda row: row.energy_status,
}
_COMPARISON: _Columns = {
    "baseline_latency_ms": _Column("baseline_median_s", 1e3),
    "candidate_latency_ms": _Column("median_s", 1e3),
    "speedup": _Column("speedup"),
    "max_abs_error": _Column("max_abs_error"),
    "reason": lambda row: row.reason,
}
_FIGURES = {heading: column for heading, column in _SUMMARY.items() if isinstance(column, _Column)}


def usual() -> Path:
    """Picks the folder for a suite that names none: results, or results-2 if that holds another program's files."""
    folders = (folder for folder in numbered(Path("results")) if folder.is_dir() or not folder.exists())
    return next(folder for folder in folders if not any(one.obstacle() for one in _destinations(folder).values()))


def check(folder: Path, inputs: Sequence[Path] = ()) -> None:
    """Raises a FileError now if the output could not be written later, or would replace a file that is not ours."""
    for destination in _destinations(folder, inputs).values():
        if obstacle := destination.obstacle():
            reason = obstacle.partition(". ")[0]
            raise FileError(f"Cannot write {destination.path}: {reason}. Give another output_dir, or move that file.")
        destination.check()


def _destinations(folder: Path, inputs: Sequence[Path] = ()) -> dict[str, Destination]:
    """Gives each output file's destination. A suite.json that greenprof wrote vouches for the files beside it."""
    try:
        is_ours = (folder / "suite.json").is_file() and isinstance(load_saved(folder / "suite.json"), Suite)
    except FileError:
        is_ours = False
    names = ("suite.json", "summary.csv", "report.md", *_PLOTS)
    return {name: Destination(folder / name, inputs=inputs, is_vouched_for=is_ours) for name in names}


def write(result: Suite, source: str, *, keep: bool) -> Path:
    """Writes the output files, and with `keep` a copy in runs/. It gives the last folder that it wrote."""
    plots: dict[str, bytes] = {}
    try:
        plots = {name: _png(suite.bar_chart(result, tag, 60)) for name, tag in _PLOTS.items()}
    except drawing.DrawingError as error:
        add_notes(result, [warning("plots_missing", f"The plots are left out. {error}")])
    files: dict[str, str | bytes] = {
        "suite.json": as_json(result),  # first, so that it vouches for whatever a killed process leaves
        "summary.csv": _as_csv(result.records.table, _SUMMARY),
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


def kept_runs(folder: Path) -> list[Path]:
    """Lists the runs that were kept, newest first."""
    return sorted((file.parent for file in folder.glob("runs/*/summary.csv")), reverse=True)


def _png(chart: Chart) -> bytes:
    return drawing.worker().call(rendering.png, chart.build, f"{chart.title}. {chart.caption}")


def _new_history_folder(output: Path) -> Path:
    stamp = datetime.datetime.now().strftime("%Y%m%d-%H%M%S")
    paths = (output / "runs" / (f"{stamp}-{number}" if number else stamp) for number in itertools.count())
    return next(path for path in paths if not path.exists())


def compare_folders(baseline: Path, candidate: Path) -> Suite:
    """Makes a `Suite` with the candidate's rows, each with its speed-up over the same case in the baseline."""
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
    """Lists the files that a comparison reads, so that nothing is written over them."""
    return [folder / "summary.csv", folder / "suite.json"]


def write_comparison(result: Suite, folder: Path) -> str:
    """Writes comparison.csv and comparison.md, and gives their names. If either is taken, both get a number."""
    stems = numbered(folder / "comparison")
    pairs = ([Destination(stem.with_suffix(ending)) for ending in (".csv", ".md")] for stem in stems)
    table, page = next(pair for pair in pairs if not any(one.obstacle() for one in pair))
    table.write(_as_csv(result.records.table, _COMPARISON))
    page.write(result.to_markdown())
    return f"{table.path.name} and {page.path.name}"


def _are_of_different_sizes(first: CaseRow, second: CaseRow) -> bool:
    """Compares two rows' inputs by their numbers alone, since TinyEdgeBench words a size in its own way."""
    ours, theirs = (re.findall(r"\d+", row.inputs) for row in (first, second))
    return bool(ours and theirs) and ours != theirs


def _median_s(row: CaseRow | None) -> float | None:
    return row.median_s if row and row.status == "ok" else None


def _without_figures(row: CaseRow) -> CaseRow:
    case = {field: getattr(row, field) for field in (*_KEY, "inputs", "simulated")}
    return CaseRow(status="skipped", **case)


def _system_of(folder: Path) -> Facts:
    saved = load_saved(folder / "suite.json") if (folder / "suite.json").exists() else None
    return saved.system if isinstance(saved, Suite) else {}


def _as_csv(rows: Iterable[CaseRow], columns: _Columns) -> str:
    import pandas as pd

    cells = [[*(getattr(row, key) for key in _KEY), *(cell_of(row) for cell_of in columns.values())] for row in rows]
    return export.as_csv(pd.DataFrame(cells, columns=[*_KEY, *columns], dtype=object).fillna(""))


def _rows_in(folder: Path) -> dict[tuple[str, ...], CaseRow]:
    """Reads summary.csv, so that TinyEdgeBench's own folders can be compared too. It calls our `cpu` `numpy_cpu`."""
    path = folder / "summary.csv"
    table = spreadsheet.table(read_text(path, spreadsheet.kind("a suite's summary", _is_header)), str(path), _is_header)
    if table is None:
        raise FileError(f"{path} is not a suite's summary: it lacks the columns {', '.join(_KEY)} and latency_ms.")
    lines = {number: dict(zip(table.header, cells, strict=False)) for number, cells in table.lines}
    numbers = (cells.get(heading, "") for cells in lines.values() for heading in _FIGURES)
    mark = spreadsheet.decimal_mark(numbers, table.delimiter, str(path))
    rows = (_parsed_row(cells, mark, f"{path}, line {number}") for number, cells in lines.items())
    return {(row.name, row.operator, row.precision, row.backend.replace("numpy_cpu", "cpu")): row for row in rows}


def _is_header(cells: list[str]) -> bool:
    return {*_KEY, "latency_ms"} <= set(cells)


def _parsed_row(cells: dict[str, str], mark: str, where: str) -> CaseRow:
    figures: dict[str, Any] = {}
    for heading, figure in _FIGURES.items():
        try:
            value = spreadsheet.number(cells.get(heading, ""), mark)
        except ValueError:
            raise FileError(f"{where}: {cells[heading]!r:.40} under {heading} is not a number.") from None
        if value is not None:
            figures.setdefault(figure.field, value / figure.factor)
    name, operator, precision, backend = (cells.get(key, "") for key in _KEY)
    return CaseRow(
        name=name,
        operator=operator,
        precision=precision,
        backend=backend,
        inputs=cells.get("input_description", ""),
        simulated=precision in SIMULATED,
        status="ok" if figures.get("median_s") and cells.get("status", "ok") == "ok" else "skipped",
        reason=cells.get("reason") or None,
        **figures,
    )
