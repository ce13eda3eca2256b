"""A CSV of measurements from another device: a row per call."""

import csv
import re
import statistics
import unicodedata
from pathlib import Path
from typing import NamedTuple

from greenprof.benchmarking import latency, verdicts
from greenprof.errors import FileError
from greenprof.importing import spreadsheet
from greenprof.results.benchmark import Benchmark, BenchmarkRecords
from greenprof.results.comparison import Comparison
from greenprof.results.records.energy import EnergyRow
from greenprof.results.records.notes import warning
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


class _Call(NamedTuple):
    """One row of the file."""

    name: str
    device: str
    figures: dict[str, float]  # by the keys of `_UNITS`, in base units


def read(text: str, source: str) -> Benchmark | Comparison:
    """A benchmark; or a comparison, where the rows name several models or devices."""
    try:
        found = spreadsheet.table(text, _known_headings)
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
    groups: dict[tuple[str, str], list[dict[str, float]]] = {}
    spellings: dict[str, str] = {}  # names that differ only in case or in how they were typed are one
    for line, cells in lines:
        row = _row(cells, header, columns, mark, f"{source}, line {line}")
        name, device = (
            spellings.setdefault(unicodedata.normalize("NFKC", text).casefold(), text)
            for text in (row.name or Path(source).stem, row.device)
        )
        groups.setdefault((name, device), []).append(row.figures)
    if not groups:
        raise FileError(f"{source} has a header and no measurements.")
    has_devices = len({device for _, device in groups}) > 1
    results = [_benchmark(f"{n} on {d}" if has_devices else n, d, rows) for (n, d), rows in groups.items()]
    return results[0] if len(results) == 1 else verdicts.of_results({one.name: one for one in results})


def _known_headings(header: list[str]) -> int:
    """How many headings are understood, with their units. Without a latency, the line is not the header."""
    columns = [_column(heading) for heading in header]
    if not any(kind == "latency" for kind, _ in columns):
        return 0
    return sum(1 + bool(unit) for kind, unit in columns if kind)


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


def _row(cells: list[str], header: list[str], columns: dict[str, tuple[int, float]], mark: str, where: str) -> _Call:
    if any(cells[len(header) :]):
        raise FileError(f"{where} has more cells than the header. With decimal commas, separate cells with semicolons.")
    texts = {kind: cells[place] if place < len(cells) else "" for kind, (place, _) in columns.items()}
    figures = {}
    for kind in filter(_UNITS.__contains__, columns):
        cell, (place, factor) = texts[kind], columns[kind]
        try:
            value = spreadsheet.number(cell, mark)
        except ValueError:
            text = f"{where}: {cell!r:.40} under {header[place].strip()!r} must be a number that is zero or greater."
            raise FileError(text) from None
        if value:
            figures[kind] = value if cell.endswith("%") else value * factor
    if "latency" not in figures:
        raise FileError(f"{where} has no latency above zero.")
    return _Call(texts.get("name", ""), texts.get("device", ""), figures)


def _benchmark(name: str, device: str, rows: list[dict[str, float]]) -> Benchmark:
    def known(kind: str) -> list[float]:
        return [row[kind] for row in rows if kind in row]

    if len(set(known("items"))) > 1:
        raise FileError(f"The rows of {name!r} have different batch sizes. Give each size a name of its own.")
    times, items = known("latency"), next(iter(known("items")), 1.0)
    latencies = latency.summarised(latency.one_after_another(times), items)
    energies = known("energy") or [row["power"] * row["latency"] for row in rows if "power" in row]
    energy_j = statistics.fmean(energies) if energies else None
    sensor = EnergyRow(
        sensor="imported",
        domain=device or "device",
        scope="what its meter covers",
        counted=bool(energies),
        status="measured" if energies else "unavailable",
        energy_j=sum(energies) or None,
        method=("as given" if known("energy") else "power × latency") if energies else None,
        reason=None if energies else "The file has no energy or power.",
    )
    notes = [warning("imported", "Imported from a file: greenprof did not measure this."), *latency.warnings(times)]
    return Benchmark(
        name=name,
        calls=latencies.calls,
        items=items,
        items_per_s=latencies.items_per_s,
        energy_status=sensor.status,
        energy_per_call_j=energy_j,
        energy_per_item_j=energy_j and energy_j / items,
        power_w=energy_j and energy_j / latencies.distribution["mean_s"],
        peak_rss_bytes=round(max(known("memory"))) if known("memory") else None,
        model_bytes=round(max(known("size"))) if known("size") else None,
        accuracy=statistics.fmean(known("accuracy")) if known("accuracy") else None,
        system={"cpu": device} if device else {},
        records=BenchmarkRecords(samples=latencies.samples, energy=[sensor], note_details=notes),
        **latencies.distribution,
    )
