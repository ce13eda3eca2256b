"""The parts of a page about advice and the Green Score."""

from typing import Any

from greenprof.advice import findings, green_score
from greenprof.results.records.advice import Finding
from greenprof.results.units import quantity
from greenprof.views.page import Block, Grid, Note


def saving(finding: Finding) -> str:
    parts = [quantity(value, unit) for value, unit in [(finding.saving_s, "s"), (finding.saving_bytes, "B")] if value]
    return f"Could save at most {' and '.join(parts)}." if parts else ""


def notes(result: Any) -> list[Note]:
    return [
        Note(" ".join(filter(None, [row.evidence, saving(row), row.action])), lead=row.finding)
        for row in findings.of(result)
    ]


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
    return [Grid(title, list(rows[0]), rows, labels, footer, formats={"value": str, "points": str})]
