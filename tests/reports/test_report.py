"""Reports: of saved notebooks, of notebooks that are run first, and of results."""

import json
import re
from dataclasses import replace

import nbclient
import nbformat
import pytest
import torch
from playwright.sync_api import expect

import greenprof as gp
from greenprof.results.embedding import MIME
from tests.support.basics import HOSTILE
from tests.support.kernels import Kernel, notebook_of

SET_UP = f"""%load_ext greenprof
import time, torch, greenprof as gp
model = torch.nn.Sequential()
model.add_module({HOSTILE!r}, torch.nn.Linear(8, 8))
x = torch.ones(2, 8)"""
CELLS = [
    SET_UP,
    "%%greenprofile '</script><b>x' -o run\ntime.sleep(0.1)\nmodel(x)",
    "run",
    "gp.benchmark(model, x, iterations=8)",
    "gp.compare([model, model], x, iterations=8)",
    "gp.analyze(model, x)",
    "print('<b>x</b>'); run.lines",
    "import altair as alt; alt.Chart(run.lines).mark_point().encode(x='wall_s', y='line')",
    """from IPython.display import HTML
HTML('<script src="http://example.invalid/a.js"></script>'
     '<img src="http://example.invalid/a.png" onerror="x()">kept')""",
]


@pytest.mark.browser
def test_a_saved_notebook_is_reported_offline_without_running_again(tab, tmp_path):
    notebook = nbclient.execute(notebook_of(*CELLS))
    notebook.cells.insert(0, nbformat.v4.new_markdown_cell("# Notes\n*why* ![far](http://example.invalid/b.png)"))
    notebook.cells.append(nbformat.v4.new_code_cell("raise SystemError('never run')"))
    nbformat.write(notebook, tmp_path / "saved.ipynb")
    tab.goto(gp.report(tmp_path / "saved.ipynb").as_uri())

    expect(tab.locator(".gp").first).to_contain_text("All 4 results")
    expect(tab.locator(".gp-figures").last).to_contain_text("in 3 profiles")
    expect(tab.get_by_role("cell", name="Cell 2: </script><b>x").first).to_be_visible()
    expect(tab.locator(".nb-text em")).to_have_text("why")
    expect(tab.locator(".nb-cell > .gp-chart .mark-symbol path")).to_have_count(2)
    expect(tab.locator(".gp-result .gp-viewer [role=tablist]")).to_have_count(5)  # one of them is the folded repeat
    expect(tab.locator(".gp-viewer")).to_have_count(5)
    for viewer in tab.locator(".gp-viewer:visible").all():
        for button in viewer.get_by_role("tab").all():
            button.click()
            expect(viewer.locator(".gp-pane:visible")).to_have_attribute("aria-label", button.inner_text())
    expect(tab.locator(".gp-chart:not(:has(svg))")).to_have_count(0)
    first = tab.locator(".gp-result").first
    first.get_by_role("tab", name="Layers").click()
    layers = first.locator(".gp-pane.gp-open .gp-explorer").last
    layers.get_by_placeholder("Filter").fill("script")
    expect(layers.locator("tbody tr:visible")).to_contain_text([HOSTILE])
    with tab.expect_download() as download:
        first.get_by_text("Download data").click()
    assert gp.load(download.value.path()).wall_s >= 0.1
    tab.locator(".nb-code summary").first.click()
    expect(tab.locator(".nb-code .highlight").first).to_be_hidden()
    assert (
        tab.locator("b").filter(has_text="x").evaluate_all("all => all.filter(b => b.textContent == 'x').length") == 0
    )
    assert "kept" in tab.inner_text("body")
    assert (tab.outside_requests, tab.errors) == ([], [])


@pytest.mark.slow
def test_profile_all_runs_a_plain_notebook_and_a_failure_loses_nothing(tmp_path):
    path = tmp_path / "plain.ipynb"
    nbformat.write(
        notebook_of("import time", "time.sleep(0.2); print('slept')", "1 / 0", "print('not' + 'reached')"), path
    )
    before = path.read_bytes()
    with pytest.raises(gp.GreenprofError, match=r"stopped at cell 3 \(ZeroDivisionError"):
        gp.report(path, profile_all=True)
    page = (tmp_path / "plain.html").read_text()
    assert ("in 3 profiles" in page, "slept\n" in page, "notreached" in page) == (True, True, False)
    assert path.read_bytes() == before


