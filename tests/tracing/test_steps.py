"""Steps, on a clock that only the work moves. A `Timed` layer takes twice as long backward as forward."""

import json
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import greenprof as gp
from greenprof.tracing.steps.table import Amounts, StepTable
from tests.fakes.cuda import FakeGpu, Kernel
from tests.support.language_models import charge, gpt2, prompt
from tests.support.simulated_work import Timed, TimedOptimizer, batch, marked_run

PHASES = ["forward_s", "backward_s", "optimizer_s", "data_s", "other_s"]


def kinds_and_times(run):
    return list(zip(run.steps.kind, run.steps.wall_s, strict=True))


def train(model, optimizer, steps=1):
    for _ in range(steps):
        model(batch()).sum().backward()
        optimizer.step()


@torch.no_grad()
def evaluate(model, calls):
    for _ in range(calls):
        model(batch())


def test_a_training_step_has_its_phases_and_set_up_is_in_none(work):
    model, optimizer = Timed(work, 1), TimedOptimizer(work, 4)
    loader = torch.utils.data.DataLoader(range(5), collate_fn=lambda _: (work.sleep(8), batch())[1])
    with gp.profile() as run:
        work.sleep(100)
        for inputs in loader:
            loss = model(inputs).sum()
            work.sleep(16)
            loss.backward()
            optimizer.step()
        work.sleep(200)
    assert run.steps[PHASES].values.tolist() == [[1, 2, 4, 8, 16]] * 5
    assert list(run.steps.start_s) == [100, 131, 162, 193, 224]
    assert (set(run.steps.kind), run.steps.steady.all(), run.step_s) == ({"train"}, True, 31)


def test_accumulation_with_a_teacher_is_one_step(work):
    model, teacher, optimizer = Timed(work, 1), Timed(work, 10).eval(), TimedOptimizer(work, 4)
    with gp.profile() as run:
        for _ in range(5):
            for _ in range(3):
                evaluate(teacher, 2)
                model(batch()).sum().backward()
            optimizer.step()
    assert kinds_and_times(run) == [("train", 3 * (20 + 3) + 4)] * 5


def test_a_gans_two_optimizers_make_one_step(work):
    generator, critic = Timed(work, 1), Timed(work, 10)
    optimizers = TimedOptimizer(work, 100), TimedOptimizer(work, 200)
    with gp.profile() as run:
        for _ in range(4):
            fake = generator(batch())
            critic(fake.detach().requires_grad_()).sum().backward()
            optimizers[0].step()
            critic(fake).sum().backward()
            optimizers[1].step()
    assert kinds_and_times(run) == [("train", 3 + 2 * 30 + 300)] * 4
    assert "Evaluation records gradients" not in set(run.advice.finding)


@pytest.mark.parametrize("keeps_them", [True, False])
def test_each_fold_has_its_own_optimizer(work, keeps_them):
    model, kept = Timed(work, 1), []
    with gp.profile() as run:
        for _ in range(3):
            train(model, optimizer := TimedOptimizer(work, 4), steps=4)
            kept += [optimizer] * keeps_them
    assert kinds_and_times(run) == [("train", 7)] * 12


def test_a_wrapped_optimizer_and_a_closure(work):
    model, optimizer = Timed(work, 1), TimedOptimizer(work, 4, inner=TimedOptimizer(work, 8))
    with gp.profile() as run:
        for _ in range(3):
            optimizer.step(lambda: model(batch()).sum().backward())
    assert run.steps[PHASES].values.tolist() == [[1, 2, 12, 0, 0]] * 3


@pytest.mark.parametrize("calls", [1, 3, 200])
@pytest.mark.parametrize("sets_mode", [True, False])
def test_evaluation_is_apart_from_training_and_takes_its_loss_along(work, calls, sets_mode):
    model, loss, optimizer = Timed(work, 1), Timed(work, 0.5), TimedOptimizer(work, 4)
    with gp.profile() as run:
        for _ in range(3):
            train(model.train(), optimizer, steps=2)
            model.train(not sets_mode)
            with torch.no_grad():
                for _ in range(calls):
                    loss(model(batch()))
    assert kinds_and_times(run) == ([("train", 7)] * 2 + [("eval", 1.5)] * calls) * 3
    assert run.step_s == 7


