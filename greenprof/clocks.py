"""The clock that meters and timers read and wait on. Tests put a simulated one in its place."""

import queue
import time
from typing import TypeVar

Message = TypeVar("Message")


class Clock:
    # Not wrapped in methods, so that reading the clock adds no Python call to what is being timed.
    now = staticmethod(time.perf_counter)
    sleep = staticmethod(time.sleep)

    def receive(self, inbox: "queue.SimpleQueue[Message]", timeout_s: float | None) -> Message | None:
        """The next message for a background thread, or None if none arrives in time."""
        try:
            return inbox.get(timeout=timeout_s)
        except queue.Empty:
            return None


current = Clock()
