"""No page contradicts itself, whatever kind of result it shows."""

import re
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import greenprof as gp
from greenprof.results.loading import KINDS
from greenprof.results.units import quantity
from greenprof.views.page import Explorer, Split, Table
from greenprof.views.pages.registry import page_of
from greenprof.views.renderers import html
from tests.support.basics import RELEASED
from tests.support.language_models import llama, prompt

SAVED = ["run", "benchmark", "comparison", "analysis", "sweep", "suite"]


def trained(**options):
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 8))
    optimizer = torch.optim.Adam(model.parameters())
    with gp.profile(**options) as run:
        for _ in range(6):
            model(torch.ones(32, 64)).sum().backward()
            optimizer.step()
    return run


def generated(tokens):
    model = llama(eos_token_id=None).eval()
    with gp.profile() as run:
        model.generate(prompt(), max_new_tokens=tokens)
    return run


def plain():
    with gp.profile(energy=False) as run:
        time.sleep(0.05)
    return run


MADE = {
    "training": trained,
    "memory": lambda: trained(memory=True),
    "generation": lambda: generated(4),
    "one token": lambda: generated(1),
    "plain": plain,
    "model": lambda: gp.benchmark(llama().eval(), prompt(), iterations=3),
    "runs": lambda: gp.compare([trained(), trained()]),
    "plan": lambda: gp.plan_memory(nn.Linear(8, 8), (4, 8), optimizer=torch.optim.Adam, limit="T4"),
    "in use": gp.memory_in_use,
    "total": lambda: gp.total([plain(), plain()]),
    "server": lambda: gp.benchmark_server(time.sleep, [0.005], concurrency=[1, 2], seconds=0.05),
}


@pytest.fixture(scope="module")
def results():
    saved = {kind: gp.load(RELEASED / f"{kind}-format-1.json") for kind in SAVED}
    return saved | {name: make() for name, make in MADE.items()}


@pytest.fixture(params=[*SAVED, *MADE])
def page(request, results):
    return page_of(results[request.param])


def blocks_of(page):
    return [block for tab in page.tabs for block in tab.build()]


def test_every_kind_is_tried(results):
    assert {result.kind for result in results.values()} == set(KINDS)


def test_it_opens_with_one_sentence_and_at_most_four_figures(page):
    assert page.answer and ". " not in re.sub("`.*?`", "", page.answer)
    assert html.summary(page).count('class="gp-figure"') <= 4


def test_nothing_points_to_a_tab_that_is_missing_or_empty(page):
    words = " ".join([page.sentences(), *(note.text for note in page.notes), *(one.detail for one in page.figures)])
    assert {*re.findall(r"\b([A-Z][\w-]+) tab\b", words), page.opens} <= {"", *(tab.title for tab in page.tabs)}
    assert all(tab.build() for tab in page.tabs)


def test_parents_are_no_smaller_than_their_children(page):
    for tree in (block.tree for block in blocks_of(page) if isinstance(block, Explorer) and block.tree):
        for number, row in enumerate(tree.table.rows):
            inside_s = sum(other["time_s"] for other in tree.table.rows if other["parent"] == number)
            assert inside_s <= row["time_s"] * 1.001 + 1e-9


@pytest.mark.parametrize("name", ["training", "generation", "one token", "model", "memory", "plan"])
def test_the_parts_add_up(results, name):
    result = results[name]
    whole = getattr(result, "peak_tensor_bytes", None) or getattr(result, "wall_s", None) or result.median_s
    assert sum(part.value for part in page_of(result).picture.parts) == pytest.approx(whole, rel=0.06)


def test_the_answers_shares_are_in_its_picture_or_tables(page):
    tables = page.all_tables() + [block for block in blocks_of(page) if isinstance(block, Table)]
    cells = {cell for table in tables for row in table.rows for cell in table.cells(row)}
    if isinstance(page.picture, Split):
        cells |= {quantity(row["share"], "share") for row in page.picture.as_table().rows}
    assert set(re.findall(r"(?:takes?|took|does) (\d[\d.]*%)", page.answer)) <= cells


def test_a_numbered_layer_has_its_type(results):
    assert "2 (Linear)" in str(results["training"])


def test_marimo_gets_the_whole_page_in_a_frame(results, monkeypatch):
    monkeypatch.setitem(sys.modules, "marimo", SimpleNamespace(iframe=lambda markup: ["frame", markup]))
    kind, markup = results["plain"]._display_()
    assert kind == "frame" and markup.startswith("<!DOCTYPE html>")
