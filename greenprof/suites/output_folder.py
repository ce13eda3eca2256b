"""A suite's output folder: its files, its history, and two folders side by side."""

import datetime
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from greenprof.errors import FileError, MissingDependencyError
from greenprof.files import decoded, read_bytes, write_atomically
from greenprof.importing import spreadsheet
from greenprof.results.loading import load
from greenprof.results.result import now
from greenprof.results.schema import Row
from greenprof.results.suite import Suite
from greenprof.suites.cases import SIMULATED
from greenprof.views import charts, suite_page
from greenprof.views.exporters import csv

_KEY = ("name", "operator", "precision", "backend")
# TinyEdgeBench's columns in its order, then ours: each with its source and the factor to its unit.
_COLUMNS = """input_description=inputs latency_ms=median_s*1e3 throughput_ops_per_s=flops_per_s mean_abs_error
max_abs_error latency_median_ms=median_s*1e3 latency_p90_ms=p90_s*1e3 latency_std_ms=std_s*1e3 valid_runs=calls
failed_runs oom_runs peak_memory_mb=peak_rss_bytes*1e-6 gpu_memory_allocated_mb=peak_allocated_bytes*1e-6
gpu_memory_reserved_mb=peak_reserved_bytes*1e-6 power_w energy_mj=energy_per_call_j*1e3 edp_mj_ms preprocess_ms
inference_ms=median_s*1e3 postprocess_ms status reason simulated energy_status"""
_COMPARED = "baseline_latency_ms=baseline_median_s*1e3 candidate_latency_ms=median_s*1e3 speedup max_abs_error reason"


def _columns(text: str) -> list[tuple[str, str, float | None]]:
    parts = (
        (heading, *rest.partition("*")[::2]) for heading, _, rest in (w.partition("=") for w in [*_KEY, *text.split()])
    )
    return [(heading, tag or heading, float(factor) if factor else None) for heading, tag, factor in parts]


def _as_csv(rows: Iterable[Row], text: str) -> str:
    import pandas as pd

    columns = _columns(text)
    cells = [[r.get(tag) and r[tag] * factor if factor else r.get(tag) for _, tag, factor in columns] for r in rows]
    return csv.render(pd.DataFrame(cells, columns=[heading for heading, _, _ in columns], dtype=object).fillna(""))


def check_writable(folder: Path) -> None:
    write_atomically(probe := folder / ".greenprof-probe", "")
    probe.unlink()


def write(result: Suite, source: str, *, keep: bool) -> Path:
    """Gives the folder of the copy that is kept, or else the output folder."""
    rows = [
        row
        | {"edp_mj_ms": row["energy_per_call_j"] and row["energy_per_call_j"] * row["median_s"] * 1e6}
        | (
            {}
            if row["status"] == "skipped"
            else {"failed_runs": int(not row["calls"]), "oom_runs": int(row["out_of_memory"])}
        )
        for row in result._rows("table")
    ]
    files: dict[str, str | bytes] = {"summary.csv": _as_csv(rows, _COLUMNS)}
    try:
        for name, tag in [("latency_plot.png", "median_s"), ("error_plot.png", "mean_abs_error")]:
            files[name] = charts.png(suite_page.bars(result, tag, 60))
    except MissingDependencyError as error:
        result.notes.append(f"The plots are left out. {error}")
    plots = "".join(f"\n![{name}]({name})\n" for name in files if name.endswith(".png"))
    files["report.md"] = result.to_markdown() + plots
    folders = [Path(result.output_dir or ".")]
    if keep:
        stamp = datetime.datetime.now().strftime("%Y%m%d-%H%M%S")
        names = (f"{stamp}-{number}" if number else stamp for number in itertools.count())
        folders.append(next(path for name in names if not (path := folders[0] / "runs" / name).exists()))
        write_atomically(folders[1] / "suite.yaml", source)
    for folder in folders:
        for name, content in files.items():
            write_atomically(folder / name, content)
        result.save(folder / "suite.json")
    return folders[-1]


def earlier(folder: Path) -> list[Path]:
    """The runs that were kept, newest first."""
    return sorted((file.parent for file in folder.glob("runs/*/summary.csv")), reverse=True)


def _read(folder: Path) -> dict[tuple[str, ...], Row]:
    """From summary.csv, so that TinyEdgeBench's own folders can be read too."""
    path = folder / "summary.csv"
    found = spreadsheet.table(decoded(read_bytes(path)), lambda header: {*_KEY, "latency_ms"} <= set(header))
    if found is None:
        raise FileError(f"{path} is no suite's summary: it lacks the columns {', '.join(_KEY)} and latency_ms.")
    delimiter, header, lines = found
    records = [(line, dict(zip(header, cells, strict=False))) for line, cells in lines]
    numeric = [
        (h, tag, f) for h, tag, f in _columns(_COLUMNS) if Suite._tables()["table"].columns.get(tag) == float | None
    ]
    mark = spreadsheet.decimal_mark((r.get(h, "") for _, r in records for h, _, _ in numeric), delimiter, str(path))
    rows = {}
    for line, record in records:
        row: Row = {key: record.get(key, "") for key in _KEY} | {"inputs": record.get("input_description", "")}
        for heading, tag, factor in reversed(numeric):
            try:
                value = spreadsheet.number(record.get(heading, ""), mark)
            except ValueError:
                raise FileError(
                    f"{path}, line {line}: {record[heading]!r:.40} under {heading} is not a number."
                ) from None
            row[tag] = row.get(tag) if value is None else value / (factor or 1)
        is_ok = row["median_s"] and record.get("status", "ok") == "ok"
        row |= {"status": "ok" if is_ok else "skipped", "reason": record.get("reason") or None, "out_of_memory": False}
        rows[tuple(row[key].replace("numpy_cpu", "cpu") for key in _KEY)] = row | {
            "simulated": row["precision"] in SIMULATED
        }
    return rows


def compare(baseline: Path, candidate: Path) -> Suite:
    before, after = _read(baseline), _read(candidate)
    rows = []
    for key, row in (before | after).items():
        old, new = (
            side[key]["median_s"] if key in side and side[key]["status"] == "ok" else None for side in (before, after)
        )
        if key not in after:
            row = {tag: row[tag] for tag in (*_KEY, "inputs", "simulated", "out_of_memory")} | {"status": "skipped"}
        if key not in before or key not in after:
            row["reason"] = f"It is only in {candidate if key in after else baseline}."
        rows.append(row | {"baseline_median_s": old, "speedup": old / new if old and new else None})
    notes = ["These were not interleaved, so a difference under about 20% may be the machine's drift."]
    systems: list[Any] = [
        load(f / "suite.json").system if (f / "suite.json").exists() else {} for f in (baseline, candidate)
    ]
    if all(systems) and any(systems[0].get(fact) != systems[1].get(fact) for fact in ("cpu", "gpus", "usable_cores")):
        notes.append("They were measured on different machines.")
    head = {"name": f"{candidate} against {baseline}", "created": now(), "baseline": str(baseline), "notes": notes}
    return Suite._from(head | {"table": rows, "system": systems[1]})


def write_comparison(result: Suite, folder: Path) -> None:
    write_atomically(folder / "comparison.csv", _as_csv(result._rows("table"), _COMPARED))
    result.to_markdown(folder / "comparison.md")
