"""Picks the page for each kind of result."""

from collections.abc import Callable
from typing import Any

from greenprof.results.publishing import published
from greenprof.results.result import Result
from greenprof.results.units import UNKNOWN
from greenprof.views.page import Page
from greenprof.views.pages.benchmark import benchmark_page
from greenprof.views.pages.comparison import comparison_page
from greenprof.views.pages.graph_analysis import analysis_page
from greenprof.views.pages.memory import memory_in_use_page, memory_plan_page
from greenprof.views.pages.run import run_page
from greenprof.views.pages.server_benchmark import server_page
from greenprof.views.pages.suite import suite_page
from greenprof.views.pages.sweep import sweep_page
from greenprof.views.pages.total import total_page

_PAGES: dict[str, Callable[[Any], Page]] = {
    "run": run_page,
    "benchmark": benchmark_page,
    "comparison": comparison_page,
    "analysis": analysis_page,
    "sweep": sweep_page,
    "server_benchmark": server_page,
    "suite": suite_page,
    "memory_plan": memory_plan_page,
    "memory_in_use": memory_in_use_page,
    "total": total_page,
}


def page_of(result: Result) -> Page:
    """Lays out a result without private names, for a notebook or for a file that others will see."""
    return private_page_of(published(result))


def private_page_of(result: Result) -> Page:
    """Lays out a result for the user's own terminal, with the real names of hosts and whole paths."""
    return _PAGES[type(result).kind](result)


def one_line(page: Page) -> str:
    """Gives a page's main figures as one line."""
    figures = (figure for figure in page.main_figures() if figure.value != UNKNOWN)
    marks = {"estimated": " (estimated)", "partial": " (partial)"}
    return " · ".join(f"{figure.label} {figure.value}{marks.get(figure.badge, '')}" for figure in figures)
