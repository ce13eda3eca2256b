"""A real `Trainer`, whose batches take a known time on a simulated clock, and what reaches its real stores."""

import contextlib
import gc
import json
import traceback
import weakref

import pytest
import torch
import transformers

import greenprof as gp
from greenprof._util import clocks, threads
from tests.support.trackers import (
    SAMPLE_S,
    WATTS,
    check_energy,
    hooks_and_threads,
    steps_of,
    tensorboard_series,
    values_of,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("cpu_sensor")]
BATCH_S, EVALUATION_S = 0.25, 1.0
ROWS = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 32
IN_TENSORBOARD = "train/greenprof/"  # transformers files every training log under train/


def make_trainer(folder, callbacks, before_batch=lambda batch_size: None, **settings):
    def work(module, args, kwargs):
        before_batch(len(kwargs["input_ids"]))
        clocks.current.sleep(BATCH_S if module.training else EVALUATION_S)

    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    model.register_forward_pre_hook(work, with_kwargs=True)
    usual = {"max_steps": 4, "per_device_train_batch_size": 2, "save_strategy": "no", "report_to": [], "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, **usual | settings)
    return transformers.Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS[:2], callbacks=callbacks)


def history(trainer, name):
    key = f"greenprof/{name}"
    return [(entry["step"], entry[key]) for entry in trainer.state.log_history if key in entry]


def raising_at(batch, error):
    calls = iter(range(1, 1000))

    def before_batch(batch_size):
        if next(calls) == batch:
            raise error

    return before_batch


