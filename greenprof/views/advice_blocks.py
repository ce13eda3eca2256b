"""The parts of a page about advice and the Green Score."""

from typing import Any

from greenprof.advice import findings as advice
from greenprof.advice import green_score as score
from greenprof.results.units import quantity
from greenprof.views.page import Block, Grid, Note


def saving(finding: dict[str, Any]) -> str:
    parts = [
        quantity(finding[f"saving_{tag}"], unit)
        for tag, unit in (("s", "s"), ("bytes", "B"))
        if finding[f"saving_{tag}"]
    ]
    return f"Could save at most {' and '.join(parts)}." if parts else ""


def notes(result: Any) -> list[Note]:
    return [
        Note(" ".join(filter(None, [row["evidence"], saving(row), row["action"]])), lead=row["finding"])
        for row in advice.findings(result)
    ]


def score_blocks(benchmark: Any) -> list[Block]:
    rows = [
        {
            "part": row["part"],
            "value": "not measured" if row["value"] is None else quantity(row["value"], row["unit"]),
            "scale": f"{quantity(row['best'], row['unit'])} to {quantity(row['worst'], row['unit'])}",
            "points": f"{row['points']:.1f} of {row['most']}",
        }
        for row in score.parts(benchmark)
    ]
    footer = (
        "A heuristic, for comparing models that do the same job on one machine. What is not measured earns nothing."
    )
    title = f"Green Score: {score.total(benchmark):.0f} of 100"
    labels = {"scale": "From all points to none, on a log scale"}
    return [Grid(title, list(rows[0]), rows, labels, footer, formats={"value": str, "points": str})]
