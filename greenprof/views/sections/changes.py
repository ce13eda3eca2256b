"""Says and shows where the difference between a comparison's candidates lies."""

from functools import partial

from greenprof.analysis.breakdown import seconds_by_part
from greenprof.analysis.differences import UNPAIRED_ALLOWANCE
from greenprof.analysis.steps import count_of, main_steps
from greenprof.results.comparison import Change, ChangeKind, Comparison
from greenprof.results.run import Run
from greenprof.results.units import quantity, signed
from greenprof.views.charts.bars import Bar, bars
from greenprof.views.page import GREEN, RED, Block, Chart, Explorer, Table
from greenprof.views.sections.headline import PART_NAMES

_MOST_BARS, _MOST_CANDIDATES = 6, 3
_LEAST_SHARE = 0.02  # of a candidate's time, for a change to be drawn
_HOLDS_MOST = 0.7


def per(comparison: Comparison) -> str:
    """Gives words such as " per step", or none where the times are those of whole calls or runs."""
    return f" per {comparison.basis}" if comparison.basis in ("item", "sample", "step") else ""


def sentences(comparison: Comparison) -> list[str]:
    """Says where two runs differ, and warns if their whole times tell another story than their steps."""
    rows = [row for row in comparison.records.table if row.name != comparison.baseline and row.speedup]
    if comparison.rounds or not rows:
        return []
    row = next((row for row in rows if row.name == comparison.best), rows[0])
    found = []
    is_clear = (
        row.verdict in ("faster", "slower") or not 1 / UNPAIRED_ALLOWANCE < (row.speedup or 1) < UNPAIRED_ALLOWANCE
    )
    if is_clear and (parts := _of_kind(comparison, row.name, "part")):
        top = parts[0]
        where = f"The largest change is in {_subject(top).lower()} ({signed(top.change_s, 's')})"
        functions = _of_kind(comparison, row.name, "function")
        cause = (
            next((one for one in functions if one.change_s / top.change_s >= _HOLDS_MOST), None)
            if top.change_s
            else None
        )
        is_code = top.subject in ("data", "other", "setup") and all(
            abs(one.change_s) < abs(top.change_s) / 3 for one in parts[1:]
        )
        found.append(f"{where}, mostly in {cause.subject}." if cause and is_code else f"{where}.")
    before, after = (comparison.results[name] for name in (comparison.baseline, row.name))
    if per(comparison) and isinstance(before, Run) and isinstance(after, Run):
        found += _on_work_left_out(row.name, before, after)
        counts = [count_of(main_steps(run.records.steps)) for run in (after, before)]
        is_reversed = row.verdict == ("slower" if after.wall_s < before.wall_s else "faster")
        if is_reversed and comparison.basis == "step" and counts[0] != counts[1]:
            found.append(f"It ran {counts[0]:,} steps against {counts[1]:,}. If both did one job, give each items=N.")
    return found


def _on_work_left_out(name: str, before: Run, after: Run) -> list[str]:
    """Words a large difference in the work that the times of the steps leave out."""
    old, new = seconds_by_part(before), seconds_by_part(after)
    part = max(("setup", "evaluation"), key=lambda part: abs(new.get(part, 0.0) - old.get(part, 0.0)))
    old_s, new_s = old.get(part, 0.0), new.get(part, 0.0)
    if abs(new_s - old_s) < 0.15 * max(before.wall_s, after.wall_s):
        return []
    times = f"{quantity(new_s, 's')} in {name}, against {quantity(old_s, 's')}"
    return [f"{PART_NAMES[part][0]} is left out of that: it took {times}."]


def changes_tab(comparison: Comparison) -> list[Block]:
    """Lays out the largest changes by part, function and block, and a table of them all."""
    blocks: list[Block] = []
    times_s = {row.name: row.median_s or 0.0 for row in comparison.records.table}
    caption = f"The change in time{per(comparison)} from {comparison.baseline}. Green is less, and red is more."
    for name in list(dict.fromkeys(row.name for row in comparison.records.changes))[:_MOST_CANDIDATES]:
        least_s = _LEAST_SHARE * max(times_s[name], times_s[comparison.baseline])
        parts = _of_kind(comparison, name, "part")
        in_model_s = sum(abs(row.change_s) for row in parts if row.subject in ("forward", "backward"))
        for kind in ("part", "function", "block"):
            if kind == "block" and in_model_s < sum(abs(row.change_s) for row in parts) / 4:  # it would show noise
                continue
            rows = [row for row in _of_kind(comparison, name, kind) if abs(row.change_s) >= least_s]
            if rows := _innermost(rows)[:_MOST_BARS]:
                mark = "" if rows[0].source == "measured" else f" ({rows[0].source})"
                chart = partial(bars, list(map(_bar, rows)), "time_s")
                blocks.append(Chart(f"Changes in {name}, by {kind}{mark}", chart, "" if blocks else caption))
    listed = [vars(row) | {"name": _subject(row), "candidate": row.name} for row in comparison.records.changes]
    formats = dict.fromkeys(["baseline_s", "value_s"], partial(quantity, unit="s")) | {
        "change_s": partial(signed, unit="s")
    }
    labels = {"name": "Where", "baseline_s": "Before", "value_s": "After", "change_s": "Change"}
    footer = "The parts add up to the whole difference. Functions and blocks are other views of the same time."
    columns = ["name", "kind", "candidate", *formats, "source"]
    return [*blocks, Explorer(Table("All changes", columns, listed, labels, footer, formats=formats))]


def _of_kind(comparison: Comparison, name: str, kind: ChangeKind) -> list[Change]:
    return [row for row in comparison.records.changes if (row.name, row.kind) == (name, kind)]


def _innermost(rows: list[Change]) -> list[Change]:
    """Leaves out a block whose change is mostly that of one block inside it."""

    def is_explained(outer: Change) -> bool:
        inner = (row for row in rows if row.kind == "block" and row.subject.startswith(f"{outer.subject}."))
        return any(row.change_s / outer.change_s >= _HOLDS_MOST for row in inner)

    return [row for row in rows if row.change_s and not is_explained(row)]


def _subject(row: Change) -> str:
    return PART_NAMES[row.subject][0] if row.kind == "part" and row.subject in PART_NAMES else row.subject


def _bar(row: Change) -> Bar:
    label = f"{signed(row.change_s, 's')} (from {quantity(row.baseline_s, 's')})"
    return Bar(_subject(row), row.change_s, label, colour=RED if row.change_s > 0 else GREEN)
