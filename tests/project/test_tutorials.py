"""Every tutorial runs, and Binder can build and hold the quickstart."""

import os
import subprocess

import nbclient
import nbformat
import pytest
from packaging.requirements import Requirement

from greenprof.reports.notebook_cells import results_in
from tests.support.basics import ROOT, linux_only, program

TUTORIALS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.pretrained
@pytest.mark.parametrize("path", [path for path in TUTORIALS if path.stem != "quickstart"], ids=lambda path: path.stem)
def test_a_tutorial_runs_and_shows_results(path, tmp_path):
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=str(tmp_path))
    results = [result for cell in notebook.cells for result in results_in(cell)]
    assert results
    assert all(getattr(result, "complete", True) for result in results)
    assert all("failed" not in set(result.table.get("status", ())) for result in results if hasattr(result, "table"))


@linux_only
@pytest.mark.slow
def test_the_quickstart_fits_binders_two_gigabytes_beside_a_server(tmp_path):
    notebook = nbformat.read(ROOT / "notebooks/quickstart.ipynb", 4)
    peak = "with gp.profile() as last:\n    gp.runs('inference').to_html()\n"
    peak += "print(max(one.peak_rss_bytes for one in [gp.runs('inference'), run, last]))"
    notebook.cells.append(nbformat.v4.new_code_cell(peak))
    assert int(nbclient.execute(notebook, cwd=str(tmp_path)).cells[-1].outputs[0].text) < 1.5e9


@linux_only
@pytest.mark.slow
def test_repo2docker_understands_the_binder_folder(monkeypatch):
    from repo2docker.buildpacks import PythonBuildPack

    monkeypatch.chdir(ROOT)
    recipe = PythonBuildPack("base")
    recipe.platform = "linux/amd64"
    assert (recipe.detect(), recipe.python_version) == (True, "3.11")
    assert "binder/requirements.txt" in recipe.render() and "binder/postBuild" in recipe.render()
    assert os.access("binder/postBuild", os.X_OK)
    subprocess.run([program("bash"), "-n", "binder/postBuild"], check=True)


def test_binder_takes_the_cpu_build_of_the_torch_that_is_tested():
    def torch_in(name):
        return next(Requirement(line) for line in (ROOT / name).read_text().splitlines() if line.startswith("torch"))

    assert str(torch_in("binder/requirements.txt")) == f"{torch_in('requirements-dev.txt')}+cpu"
