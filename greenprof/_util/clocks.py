"""The clock that meters and timers read and wait on. Tests put a simulated one in its place."""

import queue
import time
from typing import TypeVar

Message = TypeVar("Message")


class Clock:
    """The real clock: a monotonic time in seconds, and the two ways to wait for it."""

    # Not wrapped in methods, so that reading the clock adds no Python call to what is being timed.
    now = staticmethod(time.perf_counter)
    sleep = staticmethod(time.sleep)

    _date_at_zero: float | None = None

    def date_of(self, moment: float) -> float:
        """Turns a reading into a Unix time. One offset serves all, so that windows which nest still do."""
        offset = time.time() - self.now()
        if self._date_at_zero is None or offset > self._date_at_zero + 1:  # this clock stops while a machine sleeps
            self._date_at_zero = offset
        return self._date_at_zero + moment

    def receive(self, inbox: "queue.SimpleQueue[Message]", timeout_s: float | None) -> Message | None:
        """Waits for a background thread's next message, and gives None if none arrives in time."""
        try:
            return inbox.get(timeout=timeout_s)
        except queue.Empty:
            return None


current = Clock()
