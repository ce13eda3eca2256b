"""Which candidate may be best, and which is the fastest."""

import itertools
import json
import random
from decimal import Decimal

import numpy as np
import pytest

import greenprof as gp
from greenprof._util import clocks
from greenprof.analysis import budgets, limits
from greenprof.views.pages.registry import page_of
from tests.support.basics import RELEASED

pytestmark = pytest.mark.usefixtures("clock")
ONES = np.ones(4)


def taking(seconds, answer):
    def work():
        clocks.current.sleep(seconds)
        return answer() if callable(answer) else answer

    return work


def compared(slow, quick, **options):
    return gp.compare({"slow": taking(0.04, slow), "quick": taking(0.01, quick)}, iterations=8, **options)


def noise():
    return np.random.default_rng().standard_normal(4)


def falling_loss():
    steps = itertools.count(1)
    return lambda: 1 / next(steps)


@pytest.mark.parametrize(
    ("slow", "quick", "best"),
    [
        (ONES, 1.01 * ONES, "quick"),
        (ONES, -ONES, "slow"),
        ([5, 6, 7, 8], [5, 6], "slow"),
        ([ONES] * 4, [ONES] * 2, "slow"),
        ({"ids": [5, 6]}, {"ids": [5, 6, 7]}, "slow"),
        ({"cat", "dog"}, {"dog", "cat"}, "quick"),
        ({"cat", "dog"}, {"cat", "eel"}, "slow"),
        (Decimal(1), Decimal(5), "slow"),
        (2**100, 2**100, "quick"),
        (2**100, 2**101, "slow"),
        (ONES, None, "slow"),
        (ONES, np.ones(5), "slow"),
        (ONES, np.nan * ONES, "slow"),
        ("cat", "dog", "slow"),
        (None, None, "quick"),
        (None, ONES, "quick"),
        (noise, noise, "quick"),
        (np.random.random, lambda: np.random.random(2)[1], "quick"),
        (lambda: [random.randrange(2) for _ in range(9)], lambda: [2] * 9, "quick"),
        (falling_loss(), 7.0, "quick"),
        (noise, np.nan * ONES, "slow"),
        (lambda: ONES + 1e-6 * noise(), -ONES, "slow"),
        (lambda: (ONES, noise()), lambda: (ONES, noise()), "quick"),
        (lambda: (ONES, noise()), lambda: (-ONES, noise()), "slow"),
    ],
)
def test_only_right_answers_are_best_and_any_are_fastest(slow, quick, best):
    result = compared(slow, quick)
    assert (result.best, result.fastest, result.table.acceptable["quick"]) == (best, "quick", best == "quick")


@pytest.mark.parametrize(("accuracy", "best"), [(0.89, "quick"), (0.88, "slow"), (None, "slow")])
def test_accuracy_judges_in_place_of_the_outputs(accuracy, best):
    assert compared(ONES, -ONES, accuracy=lambda work: 0.9 if work()[0] > 0 else accuracy).best == best


def test_first_calls_draw_the_same_random_numbers():
    assert compared(np.random.random, np.random.random).table.output_check["quick"] == "same"


def test_the_next_candidate_is_the_reference_when_the_first_fails():
    candidates = {"broken": lambda: 1 / 0, "slow": taking(0.04, ONES), "wrong": taking(0.01, -ONES)}
    assert gp.compare(candidates, iterations=8).best == "slow"


def test_the_panel_and_the_file_name_both(tmp_path):
    candidates = {"old": taking(0.04, ONES), "new": taking(0.02, ONES), "wrong": taking(0.01, -ONES)}
    gp.compare(candidates, iterations=8).save(path := tmp_path / "saved.json")
    assert json.loads(path.read_text())["fastest"] == "wrong"
    page = page_of(gp.load(path))
    assert page.sentences().startswith(
        "new is best, 2.00× faster than old. wrong is the fastest, 4.00× faster than old, but"
    )
    assert [(figure.label, figure.value) for figure in page.figures[:2]] == [("Best", "new"), ("Fastest", "wrong")]


def test_a_released_file_has_its_fastest():
    assert gp.load(RELEASED / "comparison-format-1.json").fastest == "b"  # 28 µs against 37 µs


def test_a_run_that_crashed_is_not_the_fastest(clock):
    with gp.profile("whole") as whole:
        clock.sleep(1)
    with pytest.raises(ValueError), gp.profile("crashed") as crashed:
        clock.sleep(0.1)
        raise ValueError
    assert gp.compare([whole, crashed]).fastest == "whole"


def test_a_rejected_result_wins_no_later_comparison(tmp_path):
    first = compared(ONES, -ONES)
    first.results["quick"].save(tmp_path / "quick.json")
    assert gp.compare([first.results["slow"], tmp_path / "quick.json"]).best == "slow"
    assert gp.compare([tmp_path / "quick.json", first.results["slow"]]).best == "slow"
    assert page_of(gp.compare([tmp_path / "quick.json"] * 2)).figures[0].label == "Baseline"
    assert gp.compare([first, first]).best == "slow"


def test_the_picker_keeps_a_rejection(monkeypatch):
    monkeypatch.setattr("greenprof.results.history._history", [])
    compared(ONES, -ONES)
    shown = gp.compare().comparison
    assert (shown.best, shown.fastest) == ("slow", "quick")


@pytest.mark.parametrize(("quick", "holds"), [(-ONES, True), (np.nan * ONES, False)])
def test_a_budget_still_judges_unlike_models(quick, holds):
    (outcome,) = budgets.judge(compared(ONES, quick), [limits.parse("median_s < +5%", may_be_relative=True)])
    assert outcome.holds == holds