def test_evaluation_in_the_middle_of_accumulation_is_cut_out(work):
    model, optimizer = Timed(work, 1), TimedOptimizer(work, 4)
    with gp.profile() as run:
        model(batch()).sum().backward()
        evaluate(model.eval(), 2)
        train(model.train(), optimizer)
    assert kinds_and_times(run) == [("train", 10), ("eval", 1), ("eval", 1)]


def test_an_unrolled_cell_is_training_and_a_call_cut_short_is_no_evaluation(work):
    cell, optimizer = Timed(work, 1).eval(), TimedOptimizer(work, 4)
    with gp.profile() as run:
        for _ in range(2):
            state = batch()
            for _ in range(100):
                state = cell(state)
            state.sum().backward()
            optimizer.step()
        cell.train()(batch())
    assert kinds_and_times(run) == [("train", 304)] * 2


def test_modules_in_a_data_loader_and_in_a_checkpoint_are_no_steps(work):
    model, transform, optimizer = Timed(work, 1), Timed(work, 8), TimedOptimizer(work, 4)
    loader = torch.utils.data.DataLoader(range(3), collate_fn=lambda _: (evaluate(transform, 20), batch())[1])
    with gp.profile() as run:
        for inputs in loader:
            torch.utils.checkpoint.checkpoint(model, inputs, use_reentrant=True).sum().backward()
            optimizer.step()
    assert kinds_and_times(run) == [("train", 160 + 1 + 3 + 4)] * 3


def test_calls_in_other_threads_are_steps(work):
    model = nn.Sequential(nn.Linear(4, 4), Timed(work, 1))
    with gp.profile() as run:
        for _ in range(100):
            thread = threading.Thread(target=evaluate, args=(model, 2))
            thread.start()
            thread.join()
    assert kinds_and_times(run) == [("eval", 1)] * 200


@pytest.mark.parametrize("layers", [True, False])
def test_marks_end_a_step_in_every_open_profile_and_replace_the_steps_inside(work, layers):
    model = Timed(work, 1)
    gp.step()
    with gp.profile(layers=layers) as outer:
        work.sleep(10)
        with gp.profile(layers=layers) as inner:
            for _ in range(3):
                evaluate(model, 100)
                gp.step()
    assert kinds_and_times(inner) == [("marked", 100)] * 3
    assert kinds_and_times(outer) == [("marked", 110), ("marked", 100), ("marked", 100)]
    assert list(inner.steps.forward_s.fillna(-1)) == [100 if layers else -1] * 3


def test_a_thread_for_each_request_marks_steps_that_do_not_overlap(work):
    with gp.profile() as run:
        for _ in range(100):
            thread = threading.Thread(target=lambda: (work.sleep(1), gp.step()))
            thread.start()
            thread.join()
    assert kinds_and_times(run) == [("marked", 1)] * 100


def test_a_skipped_batch_joins_the_next_step(work):
    model, optimizer = Timed(work, 1), TimedOptimizer(work, 4)
    with gp.profile() as run:
        for _ in range(3):
            train(model, optimizer)
            model(batch())
            train(model, optimizer)
    assert kinds_and_times(run) == [("train", 7), ("train", 8)] * 3
    assert "Evaluation records gradients" not in set(run.advice.finding)


def test_weights_that_are_updated_by_hand_make_training_steps(work):
    model = Timed(work, 1)
    with gp.profile() as run:
        for _ in range(4):
            model(batch()).sum().backward()
        evaluate(model.eval(), 8)
    assert kinds_and_times(run) == [("train", 3)] * 4 + [("eval", 1)] * 8


def test_a_loop_that_takes_the_gradients_of_its_inputs_has_steps(work):
    denoiser, classifier = Timed(work, 10).eval(), Timed(work, 1).eval()
    with gp.profile() as run:
        for _ in range(6):
            evaluate(denoiser, 1)
            torch.autograd.grad(classifier(image := batch()).sum(), image)
    assert kinds_and_times(run) == [("eval", 13)] * 6


@pytest.mark.parametrize("calls", [1, 4, 300], ids=["a reference pass", "acting", "an episode"])
def test_calls_without_gradients_that_come_with_every_update_are_in_the_step(work, calls):
    model, optimizer = Timed(work, 1), TimedOptimizer(work, 4)
    with gp.profile() as run:
        for number in range(1, 11):
            evaluate(model.train(), calls)
            train(model, optimizer)
            evaluate(model.train(calls < 10), 700 * (number == 5))
    assert kinds_and_times(run) == [("train", calls + 7)] * 5 + [("eval", 1)] * 700 + [("train", calls + 7)] * 5


