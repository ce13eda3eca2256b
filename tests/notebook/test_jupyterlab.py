"""The whole product, as a user meets it: JupyterLab, Chromium and a pretrained model."""

import nbclient
import nbformat
import pytest
from playwright.sync_api import expect

from tests.support.basics import RELEASED
from tests.support.kernels import jupyter_lab, lab_command, notebook_of, open_notebook

SET_UP = """%load_ext greenprof
import torch, transformers
transformers.logging.disable_progress_bar()
model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
images = torch.randn(2, 3, 224, 224)"""
PROFILED = """%%greenprofile resnet-50
with torch.inference_mode():
    for _ in range(5):
        logits = model(images).logits"""
BUSY = "print('busy')\n__import__('time').sleep(600)"


def explore(tab):
    """Uses each kind of control, in the one viewer that must be visible."""
    viewer = tab.locator(".gp-viewer:visible")
    pane = viewer.locator(".gp-pane.gp-open")
    rows = pane.locator("table").first.locator("tbody tr")
    expect(viewer).to_have_count(1)
    viewer.get_by_role("tab", name="Timeline").click()
    expect(pane.locator(".gp-chart svg")).to_have_count(2)
    tab.keyboard.press("Home")
    expect(pane).to_contain_text("Time per step")
    tab.keyboard.press("ArrowRight")
    assert pane.locator(".gp-icicle button").count() > 50

    pane.get_by_role("button", name="List", exact=True).click()
    pane.get_by_label("Filter").press_sequentially("embedder.conv")  # Jupyter has shortcuts on these keys
    expect(rows).to_have_count(1)
    for text in ["resnet.embedder.embedder.convolution", f"{64 * 3 * 7 * 7:,}", "2×64×112×112"]:
        expect(rows).to_contain_text(text)
    pane.get_by_label("Filter").fill("")
    pane.get_by_role("button", name="By type").click()
    for heading in ["Calls", "MACs"]:
        pane.get_by_role("button", name=heading).click()
    expect(rows.first).to_contain_text(f"Conv2d53{53 * 5}")

    viewer.get_by_role("tab", name="Energy").click()
    expect(pane).to_contain_text("No sensor is exposed")
    viewer.get_by_role("tab", name="System").click()
    expect(pane).to_contain_text("Torch threads")
    shown = tab.locator(".jp-Notebook").inner_text()
    assert "model not found" not in shown and "Loading widget" not in shown


@pytest.mark.pretrained
@pytest.mark.browser
def test_tabs_work_while_the_kernel_is_busy_after_a_restart_and_when_reopened(tab, tmp_path):
    expect.set_options(timeout=120_000)
    nbformat.write(notebook_of(SET_UP, PROFILED, BUSY), tmp_path / "resnet.ipynb")
    headline = tab.locator(".gp", has_text="Wall time").first
    with jupyter_lab(tmp_path) as address:
        open_notebook(tab, address("resnet.ipynb"))
        tab.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
        expect(tab.locator(".jp-OutputArea").last).to_contain_text("busy")
        expect(headline).to_contain_text("53 Conv2d layers")
        expect(tab.locator(".gp-live")).to_be_visible()
        figures = headline.inner_text()
        explore(tab)

        tab.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        explore(tab)
        lab_command(tab, "docmanager:save")
        tab.goto("about:blank")

    with jupyter_lab(tmp_path) as address:
        open_notebook(tab, address("resnet.ipynb"))
        expect(headline).to_have_text(figures, use_inner_text=True)
        explore(tab)
    assert tab.outside_requests == []


@pytest.mark.browser
def test_an_untrusted_notebook_shows_the_headline_and_says_how_to_get_the_tabs(tab, tmp_path):
    expect.set_options(timeout=120_000)
    source = f"import greenprof as gp\ngp.load({str(RELEASED / 'run-format-1.json')!r})"
    notebook = nbclient.execute(notebook_of(source))
    del notebook.metadata["widgets"]  # JupyterLab saves none
    nbformat.write(notebook, tmp_path / "theirs.ipynb")
    with jupyter_lab(tmp_path) as address:
        open_notebook(tab, address("theirs.ipynb"))
        output = tab.locator(".jp-OutputArea")
        expect(output).to_contain_text("trust this notebook")
        for text in ["Wall time", "Where the time went", "Next step"]:
            expect(output).to_contain_text(text, use_inner_text=True)
        assert "{" not in output.inner_text()


@pytest.mark.pretrained
def test_a_resnet_50_profile_adds_under_160_kb_with_all_its_tabs():
    notebook = nbclient.execute(notebook_of(SET_UP, PROFILED))
    saved = nbformat.writes(notebook)
    assert saved.count("data-packed=") >= 1 and "vegaEmbed=" not in saved
    assert len(saved.encode()) < 160_000
