"""The parts of a page about advice and the Green Score."""

import math
from typing import Any

from greenprof.analysis import green_score
from greenprof.analysis.advice import findings
from greenprof.results.records.advice import Finding
from greenprof.results.units import quantity
from greenprof.views.page import Block, Paragraph, Split, Table


def saving(finding: Finding) -> str:
    parts = [quantity(value, unit) for value, unit in [(finding.saving_s, "s"), (finding.saving_bytes, "B")] if value]
    return f"Could save at most {' and '.join(parts)}." if parts else ""


def next_step_and_notes(result: Any, split: Split | None, otherwise: str) -> tuple[str, list[Paragraph]]:
    """The next step is the action that could save most time. Its note then does not repeat it."""
    found = findings.of(result)
    if getattr(result.records, "out_of_memory", None) and found:
        return found[0].action, [Paragraph(_as_remedy(row), lead=row.finding) for row in found]
    top = found[0] if found and found[0].saving_s else None
    notes = [
        Paragraph(
            " ".join(filter(None, [row.evidence, saving(row), "" if row is top else row.action])), lead=row.finding
        )
        for row in found
    ]
    if top is None:
        return otherwise, notes
    # A finding about the largest part needs no introduction, since the answer has just named that part.
    largest_s = max(part.value for part in split.parts) if split else 0.0
    is_named = math.isclose(top.saving_s or 0.0, largest_s, rel_tol=0.01)
    return top.action if is_named else f"{top.finding}. {top.action}", notes


def _as_remedy(row: Finding) -> str:
    saved = f" This would save about {quantity(row.saving_bytes, 'B')}." if row.saving_bytes else ""
    return f"{row.evidence}{saved} {row.action}"


def score_blocks(benchmark: Any) -> list[Block]:
    rows = [
        {
            "part": row["part"],
            "value": "not measured" if row["value"] is None else quantity(row["value"], row["unit"]),
            "scale": f"{quantity(row['best'], row['unit'])} to {quantity(row['worst'], row['unit'])}",
            "points": f"{row['points']:.1f} of {row['most']}",
        }
        for row in map(vars, green_score.parts(benchmark))
    ]
    footer = (
        "A heuristic, for comparing models that do the same job on one machine. What is not measured earns nothing."
    )
    title = f"Green Score: {benchmark.green_score:.0f} of 100"
    labels = {"scale": "From all points to none, on a log scale"}
    return [Table(title, list(rows[0]), rows, labels, footer, formats={"value": str, "points": str})]
