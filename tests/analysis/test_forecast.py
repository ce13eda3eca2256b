"""A forecast from a short run, against the arithmetic of the long one."""

import dataclasses
import math
import time

import pandas as pd
import pytest
import torch

import greenprof as gp
from greenprof.analysis.steps import mean_during
from greenprof.profiling.window import Window
from greenprof.results.records.steps import StepRow
from greenprof.results.records.usage import TimelinePoint
from greenprof.results.units import quantity
from greenprof.tracing.steps.table import Amounts, StepTable
from tests.support.basics import spin
from tests.support.loops import Loop
from tests.support.simulated_work import Timed, TimedOptimizer, batch, marked_run

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def wall(run, steps):
    return run.forecast(steps=steps).loc["wall_s"]


def test_set_up_warm_up_and_a_lone_outlier_count_once(work):
    run = marked_run(work, [5, *[1] * 7, 11, *[1] * 11], before_s=30, after_s=20)
    forecast = wall(run, 200)
    assert forecast.value == 30 + 4 + 10 + 200 + 20
    assert forecast.low < forecast.value < forecast.value + 9 * 10 < forecast.high  # the outlier may come again
    assert (wall(run, 20).value, forecast.source) == (run.wall_s, "estimated")


def test_outliers_that_come_again_scale_with_the_job(work):
    assert wall(marked_run(work, [1, 1, 1, 1, 1, 1, 1, 1, 1, 6] * 2), 200).value == 200 + 20 * 5


def training(work, steps, evaluates_every):
    model, optimizer = Timed(work, 1), TimedOptimizer(work, 1)
    with gp.profile() as run:
        work.sleep(50)
        for number in range(1, steps + 1):
            model.train()(batch()).sum().backward()
            optimizer.step()
            with torch.no_grad():
                for _ in range(0 if number % (evaluates_every or steps) else 6):
                    model.eval()(batch())
            work.sleep(0 if number % (evaluates_every or steps) else 7)  # a checkpoint
    return run


@pytest.mark.parametrize("every", [5, None])
def test_evaluation_scales_only_if_it_recurs(work, every):
    assert wall(training(work, 20, every), 200).value == training(work, 200, every).wall_s


@pytest.mark.parametrize("every", [5, 10])
def test_a_checkpoint_after_the_last_step_is_one_of_the_recurring_ones(work, every):
    model, optimizer = Timed(work, 1), TimedOptimizer(work, 1)
    with gp.profile() as run:
        for number in range(1, 21):
            model(batch()).sum().backward()
            optimizer.step()
            work.sleep(0 if number % every else 30)
    assert wall(run, 200).value == 200 * 4 + 200 / every * 30


