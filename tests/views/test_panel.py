"""The panel's widgets and the saved page."""

import re
import time

import ipywidgets as widgets
import pytest
import torch

import greenprof as gp
from greenprof.views import explorer, panel
from greenprof.views.pages import page_of
from tests.support.basics import HOSTILE, ROOT, run_python


def descendants(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from descendants(child)


def one(parent, kind):
    return next(widget for widget in descendants(parent) if type(widget) is kind)


def first_cells(parent):
    table = [widget.value for widget in descendants(parent) if isinstance(widget, widgets.HTML)][-1]
    return re.findall(r"<tr><td[^>]*>([^<]*)", table.replace("<wbr>", ""))


@pytest.fixture(scope="module")
def huge_run():
    model = torch.nn.Sequential(*(torch.nn.Identity() for _ in range(9_999)), torch.nn.Linear(2, 300))
    with gp.profile() as run:
        model(torch.ones(2))
    return run


def test_tabs_are_built_when_opened_and_stay_small_with_ten_thousand_layers(huge_run):
    tabs = panel.Panel(page_of(huge_run).tabs)
    assert [bool(tab.children) for tab in tabs.children] == [True, False, False, False, False]
    for index in range(5):
        tabs.selected_index = index
    state = repr([widget.get_state() for widget in descendants(tabs)])
    assert "cannot be drawn" not in state
    assert len(state) < 150_000


def test_changes_in_layers_sort_as_numbers():
    runs = []
    for name, slow_s in [("before", 0.0), ("after", 1.1)]:  # as text, "1.10 s" would come below "90.0 ms"
        model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.ReLU())
        for layer, delay_s in zip(model, (0.09, slow_s), strict=True):
            layer.register_forward_pre_hook(lambda *_, delay_s=delay_s: time.sleep(delay_s))
        with gp.profile(name) as run:
            model(torch.ones(1))
        runs.append(run)
    tabs = panel.Panel(page_of(gp.compare(runs)).tabs)
    tabs.selected_index = tabs.titles.index("Layers")
    tab = tabs.children[tabs.selected_index]
    one(tab, widgets.Dropdown).value = "after"
    assert first_cells(tab)[:2] == ["1", "0"]


def test_the_layer_table_filters_sorts_pages_and_groups(huge_run):
    tabs = panel.Panel(page_of(huge_run).tabs)
    tabs.selected_index = 1
    tab = tabs.children[1]
    assert first_cells(tab)[:3] == ["model", "0", "1"]
    [widget for widget in descendants(tab) if isinstance(widget, widgets.Button)][1].click()
    assert first_cells(tab)[0] == str(explorer.PAGE_ROWS - 1)
    one(tab, widgets.Dropdown).value = "params"
    assert first_cells(tab)[0] == "9999"
    one(tab, widgets.Text).value = "LINEAR"
    assert first_cells(tab) == ["9999"]
    one(tab, widgets.Text).value = ""
    one(tab, widgets.Checkbox).value = True
    assert first_cells(tab)[0] == "Linear"
    assert sorted(first_cells(tab)) == ["Identity", "Linear", "Sequential"]


def test_a_chart_carries_a_static_image_and_a_spec_that_jupyterlab_draws(huge_run):
    (output,) = one(panel.Panel(page_of(huge_run).tabs), widgets.Output).outputs
    assert output["data"]["image/svg+xml"].startswith("<svg")
    assert "vega-lite/v5" in output["data"]["application/vnd.vegalite.v5+json"]["$schema"]


def test_old_panels_are_closed(huge_run, monkeypatch):
    monkeypatch.setattr(panel, "HISTORY_LENGTH", 1)
    counts = []
    for _ in range(3):
        panel.Panel(page_of(huge_run).tabs).selected_index = 1
        counts.append(len(widgets.widgets.widget._instances))
    assert len(set(counts)) == 1


def test_a_page_is_written_without_altair_or_ipython():
    printed = run_python(f"""
        import sys
        sys.modules.update(altair=None, IPython=None, ipywidgets=None)
        import greenprof as gp
        print(gp.load({str(ROOT / "tests/data/released/run-format-1.json")!r}).to_html())
    """)
    assert "Wall time" in printed
    assert "pip install altair" in printed


@pytest.mark.browser
def test_the_saved_page_works_offline_and_shows_names_as_text(tab, tmp_path):
    model = torch.nn.Sequential(torch.nn.ReLU())
    model.add_module(HOSTILE, torch.nn.Linear(500, 500))
    model[1].register_forward_pre_hook(lambda *_: time.sleep(0.3))  # only a wide box is labelled
    with gp.profile(HOSTILE) as run:
        model(torch.ones(500, 500))
    run.to_html(tmp_path / "run.html")
    tab.goto((tmp_path / "run.html").as_uri())
    tab.wait_for_function("document.querySelectorAll('.gp-chart.vega-embed svg .mark-rect path').length >= 5")
    assert tab.title().startswith(HOSTILE)
    tab.locator("svg text", has_text=HOSTILE).nth(1).wait_for()
    assert tab.locator("td", has_text=re.compile(r"^[\d.]+ (ms|MiB)$")).evaluate_all(
        "cells => cells.length && cells.every(cell => getComputedStyle(cell).whiteSpace === 'nowrap')"
    )
    assert tab.locator("b", has_text=re.compile("^x$")).count() == 0
    explorer = tab.locator(".gp-explorer").last
    explorer.get_by_text("Params").click()
    assert explorer.locator("tbody td").first.inner_text() == f"{HOSTILE}\nLinear"
    explorer.locator("input").fill("relu")
    assert explorer.locator("tbody tr:visible").count() == 1
    assert (tab.outside_requests, tab.errors) == ([], [])
