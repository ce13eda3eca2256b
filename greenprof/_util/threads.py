"""greenprof's background threads, which the user's program cannot notice."""

import _thread
import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")  # these go to the thread that causes them


class BackgroundThread:
    """A daemon thread that is not in `threading.enumerate()`, and that takes no signal.

    A program that joins or counts its threads would wait for ours for ever. And a signal that the program has blocked
    would go to any thread that had not, and kill the process.
    """

    def __init__(self, name: str, target: Callable[[], None]) -> None:
        self.name = name
        self.ident: int | None = None
        self._target: Callable[[], None] | None = target
        self._ended = threading.Event()

    def start(self) -> None:
        running.add(self)
        try:
            with _signals_blocked():  # a new thread inherits the mask
                self.ident = _thread.start_new_thread(self._run, ())
        except BaseException:
            running.discard(self)
            raise

    def is_alive(self) -> bool:
        return self in running

    def join(self, timeout_s: float | None = None) -> None:
        if self.is_alive():
            self._ended.wait(timeout_s)

    def _run(self) -> None:
        self.ident = threading.get_ident()
        target, self._target = self._target, None
        try:
            if target:
                target()
        finally:
            del target
            stay_unlisted()
            running.discard(self)
            self._ended.set()


def stay_unlisted() -> None:
    """Takes this background thread off `threading`'s list, where foreign code such as logging may have put it."""
    getattr(threading, "_active", {}).pop(threading.get_ident(), None)


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


_BLOCKED = signal.valid_signals() - {getattr(signal, name, None) for name in _FAULTS}
running: set[BackgroundThread] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=running.clear)
