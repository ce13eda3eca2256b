"""Budgets on the command line: noise, unlike inputs and lower bounds."""

import numpy as np
import pytest

import greenprof as gp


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
def test_an_outcome_within_the_noise_says_so_and_passes_only_with_the_flag(
    outcome, call_s, strict, lenient, is_unclear
):
    status, line = outcome("median_s < +5%", call_s=call_s)
    assert (status, "within the noise" in line) == (strict, is_unclear)
    assert outcome("median_s < +5%", "--allow-unclear", call_s=call_s)[0] == lenient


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
