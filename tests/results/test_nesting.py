"""Which runs a report adds up."""

import dataclasses
import re

import greenprof as gp
from greenprof.results.nesting import outermost
from tests.support.basics import sleep_profiled


def test_a_run_that_is_given_twice_counts_once(tmp_path):
    run = sleep_profiled(0.01)
    page = gp.report([run, run], tmp_path / "report.html").read_text()
    assert re.findall(r"in \d+ profiles?", page) == ["in 1 profile"]


def test_a_merge_stands_for_its_ranks():
    first, second, other = (sleep_profiled(0.01) for _ in range(3))
    merged = gp.merge([first, second])
    assert outermost([first, second, other, merged]) == [other, merged]


def test_runs_nest_only_within_a_process():
    run = sleep_profiled(0.01)
    outer = dataclasses.replace(run, started_at=0.0, wall_s=10.0)
    inner = dataclasses.replace(run, started_at=1.0, wall_s=2.0)
    beside = dataclasses.replace(inner, system=run.system | {"process_id": run.system["process_id"] + 1})
    assert outermost([outer, inner, beside]) == [outer, beside]
