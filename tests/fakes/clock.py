"""A clock that moves only when the test sleeps on it. greenprof's real threads keep step with it."""

import contextlib
import math
import threading

from greenprof._util import threads
from greenprof._util.clocks import Clock


class SimulatedClock(Clock):
    def __init__(self):
        self.time = 1000.0
        self.tick_s = 0.0  # what each of the test thread's readings takes, for work that does not sleep on this clock
        self._owner = threading.get_ident()
        self._earlier_threads = _greenprofs_threads()
        self._followers = []
        self._waiting = {}  # the inbox and deadline of each blocked thread, by its ident
        self._changed = threading.Condition()

    def now(self):
        if self.tick_s and threading.get_ident() == self._owner:
            self.sleep(self.tick_s)
        return self.time

    def sleep(self, seconds):
        """Stops at each background thread's deadline, and goes on once that thread has done its work."""
        end = self.time + seconds
        with self._changed:
            while True:
                self._changed.notify_all()
                while not self._are_all_blocked():
                    self._changed.wait(0.001)
                if self.time >= end:
                    return
                self.time = min([end, *(deadline for _, deadline in self._waiting.values())])
                for update in self._followers:
                    update()

    def receive(self, inbox, timeout_s):
        thread = threading.get_ident()
        with self._changed:
            self._waiting[thread] = (inbox, math.inf if timeout_s is None else self.time + timeout_s)
            self._changed.notify_all()
            while self._is_blocked(thread):
                self._changed.wait(0.001)  # a message does not notify
            del self._waiting[thread]
        return None if inbox.empty() else inbox.get()

    def follow(self, update):
        """Call `update` now and whenever time moves. Gives a context manager that ends this."""
        update()
        self._followers.append(update)
        undo = contextlib.ExitStack()
        undo.callback(self._followers.remove, update)
        return undo

    def _are_all_blocked(self):
        return all(self._is_blocked(thread.ident) for thread in _greenprofs_threads() - self._earlier_threads)

    def _is_blocked(self, thread):
        inbox, deadline = self._waiting.get(thread, (None, 0))
        return inbox is not None and inbox.empty() and self.time < deadline


def _greenprofs_threads():
    """Those that wait on the clock. The one that watches a trainer's loop waits in real time."""
    every = threads.running.copy() | set(threading.enumerate())
    return {one for one in every if one.name.startswith("greenprof-") and one.name != "greenprof-training"}
