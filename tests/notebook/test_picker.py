"""The widget of `compare()`, in JupyterLab."""

import datetime
import re

import nbformat
import pytest
from playwright.sync_api import expect

from tests.support.basics import HOSTILE, RELEASED
from tests.support.browsing import open_tab, overflow, press, upload
from tests.support.kernels import jupyter_lab, lab_command, notebook_of, open_notebook

pytestmark = pytest.mark.browser

MODELS = """import greenprof as gp, torch
torch.set_num_threads(1)  # or waiting for a busy core could hide the difference
for name, width in [("narrow", 8), ("wide", 2048), ("saved", 512)]:
    result = gp.benchmark(torch.nn.Sequential(torch.nn.Linear(512, width)), (64, 512), name=name, iterations=30)
result.name = "from disk"
result.save("saved.json")
result.name = "saved"
with gp.profile(name="same input"):
    torch.nn.Sequential(torch.nn.Linear(512, 512))(torch.ones(64, 512))
with gp.profile(name="half the batch"):
    torch.nn.Sequential(torch.nn.Linear(512, 512))(torch.ones(32, 512))"""
RUNS = f"""import contextlib, greenprof as gp
with contextlib.suppress(ZeroDivisionError), gp.profile(name={HOSTILE!r}):
    1 / 0
gp.benchmark(int, name="call", iterations=5).save("call.json")"""


@pytest.fixture
def open_picker(tab, tmp_path):
    expect.set_options(timeout=120_000)
    with jupyter_lab(tmp_path) as address:

        def open_picker(*cells):
            nbformat.write(notebook_of(*cells), tmp_path / "pick.ipynb")
            open_notebook(tab, address("pick.ipynb"))
            lab_command(tab, "notebook:run-all-cells")
            return tab.locator(".gp-form")

        yield open_picker
    assert tab.outside_requests == []


def tick(picker, *names):
    """These and no others."""
    for box in picker.get_by_role("checkbox").all():
        box.set_checked(box.get_attribute("value") in names)


def load(picker, path):
    picker.get_by_placeholder("Path of a saved result").fill(str(path))
    picker.get_by_placeholder("Path of a saved result").press("Enter")


def test_results_are_picked_loaded_compared_and_exported_by_clicks(open_picker, tab, tmp_path):
    picker = open_picker(MODELS, "gp.compare()")
    title, answer = picker.locator(".gp-head"), picker.locator(".gp-answer")
    expect(title).to_contain_text("same input vs half the batch")
    expect(picker).to_contain_text("had different inputs")
    tick(picker, "saved", "same input")
    expect(title).to_contain_text("saved vs same input")
    expect(picker).not_to_contain_text("different inputs")

    tick(picker, "narrow")
    expect(picker).to_contain_text("Pick two or more")
    expect(answer).to_have_count(0)
    tick(picker, "narrow", "wide")
    expect(answer).to_contain_text(re.compile(r"wide is \S+× slower"))
    picker.get_by_label("Baseline").select_option("wide")
    expect(answer).to_contain_text(re.compile(r"narrow is \S+× faster than wide"))
    picker.get_by_label("Metric").select_option("Model size")
    chart = picker.locator(".gp-pane.gp-open .gp-chart svg").first
    expect(chart).to_contain_text(f"{513 * 2048 * 4 / 2**20:.2f} MiB")

    picker.get_by_placeholder("Path of a saved result").fill("saved.json")
    press(picker, "Load")
    expect(picker.locator(".gp-rank")).to_have_count(3)
    for name, text in [("Distributions", "from disk"), ("Layers", "Linear"), ("Trade-offs", "narrow")]:
        expect(open_tab(picker, name)).to_contain_text(text)
    picker.get_by_label("Vertical axis").select_option("MACs")
    expect(picker.locator(".gp-pane.gp-open .gp-chart svg").last).to_contain_text("MACs")

    (tmp_path / "comparison.html").write_text("mine")
    press(picker, "Export HTML")
    expect(picker).to_contain_text("Saved as")
    assert (tmp_path / "comparison.html").read_text() == "mine"
    tab.goto((tmp_path / "comparison-2.html").as_uri())
    expect(open_tab(tab, "Trade-offs")).to_contain_text("MACs against")


def test_each_result_is_listed_once_with_its_kind_and_time(open_picker, tab):
    today = datetime.date.today()
    picker = open_picker("import greenprof as gp\ngp.compare()", RUNS)
    rows = picker.locator(".gp-options label")
    expect(picker).to_contain_text("Profile some cells and press Refresh")
    press(picker, "Refresh")
    when = r"\d+:\d\d:\d\d" + f"|{today.year}" * (today != datetime.date.today())
    expect(rows).to_have_text(
        [
            re.compile(rf"^callbenchmark[\d.]+ .?s per call.*({when})"),
            re.compile(rf"^{re.escape(HOSTILE)}run \(error\)[\d.]+ .?s.*({when})"),
        ]
    )
    expect(picker.locator(".gp-head")).to_contain_text(f"{HOSTILE} vs call")

    picker.get_by_role("checkbox").first.uncheck()
    expect(picker).to_contain_text("Pick two or more")
    load(picker, "call.json")
    expect(picker.get_by_role("checkbox").first).to_be_checked()
    expect(rows).to_have_count(2)

    tab.set_viewport_size({"width": 390, "height": 1600})
    tab.wait_for_function("document.querySelector('.gp-form').offsetWidth < 390")
    assert overflow(picker) == []


def test_a_file_that_cannot_be_compared_is_refused_with_the_reason(open_picker):
    picker = open_picker("import greenprof as gp\ngp.compare()")
    press(picker, "Load")
    expect(picker).to_contain_text("Type the path")
    load(picker, "missing.json")
    expect(picker).to_contain_text("Cannot read missing.json")
    load(picker, RELEASED / "sweep-format-1.json")
    expect(picker).to_contain_text("sweep-format-1.json holds a sweep")

    files = {f"{kind}.json": (RELEASED / f"{kind}-format-1.json").read_text() for kind in ("suite", "run", "benchmark")}
    upload(picker, "Upload", files)
    expect(picker).to_contain_text("suite.json holds a suite")
    expect(picker.get_by_role("checkbox", checked=True)).to_have_count(2)
    expect(picker.locator(".gp-answer")).to_be_visible()

    upload(picker, "Upload", {"huge.json": " " * 11_000_000})
    expect(picker).to_contain_text("too much to upload at once: huge.json")
    load(picker, RELEASED / "analysis-format-1.json")
    expect(picker.get_by_role("checkbox", checked=True)).to_have_count(1)
    picker.get_by_role("checkbox").last.check()
    expect(picker.locator(".gp-warning")).to_contain_text("nalys")
