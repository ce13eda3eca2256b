"""Lays out the parts of a run's page about functions, lines, operators and ranks."""

import re
from pathlib import PureWindowsPath

from greenprof.analysis.time_split import Hotspot
from greenprof.results.records.layers import CallPath, FunctionRow
from greenprof.results.records.memory import as_code
from greenprof.results.result import PlainRow as Row
from greenprof.results.result import plain_rows
from greenprof.results.run import Run
from greenprof.results.units import quantity
from greenprof.views.page import GREEN, Block, Explorer, Paragraph, Table, Tree, grouped, known_columns
from greenprof.views.sections.layers import name_of

_OWN = "your code"
_MOST_LISTED = 150
_MOST_HOTSPOTS = 5
_NOTABLE_SHARE = 0.05
_CELL_FILE = re.compile(r"[/\\]ipykernel_\d+[/\\]|^<ipython-input")
_LABELS = {"name": "Function", "type": "Package", "place": "Defined in", "time_s": "Time", "error_s": "±"}
_MOST_LINES = 60


def functions_tab(run: Run) -> list[Block]:
    """Lays out the flame graph, and the list of sampled functions."""
    functions, paths = run.records.functions, run.records.call_paths
    if not paths:
        return [Paragraph("The block was too short to be sampled.")]
    error = quantity(max(row.error_s for row in functions) / run.wall_s, "share").rstrip("%")
    caption = (
        f"From {run.records.stack_samples or 0:,} samples, so a share is right to within {error} points. "
        "Your code is green. Click a function to zoom in."
    )
    footer = (
        "Time includes what a function calls, and ± is its sampling error. Only the profile's own thread is sampled."
    )
    listed = sorted(functions, key=lambda row: (row.package is not None, -row.total_s))[:_MOST_LISTED]
    rows = [
        _row(function, function.total_s, run) | {"self_s": function.self_s, "error_s": function.error_s}
        for function in listed
    ]
    table = Table("Functions", ["name", "time_s", "share", "error_s", "self_s", "type", "place"], rows, _LABELS, footer)
    nodes = [_node(path, functions[path.function], run) for path in paths]
    folded = "A library's frames that only pass the call on are folded away. The List has them too."
    graph = Table("Flame graph (sampled)", ["name", "time_s", "share", "type", "place"], nodes, _LABELS, folded)
    return [Explorer(table, tree=Tree(graph, caption, colours_parents=True), order="time_s")]


def _row(function: FunctionRow, time_s: float, run: Run) -> Row:
    return {
        "name": _function_name(function),
        "type": function.package or _OWN,
        "place": _place_of(function),
        "time_s": time_s,
        "share": time_s / run.wall_s,
    }


def _node(path: CallPath, function: FunctionRow, run: Run) -> Row:
    row = _row(function, path.total_s, run)
    return row | {"parent": path.parent, "step": row["name"], "colour": None if function.package else GREEN}


def _function_name(function: FunctionRow) -> str:
    if function.function != "<module>":
        return function.name
    return "(the cell)" if _CELL_FILE.search(function.file) else f"({PureWindowsPath(function.file).name})"


def _place_of(function: FunctionRow) -> str:
    """Says where a function is defined, without the folders, which say more about the machine than the code."""
    file = "a cell" if _CELL_FILE.search(function.file) else PureWindowsPath(function.file).name
    return f"{file}, line {function.line}"


def hotspot_table(run: Run, hotspots: list[Hotspot]) -> list[Table]:
    """Lists the functions that take the time outside models, if that time is notable."""
    if sum(hotspot.time_s for hotspot in hotspots) < _NOTABLE_SHARE * run.wall_s:
        return []
    rows = [
        _row(hotspot.function, hotspot.time_s, run)
        for hotspot in hotspots[:_MOST_HOTSPOTS]
        if hotspot.time_s >= hotspots[0].time_s / 20
    ]
    title = "Outside the model, by function" if run.records.layers else "Top functions"
    return [Table(f"{title} (sampled)", ["name", "time_s", "share", "type"], rows, _LABELS)]


def hotspot_sentence(run: Run, hotspots: list[Hotspot]) -> str:
    """Names the function that stands out, if one does."""
    if not hotspots or hotspots[0].time_s < 0.15 * run.wall_s:
        return ""
    name = as_code(_function_name(hotspots[0].function))
    return f"About {min(1.0, hotspots[0].time_s / run.wall_s):.0%} of the time is in {name}."


def rank_table(run: Run) -> list[Table]:
    """Lists the ranks of a merged run."""
    rows = plain_rows(run, "ranks")
    columns = [column for column in known_columns(list(Run.ranks.fields), rows) if any(row[column] for row in rows)]
    footer = "Above, times are the slowest rank's and memory the largest; CPU time is summed; a sensor counts once."
    labels = {"optimizer_s": "Optimizer", "data_s": "Data", "other_s": "Other"}
    return [Table("Ranks", list(dict.fromkeys(["rank", *columns])), rows, labels, footer)] if rows else []


def lines_tab(run: Run) -> list[Block]:
    lines = plain_rows(run, "lines")
    kept = sorted(sorted(lines, key=lambda row: -(row["wall_s"] or 0))[:_MOST_LINES], key=lambda row: row["line"])
    rows = [
        row
        | {"time_s": row["wall_s"] or "", "share": row["share"] or ""}
        | {"rss_growth_bytes": row["rss_growth_bytes"] if abs(row["rss_growth_bytes"] or 0) >= 1 << 18 else ""}
        for row in kept
    ]
    footer = (
        "A line includes what it calls. Inside a statement, lines are sampled, so a very short one may show nothing. "
        "A loop's memory growth is on its first line. Growth that could belong to either of two lines is left out."
    )
    footer += f" These are the {_MOST_LINES} costliest of {len(lines):,}." if len(lines) > _MOST_LINES else ""
    columns = ["line", "time_s", "share", "rss_growth_bytes", "source"]
    return [Table("", columns, rows, {"rss_growth_bytes": "Memory growth"}, footer, code="source")]


def operators_tab(run: Run) -> list[Block]:
    ops, has_several_models = plain_rows(run, "ops"), len({row.model for row in run.records.layers}) > 1
    wholes_s = {row["kind"]: row["self_s"] for row in grouped(ops, "kind", ["self_s"])}
    rows = [
        row
        | {"name": name_of(row, has_several_models) if row["model"] else "(no layer)"}
        | {"share": row["self_s"] / wholes_s[row["kind"]] if wholes_s[row["kind"]] else None}
        for row in ops
    ]
    totals = sorted(grouped(rows, "op", ["calls", "self_s", "share"]), key=lambda row: -row["self_s"])
    labels = {"name": "Layer", "op": "Operator"}
    footer = "A share is of all operators' self time" + (", or of all GPU kernels'." if len(wholes_s) > 1 else ".")
    by_operator = Table("By operator", ["op", "calls", "self_s", "share"], totals, labels, footer)
    columns = ["name", "op", "phase", "calls", "self_s", "share", "total_s"]
    return [
        Table("Top operators by self time", by_operator.columns, totals[:8], labels),
        Explorer(Table("Operators by layer", columns, rows, labels, footer), by_operator, order="self_s"),
    ]
