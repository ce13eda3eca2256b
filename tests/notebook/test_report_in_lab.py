"""%greenreport in a real JupyterLab."""

import nbformat
import pytest
from nbformat.v4 import new_code_cell
from playwright.sync_api import expect

from tests.notebook.test_greenreport import SAVE, profiles_in
from tests.support.kernels import jupyter_lab, lab_command, notebook_of, open_notebook

pytestmark = pytest.mark.slow


@pytest.mark.browser
def test_run_all_a_restart_and_a_rename_in_jupyterlab(tab, tmp_path):
    expect.set_options(timeout=120_000)
    long_cell = """%%greenprofile bar
import os, time, tqdm
for _ in tqdm.trange(2):
    time.sleep(0.2)
    while not os.path.exists("go on"): time.sleep(0.05)"""
    cells = ["%load_ext greenprof", long_cell, "print('ordinary', 'output')", "%greenreport out.html"]
    nbformat.write(notebook_of(*cells), tmp_path / "work.ipynb")
    (tmp_path / "elsewhere").mkdir()
    out, said = tmp_path / "out.html", tab.locator(".jp-CodeCell").nth(3).locator(".jp-OutputArea")

    def run(command):
        out.unlink(missing_ok=True)
        tab.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 3")
        lab_command(tab, command)
        expect(said).to_contain_text("Wrote")
        return said.inner_text(), out.read_text()

    with jupyter_lab(tmp_path) as address:
        open_notebook(tab, address("work.ipynb"))
        tab.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
        expect(tab.get_by_text("Profiling: ")).to_be_visible()
        (tmp_path / "go on").touch()
        expect(said).to_contain_text(SAVE)
        expect(tab.locator(".jp-OutputArea-output", has_text="%|")).to_have_count(1)
        expect(tab.get_by_text("Profiling: ")).to_have_count(0)
        assert profiles_in(out.read_text()) == 1

        lab_command(tab, "docmanager:save")
        tab.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        text, page = run("notebook:run-all-cells")
        assert (SAVE in text, profiles_in(page)) == (True, 1)

        lab_command(tab, "docmanager:save")
        tab.evaluate("jupyterapp.serviceManager.contents.rename('work.ipynb', 'elsewhere/moved.ipynb')")
        tab.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.session.path === 'elsewhere/moved.ipynb'")
        # The same cells under the old name, so that only the server can tell the two apart.
        private = nbformat.read(tmp_path / "elsewhere/moved.ipynb", 4)
        private.cells.append(new_code_cell("salaries = 1"))
        nbformat.write(private, tmp_path / "work.ipynb")
        text, page = run("notebook:run-cell")
        assert text.strip() == "Wrote out.html from elsewhere/moved.ipynb."
        assert (profiles_in(page), "ordinary output" in page, "salaries" in page) == (1, True, False)
