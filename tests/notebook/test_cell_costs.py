"""The table of `%greenprof`."""

import re

import pytest

from greenprof.results.units import quantity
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
    (row,) = (line for line in table_of(kernel).splitlines() if code in line and re.match(r"\s+\[", line))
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
    kernel.run("2 + 2\n%greenprofile --quiet 3 + 3")
    assert re.search(r"baseline\s+1 \+ 1\s+ok", row_of(kernel, "1 + 1"))
    assert ("failed" in row_of(kernel, "1 / 0"), "interrupted" in row_of(kernel, "raise")) == (True, True)
    assert "part" in row_of(kernel, "3 + 3") and "2 + 2" not in table_of(kernel)


@pytest.mark.slow
def test_reloading_keeps_it_on_and_keeps_the_costs(kernel):
    for source in ("%greenprof on", "before = 1", "%reload_ext greenprof", "after = 1"):
        kernel.run(source)
    assert ("before = 1" in table_of(kernel), "after = 1" in table_of(kernel)) == (True, True)


@pytest.mark.slow
def test_it_shows_the_kernels_total_with_benchmarks_and_more_runs_than_are_kept(kernel):
    kernel.run("for _ in range(120):\n    with gp.profile(): time.sleep(0.01)")
    kernel.run("timed = gp.benchmark(time.sleep, 0.01, iterations=30)")
    kernel.run("unprofiled = sum(range(9))")
    shown = table_of(kernel)
    assert float(re.search(r"part\s+([\d.]+) s", row_of(kernel, "sleep(0.01)"))[1]) >= 1.2
    assert "timed =" not in shown and re.search(r"\]\s+sleep\s+part", shown) and "CO2e" in shown
    assert re.search(rf"Wall time\s+{quantity(kernel.value('gp.total().wall_s'), 's')}", shown)
