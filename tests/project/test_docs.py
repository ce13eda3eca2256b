"""The manual's examples run, and its reference is whole."""

import re

import pytest

import greenprof as gp
from greenprof.results.loading import KINDS
from greenprof.results.result import frames_of
from tests.support.basics import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
@pytest.mark.slow
def test_the_examples_run(page, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert run_python("\n".join([*examples, "print('all ran')"]), cwd=tmp_path).endswith("all ran")


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_reference_names_everything_public():
    names = set(gp.__all__) - {"__version__"}
    for kind in KINDS.values():
        names |= {*kind.__dataclass_fields__, *frames_of(kind)} - {"records"}
        names |= {column for frame in frames_of(kind).values() for column in frame.columns()}
    assert names - set(re.findall(r"`(\w+)[`(]", (ROOT / "docs/reference.md").read_text())) == set()
