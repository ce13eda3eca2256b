"""A killed sweep's checkpoint counts each trial's work once."""

import dataclasses

import pytest

import greenprof as gp
from greenprof.formats import sweep_checkpoint
from greenprof.results.records.spending import Spending
from tests.support.basics import RELEASED


def test_trials_after_the_first_line_add_to_its_record_of_work(tmp_path):
    sweep = gp.load(RELEASED / "0.2/checkpoint.json")
    first, second = sweep.records.trials
    earlier = Spending(name="earlier", kind="sweep", wall_s=7.0, energy_status="off")
    sweep.records = dataclasses.replace(sweep.records, trials=[first], spent=[earlier])
    later = dataclasses.replace(second, metrics=second.metrics | {"calls": 4, "mean_s": 0.5})
    (path := tmp_path / "killed.json").write_text(
        sweep_checkpoint.first_line(sweep) + sweep_checkpoint.trial_line(later)
    )
    gp.load(path).save(again := tmp_path / "again.json")
    assert [gp.total(one).wall_s for one in (path, again)] == pytest.approx([7 + 4 * 0.5] * 2)
