"""The table of `%greenprof`."""

import dataclasses
import re

import pytest

from greenprof.notebook import cell_costs
from tests.support.basics import sleep_profiled
from tests.support.kernels import Kernel


@pytest.fixture(scope="module")
def started():
    kernel = Kernel()
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(started):
    started.run("%unload_ext greenprof")
    started.run("%load_ext greenprof\nimport time, greenprof as gp")
    return started


def table_of(kernel):
    return kernel.run("%greenprof").shown("text/plain")[0]


def row_of(kernel, code):
    (row,) = (line for line in table_of(kernel).splitlines() if code in line)
    return row


@pytest.mark.slow
def test_a_cell_with_a_profiled_line_is_listed_whole(kernel):
    kernel.run("%greenprof on")
    kernel.run("time.sleep(1)\n%greenprofile --quiet -o line pass")
    assert kernel.value("line.wall_s < 1 <= gp.runs()[-1].wall_s")
    assert re.search(r"time.sleep\(1\)\s+[\d.]+ s\s", table_of(kernel))


@pytest.mark.slow
def test_rows_have_names_and_say_what_failed_or_is_only_a_part(kernel):
    kernel.run("%%greenprofile baseline --quiet\n1 + 1")
    kernel.run("%%greenprofile --quiet\n1 / 0")
    kernel.run("%%greenprofile --quiet\nraise KeyboardInterrupt")
    kernel.run("2 + 2\n%greenprofile --quiet pass")
    assert re.search(r"baseline\s+1 \+ 1\s+ok", row_of(kernel, "1 + 1"))
    assert ("failed" in row_of(kernel, "1 / 0"), "interrupted" in row_of(kernel, "raise")) == (True, True)
    assert "part" in row_of(kernel, "2 + 2")


@pytest.mark.slow
def test_reloading_keeps_it_on_and_keeps_the_costs(kernel):
    for source in ("%greenprof on", "before = 1", "%reload_ext greenprof", "after = 1"):
        kernel.run(source)
    assert ("before = 1" in table_of(kernel), "after = 1" in table_of(kernel)) == (True, True)


def test_the_total_adds_each_second_once_and_marks_incomplete_energy(clock):
    def run(started_at, wall_s, energy_j):
        status = "unavailable" if energy_j is None else "measured"
        figures = {"started_at": started_at, "wall_s": wall_s, "cpu_s": 1.0, "energy_j": energy_j}
        return dataclasses.replace(sleep_profiled(1), energy_status=status, **figures)

    cells = [[run(1.0, 1.0, 10.0), run(0.0, 3.0, 30.0), run(3.0, 1.0, 10.0)], [run(9.0, 4.0, None)]]
    grid = cell_costs.table([cell_costs.cost_of(1, "x", made, None, is_profiled_whole=True) for made in cells])
    assert [(row["wall_s"], row["share"]) for row in grid.rows] == [(4, 0.5), (4, 0.5)]
    assert grid.footer == "Total: wall time 8.00 s, CPU time 3.00 s, energy at least 40.0 J."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "count", "is_cut"), [("", 100, False), ("", 101, True), ("%%greenprofile --quiet\n", 101, False)]
)
def test_a_cell_with_more_runs_than_are_kept_says_so(kernel, header, count, is_cut):
    kernel.run(f"{header}for _ in range({count}):\n    with gp.profile(): pass")
    assert ("the true total is higher" in table_of(kernel)) == is_cut
