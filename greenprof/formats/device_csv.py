"""Reads a CSV of measurements from another device, which has a row per call."""

import re
import statistics
import unicodedata
from pathlib import Path
from typing import NamedTuple

from greenprof.analysis import latency, verdicts
from greenprof.errors import FileError
from greenprof.formats import spreadsheet
from greenprof.results.benchmark import Benchmark, BenchmarkRecords
from greenprof.results.comparison import Comparison
from greenprof.results.records.energy import EnergyRow
from greenprof.results.records.notes import Note, warning
from greenprof.results.result import add_notes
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
_MOST_NAMES = 10_000
_PER_CALL = re.compile(r"(/\s*|[\s_]per[\s_])(inference|inf|call|run|iteration|iter|it)(?![a-z])", re.IGNORECASE)
_SUMMARY_ROW = re.compile(r"(grand )?(total|sum|mean|average|median)\b", re.IGNORECASE)


class _CsvCall(NamedTuple):
    """Holds one row of the file."""

    name: str
    device: str
    figures: dict[str, float]  # by the keys of `_UNITS`, in base units


def read(text: str, source: str) -> Benchmark | Comparison:
    """Gives a benchmark; or a comparison, where the rows name several models or devices."""
    found = spreadsheet.table(text, source, _known_headings)
    if found is None:
        raise FileError(f"{source} is not a greenprof result: it is neither JSON, nor a CSV with a latency_ms column.")
    delimiter, header, lines, above = found
    columns = _columns(header, source)
    reasons = {number: _why_skipped(row, header, columns) for number, row in lines}
    lines = [(number, row) for number, row in lines if not reasons[number]]
    notes = _notes_on_what_was_skipped(reasons, above, header, columns, lines)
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
        if len(groups) > _MOST_NAMES:
            raise FileError(f"{source} names over {_MOST_NAMES:,} models and devices, the limit for a CSV.")
    if not groups:
        raise FileError(f"{source} has a header and no measurements.")
    has_devices = len({device for _, device in groups}) > 1
    results = [_benchmark(f"{n} on {d}" if has_devices else n, d, rows, notes) for (n, d), rows in groups.items()]
    if len(results) == 1:
        return results[0]
    comparison = verdicts.compare_results({one.name: one for one in results})
    add_notes(comparison, notes)
    return comparison


def _why_skipped(row: list[str], header: list[str], columns: dict[str, tuple[int, float]]) -> str | None:
    """Says why a row is no measurement. A name may begin with #, so a comment must also lack a latency."""
    if row == [heading.strip() for heading in header]:
        return "the header again"
    numeric = {place for kind, (place, _) in columns.items() if kind in _UNITS}
    labels = [cell for place, cell in enumerate(row) if cell and (place not in numeric or place == 0)]
    if labels and _SUMMARY_ROW.fullmatch(labels[0].rstrip(":")):
        return f"a summary, {labels[0]!r}"
    latency_cell = "".join(row[columns["latency"][0] :][:1])
    return "a comment" if row[0].startswith("#") and not re.match(r"[.,]?\d", latency_cell) else None


def _notes_on_what_was_skipped(
    reasons: dict[int, str | None],
    above: int,
    header: list[str],
    columns: dict[str, tuple[int, float]],
    lines: list[spreadsheet.Line],
) -> list[Note]:
    skipped = [f"{above} above the header"] * bool(above) + [f"line {n} ({why})" for n, why in reasons.items() if why]
    listed = ", ".join(skipped[:10]) + f" and {len(skipped) - 10:,} more" * (len(skipped) > 10)
    notes = [warning("rows_skipped", f"These lines were skipped: {listed}.")] if skipped else []
    used = {place for place, _ in columns.values()}
    filled = {place for _, row in lines for place, cell in enumerate(row) if cell}
    ignored = [
        repr(name.strip()) if name.strip() else f"column {n + 1}" for n, name in enumerate(header) if n in filled - used
    ]
    if ignored:
        notes.append(warning("columns_skipped", f"These columns were not read: {', '.join(ignored)}."))
    return notes


def _known_headings(header: list[str]) -> int:
    """Scores a line by the headings and units that are understood. Without a latency, it is not the header."""
    columns = [_column(heading) for heading in header]
    if not any(kind == "latency" for kind, _ in columns):
        return 0
    return sum(1 + bool(unit) for kind, unit in columns if kind)


MEASUREMENTS = spreadsheet.kind("a CSV with a latency_ms column", _known_headings)


def _column(heading: str) -> tuple[str | None, str]:
    """Gives a heading's kind and unit. `latency_ms`, `Latency (ms)` and `latency [ms]` are one heading."""
    words = " ".join(re.findall(r"[^\W_]+|%", _PER_CALL.sub(" ", heading)))
    for kind, pattern in _NAMES.items():
        if match := re.fullmatch(rf"(?:{pattern})(?: (?:in )?(?P<unit>\S+))?", words, re.IGNORECASE):
            unit = match["unit"] or ""
            if not unit or (unit == "%" if kind == "accuracy" else _factor(unit, _UNITS.get(kind, ""))):
                return kind, unit
    return None, ""


def _factor(unit: str, base: str) -> float | None:
    """Gives a unit's size whatever its case, since nobody measures a call in megajoules or memory in millibytes."""
    return factor_of(unit.lower() if base == "B" else unit.lower().replace("j", "J").replace("w", "W"), base)


def _columns(header: list[str], source: str) -> dict[str, tuple[int, float]]:
    """Gives the place of each kind of column, and the factor that turns its values into base units."""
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


def _row(cells: list[str], header: list[str], columns: dict[str, tuple[int, float]], mark: str, where: str) -> _CsvCall:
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
        if value is not None:
            figures[kind] = value if cell.endswith("%") else value * factor
    if not figures.get("latency"):
        raise FileError(f"{where} has no latency above zero.")
    if figures.get("items") == 0:
        raise FileError(f"{where} has a batch size of zero.")
    return _CsvCall(texts.get("name", ""), texts.get("device", ""), figures)


def _benchmark(name: str, device: str, rows: list[dict[str, float]], skipped: list[Note]) -> Benchmark:
    def known(kind: str) -> list[float]:
        return [row[kind] for row in rows if kind in row]

    if len(set(known("items"))) > 1:
        raise FileError(f"The rows of {name!r} have different batch sizes. Give each size a name of its own.")
    times, items = known("latency"), next(iter(known("items")), 1.0)
    latencies = latency.summarised(latency.one_after_another(times), items)
    with_energy = [row for row in rows if "energy" in row or "power" in row]
    energies = [row["energy"] if "energy" in row else row["power"] * row["latency"] for row in with_energy]
    energy_j = statistics.fmean(energies) if energies else None
    sensor = EnergyRow(
        sensor="imported",
        domain=device or "device",
        scope="what its meter covers",
        counted=bool(energies),
        status="measured" if energies else "unavailable",
        energy_j=sum(energies) if energies else None,
        method=("as given" if known("energy") else "power × latency") if energies else None,
        reason=None if energies else "The file has no energy or power.",
    )
    notes = [warning("imported", "Imported from a file: greenprof did not measure this."), *latency.warnings(times)]
    counts = {"energy": len(energies)} | {kind: len(known(kind)) for kind in ("memory", "accuracy")}
    for kind, count in counts.items():
        if 0 < count < len(rows):
            notes.append(warning("cells_empty", f"The {kind} comes from {count:,} of the {len(rows):,} rows."))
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
        records=BenchmarkRecords(samples=latencies.samples, energy=[sensor], note_details=[*notes, *skipped]),
        **latencies.distribution,
    )
