"""Time and memory by line."""

import sys
import time

import pytest

import greenprof as gp
from tests.support.basics import MIB, linux_only


@linux_only
def test_lines_get_time_and_memory_without_a_trace_function():
    tracer = sys.gettrace()
    with gp.profile() as run:
        kept = b"x" * (200 * MIB)
        assert sys.gettrace() is tracer

        for _ in range(12):  # samples are far apart just after a busy line, and can miss a whole sleep
            time.sleep(0.05)
            time.sleep(0.15)
    del kept
    lines = run.lines.set_index(run.lines.source.str.strip())
    assert (len(lines), lines.wall_s.sum()) == (6, pytest.approx(run.wall_s))
    assert lines.wall_s["time.sleep(0.15)"] == pytest.approx(3 * lines.wall_s["time.sleep(0.05)"], rel=0.3)
    assert lines.rss_growth_bytes.iloc[0] == pytest.approx(200 * MIB, rel=0.05)


def test_a_decorated_function_has_lines():
    @gp.profile
    def decorated():
        time.sleep(0.1)

    decorated()
    assert gp.runs("decorated").lines.nlargest(1, "wall_s").source.item().strip() == "time.sleep(0.1)"