def test_the_figures_reach_tensorboard_mlflow_and_the_history(tmp_path, mlflow_store):
    callback = gp.TrainerCallback("tuning")
    settings = {"logging_steps": 2, "gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 3}
    trainer = make_trainer(tmp_path, [callback], report_to=["tensorboard", "mlflow"], max_steps=6, **settings)
    trainer.train()

    step_s = 2 * BATCH_S
    elapsed_s = [2 * step_s, 4 * step_s + EVALUATION_S, 6 * step_s + EVALUATION_S, 6 * step_s + 2 * EVALUATION_S]
    in_mlflow = mlflow_store.series("greenprof/")
    for series in (
        tensorboard_series(tmp_path, IN_TENSORBOARD),
        in_mlflow,
        {name: history(trainer, name) for name in in_mlflow},
    ):
        assert steps_of(series["energy_j"]) == [2, 4, 6, 6]
        assert values_of(series["step_s"]) == pytest.approx([step_s] * 4)
        check_energy(series, elapsed_s)
        for rss_bytes, peak_bytes in zip(*map(values_of, (series["rss_bytes"], series["peak_rss_bytes"])), strict=True):
            assert 50e6 < rss_bytes <= peak_bytes
    assert in_mlflow["peak_rss_bytes"][-1] == (6, callback.run.peak_rss_bytes)
    assert mlflow_store.only_run().info.status == "FINISHED"
    assert callback.run is gp.runs("tuning")
    assert (callback.run.status, callback.run.wall_s) == ("ok", pytest.approx(elapsed_s[-1]))


def test_a_run_shorter_than_logging_steps_still_stores_its_totals(tmp_path):
    trainer = make_trainer(tmp_path, [gp.TrainerCallback(layers=False)], report_to=["tensorboard"])
    trainer.train()
    series = tensorboard_series(tmp_path, IN_TENSORBOARD)
    check_energy(series, [4 * BATCH_S])
    assert series["step_s"] == [(4, pytest.approx(BATCH_S))]


def test_training_and_its_other_logs_are_unchanged(tmp_path):
    def train(callbacks):
        trainer = make_trainer(tmp_path, callbacks, logging_steps=1, eval_strategy="steps", eval_steps=2)
        before = list(trainer.callback_handler.callbacks)
        trainer.train()
        assert trainer.callback_handler.callbacks == before
        return trainer.state.log_history

    plain, profiled = train([]), train([gp.TrainerCallback()])
    assert [entry.get("loss") for entry in profiled] == [entry.get("loss") for entry in plain]
    for theirs, ours in zip(plain, profiled, strict=True):
        added = ours.keys() - theirs.keys()
        assert all(key.startswith("greenprof/") for key in added)
        assert bool(added) == ("eval_loss" not in theirs)


@pytest.mark.parametrize("eval_strategy", ["no", "steps"])
def test_the_notebooks_table_keeps_its_rows_and_columns(tmp_path, eval_strategy):
    from transformers.utils.notebook import NotebookProgressCallback

    class Table(NotebookProgressCallback):
        def on_train_end(self, *args, **kwargs):
            self.rows = self.training_tracker.inner_table

    tables = [Table(), Table()]
    for callbacks in ([tables[0]], [tables[1], gp.TrainerCallback()]):
        make_trainer(tmp_path, callbacks, logging_steps=2, eval_strategy=eval_strategy).train()
    assert len(tables[0].rows) == 3
    assert tables[1].rows == tables[0].rows


def test_a_checkpoint_holds_the_figures_and_resumes(tmp_path):
    class SlowSaving(transformers.TrainerCallback):
        def on_log(self, args, state, control, **kwargs):
            clocks.current.sleep(control.should_save * 1.0)

    settings = {"logging_steps": 2, "save_strategy": "steps", "save_steps": 2}
    first = make_trainer(tmp_path, [gp.TrainerCallback(), SlowSaving()], **settings)
    first.train()
    assert values_of(history(first, "step_s"))[:2] == pytest.approx([BATCH_S] * 2)
    saved = json.loads((tmp_path / "checkpoint-2/trainer_state.json").read_text())
    assert saved["log_history"] == first.state.log_history[:1]

    callback = gp.TrainerCallback()
    resumed = make_trainer(tmp_path, [callback], restore_callback_states_from_checkpoint=True, **settings)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert steps_of(history(resumed, "energy_j")) == [2, 4, 4]
    assert callback.run.energy_j == pytest.approx(WATTS * 2 * BATCH_S)


def test_the_totals_carry_on_from_a_checkpoint_that_fell_between_two_logs(tmp_path):
    settings = {"logging_steps": 4, "save_strategy": "steps", "save_steps": 3, "max_steps": 8}
    make_trainer(tmp_path, [gp.TrainerCallback()], **settings).train()
    for step in (3, 6):  # the second checkpoint is then the resumed run's own
        trainer = make_trainer(tmp_path, [gp.TrainerCallback()], **settings)
        metrics = trainer.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{step}")).metrics
        assert metrics["greenprof/wall_s"] == pytest.approx(8 * BATCH_S)
        lag_j = WATTS * SAMPLE_S * step / 3
        assert metrics["greenprof/energy_j"] == pytest.approx(WATTS * 8 * BATCH_S, abs=lag_j)
        assert history(trainer, "energy_j")[-2] == (8, pytest.approx(WATTS * 8 * BATCH_S, abs=lag_j + WATTS * SAMPLE_S))
    assert trainer.train().metrics["greenprof/wall_s"] == pytest.approx(8 * BATCH_S)  # this one starts afresh


def methods():
    kinds = (
        transformers.Trainer,
        transformers.TrainerState,
        transformers.trainer_callback.CallbackHandler,
        pytest.importorskip("accelerate").Accelerator,
    )
    return [{name: one for name, one in vars(kind).items() if callable(one)} for kind in kinds]


@pytest.mark.parametrize("fails_at", [0, 2])
def test_nothing_is_wrapped_outside_training(tmp_path, fails_at):
    before, callbacks = methods(), [gp.TrainerCallback(), gp.TrainerCallback()]
    trainer = make_trainer(tmp_path, callbacks, raising_at(fails_at, ValueError))
    assert methods() == before
    with pytest.raises(ValueError) if fails_at else contextlib.nullcontext():
        trainer.train()
    assert (methods(), threads.running) == (before, set())
    assert [callback.run.status for callback in callbacks] == ["error" if fails_at else "ok"] * 2


class OwnLoop(transformers.Trainer):
    """It handles one error and goes on, and then raises another itself."""

    def train(self):
        self.callback_handler.on_train_begin(self.args, self.state, self.control)
        try:
            self.get_eval_dataloader()
        except ValueError:
            clocks.current.sleep(BATCH_S)
        raise KeyError


@pytest.mark.parametrize("is_asked", [True, False])
def test_a_loop_of_the_users_own_is_closed_too(tmp_path, is_asked):
    usual, callback = make_trainer(tmp_path, []), gp.TrainerCallback()
    before = methods(), hooks_and_threads()
    try:
        OwnLoop(usual.model, usual.args, callbacks=[callback]).train()
    except KeyError:
        assert not is_asked or callback.run is not None
    for thread in list(threads.running):
        thread.join(30)
    assert (methods(), hooks_and_threads()) == before
    assert callback.run.status != "ok" and callback.run.wall_s == pytest.approx(BATCH_S)


def test_running_out_of_batch_sizes_closes_the_profile(tmp_path):
    def never_fits(batch_size):
        clocks.current.sleep(1)
        raise RuntimeError("CUDA out of memory.")

    before, settings = hooks_and_threads(), {"auto_find_batch_size": True, "report_to": ["tensorboard"]}
    with pytest.raises(RuntimeError, match="reached zero"):
        make_trainer(tmp_path, [gp.TrainerCallback()], never_fits, **settings).train()
    assert hooks_and_threads() == before
    assert values_of(tensorboard_series(tmp_path, IN_TENSORBOARD)["wall_s"]) == [2]


def test_early_stopping_ends_the_run(tmp_path):
    callback, stopping = gp.TrainerCallback(), transformers.EarlyStoppingCallback(early_stopping_threshold=100)
    settings = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    trainer = make_trainer(tmp_path, [callback, stopping], load_best_model_at_end=True, **settings)
    trainer.train()
    assert history(trainer, "energy_j") == [(2, pytest.approx(WATTS * 2 * (BATCH_S + EVALUATION_S)))]
    assert callback.run.status == "ok"


def test_a_pruned_trial_stores_its_totals(tmp_path):
    import optuna

    class PruneAll(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return True

    callback = gp.TrainerCallback()
    trainer = make_trainer(tmp_path, [callback], report_to=["tensorboard"], eval_strategy="steps", eval_steps=2)
    trainer.model_init = lambda: trainer.model
    with pytest.raises(ValueError, match="No trials are completed"):  # so none is the best
        trainer.hyperparameter_search(lambda trial: {}, n_trials=1, backend="optuna", pruner=PruneAll())
    check_energy(tensorboard_series(tmp_path, IN_TENSORBOARD), [2 * BATCH_S + EVALUATION_S])


def test_each_train_is_a_run_also_inside_a_profile(tmp_path):
    before, callback, runs = hooks_and_threads(), gp.TrainerCallback(), []
    trainer = make_trainer(tmp_path, [callback])
    with gp.profile() as outer:
        for _ in range(2):
            trainer.train()
            trainer.evaluate()
            runs.append(callback.run)
    assert gp.runs()[-3:] == [*runs, outer]
    assert [run.energy_j for run in runs] == pytest.approx([WATTS * 4 * BATCH_S] * 2)
    assert outer.energy_j == pytest.approx(WATTS * 2 * (4 * BATCH_S + EVALUATION_S))
    assert hooks_and_threads() == before


@pytest.mark.parametrize(
    ("error", "status"), [(ValueError("bad batch"), "error"), (KeyboardInterrupt(), "interrupted")]
)
def test_an_exception_closes_the_profile_before_it_is_caught(tmp_path, error, status):
    trainer = make_trainer(tmp_path, [], raising_at(3, error), report_to=["tensorboard"])
    trainer.add_callback(callback := gp.TrainerCallback())
    before, callbacks = hooks_and_threads(), list(trainer.callback_handler.callbacks)
    with pytest.raises(type(error)) as caught:
        trainer.train()
    assert caught.value is error and error.__context__ is None
    assert not any("greenprof/integrations" in frame.filename for frame in traceback.extract_tb(error.__traceback__))
    assert (hooks_and_threads(), trainer.callback_handler.callbacks) == (before, callbacks)
    assert callback.run is gp.runs()[-1] and callback.run.status == status
    check_energy(tensorboard_series(tmp_path, IN_TENSORBOARD), [2 * BATCH_S])

    trainer.train()
    assert (callback.run.status, callback.run.wall_s) == ("ok", pytest.approx(4 * BATCH_S))


def test_the_attempts_of_auto_find_batch_size_are_one_run(tmp_path):
    def needs_small_batches(batch_size):
        if batch_size > 2:
            clocks.current.sleep(1)
            raise RuntimeError("CUDA out of memory.")

    before, callback = hooks_and_threads(), gp.TrainerCallback()
    with gp.profile() as earlier:
        pass
    settings = {"auto_find_batch_size": True, "per_device_train_batch_size": 3, "logging_steps": 4}
    trainer = make_trainer(tmp_path, [callback], needs_small_batches, **settings)
    trainer.train()
    assert gp.runs()[-2:] == [earlier, callback.run]
    assert (callback.run.status, callback.run.energy_j) == ("ok", pytest.approx(WATTS * (1 + 4 * BATCH_S)))
    assert history(trainer, "step_s")[0] == (4, pytest.approx(BATCH_S))
    assert hooks_and_threads() == before


@pytest.mark.parametrize("part", ["Recording.usage_so_far", "Instruments.attach", "assembly.finished"])
def test_a_failure_of_ours_is_reported_once_and_training_goes_on(tmp_path, monkeypatch, caplog, part):
    monkeypatch.setattr(f"greenprof.profiling.recording.{part}", lambda *_: 1 / 0)
    before = hooks_and_threads()
    assert make_trainer(tmp_path, [gp.TrainerCallback()], logging_steps=1).train().global_step == 4
    assert caplog.text.count("ZeroDivisionError") == 1
    assert hooks_and_threads() == before


@pytest.mark.parametrize("fails", [False, True])
def test_the_callback_keeps_no_model_or_trainer(tmp_path, fails):
    callback = gp.TrainerCallback()
    trainer = make_trainer(tmp_path, [callback], raising_at(2 if fails else 0, ValueError))
    try:
        trainer.train()
    except ValueError:
        assert fails
    watched = [weakref.ref(trainer), weakref.ref(trainer.model)]
    del trainer
    gc.collect()
    assert [reference() for reference in watched] == [None, None]
    assert callback.run.layers.calls.max() >= 1
