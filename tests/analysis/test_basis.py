"""Comparing runs: what their times are per, which one wins, and where the difference lies."""

import contextlib
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import greenprof as gp
from greenprof._util import clocks
from tests.support.basics import MIB
from tests.support.simulated_work import Timed, TimedOptimizer, WorkClock, marked_run


@pytest.fixture
def work_clock(monkeypatch):
    monkeypatch.setattr(clocks, "current", clock := WorkClock())
    return clock


def trained(clock, *, costs=(1, 1), batch_size=4, steps=12, setup_s=0, load_s=lambda number: 0, **options):
    """A step takes three times its blocks' costs, and one second in the optimizer."""
    model = Timed(
        clock, 0, *(Timed(clock, 0, Timed(clock, costs[0]), nn.Sequential(Timed(clock, costs[1]))) for _ in "ab")
    )
    optimizer = TimedOptimizer(clock, 1)

    def load(numbers):
        clock.sleep(load_s(numbers[0] // batch_size))
        return torch.ones(len(numbers), 4, requires_grad=True)

    with gp.profile(**options) as run:
        clock.sleep(setup_s)
        for rows in DataLoader(range(steps * batch_size), batch_size, collate_fn=load):
            model(rows).sum().backward()
            optimizer.step()
    return run


@pytest.mark.parametrize("order", [1, -1])
def test_slower_steps_lose_although_the_other_run_paid_for_the_set_up(work_clock, order):
    runs = {"cold": trained(work_clock, setup_s=500), "slow": trained(work_clock, costs=(1, 3))}
    comparison = gp.compare(dict(list(runs.items())[::order]))
    assert (comparison.basis, comparison.best, comparison.fastest) == ("step", "cold", "cold")
    assert comparison.table.median_s.to_dict() == pytest.approx({"cold": 13, "slow": 25})
    assert "per step" in str(comparison) and "Set-up is left out" in " ".join(str(comparison).split())


def test_a_larger_batch_is_judged_per_sample(work_clock):
    comparison = gp.compare({"small": trained(work_clock), "large": trained(work_clock, costs=(3, 3), batch_size=64)})
    assert (comparison.basis, comparison.best) == ("sample", "large")
    assert comparison.table.speedup["large"] == pytest.approx((13 / 4) / (37 / 64))
    assert not any("different inputs" in note for note in comparison.notes)


def test_items_come_before_samples_and_steps(work_clock):
    comparison = gp.compare({"few": trained(work_clock, items=12), "many": trained(work_clock, steps=6, items=60)})
    assert comparison.basis == "item" and list(comparison.table.median_s) == pytest.approx([13, 1.3])


def test_runs_without_steps_are_compared_whole_and_get_no_verdict(clock):
    comparison = gp.compare({"a": marked_run(clock, [], before_s=4), "b": marked_run(clock, [], before_s=1)})
    assert (comparison.basis, comparison.best, comparison.table.verdict["b"]) == ("run", "b", "unclear")
    assert comparison.table.speedup["b"] == pytest.approx(4)


def test_benchmarks_with_unlike_items_are_compared_per_item(clock):
    small, large = (gp.benchmark(lambda s=s: clock.sleep(s), items=n, iterations=9) for s, n in [(1, 2), (2, 32)])
    comparison = gp.compare({"small": small, "large": large})
    assert (comparison.basis, comparison.best) == ("item", "large")
    assert comparison.table.speedup_low["large"] < 8 == pytest.approx(comparison.table.speedup["large"])


def test_waits_for_data_that_keep_coming_back_count_in_the_step(work_clock):
    stalled = trained(work_clock, steps=40, load_s=lambda number: 50 * (number % 5 == 4))
    comparison = gp.compare({"stalled": stalled, "even": trained(work_clock, load_s=lambda _: 3)})
    assert comparison.best == "even" and list(comparison.table.median_s) == pytest.approx([23, 16])


@pytest.mark.parametrize("order", [1, -1])
def test_a_run_that_failed_has_no_speed_and_never_wins(clock, order):
    with contextlib.suppress(ZeroDivisionError), gp.profile() as crashed:
        clock.sleep(1)
        raise ZeroDivisionError
    comparison = gp.compare(dict([("crashed", crashed), ("whole", marked_run(clock, [1] * 8))][::order]))
    assert comparison.best == comparison.fastest == comparison.baseline == "whole"
    assert "faster" not in str(comparison) and "Only whole ran to its end" in comparison.to_html()


def test_changes_name_the_part_and_the_block(work_clock):
    comparison = gp.compare({"old": trained(work_clock, steps=30), "new": trained(work_clock, costs=(1, 4))})
    changes_s = comparison.changes.set_index(["kind", "subject"]).change_s
    assert changes_s["part"].to_dict() == pytest.approx({"backward": 12, "forward": 6, "optimizer": 0})
    assert changes_s["block", "parts.*.parts.*.*"] == pytest.approx(18)
    assert comparison.layers.change[0] == pytest.approx(9)


def test_changes_name_the_function_in_the_steps_and_not_one_in_the_set_up():
    def download(seconds):
        time.sleep(seconds)

    def augment(seconds):
        time.sleep(seconds)

    def job(setup_s, step_s):
        with gp.profile() as run:
            download(setup_s)
            for _ in range(8):
                augment(step_s)
                gp.step()
        return run

    comparison = gp.compare({"old": job(0.8, 0.03), "new": job(0, 0.12)})
    top, times_s = comparison.changes.query("kind == 'function'").iloc[0], comparison.table.median_s
    assert (top.subject, top.source) == ("augment", "sampled")
    assert top.change_s == pytest.approx(times_s["new"] - times_s["old"], rel=0.3)


def test_memory_is_the_peak_of_tensors_and_never_a_rise_of_rss():
    def job(size, **options):
        with gp.profile(**options) as run:
            torch.ones(size * MIB, dtype=torch.uint8)
        return run

    followed = str(gp.compare({"large": job(64, memory=True), "small": job(16, memory=True)}))
    assert "64.0 MiB" in followed and "16.0 MiB" in followed
    plain = " ".join(str(gp.compare({"large": job(64), "small": job(16)})).split())
    assert "MiB" not in plain and "memory=True" in plain


def test_the_losses_of_two_training_functions_are_not_answers_that_differ():
    def training(seed):
        torch.manual_seed(seed)
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)

        def step():
            (loss := (model(torch.ones(2, 4)) - 3).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        return step

    row = gp.compare({"a": training(0), "b": training(1)}, iterations=5).table.loc["b"]
    assert row.acceptable and row.output_check == "unchecked" and "trains" in row.reason


def test_logging_that_comes_every_few_steps_counts_in_them(clock):
    comparison = gp.compare({"plain": marked_run(clock, [1] * 30), "logs": marked_run(clock, [1, 1, 1, 1, 11] * 6)})
    assert comparison.table.verdict["logs"] == "slower" and comparison.table.median_s["logs"] == pytest.approx(3)


def test_a_checkpoint_that_one_run_was_too_short_to_show_counts_in_neither(clock):
    comparison = gp.compare({"short": marked_run(clock, [1] * 8), "long": marked_run(clock, ([1] * 9 + [11]) * 5)})
    assert list(comparison.table.median_s) == pytest.approx([1, 1])


def test_the_batch_of_a_sequence_first_model_is_its_second_axis(work_clock):
    def job(batch_size):
        model = Timed(work_clock, 1, nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 1, 4))
        with gp.profile() as run:
            for _ in range(5):
                model(torch.ones(35, batch_size, 4, requires_grad=True)).sum().backward()
        return run

    comparison = gp.compare({"small": job(2), "large": job(16)})
    assert comparison.basis == "sample" and comparison.table.speedup["large"] == pytest.approx(8)


def test_a_run_beside_a_benchmark_is_timed_per_step(clock):
    step = gp.benchmark(lambda: clock.sleep(2), iterations=5)
    assert list(gp.compare({"run": marked_run(clock, [2] * 20), "step": step}).table.median_s) == pytest.approx([2, 2])
