"""The whole product, as a user meets it: JupyterLab, Chromium and a pretrained model."""

import nbclient
import nbformat
import pytest
from playwright.sync_api import expect

from tests.support.kernels import jupyter_lab, lab_command, notebook_of, open_notebook

pytestmark = pytest.mark.pretrained

SET_UP = """%load_ext greenprof
import torch, transformers
transformers.logging.disable_progress_bar()
model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
images = torch.randn(2, 3, 224, 224)"""
PROFILED = """%%greenprofile resnet-50
with torch.inference_mode():
    for _ in range(5):
        logits = model(images).logits"""
FIRST_CONVOLUTION = "resnet.embedder.embedder.convolution"


def click_tab(tab, title):
    tab.locator(".gp-panel .lm-TabBar-tab", has_text=title).last.click()


@pytest.mark.browser
def test_resnet_50_is_profiled_explored_saved_and_reopened(tab, tmp_path):
    expect.set_options(timeout=120_000)
    nbformat.write(notebook_of(SET_UP, PROFILED), tmp_path / "resnet.ipynb")
    with jupyter_lab(tmp_path) as address:
        open_notebook(tab, address("resnet.ipynb"))
        lab_command(tab, "notebook:run-all-cells")
        summary, panel = tab.locator(".gp", has_text="Wall time").first, tab.locator(".gp-panel")
        expect(summary).to_contain_text("resnet.e")
        figures = summary.inner_text()
        expect(panel.locator(".vega-embed svg .mark-line path")).to_have_count(2)

        click_tab(tab, "Layers")
        expect(panel.locator(".vega-embed svg:visible", has_text="encoder")).to_have_count(2)
        assert panel.locator(".vega-embed .mark-rect path").count() > 50
        panel.get_by_placeholder("Filter").fill("embedder.conv")
        expect(panel.locator("tbody tr:visible")).to_have_count(1)
        expect(panel.locator("tbody tr:visible")).to_contain_text(FIRST_CONVOLUTION)
        expect(panel.locator("tbody tr:visible")).to_contain_text(f"{64 * 3 * 7 * 7:,}")
        expect(panel.locator("tbody tr:visible")).to_contain_text("2×64×112×112")
        panel.get_by_placeholder("Filter").fill("")
        panel.get_by_text("Group by type").click()
        expect(panel.locator("tbody tr:visible").first).to_contain_text(f"Conv2d53{53 * 5}")

        click_tab(tab, "Energy")
        expect(panel).to_contain_text("No sensor is exposed")
        click_tab(tab, "System")
        expect(panel).to_contain_text("Torch threads")
        lab_command(tab, "docmanager:save")
        tab.goto("about:blank")

    with jupyter_lab(tmp_path) as address:
        open_notebook(tab, address("resnet.ipynb"))
        expect(summary).to_have_text(figures, use_inner_text=True)
    assert tab.outside_requests == []


def test_a_resnet_50_profile_adds_under_150_kb_with_every_tab_opened():
    open_tabs = "from greenprof.views import panel\nfor i in range(5): panel._open_panels[-1].selected_index = i"
    notebook = nbclient.execute(notebook_of(SET_UP, PROFILED, open_tabs))
    saved = nbformat.writes(notebook)
    assert saved.count("image/svg+xml") == 3
    assert len(saved.encode()) < 150_000


@pytest.mark.browser
def test_results_are_picked_loaded_compared_and_exported_by_clicks(tab, tmp_path):
    expect.set_options(timeout=120_000)
    source = """import greenprof as gp, torch
torch.set_num_threads(1)  # or waiting for a busy core could hide the difference
for name, width in [("narrow", 8), ("wide", 2048), ("saved", 512)]:
    result = gp.benchmark(torch.nn.Sequential(torch.nn.Linear(512, width)), (64, 512), name=name, iterations=30)
result.name = "from disk"
result.save("saved.json")
gp.compare()"""
    nbformat.write(notebook_of(source), tmp_path / "pick.ipynb")
    with jupyter_lab(tmp_path) as address:
        open_notebook(tab, address("pick.ipynb"))
        lab_command(tab, "notebook:run-all-cells")
        picker = tab.locator(".gp-panel").first
        picker.locator("option", has_text="narrow").first.click()
        expect(picker).to_contain_text("Pick two or more")
        picker.locator("option", has_text="wide").first.click(modifiers=["ControlOrMeta"])
        expect(picker).to_contain_text("× slower")
        picker.get_by_label("Baseline").select_option("wide")
        expect(picker).to_contain_text("× faster")
        picker.get_by_label("Metric").select_option("Model size")
        expect(picker.locator(".vega-embed svg:visible")).to_contain_text("4.01 MiB")

        picker.get_by_placeholder("Path of a saved result").fill("missing.json")
        picker.get_by_role("button", name="Load", exact=True).click()
        expect(picker).to_contain_text("Cannot read missing.json")
        picker.get_by_placeholder("Path of a saved result").fill("saved.json")
        picker.get_by_role("button", name="Load", exact=True).click()
        expect(picker.locator("tbody tr:visible")).to_have_count(3)
        for title, text in [("Distributions", "from disk"), ("Layers", "(the model)"), ("Trade-offs", "narrow")]:
            click_tab(tab, title)
            expect(picker.locator(".vega-embed svg:visible").first).to_contain_text(text)
        picker.get_by_label("Pareto y").select_option("MACs")
        expect(picker.locator(".vega-embed svg:visible")).to_contain_text("MACs")
        picker.get_by_role("button", name="Export HTML").click()
        expect(picker).to_contain_text("Saved as")
    assert "MACs against" in (tmp_path / "comparison.html").read_text()
