"""A real Lightning `Trainer`, whose batches take a known time on a simulated clock, and what reaches its stores."""

import copy
import gc
import importlib
import os
import pickle
import signal
import weakref

import pytest
import torch

import greenprof as gp
from greenprof._util import clocks
from tests.support.basics import ROOT, run_python
from tests.support.trackers import WATTS, check_energy, hooks_and_threads, steps_of, tensorboard_series, values_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("cpu_sensor")]
BATCH_S, VALIDATION_S = 0.25, 1.0
QUIET = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture
def lightning(request):
    yield importlib.import_module(getattr(request, "param", "lightning.pytorch"))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Lightning ignores it after an interrupt


both_packages = pytest.mark.parametrize("lightning", ["lightning.pytorch", "pytorch_lightning"], indirect=True)


def make_task(lightning, before_batch=lambda number: None):
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch, number):
            before_batch(number)
            clocks.current.sleep(BATCH_S)
            self.log("loss", loss := self.layer(batch).sum())
            return loss

        def validation_step(self, batch, number):
            clocks.current.sleep(VALIDATION_S)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    return Task()


def batches(count):
    return torch.utils.data.DataLoader(torch.ones(count, 2))


def make_trainer(lightning, callback, logger, **settings):
    usual = {"accelerator": "cpu", "max_epochs": 1, "num_sanity_val_steps": 0, **QUIET}
    return lightning.Trainer(callbacks=[callback], logger=logger, **usual | settings)


@both_packages
def test_the_figures_reach_every_logger_at_the_steps_of_the_loss(lightning, tmp_path, mlflow_store):
    loggers = [
        lightning.loggers.TensorBoardLogger(tmp_path),
        lightning.loggers.MLFlowLogger(mlflow_store.experiment, tracking_uri=mlflow_store.uri),
    ]
    callback = gp.LightningCallback("fitting")
    settings = {"log_every_n_steps": 2, "accumulate_grad_batches": 2, "val_check_interval": 7}
    make_trainer(lightning, callback, loggers, **settings).fit(make_task(lightning), batches(12), batches(1))

    step_s = 2 * BATCH_S
    elapsed_s = [2 * step_s, 4 * step_s + VALIDATION_S, 6 * step_s + VALIDATION_S, 6 * step_s + VALIDATION_S]
    steps_of_loss = steps_of(tensorboard_series(tmp_path, "")["loss"])
    for series in (tensorboard_series(tmp_path, "greenprof/"), mlflow_store.series("greenprof/")):
        assert steps_of(series["energy_j"]) == [*steps_of_loss, 6] == [1, 3, 5, 6]
        assert values_of(series["step_s"]) == pytest.approx([step_s] * 3 + [callback.run.step_s])
        check_energy(series, elapsed_s)
        assert series["peak_rss_bytes"][-1] == (6, pytest.approx(callback.run.peak_rss_bytes))
    assert isinstance(callback, lightning.Callback)
    assert callback.run is gp.runs("fitting") and callback.run.status == "ok"


def test_a_batch_is_one_step_with_two_optimizers(lightning, tmp_path):
    class Adversaries(type(make_task(lightning))):
        def training_step(self, batch, number):
            self.manual_backward(super().training_step(batch, number))
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD([weight], lr=0.1) for weight in self.parameters()]

    task = Adversaries()
    task.automatic_optimization = False
    logger = lightning.loggers.TensorBoardLogger(tmp_path)
    make_trainer(lightning, gp.LightningCallback(), logger, log_every_n_steps=2).fit(task, batches(4))
    series = tensorboard_series(tmp_path, "")
    assert series["greenprof/step_s"][:2] == [(step, pytest.approx(BATCH_S)) for step in steps_of(series["loss"])]


def test_without_a_logger_each_fit_is_still_a_run_also_inside_a_profile(lightning):
    before, callback = hooks_and_threads(), gp.LightningCallback()
    with gp.profile() as outer:
        for count in (2, 3):
            make_trainer(lightning, callback, False).fit(make_task(lightning), batches(count))
            assert callback.run.energy_j == pytest.approx(WATTS * count * BATCH_S)
    assert outer.energy_j == pytest.approx(WATTS * 5 * BATCH_S)
    assert hooks_and_threads() == before


@pytest.mark.parametrize("every", [1, 3])
def test_checkpoints_in_mid_epoch_are_no_part_of_a_step(lightning, tmp_path, every):
    class SlowDisk(lightning.plugins.io.TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            clocks.current.sleep(1)

        def remove_checkpoint(self, path):
            clocks.current.sleep(1)

    save = lightning.Trainer.save_checkpoint
    trainer = lightning.Trainer(
        callbacks=[gp.LightningCallback(), lightning.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=every)],
        logger=lightning.loggers.TensorBoardLogger(tmp_path),
        plugins=[SlowDisk()],
        **QUIET | {"enable_checkpointing": True, "accelerator": "cpu", "max_epochs": 1, "log_every_n_steps": 2},
    )
    trainer.fit(make_task(lightning), batches(8))
    assert values_of(tensorboard_series(tmp_path, "greenprof/")["step_s"]) == pytest.approx([BATCH_S] * 5)
    assert lightning.Trainer.save_checkpoint is save