def test_acting_before_the_first_update_is_set_up(work):
    model, optimizer = Timed(work, 1), TimedOptimizer(work, 4)
    with gp.profile() as run:
        evaluate(model, 100)
        for _ in range(10):
            evaluate(model, 4)
            train(model, optimizer)
    assert kinds_and_times(run) == [("train", 11)] * 10 and run.breakdown.wall_s["setup"] == 100


def test_a_rollout_before_each_round_of_updates(work):
    model, optimizer = Timed(work, 1), TimedOptimizer(work, 4)
    with gp.profile() as run:
        for _ in range(3):
            for _ in range(20):
                evaluate(model.eval(), 1)
                work.sleep(2)
            train(model.train(), optimizer, steps=4)
    assert kinds_and_times(run) == [("rollout", 60), *[("train", 7)] * 4] * 3
    assert (run.step_s, run.round_s) == (7, 60 + 4 * 7)


def test_generating_before_every_update_is_in_the_step(work):
    model, optimizer = gpt2(), TimedOptimizer(work, 4)
    charge(work, model.lm_head, 1)
    with gp.profile() as run:
        for _ in range(4):
            ids = model.eval().generate(prompt(2), max_new_tokens=5, min_new_tokens=5, pad_token_id=0)
            model.train()(ids).logits.sum().backward()
            optimizer.step()
    assert kinds_and_times(run) == [("train", 5 + 1 + 4)] * 4 and run.tokens == 4 * 2 * 5


@pytest.mark.parametrize(("every", "times"), [(2, 2), (5, 1)], ids=["SAC", "Wasserstein GAN"])
def test_delayed_updates_belong_to_the_leading_optimizers_steps(work, every, times):
    critic, actor = ((Timed(work, 1), TimedOptimizer(work, 4)) for _ in range(2))
    with gp.profile() as run:
        for number in range(1, 21):
            train(*critic)
            train(*actor, steps=0 if number % every else times)
    assert (len(run.steps), run.step_s) == (20, pytest.approx(7 + 7 * times / every))


@pytest.mark.parametrize("has_loader", [True, False])
def test_a_part_that_is_called_twice_for_a_batch_makes_one_step(work, has_loader):
    first, activation, second = (Timed(work, cost) for cost in (1, 2, 4))
    with gp.profile() as run, torch.no_grad():
        for rows in torch.utils.data.DataLoader(batch(24), 2) if has_loader else batch(24).split(2):
            activation(second(activation(first(rows))))
    assert kinds_and_times(run) == [("eval", 9)] * 12


def test_a_short_last_batch_is_no_outlier(work):
    model, optimizer = Timed(work, len), TimedOptimizer(work, 0)
    with gp.profile() as run:
        for rows in [*batch(81).split(8)] * 2:
            model(rows).sum().backward()
            optimizer.step()
    assert run.steps.steady.all()


def test_a_long_training_run_is_cut_alike_in_every_window(work, monkeypatch):
    monkeypatch.setattr("greenprof.tracing.steps.loops._WINDOW", 50)
    monkeypatch.setattr("greenprof.tracing.steps.loops._OVERLAP", 12)
    model, optimizer = Timed(work, 1), TimedOptimizer(work, 4)
    with gp.profile() as run:
        for _ in range(20):
            for _ in range(10):
                evaluate(model.train(), 2)
                model(batch()).sum().backward()
                train(model, optimizer)
            evaluate(model.eval(), 5)
    assert kinds_and_times(run) == ([("train", 12)] * 10 + [("eval", 1)] * 5) * 20


@pytest.mark.slow
def test_a_trainer_with_accumulation_evaluation_and_checkpoints(work, tmp_path):
    import transformers

    class SlowSave(transformers.TrainerCallback):
        def on_save(self, *args, **kwargs):
            work.sleep(30)

    def trained(steps):
        model, rows = gpt2(), [{"input_ids": ids, "labels": ids} for ids in prompt(16)]
        charge(work, model.lm_head, 1)
        intervals = {"eval_strategy": "steps", "eval_steps": 5, "save_steps": 10, "gradient_accumulation_steps": 2}
        arguments = transformers.TrainingArguments(str(tmp_path), max_steps=steps, use_cpu=True, **intervals)
        with gp.profile() as run:
            transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=[SlowSave]).train()
        return run

    run = trained(20)
    assert list(run.steps.kind) == (["train"] * 5 + ["eval"] * 2) * 4
    assert (run.step_s, run.breakdown.wall_s["evaluation"], run.breakdown.wall_s["other"]) == (2, 8, 60)
    assert run.forecast(steps=200).value["wall_s"] == pytest.approx(200 * 2 + 40 * 2 + 20 * 30, rel=0.1)


