"""The callback for transformers' `Trainer`."""

import contextlib
import dis
import functools
import inspect
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any

from greenprof._util.patching import Function, Patch, hide_this_frame
from greenprof._util.stacks import has_ended, locals_of
from greenprof._util.threads import BackgroundThread
from greenprof.errors import require
from greenprof.integrations.callback import CHECKPOINT_KEY, ProfilingCallback, TrainingProfile
from greenprof.results.metrics import Numbers
from greenprof.results.run import Run

_CHECK_EVERY_S = 0.1
_OnError = Callable[[BaseException], object]


class TrainerCallback(ProfilingCallback):
    """Profiles each `train()` of transformers' `Trainer`, and logs its figures to everything in `report_to`.

    Each log of the loss gains `step_s`, `power_w`, `energy_j`, `carbon_g`, `cost`, `energy_estimate_j`,
    `carbon_estimate_g`, `rss_bytes`, `peak_rss_bytes` and `gpu_memory_bytes`, under `greenprof/`. Unknown figures are
    left out. The last log has the totals, with `wall_s`, `peak_allocated_bytes` and `process_energy_j`; and with the
    options that give them, `items_per_s`, `energy_per_item_j`, `mfu` and `peak_tensor_bytes`. Logging never waits for a
    GPU, so figures lag by up to 0.2 s.

    Totals carry on after you resume from a checkpoint. With several processes, each has its own run and only rank zero
    logs. If greenprof fails, it logs that once and training goes on. It has run with TensorBoard and MLflow, and once
    with W&B.

    name, options: as for `profile`.
    run: the latest training's `Run`, or None until that has ended.

    >>> trainer = transformers.Trainer(model, arguments, callbacks=[gp.TrainerCallback()])  # doctest: +SKIP
    """

    _logging: "_LoggingCallback | None" = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_logging": None}

    @property
    def run(self) -> Run | None:
        """The profile of the latest training. It is None until that has ended."""
        if self._logging:
            self._logging.close_if_over()
        return super().run

    @staticmethod
    def _framework_classes() -> tuple[type, ...]:
        return (require("transformers", "transformers").TrainerCallback,)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._logging:
            self._logging.close_if_over()
        if args.auto_find_batch_size and self._profile and self._profile.is_open:
            self._profile.steps.take_mean_s()  # the run goes on with a smaller batch, whose steps are timed afresh
            return
        if self._logging:
            self._logging.close(KeyboardInterrupt("Training began again before it had ended"))
        earlier = getattr(state, "stateful_callbacks", {}).get(CHECKPOINT_KEY)
        profile = self._start_profile(earlier, is_first_rank=state.is_world_process_zero)
        with profile.contained("Joining the Trainer's callbacks"):
            trainer, frames = _calling_trainer()
            self._logging = _LoggingCallback(profile, trainer)
            self._logging.join(frames)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Ends the profile, if `_LoggingCallback` could not join the trainer and so has not ended it."""
        if self._profile:
            self._profile.finish()


class _LoggingCallback:
    """A callback that goes first in a trainer's list while it trains, so that reporters find our figures in `logs`."""

    def __init__(self, profile: TrainingProfile, trainer: Any) -> None:
        self._profile, self._trainer = profile, trainer
        self._watcher: _FailureWatcher | None = None
        self._saving = Patch(type(trainer.state), "save_to_json", self._with_totals)
        self._closing = threading.RLock()

    def __getattr__(self, name: str) -> Any:
        """Ignores other events. The handler calls each on every callback, and a new release may add some."""
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None

    def join(self, frames: list[FrameType]) -> None:
        """Joins the trainer's callbacks. `frames` are those of its running methods, from its loop outwards."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        # This is a new list, because the handler is in the middle of a loop over the old one.
        handler.callbacks = [self, *handler.callbacks]
        training = next((frame for frame in frames if frame.f_code.co_name == "train"), frames[-1])
        self._watcher = _FailureWatcher(training, frames[0].f_code, self.close, self._is_retried)
        self._watcher.start([trainer, handler, trainer.accelerator, trainer.optimizer])
        self._saving.apply()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._profile.steps.end_step()

    def _after_other_work(self, *args: Any, **kwargs: Any) -> None:
        self._profile.steps.skip_time()

    on_epoch_begin = on_evaluate = on_save = _after_other_work

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        """Adds our figures to a training log. An evaluation's keys become columns of a table, so it is left alone."""
        with self._profile.contained("Logging"):
            if "train_runtime" in logs:  # the last log, after which the reporters close their writers
                figures = self._profile.finish()
            elif "loss" in logs:
                self._profile.steps.count_time()  # reading the loss has waited for the GPU's share of the last step
                figures = self._profile.figures_so_far()
            else:
                return
            if state.is_world_process_zero:
                logs.update(figures)
                state.log_history[-1].update(figures)  # the trainer has just put a copy of `logs` there

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.close(None)

    def close_if_over(self) -> None:
        if watcher := self._watcher:
            watcher.check()

    def close(self, error: BaseException | None) -> None:
        """Undoes all that `join` did, and lets go of the trainer. Later calls do nothing."""
        with self._closing:
            if (trainer := self._trainer) is None:
                return
            self._trainer, watcher, handler = None, self._watcher, trainer.callback_handler
            try:
                handler.callbacks = [callback for callback in handler.callbacks if callback is not self]
                self._saving.undo()
                if watcher:
                    watcher.stop()
                totals = self._profile.finish(error)
            finally:
                self._watcher = None
        with self._profile.contained("Logging"):
            trainer.state.stateful_callbacks[CHECKPOINT_KEY] = self._profile.totals_to_carry()
            # After an error or a pruned trial there has been no last log. MLflow ties its run to the training thread.
            if totals and watcher and watcher.thread_id == threading.get_ident():
                self._report(totals, trainer)
        if watcher:
            watcher.join()

    def _report(self, totals: Numbers, trainer: Any) -> None:
        """Logs the totals to transformers' own reporters. Another callback might wait for the other ranks."""
        state, handler = trainer.state, trainer.callback_handler
        for reporter in filter(_is_reporter, handler.callbacks if state.is_world_process_zero else ()):
            with self._profile.contained(f"Logging to {type(reporter).__name__}"):
                reporter.on_log(trainer.args, state, trainer.control, logs=dict(totals), model=handler.model)

    def _is_retried(self, error: BaseException) -> bool:
        """Says whether `auto_find_batch_size` will begin the loop again, with a smaller batch."""
        with self._profile.contained("Following auto_find_batch_size"):
            if self._trainer.args.auto_find_batch_size and getattr(self._trainer, "_train_batch_size", None) != 1:
                return bool(sys.modules["accelerate.utils.memory"].should_reduce_batch_size(error))
        return False

    def _with_totals(self, save: Function, is_active: Callable[[], bool]) -> Function:
        """Wraps `save_to_json` to add the totals. No event precedes it, and a stateful callback loads as a copy."""

        @functools.wraps(save)
        def save_with_totals(state: Any, *args: Any, **kwargs: Any) -> Any:
            with self._profile.contained("Adding the totals to a checkpoint"):
                if is_active() and state is self._trainer.state:
                    state.stateful_callbacks[CHECKPOINT_KEY] = self._profile.totals_to_carry()
            return save(state, *args, **kwargs)

        return save_with_totals


