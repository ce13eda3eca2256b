"""Lays out the page of a `Total`."""

import dataclasses
import math
from collections import defaultdict

from greenprof._util.names import is_automatic
from greenprof.results.result import PlainRow as Row
from greenprof.results.result import notes_of, plain_rows
from greenprof.results.total import Total
from greenprof.results.units import shown, with_digits
from greenprof.totals.summing import known_sum
from greenprof.views.page import (
    BLUE,
    MOST_BARS,
    Block,
    Code,
    Explorer,
    Figure,
    Page,
    Paragraph,
    Rank,
    Ranking,
    Tab,
    Table,
    known_columns,
    metric_figure,
    paragraphs_of,
)
from greenprof.views.sections import energy

_MOST_ROWS = 12
_AMOUNTS = ["wall_s", "cpu_s", "energy_j", "energy_estimate_j", "carbon_g", "carbon_estimate_g"]
_LABELS = {"energy_estimate_j": "CPU energy (estimated)", "carbon_estimate_g": "CO2e (estimated)", "count": "Profiles"}


def total_page(total: Total) -> Page:
    tabs = [Tab("All work", lambda: [_all_work(total)]), Tab("For a paper", lambda: _for_a_paper(total))]
    tables = costliest(total)
    longest = sorted((row for table in tables for row in table.rows), key=lambda row: -row["wall_s"])[:MOST_BARS]
    bars = [Rank(row["name"], row["wall_s"], shown("wall_s", row["wall_s"]), BLUE) for row in longest]
    answer = "No work has been profiled."
    if longest:
        most = f", and “{longest[0]['name']}” took {shown('share', longest[0]['share'])} of that" * bool(longest[1:])
        answer = f"The profiled work took {shown('wall_s', total.wall_s)}{most}."
    return Page(
        title=total.name,
        answer=answer,
        figures=total_figures(total),
        picture=Ranking("The longest work", bars) if bars[1:] else None,
        notes=paragraphs_of(notes_of(total)),
        tabs=tabs if total.records.table else [],
        tables=tables,
    )


def total_figures(total: Total) -> list[Figure]:
    """Gives a total's time, energy and carbon. A total of no work has none."""
    if not total.records.table:
        return []
    count = sum(row.count for row in total.records.table)
    place = ", ".join(sorted({one.grid.place for one in total.records.spent if one.grid}))
    found = [metric_figure("wall_s", total.wall_s, f"in {count:,} profile{'s' * (count > 1)}")]
    has_both = total.energy_j is not None and total.energy_estimate_j is not None
    found.append(dataclasses.replace(metric_figure("cpu_s", total.cpu_s), is_detail=has_both))
    if total.energy_j is not None:
        found += [
            metric_figure("energy_j", total.energy_j, "", total.energy_status),
            energy.carbon_figure(total, place),
        ]
    if total.energy_estimate_j is not None:
        label = "CO2e" if total.energy_j is None else "CO2e of the CPU"
        carbon = metric_figure("carbon_g", total.carbon_estimate_g, place, "estimated", label)
        found += [energy.estimate_figure(total), carbon]
    return found if found[2:] else [*found, metric_figure("energy_j", None)]


def costliest(total: Total) -> list[Table]:
    """Lists the longest work, by cell where it has cells and otherwise by name."""
    groups: dict[object, list[Row]] = defaultdict(list)
    for row in plain_rows(total, "table"):
        groups[row["cell"] or row["name"]].append(row)
    rows = [_summed(group, total.wall_s) for group in groups.values()]
    kept = sorted(rows, key=lambda row: -row["wall_s"])[:_MOST_ROWS]
    footer = f"These are the {_MOST_ROWS} longest of {len(rows):,}." if rows[_MOST_ROWS:] else ""
    rows = [row for row in rows if any(row is other for other in kept)]
    each = "cell" if any(row.cell for row in total.records.table) else "name"
    columns = known_columns(["name", "wall_s", "share", *_AMOUNTS[1:4]], rows)
    return [Table(f"Cost by {each}", columns, rows, _LABELS | {"name": each.capitalize()}, footer)] if rows else []


def _summed(rows: list[Row], wall_s: float) -> Row:
    names = list(dict.fromkeys(row["name"] for row in rows))
    if cell := rows[0]["cell"]:
        names = [name for name in names if not is_automatic(name)]
    name = ", ".join(names[:3]) + ", …" * bool(names[3:])
    amounts = {tag: known_sum(row[tag] for row in rows) for tag in _AMOUNTS}
    share = (amounts["wall_s"] or 0.0) / wall_s if wall_s else None
    return amounts | {"name": ": ".join(filter(None, [cell and f"Cell {cell}", name])), "share": share}


def _for_a_paper(total: Total) -> list[Block]:
    blocks: list[Block] = [Paragraph(total.statement())]
    if total.carbon_g is not None or total.carbon_estimate_g is not None:
        import yaml

        card = total.model_card()
        card["emissions"] = float(with_digits(float(card["emissions"]), 2 if total.energy_j is None else 3))
        text = yaml.safe_dump({"co2_eq_emissions": card}, sort_keys=False, allow_unicode=True, width=math.inf)
        blocks.append(Code("For a model card", text))
    if any(one.grid and one.grid.is_world_average for one in total.records.spent):
        blocks.append(Paragraph('To use your own grid, give your country, as in `gp.total(country="DE")`.'))
    return blocks


def _all_work(total: Total) -> Explorer:
    rows = plain_rows(total, "table")
    columns = known_columns(["name", "kind", "cell", "count", *_AMOUNTS], rows)
    footer = "Work that ran inside other work counts once, so the rows add up to the total."
    return Explorer(Table("All work", columns, rows, _LABELS, footer))
