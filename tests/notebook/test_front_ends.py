"""The magic, a panel and the widgets in Jupyter Notebook. `.ci/colab` runs this file again on Colab's versions."""

import pytest
from playwright.sync_api import expect

from tests.support.browsing import open_tab, press, upload
from tests.support.jupyter_notebook import jupyter_notebook

pytestmark = pytest.mark.browser

SET_UP = """%load_ext greenprof
import time, greenprof as gp, torch
model = torch.nn.Sequential(torch.nn.Linear(300, 70), torch.nn.ReLU())"""
PROFILED = """%%greenprofile training
for _ in range(3):
    model(torch.ones(8, 300)).sum().backward()
    time.sleep(0.1)"""
PICKER = """for name, seconds in [("quick", 0), ("slow", 0.05)]:
    gp.benchmark(lambda: time.sleep(seconds), name=name, iterations=10).save(f"{name}.json")
gp.compare()"""


@pytest.fixture
def notebook(tab, tmp_path):
    expect.set_options(timeout=120_000)
    with jupyter_notebook(tab, tmp_path) as notebook:
        yield notebook
    assert tab.outside_requests == []


def explore(tab):
    panel = tab.locator(".gp-viewer:visible")
    expect(panel).to_have_count(1)
    expect(open_tab(panel, "Layers").locator("tbody tr", has_text="Linear").first).to_contain_text(f"{301 * 70:,}")
    expect(open_tab(panel, "Timeline").locator(".gp-chart svg").first).to_be_visible()
    assert "model not found" not in tab.locator("body").inner_text()


def test_a_panel_works_before_and_after_a_restart(notebook, tab):
    notebook.run(SET_UP, PROFILED)
    expect(tab.locator(".gp-answer")).to_be_visible()
    expect(tab.locator(".gp-live")).to_be_visible()
    explore(tab)
    notebook.save()
    notebook.restart()
    notebook.open()
    explore(tab)


def test_the_picker_and_the_suite_form_work(notebook, tab, tmp_path):
    notebook.run("import time, greenprof as gp", PICKER, "gp.suite()")
    picker, form = tab.locator(".gp-form").nth(0), tab.locator(".gp-form").nth(1)
    expect(picker.locator(".gp-answer")).to_contain_text("slower")
    picker.get_by_label("Baseline").select_option("slow")
    expect(picker.locator(".gp-answer")).to_contain_text("faster")
    expect(open_tab(picker, "Distributions").locator(".gp-chart svg").first).to_contain_text("quick")
    upload(picker, "Upload", {"phone.csv": "latency_ms\n12\n"})
    expect(picker.get_by_role("checkbox", name="phone")).to_be_checked()
    picker.get_by_placeholder("Path of a saved result").fill("missing.json")
    picker.get_by_placeholder("Path of a saved result").press("Enter")
    expect(picker).to_contain_text("Cannot read missing.json")

    upload(form, "Upload YAML", {"mine.yaml": "benchmarks: [{name: mine, operator: relu}]"})
    expect(form).to_contain_text("This file is mine.yaml")
    press(form, "Run")
    expect(form.get_by_text("Download ZIP")).to_be_visible()
    assert "mine,relu,fp32" in (tmp_path / "results/summary.csv").read_text()