@pytest.mark.slow
def test_twenty_results_fit_in_2_mb_with_one_chart_library(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()) for _ in range(100)))
    runs = []
    for _ in range(20):
        with gp.profile() as run:
            model(torch.ones(1, 4))
        runs.append(run)
    page = gp.report(runs, tmp_path / "r.html").read_text()
    assert len(page.encode()) < 2_000_000
    assert page.count("<script>") == 2


@pytest.mark.parametrize(
    ("content", "message"), [("{", "not valid JSON"), ('{"cells": 3}', "not a notebook"), ("", "empty")]
)
def test_bad_notebooks(content, message, tmp_path):
    (tmp_path / "n.ipynb").write_text(content)
    with pytest.raises(gp.GreenprofError, match=message):
        gp.report(tmp_path / "n.ipynb")
    with pytest.raises(gp.GreenprofError, match="overwrite"):
        gp.report(tmp_path / "n.ipynb", tmp_path / "n.ipynb")


@pytest.fixture
def kernel(tmp_path):
    kernel = Kernel()
    kernel.run(f"%cd {tmp_path}\n%load_ext greenprof\nimport time, greenprof as gp")
    yield kernel
    kernel.close()


@pytest.mark.slow
def test_every_cell(kernel):
    assert kernel.run("%greenprof on").shown("text/plain") == []
    reply = kernel.run("time.sleep(0.1)\ntime.sleep(0.3)\n7")
    (footer,) = reply.shown("text/plain")
    assert (reply.values, footer.startswith("Wall time"), "\n" in footer) == (["7"], True, False)
    first, second = kernel.value("list(gp.runs()[-1].lines.wall_s)")[:2]
    assert second >= 0.3 > first >= 0.1
    assert len(kernel.run("%%greenprofile\npass").shown(MIME)) == 1
    assert kernel.run("1 / 0").status == "error"
    kernel.run("%greenprof off")
    assert kernel.run("1").shown("text/plain") == []
    assert "time.sleep(0.1)" in kernel.run("%greenprof").shown("text/plain")[0]


@pytest.mark.slow
def test_many_profiled_cells_leak_nothing(kernel):
    kernel.run("""import json, threading, ipywidgets, psutil, torch
import greenprof.views.widgets
greenprof.views.widgets.MOST_OPEN = 3
def held():
    widgets = sys.modules["ipywidgets.widgets.widget"]._instances
    hooks = torch.nn.modules.module._global_forward_hooks
    return [threading.active_count(), psutil.Process().num_fds(), len(widgets), len(hooks)]
def cells(count):
    for _ in range(count):
        get_ipython().run_cell("%%greenprofile\\ntorch.nn.ReLU()(torch.ones(1))")
    return held()
import sys""")
    before, after = (json.loads(kernel.run(f"print(json.dumps(cells({count})))").printed) for count in (4, 20))
    assert after == before


@pytest.mark.parametrize(("sampled", "badge"), [((), "measured"), (("peak_rss_bytes",), "sampled")])
def test_the_summary_marks_its_peak_as_the_fullest_run_does(tmp_path, sampled, badge):
    def run_with(peak_bytes, sampled_metrics):
        with gp.profile() as run:
            pass
        return replace(run, peak_rss_bytes=peak_bytes, records=replace(run.records, sampled_metrics=sampled_metrics))

    gp.report([run_with(2**20, ()), run_with(3 * 2**30, sampled)], tmp_path / "report.html")
    text = re.sub("<[^>]+>", " ", (tmp_path / "report.html").read_text(encoding="utf-8")).partition("Cost and method")[
        2
    ]
    assert re.search(r"Peak memory\s+(sampled)?\s*(\S+ \w+)", text).groups("measured") == (badge, "3.00 GiB")
