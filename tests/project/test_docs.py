"""The manual's examples run, its links hold, and the docstrings from which its reference is made are whole."""

import doctest
import inspect
import pathlib
import re
import runpy
import time

import pytest
import torch

import greenprof as gp
from greenprof.results.loading import KINDS
from greenprof.results.result import Result, frames_of
from tests.support.basics import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FUNCTIONS = [name for name in gp.__all__ if inspect.isfunction(getattr(gp, name))]


def words_in(*things):
    return set(re.findall(r"\w+", " ".join(thing.__doc__ for thing in things)))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
@pytest.mark.pretrained
def test_the_examples_run(page, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert run_python("\n".join([*examples, "print('all ran')"]), cwd=tmp_path).endswith("all ran")


def test_links_lead_somewhere_and_outputs_are_filled_in():
    pages = [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
    assert [page.name for page in pages if "```output\n```" in page.read_text()] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_its_arguments_and_an_example_that_runs(name, tmp_path, monkeypatch):
    function = getattr(gp, name)
    assert set(inspect.signature(function).parameters) <= words_in(function)
    monkeypatch.chdir(tmp_path)
    names = {"gp": gp, "torch": torch, "time": time, "pathlib": pathlib}
    names |= {"model": torch.nn.Sequential(torch.nn.Linear(8, 8)), "batch": torch.ones(2, 8)}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(function), names, name, None, None)
    assert example.examples and doctest.DocTestRunner().run(example).failed == 0


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_result_has_its_attributes_and_columns(kind):
    names = {*kind.__dataclass_fields__, *frames_of(kind)} - {"kind", "records"}
    names |= {column for frame in frames_of(kind).values() for column in frame.columns()}
    pointed_to = [other for other in (gp.Run, gp.Benchmark) if f"`{other.__name__}`" in kind.__doc__]
    assert names - words_in(kind, Result, *pointed_to) == set()


@pytest.mark.slow
def test_the_reference_is_that_of_todays_docstrings():
    script = runpy.run_path(str(ROOT / "scripts/reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run `make docs`"
