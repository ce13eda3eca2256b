"""What greenprof concludes from generated loops, against the truth that each of them knows."""

import dataclasses

import pytest

import greenprof as gp
from greenprof._util import clocks
from tests.support.loops import Loop
from tests.support.simulated_work import WorkClock

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(too few steps|not settled)")]
LOOPS, JOB_EPOCHS = 300, 20


@pytest.fixture(scope="module")
def profiles():
    """Each loop, the epochs of it that were profiled, its run, and the true time of each part."""
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(clocks, "current", clock := WorkClock())
        loops = [(Loop.drawn(seed), 1 + seed % 3, seed) for seed in range(LOOPS)]
        return [(loop, epochs, *loop.profiled(clock, epochs, seed)) for loop, epochs, seed in loops]


def test_every_step_is_found_once(profiles):
    for loop, epochs, run, _ in profiles:
        assert run.steps["count"][run.steps.kind == "train"].sum() == epochs * loop.steps_per_epoch, loop


def test_the_breakdown_is_within_two_points_and_adds_up(profiles):
    for loop, _, run, truth in profiles:
        parts_s = run.breakdown.wall_s
        assert parts_s.sum() == pytest.approx(run.wall_s)
        assert list(parts_s) == pytest.approx([truth[part] for part in parts_s.index], abs=0.02 * run.wall_s), loop


def test_the_forecasts_interval_holds_the_truth_nine_times_in_ten(profiles):
    rows = [(loop, run.forecast(JOB_EPOCHS * loop.steps_per_epoch).loc["wall_s"]) for loop, _, run, _ in profiles]
    assert sum(row.low <= loop.expected_s(JOB_EPOCHS) <= row.high for loop, row in rows) >= 0.9 * LOOPS


def test_the_interval_is_within_15_percent_once_two_epochs_were_seen(profiles):
    for loop, epochs, run, _ in profiles:
        row = run.forecast(JOB_EPOCHS * loop.steps_per_epoch).loc["wall_s"]
        assert epochs < 2 or [row.low, row.high] == pytest.approx([loop.expected_s(JOB_EPOCHS)] * 2, rel=0.15), loop


def test_a_forecast_by_epochs_has_an_evaluation_for_each_even_after_one(profiles):
    for loop, epochs, run, _ in profiles:
        if loop.has_loader and (epochs > 1 or not loop.checkpoint_s):
            value_s = run.forecast(epochs=JOB_EPOCHS).value["wall_s"]
            assert value_s == pytest.approx(loop.expected_s(JOB_EPOCHS), rel=0.1), loop


@pytest.fixture(scope="module")
def comparisons(profiles):
    """Each loop's run beside one of the same code, and beside one whose steps take 15% longer, with no set-up."""
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(clocks, "current", clock := WorkClock())
        found = []
        for seed, (loop, _, run, _) in enumerate(profiles[:200]):
            times_s = {name: 1.15 * value for name, value in vars(loop).items() if name.endswith("_s")}
            slower = dataclasses.replace(loop, **times_s | {"setup_s": 0, "cold_steps": 0})
            others = [one.profiled(clock, 2, LOOPS + seed)[0] for one in (loop, slower)]
            found.append([gp.compare({"other": other, "first": run}) for other in others])
        return found


def test_a_true_change_of_15_percent_is_found_nine_times_in_ten(comparisons):
    assert sum(changed.table.verdict["first"] == "faster" for _, changed in comparisons) >= 0.9 * len(comparisons)


def test_the_wrong_winner_is_never_named(comparisons):
    for same, changed in comparisons:
        assert same.table.verdict["first"] == "unclear" and changed.table.verdict["first"] != "slower"


def test_the_parts_add_up_to_the_whole_difference(comparisons):
    for _, changed in comparisons:
        parts, times_s = changed.changes.query("kind == 'part'"), changed.table.median_s
        assert changed.basis == "step" and parts.change_s.sum() == pytest.approx(times_s["first"] - times_s["other"])
