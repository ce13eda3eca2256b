"""The callback for transformers' `Trainer`."""

import functools
import inspect
from typing import Any

from greenprof.errors import require
from greenprof.integrations.callback import ProfilingCallback
from greenprof.integrations.training_profile import TrainingProfile
from greenprof.tracing.tracebacks import hide_this_frame


class TrainerCallback(ProfilingCallback):
    """Profiles each `train()` of a transformers `Trainer`, and adds step time, memory, energy and carbon to its logs.

        trainer = Trainer(model, args, callbacks=[greenprof.TrainerCallback()])

    It takes the name and the options of `profile()`. When training has ended, `run` is its `Run`.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> "TrainerCallback":
        callback = super().__new__(cls)
        _watch_for_errors(require("transformers", "transformers").Trainer)
        return callback

    @staticmethod
    def _framework_classes() -> tuple[type, ...]:
        return (require("transformers", "transformers").TrainerCallback,)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.auto_find_batch_size and self._profile and self._profile.is_open:
            self._profile.steps.take_mean_s()  # the run goes on with a smaller batch, whose steps are timed afresh
            return
        profile = self._start_profile(is_first_rank=state.is_world_process_zero)
        with profile.contained("Joining the Trainer's callbacks"):
            _Relay(profile, _calling_handler()).join()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The relay has normally closed the profile by now."""
        if self._profile:
            self._profile.finish()


class _Relay:
    """The first of a trainer's callbacks while it trains, so that the reporters find our figures in `logs`."""

    def __init__(self, profile: TrainingProfile, handler: Any) -> None:
        self._profile, self._handler = profile, handler

    def __getattr__(self, name: str) -> Any:
        """The handler calls every event on every callback, and each release of transformers may add events."""
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None

    def join(self) -> None:
        # This is a new list, because the handler is in the middle of a loop over the old one.
        self._handler.callbacks = [self, *self._handler.callbacks]

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._profile.steps.end_step()

    def _after_other_work(self, *args: Any, **kwargs: Any) -> None:
        self._profile.steps.skip_time()

    on_epoch_begin = on_evaluate = on_save = _after_other_work

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        """An evaluation's log is left alone, since its keys become columns of the notebook's table and model card."""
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
        self.close(args, state, control, None)

    def close(self, args: Any, state: Any, control: Any, error: BaseException | None) -> None:
        """After an error or a pruned trial there has been no last log, so the totals are still to be reported."""
        self._handler.callbacks = [callback for callback in self._handler.callbacks if callback is not self]
        totals = self._profile.finish(error)
        if not totals or not state.is_world_process_zero:
            return
        # Only transformers' own reporters are told. Another callback might wait for the other ranks.
        for reporter in filter(_is_reporter, self._handler.callbacks):
            with self._profile.contained(f"Logging to {type(reporter).__name__}"):
                reporter.on_log(args, state, control, logs=dict(totals), model=self._handler.model)


def _is_reporter(callback: object) -> bool:
    return any(kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__)


def _calling_handler() -> Any:
    """The object that holds a trainer's callbacks. No event is given it, or the trainer."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "call_event":
            return frame.f_locals["self"]
    raise LookupError("on_train_begin was not called by a Trainer")


def _watch_for_errors(trainer_class: Any) -> None:
    """`Trainer` has no event for an exception, so `train` gets a wrapper that does nothing for other trainers.

    It goes on the class, because a callback from `add_callback` first hears of its trainer inside `train`.
    """
    original = trainer_class.train
    if getattr(original, "closes_greenprof_profiles", False):
        return

    @functools.wraps(original)
    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(self, *args, **kwargs)
        except BaseException as error:
            hide_this_frame(error)
            for callback in getattr(getattr(self, "callback_handler", None), "callbacks", ()):
                if isinstance(callback, _Relay):
                    callback.close(self.args, self.state, self.control, error)
            raise

    vars(train)["closes_greenprof_profiles"] = True
    trainer_class.train = train
