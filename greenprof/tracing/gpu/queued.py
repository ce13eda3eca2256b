"""Times the phases of work on a device that queues it and gives us no events, such as an Apple GPU."""

import threading
from collections.abc import Callable

from greenprof.results.records.notes import Note, warning
from greenprof.torch_utils import devices

_QUEUEING = ("mps", "xpu", "xla")
_TRIAL_CALL = 8  # from this call of a model to the next, the loop runs undisturbed
_STILL_BUSY = 0.1  # of that time


class QueuedWork:
    """Waits for an Apple GPU as each phase ends, which costs a loop little if it waits in every step anyway.

    One step runs without those waits. If the GPU is still busy when the next begins, the loop keeps it fed, and
    waiting would slow it. The waits then stop, and the time has no split.
    """

    def __init__(self, now: Callable[[], float]) -> None:
        self.device: str | None = None
        self._now, self._calls = now, 0
        self._can_wait = False
        self._model: object = None  # the first that ran on the device, whose calls mark the steps
        self._thread: int | None = None  # Metal may abort if one thread waits while another queues work
        self._trial_began_at: float | None = None

    @property
    def has_no_split(self) -> bool:
        return self.device is not None and not self._can_wait

    def meet(self, model: object, device: object) -> None:
        """Notes the device of a model's output."""
        if (kind := getattr(device, "type", None)) not in _QUEUEING:
            return
        if self.device is None:
            self.device, self._can_wait = kind, kind == "mps" and devices.has_mps()
            self._model, self._thread = model, threading.get_ident()
        elif self._thread != threading.get_ident():
            self._can_wait, self._trial_began_at = False, None

    def call_begins(self, model: object) -> None:
        if model is not self._model or self._thread != threading.get_ident():
            return
        self._calls += 1
        if self._trial_began_at is not None:
            arrived_at = self._now()
            devices.wait_for_mps()
            self._can_wait = self._now() - arrived_at <= _STILL_BUSY * (self._now() - self._trial_began_at)
            self._trial_began_at = None
        elif self._can_wait and self._calls == _TRIAL_CALL:
            self._trial_began_at = self._now()

    def phase_ends(self) -> None:
        if self._can_wait and self._trial_began_at is None and self._thread == threading.get_ident():
            devices.wait_for_mps()

    def notes(self) -> list[Note]:
        if self.device is None:
            return []
        text = f"On {self.device}, a layer's time is the time to queue its work, not to run it. "
        if self._can_wait:
            return [warning("queue_times", text + "The phases include the GPU's work.")]
        text += "The time has no split by phase, because waiting for the device would have slowed this loop. "
        return [warning("queue_times", text + "To time the model alone, use `gp.benchmark`.")]
