"""Lays out the parts of a run's page about functions, lines, operators and ranks."""

from pathlib import PureWindowsPath

from greenprof._util.names import shortened
from greenprof._util.origins import is_in_a_cell
from greenprof.analysis.time_split import Hotspot, hotspots, time_by_worker
from greenprof.results.records.layers import FunctionRow
from greenprof.results.records.memory import as_code, quoted
from greenprof.results.result import PlainRow as Row
from greenprof.results.result import plain_rows
from greenprof.results.run import Run
from greenprof.results.units import quantity
from greenprof.views.page import GREEN, Block, Explorer, Table, Tree, grouped, known_columns
from greenprof.views.sections.layers import name_of

_OWN = "your code"
_MOST_LISTED = 150
_MOST_WORKERS = 3
_MOST_HOTSPOTS = 5
_NOTABLE_SHARE = 0.05
_LABELS = {
    "name": "Function",
    "share": "Share of the time",
    "type": "Package",
    "place": "Defined in",
    "time_s": "Time",
    "error_s": "±",
}
_MOST_LINES = 60


def functions_tab(run: Run) -> list[Block]:
    """Lays out a flame graph and a list of functions for the profile's own thread, and for the busiest others."""
    workers = list(time_by_worker(run).items())[:_MOST_WORKERS]
    own = [_explorer(run, None, run.wall_s)] * any(row.worker is None for row in run.records.functions)
    return [*own, *(_explorer(run, worker, whole_s) for worker, whole_s in workers)]


def _explorer(run: Run, worker: str | None, whole_s: float) -> Explorer:
    functions = [row for row in run.records.functions if row.worker == worker]
    error = quantity(max((row.error_s for row in functions), default=0.0) / whole_s, "share").rstrip("%")
    whole = f"the {quantity(whole_s, 's')} of work in {worker}" if worker else "the wall time"
    caption = f"A share is of {whole}, and is right to within {error} points."
    caption += "" if worker else " Your code is green. Click a function to zoom in."
    footer = f"Time includes what a function calls, and ± is its sampling error. A share is of {whole}."
    listed = sorted(functions, key=lambda row: (row.package is not None, -row.total_s))[:_MOST_LISTED]
    rows = [_row(Hotspot(row, row.total_s), whole_s) | {"self_s": row.self_s, "error_s": row.error_s} for row in listed]
    where = f" in {worker}" if worker else ""
    columns = ["name", "time_s", "share", "error_s", "self_s", "type", "place"]
    table = Table(f"Functions{where}", columns, rows, _LABELS, footer)
    folded = "A library's frames that only pass the call on are folded away. The List has them too."
    columns = ["name", "time_s", "share", "type", "place"]
    graph = Table(f"Flame graph{where} (sampled)", columns, _nodes(run, worker, whole_s), _LABELS, folded)
    return Explorer(table, tree=Tree(graph, caption, colours_parents=True), order="time_s")


def _row(hotspot: Hotspot, whole_s: float) -> Row:
    function, line = hotspot.function, hotspot.line
    return {
        "name": f"Line {line.line}: {shortened(hotspot.name, 50)}" if line else _function_name(function),
        "type": function.package or _OWN,
        "place": _place(function.file, function.line),
        "time_s": hotspot.time_s,
        "share": min(1.0, hotspot.time_s / whole_s),
    }


def _nodes(run: Run, worker: str | None, whole_s: float) -> list[Row]:
    """Gives the boxes of one thread's or worker's flame graph."""
    lines = {row.line: row for row in run.records.lines if row.function is None}
    nodes: list[Row] = []
    places: dict[int | None, int | None] = {None: None}
    for number, path in enumerate(run.records.call_paths):
        if (function := run.records.functions[path.function]).worker != worker:
            continue
        if path.line and path.line not in lines:  # its callees then hang from the block itself
            places[number] = places[path.parent]
            continue
        row, places[number] = _row(Hotspot(function, path.total_s, lines.get(path.line or 0)), whole_s), len(nodes)
        nodes.append(
            row | {"parent": places[path.parent], "step": row["name"], "colour": None if function.package else GREEN}
        )
    return nodes


def _function_name(function: FunctionRow) -> str:
    if function.function != "<module>":
        return function.name
    return "(the cell)" if is_in_a_cell(function.file) else f"({PureWindowsPath(function.file).name})"


