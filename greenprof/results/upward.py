"""Holds the only calls from a result up to the packages above it.

Each import happens when a user asks for that view, so it is inside its function. The import-linter contract in
pyproject.toml lists these imports as its only exceptions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from greenprof._util.files import PathLike
    from greenprof.results.benchmark import Benchmark, ScorePart
    from greenprof.results.metered import Metered
    from greenprof.results.records.energy import PowerGrid
    from greenprof.results.records.layers import BlockRow
    from greenprof.results.records.notes import Finding
    from greenprof.results.records.steps import Forecast, PartRow
    from greenprof.results.result import Result
    from greenprof.results.run import Run
    from greenprof.results.total import Total


def export(result: Result, file_format: str, path: PathLike | None, table: str = "summary") -> str:
    from greenprof.views.export import export

    return export(result, file_format, path, table)


def history(results: Sequence[Result], *, as_html: bool) -> str:
    from greenprof.views import display

    return display.history(results, as_html=as_html)


def as_text(result: Result) -> str:
    from greenprof.views import display

    return display.as_text(result)


def show(result: Result) -> None:
    from greenprof.views import display

    display.show(result)


def charts(result: Result) -> dict[str, Any]:
    from greenprof.views import display

    return display.charts_of(result)


def findings(result: Result) -> list[Finding]:
    from greenprof.analysis.advice import findings_of

    return findings_of(result)


def forecast(run: Run, steps: int | None, epochs: int | None, evaluations: int | None) -> Forecast:
    from greenprof.analysis import forecast

    return forecast.forecast_of(run, steps, epochs, evaluations)


def breakdown(run: Run) -> list[PartRow]:
    from greenprof.analysis.breakdown import parts_of

    return parts_of(run)


def score_parts(benchmark: Benchmark) -> list[ScorePart]:
    from greenprof.analysis import green_score

    return green_score.score_parts(benchmark)


def grid_with(
    grid: PowerGrid | None, country: str | None, intensity: float | None, pue: float | None, price: float | None
) -> PowerGrid:
    from greenprof.energy import carbon

    return carbon.changed(grid or carbon.current(), carbon.Settings(country, intensity, pue, price))


def blocks(result: Metered) -> list[BlockRow]:
    from greenprof.analysis.blocks import blocks_of

    return blocks_of(result.records.layers)


def statement(total: Total) -> str:
    from greenprof.totals import statement

    return statement.statement(total)


def model_card(total: Total) -> dict[str, float | str]:
    from greenprof.totals import statement

    return statement.model_card(total)
