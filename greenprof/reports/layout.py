"""Lays out many results as one HTML file: a summary, then each result with its tabs and its data."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import Any

from greenprof._util.privacy import masked
from greenprof.analysis.advice import findings_of, largest_saving_first
from greenprof.results import embedding
from greenprof.results.publishing import published
from greenprof.results.result import notes_of, now
from greenprof.results.total import Total
from greenprof.views.page import Figure, Page, Paragraph, Table, known_columns, paragraphs_of
from greenprof.views.pages.registry import one_line, page_of
from greenprof.views.pages.total import costliest, total_figures
from greenprof.views.renderers import html, viewer
from greenprof.views.sections import headline, machine

_METHOD = (
    "A figure that is sampled, attributed or estimated is marked so, and is never added to a measured one. "
    "Times are wall-clock times with queued GPU work awaited. Energy comes from hardware sensors, which cover a whole "
    "device. Comparisons interleave their candidates, and give 95% intervals."
)


@dataclass
class ReportItem:
    """Holds one result of a report, without private names, and where it stands."""

    result: Any
    place: str = ""  # its cell
    anchor: str = ""

    def __post_init__(self) -> None:
        self.result = published(self.result)

    @functools.cached_property
    def page(self) -> Page:
        return page_of(self.result)


def result_html(item: ReportItem, *, is_folded: bool = False) -> str:
    """Renders one result with its tabs, and a link that downloads its data."""
    page = item.page
    file = re.sub(r"[^\w.-]+", "-", item.result.name).strip("-.")[:60] or "result"
    link = f'href="data:," download="{escape(file)}.json" data-packed="{embedding.pack(item.result)}"'
    download = f'<a class="gp-data" {link}>Download data</a>'
    tabs = viewer.mount_point(viewer.pack(page, viewer.as_specification)) if page.tabs else ""
    body = html.summary(page) + tabs + download
    if is_folded:
        body = f"<details><summary>{html.text(one_line(item.page))}</summary>{body}</details>"
    return f'<section class="gp-result" id="{item.anchor}">{body}</section>'


def report_html(
    title: str, items: Sequence[ReportItem], total: Total, body: str, notes: Sequence[str] = (), style: str = ""
) -> str:
    """Gives a whole report: its title, what its results found, `body`, and then their total and the method."""
    title, total, notes = masked(title), published(total), list(map(masked, notes))
    whole = f"<h1>{html.text(title)}</h1>{_findings(items, total, notes)}{body}{_cost_and_method(items, total)}"
    return viewer.document(title, whole, html.asset("report.css") + style, with_chart_library=True)


def results_report(title: str, results: Sequence[Any], total: Total, notes: Sequence[str] = ()) -> str:
    """Gives the report of results that are in no notebook."""
    items = [ReportItem(result, anchor=f"result-{number}") for number, result in enumerate(results)]
    return report_html(title, items, total, "<h2>Results</h2>" + "".join(map(result_html, items)), notes)


def _findings(items: Sequence[ReportItem], total: Total, notes: Sequence[str]) -> str:
    """Lists each result's answer, and the advice that could save most."""
    blocks: list[Paragraph | Table] = [Paragraph(text, is_warning=True) for text in notes]
    if not items and not total.records.table:
        blocks.append(Paragraph("No greenprof result was found. `greenprof report NOTEBOOK --profile-all` makes some."))
    entries = "".join(
        f'<li><a href="#{item.anchor}">{html.text(_label(item))}</a>: '
        f"{(html.prose if item.page.quotes_code else html.text)(item.page.answer)}</li>"
        for item in items
    )
    count = "1 result" if len(items) == 1 else f"All {len(items)} results"
    index = f"<details {'open' * (len(items) <= 12)}><summary>{count}</summary><ol>{entries}</ol></details>"
    advice = "".join(map(html.plain_block, _advice(items)))
    return html.wrap("".join(map(html.plain_block, blocks)) + index * bool(items) + advice)


def _cost_and_method(items: Sequence[ReportItem], total: Total) -> str:
    notes = paragraphs_of(notes_of(total) if total.records.table else [])
    page = Page(
        title="Total", subtitle=now()[:10], figures=_figures(items, total), notes=notes, tables=costliest(total)
    )
    systems = [one.system for item in items for one in _measured(item.result)]
    machines = dict.fromkeys(machine.in_brief(system) for system in systems if system)
    method = [Paragraph(f"Measured on {one}.") for one in machines] + [Paragraph(_METHOD)]
    method += [Paragraph(total.statement())] if total.records.table else []
    ending = html.heading("Machine and method") + "".join(map(html.plain_block, method))
    return f"<h2>Cost and method</h2>{html.summary(page)}{html.wrap(ending)}"


def _measured(result: Any) -> list[Any]:
    return [one for one in getattr(result, "results", {"": result}).values() if hasattr(one, "system")]


def _label(item: ReportItem) -> str:
    is_telling = item.place and not re.fullmatch(r"cell \d+", item.result.name)
    return f"{item.place}: {item.result.name}" if is_telling else item.place or str(item.result.name)


def _figures(items: Sequence[ReportItem], total: Total) -> list[Figure]:
    figures = total_figures(total)
    if runs := [item.result for item in items if item.result.kind == "run" and item.result.peak_rss_bytes]:
        fullest = max(runs, key=lambda run: run.peak_rss_bytes)
        figures[1:2] = [replace(machine.memory_figure(fullest), detail="")]  # its growth is one run's only
    return figures


def _advice(items: Sequence[ReportItem]) -> list[Table]:
    """Lists the five findings, of all the results, that could save most."""
    found = [(item, row) for item in items for row in findings_of(item.result)]
    found.sort(key=lambda pair: largest_saving_first(pair[1]))
    rows = [
        {"name": row.finding, "where": _label(item), "saving": headline.saving(row), "action": row.action}
        for item, row in found[:5]
    ]
    rows = [row | {"action": row["action"].replace("`", "")} for row in rows]
    labels = {"name": "Finding", "action": "What to do"}
    columns = known_columns(["name", "where", "saving", "action"], rows)
    return [Table("Top findings", columns, rows, labels)] if rows else []
