"""A clock that moves only when the test sleeps on it. greenprof's real threads keep step with it."""

import contextlib
import math
import queue
import threading
from typing import NamedTuple

from greenprof._util import threads
from greenprof._util.clocks import Clock

_POLL_S = 0.001  # nothing tells the clock of a message, or of a thread's end


class _Wait(NamedTuple):
    """What a background thread is waiting for."""

    inbox: queue.SimpleQueue
    deadline: float
    woken: threading.Condition


class SimulatedClock(Clock):
    def __init__(self):
        self.time = 1000.0
        self.tick_s = 0.0  # what each of the test thread's readings takes, for work that does not sleep on this clock
        self._owner = threading.get_ident()
        self._earlier_threads = _greenprofs_threads()
        self._followers = []
        self._waiting = {}  # by each thread's ident
        self._lock = threading.RLock()
        self._began_waiting = threading.Condition(self._lock)

    def now(self):
        if self.tick_s and threading.get_ident() == self._owner:
            self.sleep(self.tick_s)
        return self.time

    def sleep(self, seconds):
        """Stops at each background thread's deadline, and goes on once that thread has done its work."""
        end = self.time + seconds
        with self._lock:
            while True:
                self._let_threads_work()
                if self.time >= end:
                    return
                self.time = min([end, *(wait.deadline for wait in self._waiting.values())])
                for update in self._followers:
                    update()

    def receive(self, inbox, timeout_s):
        thread, deadline = threading.get_ident(), math.inf if timeout_s is None else self.time + timeout_s
        with self._lock:
            wait = self._waiting[thread] = _Wait(inbox, deadline, threading.Condition(self._lock))
            self._began_waiting.notify_all()
            while self._is_blocked(thread):
                wait.woken.wait(_POLL_S)
            del self._waiting[thread]
        return None if inbox.empty() else inbox.get()

    def follow(self, update):
        """Call `update` now and whenever time moves. Gives a context manager that ends this."""
        update()
        self._followers.append(update)
        undo = contextlib.ExitStack()
        undo.callback(self._followers.remove, update)
        return undo

    def _let_threads_work(self):
        """Wakes only the threads that have something to do, until none has."""
        while busy := [one for one in _greenprofs_threads() - self._earlier_threads if not self._is_blocked(one.ident)]:
            for thread in busy:
                if wait := self._waiting.get(thread.ident):
                    wait.woken.notify()
            self._began_waiting.wait(_POLL_S)

    def _is_blocked(self, thread):
        wait = self._waiting.get(thread)
        return wait is not None and wait.inbox.empty() and self.time < wait.deadline


def _greenprofs_threads():
    """Those that wait on the clock. The one that watches a trainer's loop waits in real time."""
    every = threads.running.copy() | set(threading.enumerate())
    return {one for one in every if one.name.startswith("greenprof-") and one.name != "greenprof-training"}
