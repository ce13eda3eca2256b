"""Many results as one HTML file: a summary, then each result with its tabs and its data."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from greenprof.advice import findings
from greenprof.results import embedding as packing
from greenprof.results.nesting import outermost
from greenprof.results.result import now
from greenprof.results.units import UNKNOWN, quantity
from greenprof.views import advice_blocks, document, html, machine_blocks, viewer
from greenprof.views.page import Figure, Grid, Note, Page, known_columns
from greenprof.views.pages import one_line, page_of

_MOST_COSTS = 20
_METHOD = (
    "Each figure is marked as measured, counted from a graph, attributed or estimated, and kinds are never added up. "
    "Times are wall-clock times with queued GPU work awaited. Energy comes from hardware sensors, which cover a whole "
    "device. Comparisons interleave their candidates, and give 95% intervals."
)


@dataclass(frozen=True)
class Item:
    result: Any
    place: str = ""  # its cell
    anchor: str = ""

    @functools.cached_property
    def page(self) -> Page:
        return page_of(self.result)


def result_html(item: Item, *, is_folded: bool = False) -> str:
    page = item.page
    file = re.sub(r"[^\w.-]+", "-", item.result.name).strip("-.")[:60] or "result"
    link = f'href="data:," download="{escape(file)}.json" data-packed="{packing.pack(item.result)}"'
    download = f'<a class="gp-data" {link}>Download data</a>'
    tabs = viewer.holder(viewer.pack(page.tabs, viewer.as_specification)) if page.tabs else ""
    body = html.summary(page) + tabs + download
    if is_folded:
        body = f"<details><summary>{html.text(one_line(item.page))}</summary>{body}</details>"
    return f'<section class="gp-result" id="{item.anchor}">{body}</section>'


def render(title: str, items: Sequence[Item], body: str, notes: Sequence[str] = (), style: str = "") -> str:
    head = f"<h1>{html.text(title)}</h1>{_summary(items, notes)}"
    return document.whole(title, head + body, html.asset("report.css") + style, with_chart_library=True)


def of_results(title: str, results: Sequence[Any], notes: Sequence[str] = ()) -> str:
    items = [Item(result, anchor=f"result-{number}") for number, result in enumerate(results)]
    return render(title, items, "<h2>Results</h2>" + "".join(map(result_html, items)), notes)


def _summary(items: Sequence[Item], notes: Sequence[str]) -> str:
    runs = _summed(items)
    systems = [one.system for item in items for one in _measured(item.result)]
    page = Page("Summary", now()[:10], _totals(runs) if runs else [], [Note(text, True) for text in notes], [], [])
    blocks: list[Note | Grid] = [*cost_blocks(runs), *_findings(items)]
    if not items:
        blocks.append(Note("No greenprof result was found. `greenprof report NOTEBOOK --profile-all` makes some."))
    entries = "".join(
        f'<li><a href="#{item.anchor}">{html.text(_label(item))}</a> '
        f'<span class="gp-dim">{html.text(one_line(item.page))}</span></li>'
        for item in items
    )
    count = "1 result" if len(items) == 1 else f"All {len(items)} results"
    index = f"<details {'open' * (len(items) <= 8)}><summary>{count}</summary><ol>{entries}</ol></details>"
    machines = dict.fromkeys(machine_blocks.in_brief(system) for system in systems if system)
    method = [Note(f"Measured on {machine}.") for machine in machines] + [Note(_METHOD)]
    ending = html.heading("Machine and method") + document.blocks(method)
    return html.summary(page) + html.wrap(document.blocks(blocks) + index * bool(items) + ending)


def _summed(items: Sequence[Item]) -> list[Item]:
    """Each run once, and none whose cost another already holds."""
    distinct = {packing.fingerprint(item.result): item for item in items if item.result.kind == "run"}
    kept = set(outermost([item.result for item in distinct.values()]))
    return [item for item in distinct.values() if item.result in kept]


def _measured(result: Any) -> list[Any]:
    return [one for one in getattr(result, "results", {"": result}).values() if hasattr(one, "system")]


def _label(item: Item) -> str:
    is_telling = item.place and not re.fullmatch(r"cell \d+", item.result.name)
    return f"{item.place}: {item.result.name}" if is_telling else item.place or str(item.result.name)


def _totals(items: Sequence[Item]) -> list[Figure]:
    runs = [item.result for item in items]
    peak = max((run.peak_rss_bytes or 0 for run in runs), default=0) or None
    figures = [
        Figure(
            "Wall time",
            quantity(sum(run.wall_s for run in runs), "s"),
            "measured",
            f"in {len(runs)} profile" + "s" * (len(runs) > 1),
        ),
        Figure("CPU time", quantity(sum(run.cpu_s for run in runs), "s"), "measured"),
        Figure("Peak memory", quantity(peak, "B"), "measured" if peak else "unknown"),
    ]
    if measured := [run for run in runs if run.energy_j is not None]:
        is_whole = all(run.energy_status == "measured" for run in runs)
        total, detail = (
            quantity(sum(run.energy_j for run in measured), "J"),
            f"in {len(measured)} of {len(runs)} profiles",
        )
        figures.append(Figure("Energy", total, "measured" if is_whole else "partial", detail))
    if estimated := [run for run in runs if run.energy_estimate_j is not None]:
        total = quantity(sum(run.energy_estimate_j for run in estimated), "J")
        figures.append(Figure("CPU energy", f"≈ {total}", "estimated", "from CPU time"))
    return figures + [Figure("Energy", UNKNOWN, "unknown")] * (not measured and not estimated)


def cost_blocks(items: Sequence[Item]) -> list[Grid]:
    each = "cell" if any(item.place for item in items) else "run"

    def costs(subject: str, tag: str) -> list[Grid]:
        known = [item for item in items if getattr(item.result, tag) is not None]
        whole = sum(getattr(item.result, tag) for item in known)
        if not whole:
            return []
        costliest = sorted(known, key=lambda item: -getattr(item.result, tag))[:_MOST_COSTS]
        values = [(_label(item), getattr(item.result, tag)) for item in known if item in costliest]
        rows = [{"name": name, tag: value, "share": value / whole} for name, value in values]
        footer = f"These are the {_MOST_COSTS} costliest of {len(known):,}." if known[_MOST_COSTS:] else ""
        return [Grid(f"{subject} by {each}", ["name", tag, "share"], rows, {"name": each.capitalize()}, footer)]

    return [*costs("Time", "wall_s"), *costs("Energy", "energy_j")]


def _findings(items: Sequence[Item]) -> list[Grid]:
    found = [(item, row) for item in items for row in findings.of(item.result)]
    found.sort(key=lambda pair: findings.largest_saving_first(pair[1]))
    rows = [
        {"name": row.finding, "where": _label(item), "saving": advice_blocks.saving(row), "action": row.action}
        for item, row in found[:5]
    ]
    rows = [row | {"action": row["action"].replace("`", "")} for row in rows]
    labels = {"name": "Finding", "action": "What to do"}
    columns = known_columns(["name", "where", "saving", "action"], rows)
    return [Grid("Top findings", columns, rows, labels)] if rows else []
