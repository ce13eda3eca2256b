"""The total of a notebook, in its kernel and from its saved file."""

import json
import re

import nbclient
import nbformat
import pytest

import greenprof as gp
from greenprof.results import receipts
from greenprof.results.units import quantity
from tests.support.basics import ROOT
from tests.support.kernels import notebook_of

SETUP = """import json, time, greenprof as gp
class Meter:
    name, period_s = "wall", 0.001
    def joules(self): return 100 * time.perf_counter()
gp.register_sensor(Meter());"""
CELLS = [
    SETUP,
    "with gp.profile('before the extension'): time.sleep(0.2)",
    "%load_ext greenprof",
    "%%greenprofile shown\nwith gp.profile('inner'): time.sleep(0.2)",
    "%%greenprofile quiet --quiet\ntime.sleep(0.2)",
    "timed = gp.benchmark(time.sleep, 0.01, iterations=20, name='timed')",
    "swept = gp.sweep(lambda n: lambda: time.sleep(0.01), {'n': [1]}, iterations=20)",
    "%%capture\n%%greenprofile captured\ntime.sleep(0.2)",
    "for _ in range(150):\n    with gp.profile('many'): time.sleep(0.001)",
    "forgotten = time.sleep(0.1)",
    "print(json.dumps([gp.total().metrics(), gp.total().notes]))",
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, notebook = tmp_path_factory.mktemp("project") / "work.ipynb", notebook_of(*CELLS)
    nbclient.NotebookClient(notebook).execute(cwd=str(path.parent))
    nbformat.write(notebook, path)
    return path, notebook


@pytest.mark.slow
def test_the_saved_notebook_has_all_that_its_kernel_counted(saved):
    path, notebook = saved
    (in_kernel, notes), total = json.loads(notebook.cells[-1].outputs[0].text), gp.total(path)
    assert list(total.table.name) == ["before the extension", "shown", "quiet", "timed", "sweep", "captured", "many"]
    assert total.metrics() == pytest.approx(in_kernel, rel=1e-4)
    assert (total.table["count"].iloc[-1], total.wall_s > 1.35) == (150, True)
    for said in (notes, total.notes):
        assert re.findall(r"cell (\d+) `", " ".join(said)) == ["1", "10"]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.slow
def test_little_is_added_and_nothing_shows(saved):
    added = [[o.data for o in cell.outputs if receipts.MIME in o.get("data", {})] for cell in saved[1].cells]
    assert [len(own) for own in added[:6] + added[7:]] == [0, 1, 0, 0, 1, 1, 1, 1, 0, 0]
    assert all(len(json.dumps(data)) < 1200 and data["text/plain"] == "" for own in added for data in own)


@pytest.mark.slow
def test_the_report_shows_that_total(saved, tmp_path):
    page, total = gp.report(saved[0], tmp_path / "report.html").read_text(), gp.total(saved[0])
    summary = page.partition("<h2>Notebook")[0]
    for text in (quantity(total.wall_s, "s"), quantity(total.carbon_g, "g"), "Cell 5: quiet", "forgotten"):
        assert text in summary


def test_a_saved_receipt_still_counts_and_a_damaged_one_is_named(tmp_path):
    """The file's quiet cell slept for 0.2 s under a meter of 100 W."""
    path = ROOT / "tests/data/receipt-format-1.ipynb"
    assert gp.total(path).energy_j == pytest.approx(20, rel=0.1)
    notebook = nbformat.read(path, 4)
    notebook.cells[-1].outputs[0].data[receipts.MIME] = "AAAA"
    notebook.cells[-1].execution_count = 9
    nbformat.write(notebook, tmp_path / "damaged.ipynb")
    total = gp.total(tmp_path / "damaged.ipynb")
    assert (total.energy_j, "damaged" in total.notes[-1], "6 earlier runs" in total.notes[-2]) == (None, True, True)
