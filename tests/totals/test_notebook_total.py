"""The total of a notebook, in its kernel and from its saved file."""

import json
import re

import nbclient
import nbformat
import pytest

import greenprof as gp
from greenprof.results.units import quantity
from greenprof.totals import receipts
from tests.support.basics import RELEASED, ROOT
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
        assert re.findall(r"cell (\d+)", " ".join(said)) == ["1", "10"]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.slow
def test_little_is_added_and_nothing_shows(saved):
    added = [[o.data for o in cell.outputs if receipts.MIME in o.get("data", {})] for cell in saved[1].cells]
    assert [len(own) for own in added[:6] + added[7:]] == [0, 1, 0, 0, 1, 1, 1, 1, 0, 0]
    assert all(len(json.dumps(data)) < 1500 and data["text/plain"] == "" for own in added for data in own)


@pytest.mark.slow
def test_the_report_shows_that_total(saved, tmp_path):
    page, total = gp.report(saved[0], tmp_path / "report.html").read_text(), gp.total(saved[0])
    summary = page.partition("<h2>Cost and method")[2].partition("<script")[0]
    for text in (quantity(total.wall_s, "s"), quantity(total.carbon_g, "g"), "Cell 5: quiet", "cell 10"):
        assert text in summary
    assert "forgotten" not in summary


@pytest.mark.slow
def test_clearing_outputs_loses_neither_the_users_text_nor_work_and_loaded_results_stay_out(tmp_path):
    notebook = notebook_of(
        f"{SETUP}\nfrom IPython.display import clear_output",
        "with gp.profile('live'):\n    time.sleep(0.1)\n    print('kept')\n    clear_output(wait=True)",
        f"gp.load({str(RELEASED / 'run-format-1.json')!r})",
        "for _ in range(3):\n    with gp.profile('epoch') as run: pass\n    clear_output()\n    display(run)",
        "with gp.profile('last'):\n    clear_output(wait=True)\n    print('kept too')",
    )
    nbformat.write(nbclient.execute(notebook), tmp_path / "work.ipynb")
    total = gp.total(tmp_path / "work.ipynb")
    assert [notebook.cells[place].outputs[0].text for place in (1, 4)] == ["kept\n", "kept too\n"]
    assert list(zip(total.table.name, total.table.cell, strict=True)) == [("live", 2), *[("epoch", 4)] * 3, ("last", 5)]
    assert "another process made are left out (cell 3)" in total.notes[-1]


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
