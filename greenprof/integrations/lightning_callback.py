"""The callback for Lightning's `Trainer`."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from typing import Any

from greenprof._util.patching import Function, Patch
from greenprof.errors import require
from greenprof.integrations.callback import CHECKPOINT_KEY, ProfilingCallback, StepTimer, TrainingProfile
from greenprof.results.metrics import Numbers

# Lightning puts these methods of the model on every callback, whenever a trainer starts.
_LENT_BY_MODEL = ("log", "log_dict")


class LightningCallback(ProfilingCallback):
    """Profiles each `fit()` of Lightning's `Trainer`, and logs the figures that `TrainerCallback` does to its loggers.

    They go out every `log_every_n_steps` steps, and the totals one step after the last. It works with `lightning` and
    `pytorch_lightning`. Add it in Python, and not through LightningCLI's YAML.

    name, options: as for `profile`.
    run: the latest training's `Run`, or None until that has ended.

    >>> trainer = lightning.Trainer(callbacks=[gp.LightningCallback()])  # doctest: +SKIP
    """

    _loaded_totals: object = None  # from a checkpoint, until training begins
    _patches: Sequence[Patch] = ()

    def __getstate__(self) -> dict[str, Any]:
        left_out = (*_LENT_BY_MODEL, "_patches", "_loaded_totals")
        return {name: value for name, value in super().__getstate__().items() if name not in left_out}

    @staticmethod
    def _framework_classes() -> tuple[type, ...]:
        """Finds `Callback` in whichever of Lightning's two packages is imported, or else installed."""
        if imported := [name for name in ("lightning.pytorch", "pytorch_lightning") if sys.modules.get(name)]:
            return tuple(sys.modules[name].Callback for name in imported)
        if not importlib.util.find_spec("lightning") and importlib.util.find_spec("pytorch_lightning"):
            return (require("pytorch_lightning", "pytorch-lightning").Callback,)
        return (require("lightning.pytorch", "lightning").Callback,)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._updates = trainer.global_step
        self._undo_patches()
        profile = self._start_profile(vars(self).pop("_loaded_totals", None), is_first_rank=trainer.is_global_zero)
        with profile.contained("Leaving checkpoints out of the step time"):
            # Lightning has an event before it writes a checkpoint, but none after.
            untimed = functools.partial(_untimed, profile.steps)
            self._patches = [
                Patch(type(trainer), "save_checkpoint", untimed),
                Patch(type(trainer.strategy), "remove_checkpoint", untimed),
            ]
            for patch in self._patches:
                patch.apply()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Adds the totals. With a `state_dict`, Lightning would warn whoever loads them without this callback."""
        if totals := self._loaded_totals or (self._profile and self._profile.totals_to_carry()):
            checkpoint[CHECKPOINT_KEY] = totals

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._loaded_totals = checkpoint.get(CHECKPOINT_KEY)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._profile:
            self._profile.steps.skip_time()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._profile:
            self._profile.steps.skip_time()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (profile := self._profile) is None:
            return
        with profile.contained("Logging"):
            has_updated = trainer.global_step != self._updates
            self._updates = trainer.global_step
            if has_updated:
                profile.steps.end_step()
            else:
                profile.steps.count_time()
            is_accumulating = pl_module.automatic_optimization and not has_updated
            if not is_accumulating and _is_time_to_log(trainer):
                _log(trainer, profile, profile.figures_so_far())

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish(trainer, None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if isinstance(exception, SystemExit) and trainer.received_sigterm:  # it would read as a clean exit
            exception = KeyboardInterrupt("Training was stopped by SIGTERM")
        self._finish(trainer, exception)
        self._release_model()  # Lightning skips `teardown` after an exception

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._release_model()

    def _release_model(self) -> None:
        """Drops the model's methods, and any loaded totals, so that a later `fit` from nothing starts at zero."""
        for name in (*_LENT_BY_MODEL, "_loaded_totals"):
            vars(self).pop(name, None)

    def _undo_patches(self) -> None:
        for patch in vars(self).pop("_patches", ()):
            patch.undo()

    def _finish(self, trainer: Any, error: BaseException | None) -> None:
        self._undo_patches()
        if self._profile:
            _log(trainer, self._profile, self._profile.finish(error))


def _untimed(steps: StepTimer, original: Function, is_active: Callable[[], bool]) -> Function:
    @functools.wraps(original)
    def untimed(*args: Any, **kwargs: Any) -> Any:
        with steps.paused() if is_active() else contextlib.nullcontext():
            return original(*args, **kwargs)

    return untimed


def _logged_step(trainer: Any) -> int:
    """Gives the step at which Lightning plots the loss. `global_step` is ahead of it, and counts each optimizer."""
    return getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step)


def _is_time_to_log(trainer: Any) -> bool:
    every = trainer.log_every_n_steps
    return bool(trainer.loggers and every) and (_logged_step(trainer) + 1) % every == 0


def _log(trainer: Any, profile: TrainingProfile, figures: Numbers) -> None:
    """Sends figures straight to the loggers. `LightningModule.log` would round each to a float32 on the device."""
    if not figures or not trainer.is_global_zero:
        return
    for logger in trainer.loggers:
        with profile.contained(f"Logging to {type(logger).__name__}"):
            logger.log_metrics(dict(figures), step=_logged_step(trainer))
