"""Budgets on the command line: noise, unlike inputs and lower bounds."""

import numpy as np
import pytest

import greenprof as gp
from tests.support.simulated_work import marked_run


@pytest.fixture
def outcome(cli, clock, tmp_path):
    def saved(name, call_s, size=4, **changes):
        result = gp.benchmark(lambda _: clock.sleep(call_s), np.ones(size), iterations=10, name=name)
        vars(result).update(changes)
        result.save(tmp_path / f"{name}.json")

    def judged(budget, *flags, call_s=1.0, before=(), **options):
        saved("before", 1.0, **dict(before))
        saved("after", call_s, **options)
        status, printed, _ = cli("compare before.json after.json --budget", budget, *flags)
        return status, printed.strip().splitlines()[-1]

    return judged


@pytest.mark.parametrize(
    ("call_s", "strict", "lenient", "is_unclear"),
    [(0.8, 0, 0, False), (1.0, 0, 0, True), (1.1, 1, 0, True), (1.4, 1, 1, False)],
)
def test_an_outcome_within_the_noise_says_so_and_fails_only_if_strict(outcome, call_s, strict, lenient, is_unclear):
    status, line = outcome("median_s < +5%", "--strict", call_s=call_s)
    assert (status, "within the noise" in line) == (strict, is_unclear)
    for flags in ([], ["--allow-unclear"]):
        assert outcome("median_s < +5%", *flags, call_s=call_s)[0] == lenient


def test_unlike_inputs_cannot_keep_a_relative_budget(outcome):
    status, line = outcome("median_s < +5%", "--allow-unclear", call_s=0.5, size=2)
    assert status == 1 and "inputs differ" in line
    assert outcome("median_s < 2 s", size=2)[0] == 0


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        ((["x"] * 1000, np.ones(2)), (["x"] * 10, np.ones(2)), 1),
        (1000, 10, 1),
        ({"a": np.ones((2, 3)), "b": np.ones(4)}, {"b": np.ones(4), "a": np.ones((2, 3))}, 0),
    ],
)
def test_lengths_and_numbers_count_as_inputs_and_their_order_does_not(cli, clock, tmp_path, before, after, status):
    for name, inputs in [("before", before), ("after", after)]:
        gp.benchmark(lambda *_, **__: clock.sleep(1), inputs, iterations=5).save(tmp_path / f"{name}.json")
    assert cli("compare before.json after.json --allow-unclear --budget", "median_s < +5%")[0] == status


def test_a_lower_bound_keeps_only_a_lower_limit(outcome):
    partial = {"energy_status": "partial", "energy_per_call_j": 5.0}
    status, line = outcome("energy_per_call_j < 10 J", **partial)
    assert status == 1 and "lower bound" in line
    assert outcome("energy_per_call_j > 1 J", **partial)[0] == 0
    assert outcome("energy_per_call_j < 10 J", **partial | {"energy_status": "measured"})[0] == 0


def test_an_interleaved_comparison_is_a_tight_gate(cli, clock, tmp_path):
    gp.compare({"old": lambda: clock.sleep(1), "new": lambda: clock.sleep(1.1)}, iterations=10).save(
        tmp_path / "c.json"
    )
    assert cli("compare c.json --allow-unclear --budget", "median_s < +5%")[0] == 1


def test_runs_are_held_to_their_steps_whatever_their_set_up_took(cli, clock, tmp_path):
    marked_run(clock, [1] * 12, before_s=20).save(tmp_path / "before.json")
    marked_run(clock, [1.58] * 12).save(tmp_path / "after.json")
    status, printed, _ = cli("compare before.json after.json --budget", "median_s < +5%")
    assert status == 1 and "1.58 s per step, +58.0%" in printed


def test_one_file_is_held_to_an_absolute_budget(cli, clock, tmp_path):
    marked_run(clock, [2] * 6).save(tmp_path / "run.json")
    budgets = ["median_s < 3 s", "step_s < 1 s", "wall_s < 13 s", "median_s < +5%"]
    assert [cli("compare run.json --budget", budget)[0] for budget in budgets] == [0, 1, 0, 2]