def test_warm_up_and_outliers_are_told_apart(work):
    run = marked_run(work, [9, 3, *[1, 1.1] * 5, 6, *[1, 1.1] * 4])
    unsteady = run.steps[~run.steps.steady]
    assert dict(unsteady.reason) == {0: "warm-up", 1: "warm-up", 12: "outlier"}
    assert run.step_s == pytest.approx(1.05)
    assert list(marked_run(work, [1.2, 1.2, *[1, 1.05] * 9]).steps.steady) == [False] * 2 + [True] * 18


def test_uneven_batches_and_a_new_level_are_steady(work):
    assert marked_run(work, [1, 1, 4] * 10).steps.steady.all()
    assert marked_run(work, [1] * 40 + [3] * 6).steps.steady.all()


def test_a_long_loop_of_calls_keeps_its_count_its_sums_and_its_outlier(work):
    model = Timed(work, 1)
    with gp.profile() as run, torch.no_grad():
        for number in range(20_000):
            work.sleep(500 if number == 12_345 else 0.5 * bool(number))
            model(batch())
    steps = run.steps
    assert (steps["count"].sum(), steps.forward_s.sum(), steps.wall_s.sum()) == (20_000, 20_000, run.wall_s)
    assert steps[steps.reason == "outlier"][["count", "wall_s", "start_s"]].values.tolist() == [[1, 501, 18_517]]
    assert len(steps) < 500 and run.step_s == 1.5


@pytest.mark.slow
def test_very_many_steps_stay_small(work):
    walls_s = (7 if number == 154_321 else 0.125 if number == 99 else 1 for number in range(200_000))
    run = marked_run(work, walls_s)
    assert (run.steps["count"].sum(), run.steps.max_s.max(), run.steps.min_s.min()) == (200_000, 7, 0.125)
    assert len(json.dumps(run.to_dict()["steps"])) < 150_000


@given(st.lists(st.tuples(st.sampled_from(["train", "eval"]), st.integers(1, 50), st.integers(1, 600)), max_size=12))
def test_thinning_loses_nothing(stretches):
    table, time_s = StepTable(), 0
    for kind, wall_s, count in stretches:
        for _ in range(count):
            table.add(kind, time_s, Amounts(wall_s))
            time_s += wall_s
    rows = table.rows(0, has_phases=True, has_flops=False)
    assert len(rows) <= 1000 and sum(row.wall_s for row in rows) == time_s
    for kind in {kind for kind, _, _ in stretches}:
        own, truth = [row for row in rows if row.kind == kind], [one for one in stretches if one[0] == kind]
        assert sum(row.count for row in own) == sum(count for _, _, count in truth)
        assert max(row.max_s for row in own) == max(wall_s for _, wall_s, _ in truth)
        assert min(row.min_s for row in own) == min(wall_s for _, wall_s, _ in truth)


def test_steps_on_a_gpu_end_when_its_work_does_and_nothing_waits_for_it(clock, monkeypatch):
    gpu = FakeGpu(clock, monkeypatch)
    model, optimizer = Kernel(gpu, 0.01), TimedOptimizer(clock, 0)
    with gp.profile() as run:
        waits = gpu.waits
        for _ in range(6):
            model(gpu.batch()).sum().backward()
            optimizer.step()
        with torch.no_grad():
            for _ in range(100):
                model(gpu.batch())
        assert gpu.waits == waits
    assert list(run.steps.kind) == ["train"] * 6 + ["eval"] * 100
    assert list(run.steps.wall_s) == pytest.approx([0.03] * 6 + [0.01] * 100, rel=0.02)


def test_steps_survive_saving(work, tmp_path):
    run = marked_run(work, [5, 1, 1, 1, 1, 1, 1])
    run.save(tmp_path / "run.json")
    again = gp.load(tmp_path / "run.json")
    assert again.steps.equals(run.steps) and again.to_dict() == run.to_dict()
    assert again.forecast(steps=50).equals(run.forecast(steps=50))
