"""Two suites' output folders side by side."""

import dataclasses
import re
from pathlib import Path

from greenprof._util.files import Destination, numbered
from greenprof.results.loading import load_saved
from greenprof.results.records import Facts
from greenprof.results.records.notes import warning
from greenprof.results.suite import CaseRow, Suite, SuiteRecords
from greenprof.suites import summary_csv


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
