"""A CSV of measurements from another device: a row per call."""

import csv
import itertools
import re
import statistics
import unicodedata
from pathlib import Path
from typing import Any

from greenprof.benchmarking import verdicts as comparing
from greenprof.benchmarking.latency import latency_figures, warnings
from greenprof.errors import FileError
from greenprof.importing import spreadsheet
from greenprof.results.benchmark import Benchmark
from greenprof.results.result import now
from greenprof.results.units import factor_of

_UNITS = {"latency": "s", "energy": "J", "power": "W", "memory": "B", "size": "B", "items": "", "accuracy": ""}
_NAMES = {
    "latency": r"latency|(inference )?time|duration",
    "energy": r"energy",
    "power": r"(average |avg |mean )?power",
    "memory": r"(peak )?(memory|rss|ram)",
    "size": r"(model )?size",
    "items": r"items|batch( size)?",
    "accuracy": r"accuracy",
    "name": r"name|model",
    "device": r"device",
}
_SUMMARY_ROW = re.compile(r"(grand )?(total|sum|mean|average|median)\b", re.IGNORECASE)


def read(text: str, source: str) -> Any:
    """A benchmark; or a comparison, where the rows name several models or devices."""
    try:
        found = spreadsheet.table(text, lambda header: any(_column(cell)[0] == "latency" for cell in header))
    except csv.Error as error:
        raise FileError(f"{source} is not a greenprof result, nor a readable CSV ({error}).") from error
    if found is None:
        raise FileError(f"{source} is not a greenprof result: it is neither JSON, nor a CSV with a latency_ms column.")
    delimiter, header, lines = found
    columns = _columns(header, source)
    lines = [
        (n, row)
        for n, row in lines
        if row != [c.strip() for c in header] and not _SUMMARY_ROW.fullmatch(row[0].rstrip(":"))
    ]
    numeric = [place for kind, (place, _) in columns.items() if kind in _UNITS]
    mark = spreadsheet.decimal_mark((r[p] for _, r in lines for p in numeric if p < len(r)), delimiter, source)
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    spellings: dict[str, str] = {}  # names that differ only in case or in how they were typed are one
    for line, cells in lines:
        row = _row(cells, header, columns, mark, f"{source}, line {line}")
        name, device = (
            spellings.setdefault(unicodedata.normalize("NFKC", text).casefold(), text)
            for text in (row.get("name") or Path(source).stem, row.get("device") or "")
        )
        groups.setdefault((name, device), []).append(row)
    if not groups:
        raise FileError(f"{source} has a header and no measurements.")
    has_devices = len({device for _, device in groups}) > 1
    results = [_benchmark(f"{n} on {d}" if has_devices else n, d, rows) for (n, d), rows in groups.items()]
    return results[0] if len(results) == 1 else comparing.of_results({one.name: one for one in results})


def _column(heading: str) -> tuple[str | None, str]:
    """`latency_ms`, `Latency (ms)` and `latency [ms]` are one heading."""
    words = " ".join(re.findall(r"[^\W_]+|%", heading))
    for kind, pattern in _NAMES.items():
        if match := re.fullmatch(rf"(?:{pattern})(?: (?:in )?(?P<unit>\S+))?", words, re.IGNORECASE):
            unit = match["unit"] or ""
            if not unit or (unit == "%" if kind == "accuracy" else _factor(unit, _UNITS.get(kind, ""))):
                return kind, unit
    return None, ""


def _factor(unit: str, base: str) -> float | None:
    """Headings are often typed in one case. Nobody measures a call in megajoules or memory in millibytes."""
    return factor_of(unit.lower() if base == "B" else unit.lower().replace("j", "J").replace("w", "W"), base)


def _columns(header: list[str], source: str) -> dict[str, tuple[int, float]]:
    columns: dict[str, tuple[int, float]] = {}
    # A plain "time" may be a clock, so it yields to a "latency".
    for place, heading in sorted(enumerate(header), key=lambda pair: "latency" not in pair[1].lower()):
        kind, unit = _column(heading)
        if kind is None or (kind in columns and ("latency" not in heading.lower() and kind in ("latency", "name"))):
            continue
        if kind in columns:
            raise FileError(f"{source} has two {kind} columns: {header[columns[kind][0]]!r} and {heading!r}.")
        if _UNITS.get(kind) and not unit:
            example = {"s": "ms", "J": "mj", "W": "w", "B": "mb"}[_UNITS[kind]]
            raise FileError(f"{source}: the column {heading!r} has no unit. Call it {kind}_{example}, for example.")
        columns[kind] = (place, 0.01 if unit == "%" else (unit and _factor(unit, _UNITS[kind])) or 1.0)
    return columns


def _row(cells: list[str], header: list[str], columns: dict[str, Any], mark: str, where: str) -> dict[str, Any]:
    if any(cells[len(header) :]):
        raise FileError(f"{where} has more cells than the header. With decimal commas, separate cells with semicolons.")
    row: dict[str, Any] = {}
    for kind, (place, factor) in columns.items():
        cell = cells[place] if place < len(cells) else ""
        try:
            value: Any = spreadsheet.number(cell, mark) if kind in _UNITS else cell
        except ValueError:
            raise FileError(
                f"{where}: {cell!r:.40} under {header[place].strip()!r} is not a number from 0 up."
            ) from None
        row[kind] = value * factor if kind in _UNITS and value and not cell.endswith("%") else value
    if not row["latency"]:
        raise FileError(f"{where} has no latency above zero.")
    return row


def _benchmark(name: str, device: str, rows: list[dict[str, Any]]) -> Benchmark:
    def known(kind: str) -> list[float]:
        return [row[kind] for row in rows if row.get(kind)]

    if len(set(known("items"))) > 1:
        raise FileError(f"The rows of {name!r} have different batch sizes. Give each size a name of its own.")
    times, items = known("latency"), next(iter(known("items")), 1)
    data = latency_figures(list(zip(itertools.accumulate([0.0, *times]), times, itertools.repeat(1))), items)
    energies = known("energy") or [row["power"] * row["latency"] for row in rows if row.get("power")]
    sensor: dict[str, Any] = {"sensor": "imported", "domain": device or "device", "scope": "what its meter covers"}
    if energies:
        energy_j, method = statistics.fmean(energies), "as given" if known("energy") else "power × latency"
        data |= {
            "energy_per_call_j": energy_j,
            "energy_per_item_j": energy_j / items,
            "power_w": energy_j / data["mean_s"],
        }
        sensor |= {"energy_j": sum(energies), "counted": True, "status": "measured", "method": method}
    else:
        sensor |= {"counted": False, "status": "unavailable", "reason": "The file has no energy or power."}
    sizes = {"peak_rss_bytes": known("memory"), "model_bytes": known("size")}
    return Benchmark._from(
        data
        | {tag: round(max(values)) for tag, values in sizes.items() if values}
        | {"name": name, "created": now(), "notes": ["Imported: greenprof did not measure this.", *warnings(times)]}
        | {"accuracy": statistics.fmean(known("accuracy")) if known("accuracy") else None}
        | {"system": {"cpu": device} if device else {}, "energy": [sensor], "energy_status": sensor["status"]}
        | {"layers": [], "gpus": [], "timeline": []}
    )