def _place(file: str, line: int | None) -> str:
    """Says where code is, without the folders, which say more about the machine than the code."""
    return f"{'a cell' if is_in_a_cell(file) else PureWindowsPath(file).name}, line {line}"


def hotspot_table(run: Run, found: list[Hotspot]) -> list[Table]:
    """Lists the functions that take the time outside models, if that time is notable."""
    if sum(hotspot.time_s for hotspot in found) < _NOTABLE_SHARE * run.wall_s:
        return []
    rows = [_row(hotspot, run.wall_s) for hotspot in found[:_MOST_HOTSPOTS] if hotspot.time_s >= found[0].time_s / 20]
    title = "Outside the model, by function or line" if run.records.layers else "Top functions and lines"
    return [Table(f"{title} (sampled)", ["name", "time_s", "share", "type"], rows, _LABELS)]


def hotspot_sentence(run: Run, found: list[Hotspot]) -> str:
    """Names the function that stands out, if one does."""
    if not found or found[0].time_s < 0.15 * run.wall_s:
        return ""
    is_named = (line := found[0].line) or found[0].time_s > 0.95 * run.wall_s
    if is_named and run.records.lines and not run.records.layers:  # the headline is then about lines already
        return ""
    name = f"line {line.line}, {quoted(found[0].name, 50)}" if line else as_code(_function_name(found[0].function))
    return f"About {min(1.0, found[0].time_s / run.wall_s):.0%} of the time is in {name}."


def _notable_workers(run: Run) -> dict[str, float]:
    """Gives the busy time of the threads and child processes that matter. Ranks have a table of their own."""
    times_s = time_by_worker(run)
    return {name: time_s for name, time_s in times_s.items() if time_s >= 0.15 * run.wall_s and "rank " not in name}


def worker_table(run: Run) -> list[Table]:
    """Lists the functions that take the time of other threads and of child processes."""
    rows = [
        _row(hotspot, whole_s) | {"worker": worker}
        for worker, whole_s in list(_notable_workers(run).items())[:_MOST_WORKERS]
        for hotspot in hotspots(run, "total_s", worker)[:3]
        if hotspot.time_s >= _NOTABLE_SHARE * whole_s
    ]
    footer = "A share is of the busy time in those threads or processes, which run beside the profile's own."
    title, labels = "In other threads and processes (sampled)", _LABELS | {"worker": "Where"}
    return [Table(title, ["name", "worker", "time_s", "share"], rows, labels, footer)] if rows else []


def worker_sentence(run: Run) -> str:
    """Names the function that stands out in the busiest threads or child processes."""
    for worker, whole_s in list(_notable_workers(run).items())[:1]:
        for top in hotspots(run, "total_s", worker)[:1]:
            return f"In {worker}, {as_code(_function_name(top.function))} takes {top.time_s / whole_s:.0%} of the time."
    return ""


def rank_table(run: Run) -> list[Table]:
    """Lists the ranks of a merged run."""
    rows = plain_rows(run, "ranks")
    columns = [column for column in known_columns(list(Run.ranks.fields), rows) if any(row[column] for row in rows)]
    footer = "The run's own times are those of the rank that the others wait for."
    labels = {"optimizer_s": "Optimizer", "data_s": "Data", "step_s": "Step", "wait_s": "Waiting"}
    return [Table("Ranks", list(dict.fromkeys(["rank", *columns])), rows, labels, footer)] if rows else []


def lines_tab(run: Run) -> list[Block]:
    lines = plain_rows(run, "lines")
    kept = sorted(sorted(lines, key=lambda row: -(row["wall_s"] or 0))[:_MOST_LINES], key=lines.index)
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
    rows = [row | {"function": row["function"] or ""} for row in rows]
    columns = ["function"] * any(row["function"] for row in rows) + [
        "line",
        "time_s",
        "share",
        "rss_growth_bytes",
        "source",
    ]
    return [Table("", columns, rows, {"rss_growth_bytes": "Memory growth"}, footer, code="source")]


def compilations_tab(run: Run) -> list[Block]:
    rows = [
        vars(row)
        | {"name": row.function, "time_s": row.wall_s or "", "reason": (row.reason or "").replace("`", "")}
        | {"place": _place(row.file, row.line) if row.file else ""}
        for row in run.records.compilations
    ]
    columns, labels = ["name", "kind", "place", "time_s", "reason"], _LABELS | {"place": "Your line"}
    return [Explorer(Table("Compilations, in order", columns, rows, labels))]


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