@pytest.mark.parametrize("steps", [800, 1600])
def test_steps_that_overlap_in_threads_are_not_added_up(work, steps):
    table = StepTable()
    for number in range(steps):
        table.add("eval", number // 8, Amounts(1))
    run = marked_run(work, [steps / 8])
    run.records = dataclasses.replace(run.records, steps=table.rows(0, has_phases=False, has_flops=False))
    assert [wall(run, wanted).value for wanted in (1000, 16_000)] == pytest.approx([125, 2000], rel=0.01)


def test_a_job_shorter_than_the_run_has_an_interval_of_its_own_size(work):
    forecast = wall(marked_run(work, [1] * 20_000), 1000)
    assert (forecast.low, forecast.value, forecast.high) == pytest.approx((950, 1000, 1050))


def test_energy_follows_the_steady_power_and_not_that_of_the_set_up(powercap, clock, monkeypatch):
    monkeypatch.setenv("GREENPROF_INTENSITY", "360")
    monkeypatch.setenv("GREENPROF_PRICE", "0.36")
    zone = powercap.zone("intel-rapl:0", "package-0")
    with gp.profile() as run:
        with powercap.drawing({zone: 10}):
            clock.sleep(2)
        with powercap.drawing({zone: 100}):
            for _ in range(20):
                clock.sleep(0.5)  # the timeline's power can lag by a sample, which must be a small part of the steps
                gp.step()
    forecast, energy_j = run.forecast(steps=1000), 2 * 10 + 1000 * 0.5 * 100
    assert list(forecast.index) == ["wall_s", "energy_j", "energy_estimate_j", "carbon_g", "cost"]
    expected = [502, energy_j, energy_j / 3.6e6 * 360, energy_j / 3.6e6 * 0.36]
    assert list(forecast.value.dropna()) == pytest.approx(expected, rel=0.02)
    assert (forecast.low < forecast.value).sum() == (forecast.value < forecast.high).sum() == 4


def test_without_a_sensor_energy_is_unknown_with_a_reason_and_carbon_is_from_the_estimate(work):
    forecast = marked_run(work, [1] * 10).forecast(steps=100)
    assert forecast.value.isna().to_dict() == {
        "wall_s": False,
        "energy_j": True,
        "energy_estimate_j": False,
        "carbon_g": False,
        "cost": True,
    }
    assert forecast.source["energy_j"] == "unknown" and "sensor" in forecast.note["energy_j"]
    assert "estimate" in forecast.note["carbon_g"] and "price" in forecast.note["cost"]


@pytest.mark.parametrize(
    ("walls_s", "doubt"),
    [([1], "too few steps"), ([4, 1, 1], "too few steps"), ([1 + n / 10 for n in range(20)], "not settled")],
)
def test_it_says_when_it_cannot_be_trusted(work, walls_s, doubt):
    run = marked_run(work, walls_s)
    with pytest.warns(UserWarning, match=doubt):
        assert doubt in run.forecast(steps=100).note["wall_s"]


def test_bad_requests(work):
    with pytest.raises(gp.GreenprofError, match=r"no steps.*gp\.step\(\)"):
        marked_run(work, []).forecast(steps=10)
    for steps in (0, 2.5, "10", True):
        with pytest.raises(gp.GreenprofError, match="steps must be a whole number"):
            marked_run(work, [1]).forecast(steps=steps)


LOOP = Loop(1, 2, 1, 1, 0, steps_per_epoch=10, evaluation_batches=15, setup_s=50)  # a step takes 5, an evaluation 30


def test_it_shows_one_sentence_and_what_it_assumed(work):
    forecast = LOOP.profiled(work, 1)[0].forecast(epochs=3)
    assert forecast.value["wall_s"] == 50 + 30 * 5 + 3 * 30
    first, *assumed = repr(forecast).split("\n  ")
    assert first.startswith(f"A job of 3 epochs (30 steps) will take about {quantity(290, 's')} (")
    assert assumed[:2] == ["It has 30 training steps at 5.00 s each.", "It has 3 evaluations at 30.0 s each."]
    assert "<li>It has 30 training steps" in forecast._repr_html_() and type(forecast[["value"]]) is pd.DataFrame


def test_an_evaluation_that_came_once_is_covered_both_ways_unless_the_user_says(work):
    run, _ = LOOP.profiled(work, 1)
    forecast = wall(run, 100)
    assert forecast.low < forecast.value == 50 + 500 + 30 and forecast.high > 50 + 500 + 10 * 30
    assert "pass evaluations=" in forecast.note
    assert [run.forecast(100, evaluations=count).value["wall_s"] for count in (0, 4)] == [550, 550 + 4 * 30]


def test_one_rollout_is_covered_both_ways(work):
    run, _ = Loop(1, 2, 1, 0, 0, steps_per_epoch=10, rollout_calls=20, has_loader=False).profiled(work, 1)
    forecast = wall(run, 100)
    assert forecast.low < 400 + 60 and forecast.value == 400 + 10 * 60


def test_an_epoch_that_was_cut_short_still_tells_its_length(work):
    model, optimizer = Timed(work, 1), TimedOptimizer(work, 1)
    with gp.profile() as run:
        for number, rows in zip(range(1, 31), torch.utils.data.DataLoader(batch(1001), 2), strict=False):
            model(rows).sum().backward()
            if not number % 3:
                optimizer.step()
    assert run.forecast(epochs=2).value["wall_s"] == 2 * math.ceil(501 / 3) * 10


def test_a_job_needs_one_length_that_the_run_can_tell(work):
    run = marked_run(work, [1] * 10)
    for arguments, message in [
        ({}, "either steps= or epochs="),
        ({"steps": 5, "epochs": 5}, "either steps= or epochs="),
        ({"epochs": 2}, "length of an epoch is unknown"),
        ({"steps": 5, "evaluations": 2}, "made no evaluation"),
    ]:
        with pytest.raises(gp.GreenprofError, match=message):
            run.forecast(**arguments)


def test_the_headline_names_the_largest_part(work):
    run, _ = dataclasses.replace(LOOP, evaluation_batches=75, setup_s=0).profiled(work, 2)
    assert "Evaluation takes 75.0% of the time" in repr(run)


def test_the_profiles_own_overhead_is_no_part_of_the_job(work):
    run = marked_run(work, [1] * 10)
    run.records = dataclasses.replace(run.records, recurring_overhead_s=2.0)
    row = run.forecast(steps=1000).loc["wall_s"]
    assert row.value == pytest.approx(800) and row.low < 600 and row.high > 1000 and "Profiling took" in row.note


@pytest.mark.slow
def test_the_samplers_time_is_overhead_that_recurs(monkeypatch):
    sample, taken_s = Window._sample, []

    def slow_sample(window, elapsed_s):
        before_s = time.thread_time()
        sum(range(300_000))
        taken_s.append(time.thread_time() - before_s)
        sample(window, elapsed_s)

    monkeypatch.setattr(Window, "_sample", slow_sample)
    with gp.profile() as run:
        spin(0.6)
    own_cpu_s = run.cpu_s - (run.children_cpu_s or 0)
    assert run.records.recurring_overhead_s >= sum(taken_s[:-1]) * min(1, own_cpu_s / run.wall_s) > 0


def test_a_power_reading_that_lags_into_the_steps_is_left_out():
    watts = [5, 5, 5, 50, 50, 50, 50]  # the steps begin at 1 s, and each value arrives one point late
    timeline = [TimelinePoint(time_s=at, metrics={"gpu0:power_w": value}) for at, value in enumerate(watts)]
    steps = [StepRow(kind="decode", count=5, start_s=1, wall_s=5, min_s=1, max_s=1, steady=True)]
    assert mean_during(timeline, "gpu0:power_w", steps) == 50