def _is_reporter(callback: object) -> bool:
    return any(kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__)


def _calling_trainer() -> tuple[Any, list[FrameType]]:
    """Finds the trainer, which no event is given, and the frames of its running methods, innermost first."""
    trainer_class = sys.modules["transformers"].Trainer
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_varnames[:1] == ("self",))
    owned = [(locals_of(frame).get("self"), frame) for frame in frames]
    if (trainer := next((owner for owner, _ in owned if isinstance(owner, trainer_class)), None)) is None:
        raise LookupError("on_train_begin was not called by a Trainer")
    return trainer, [frame for owner, frame in owned if owner is trainer]


class _FailureWatcher:
    """Calls `on_error` when a running training loop fails, for which transformers has no event.

    A running function cannot be wrapped, but the methods that it calls can. An exception that passes from one of
    those to `loop` is reported at once, unless it `is_retried`. For any other, such as an interrupt in the loop's
    own lines, a thread notices that the frame of the whole `training` has ended.
    """

    def __init__(self, training: FrameType, loop: CodeType, on_error: _OnError, is_retried: _OnError) -> None:
        self.thread_id = threading.get_ident()
        self._training, self._loop, self._on_error, self._is_retried = training, loop, on_error, is_retried
        self._patches = contextlib.ExitStack()
        self._stopped = threading.Event()
        self._thread = BackgroundThread("greenprof-training", self._keep_checking)

    def start(self, owners: Iterable[object]) -> None:
        """Starts the thread, and wraps the methods of `owners` that the loop calls."""
        self._thread.start()
        if _has_try_statement(self._loop):  # it may handle an exception and go on
            return
        for kind in set(map(type, owners)):
            for name in self._loop.co_names:
                if inspect.isfunction(inspect.getattr_static(kind, name, None)):
                    self._patches.enter_context(Patch(kind, name, self._wrap))

    def check(self) -> None:
        """Reports an error if the training is over, and nobody has called `stop`."""
        if has_ended(self._training):
            self._on_error(self._error_that_ended_it())

    def stop(self) -> None:
        self._stopped.set()
        self._patches.close()

    def join(self) -> None:
        if threading.get_ident() != self._thread.ident:
            self._thread.join(1)

    def _keep_checking(self) -> None:
        while not self._stopped.wait(_CHECK_EVERY_S):
            self.check()

    def _error_that_ended_it(self) -> BaseException:
        """Finds the exception, which works while it is being handled and after a notebook has shown it."""
        for error in (sys.exception(), getattr(sys, "last_value", None)):
            if error and any(frame is self._training for frame, _ in traceback.walk_tb(error.__traceback__)):
                return error
        return KeyboardInterrupt("Training stopped before its end")

    def _wrap(self, original: Function, is_active: Callable[[], bool]) -> Function:
        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                hide_this_frame(error)
                # Not `is_active`: undoing another callback's patch below this one retires it in mid-call.
                is_ours = not self._stopped.is_set() and threading.get_ident() == self.thread_id
                if is_ours and _callers_code() is self._loop and not self._is_retried(error):
                    self._on_error(error)
                raise

        return watched


def _callers_code() -> CodeType | None:
    """Gives the code that called a wrapper. Another callback's wrappers may lie in between."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((frame.f_code for frame in frames if frame.f_globals is not globals()), None)


def _has_try_statement(code: CodeType) -> bool:
    """Says whether code has an exception handler that is not that of a `with` statement."""
    counts = Counter(instruction.opname for instruction in dis.get_instructions(code))
    return counts["PUSH_EXC_INFO"] > counts["WITH_EXCEPT_START"]