def test_the_totals_carry_on_from_a_checkpoint(lightning, tmp_path):
    def fit(folder, epochs, **options):
        logger = lightning.loggers.TensorBoardLogger(tmp_path / folder)
        trainer = make_trainer(lightning, callback, logger, max_epochs=epochs, log_every_n_steps=4)
        trainer.fit(make_task(lightning), batches(4), **options)
        trainer.save_checkpoint(tmp_path / f"{folder}.ckpt")
        return tensorboard_series(tmp_path / folder, "greenprof/")

    callback = gp.LightningCallback()
    fit("first", 1)
    check_energy(fit("second", 2, ckpt_path=tmp_path / "first.ckpt"), [8 * BATCH_S] * 2)
    check_energy(fit("third", 3, ckpt_path=tmp_path / "second.ckpt"), [12 * BATCH_S] * 2)
    assert callback.run.wall_s == pytest.approx(4 * BATCH_S)
    make_trainer(lightning, callback, False).validate(make_task(lightning), batches(1), tmp_path / "third.ckpt")
    check_energy(fit("afresh", 1), [4 * BATCH_S] * 2)


def raise_error():
    raise ValueError("bad batch")


@pytest.mark.parametrize(
    ("stop", "raised", "status", "batches_done"),
    [
        (raise_error, ValueError, "error", 2),
        (lambda: signal.raise_signal(signal.SIGINT), SystemExit, "interrupted", 2),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), SystemExit, "interrupted", 3),
    ],
    ids=["error", "SIGINT", "SIGTERM"],
)
def test_an_exception_closes_the_profile_and_stores_the_totals(lightning, tmp_path, stop, raised, status, batches_done):
    before, callback = hooks_and_threads(), gp.LightningCallback()
    trainer = make_trainer(lightning, callback, lightning.loggers.TensorBoardLogger(tmp_path))
    with pytest.raises(raised):
        trainer.fit(make_task(lightning, lambda number: number == 2 and stop()), batches(8))
    assert hooks_and_threads() == before
    assert callback.run is gp.runs()[-1] and callback.run.status == status
    check_energy(tensorboard_series(tmp_path, "greenprof/"), [batches_done * BATCH_S])


def test_a_logger_that_refuses_our_figures_costs_only_its_own(lightning, tmp_path, caplog):
    class Picky(lightning.loggers.CSVLogger):
        def log_metrics(self, metrics, step):
            assert "greenprof/rss_bytes" not in metrics

    loggers = [Picky(tmp_path), lightning.loggers.TensorBoardLogger(tmp_path)]
    make_trainer(lightning, gp.LightningCallback(), loggers, log_every_n_steps=1).fit(make_task(lightning), batches(3))
    assert steps_of(tensorboard_series(tmp_path, "greenprof/")["rss_bytes"]) == [0, 1, 2, 3]
    assert caplog.text.count("Logging to Picky failed") == 1


def test_a_copy_made_during_training_has_the_settings_and_no_run(lightning):
    callback, copies = gp.LightningCallback("original", items=10), []

    def make_copies(number):
        copies.extend([copy.deepcopy(callback), pickle.loads(pickle.dumps(callback))])

    make_trainer(lightning, callback, False).fit(make_task(lightning, make_copies), batches(1))
    assert len(copies) == 2
    for other in copies:
        assert other.run is None
        make_trainer(lightning, other, False).fit(make_task(lightning), batches(2))
        assert (other.run.name, other.run.items_per_s) == ("original", pytest.approx(10 / (2 * BATCH_S)))


@pytest.mark.parametrize("fails", [False, True])
def test_the_callback_keeps_no_model_or_trainer(lightning, fails):
    callback, task = gp.LightningCallback(), make_task(lightning, lambda number: fails and number and raise_error())
    trainer = make_trainer(lightning, callback, False)
    try:
        trainer.fit(task, batches(2))
    except ValueError:
        assert fails
    watched = [weakref.ref(trainer), weakref.ref(task)]
    del trainer, task
    gc.collect()
    assert [reference() for reference in watched] == [None, None]
    assert callback.run.layers.calls.max() == (1 if fails else 2)


SPAWNING = """
import sys
sys.path.insert(0, {root!r})
import lightning, torch, greenprof as gp

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch, number):
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
    def on_train_end(self):
        self.trainer.callbacks[0].run.save(f"rank-{{self.global_rank}}.json")

class OnEveryRank(lightning.pytorch.loggers.logger.DummyLogger):
    def log_metrics(self, metrics, step):
        if "greenprof/rss_bytes" in metrics:
            with open("logged.txt", "a") as file:
                print(torch.distributed.get_rank(), step, file=file)

if __name__ == "__main__":
    callbacks = [gp.LightningCallback(autosave="autosaved.json")]
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp_spawn", max_epochs=1, log_every_n_steps=2,
        logger=OnEveryRank(), callbacks=callbacks, **{quiet},
    )
    trainer.fit(Task(), torch.utils.data.DataLoader(torch.ones(8, 2)))
"""


def test_with_ddp_spawn_every_rank_is_profiled_and_only_the_first_logs(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "train.py").write_text(SPAWNING.format(root=str(ROOT), quiet=QUIET))
    run_python("import runpy; runpy.run_path('train.py', run_name='__main__')", cwd=tmp_path)
    assert (tmp_path / "logged.txt").read_text().splitlines() == ["0 1", "0 3", "0 4"]
    runs = [gp.load(tmp_path / f"{name}.json") for name in ("rank-0", "rank-1", "autosaved")]
    assert [(run.system["rank"], run.layers.calls.max()) for run in runs] == [(0, 4), (1, 4), (0, 4)]
