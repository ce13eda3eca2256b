"""Holds interrupts back while a measurement starts or stops, so that none leaves a thread or a patch behind."""

import ctypes
import functools
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType, TracebackType

Handler = Callable[[int, FrameType | None], object]

# The signals whose handlers raise in practice: Ctrl+C or a notebook's Stop, a timeout, and a scheduler's stop.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGALRM", "SIGTERM") if hasattr(signal, name)]
_PATIENCE_S = 1.0  # a second interrupt this long after the first gets through, so that a hang can still be ended

_sigaction = getattr(ctypes.PyDLL(None), "sigaction", None) if os.name == "posix" else None


def _swap_handler(number: int, handler: Handler) -> None:
    """Changes Python's handler alone. `signal.signal` would also drop `SA_RESTART`, and any handler that C code set."""
    action = ctypes.create_string_buffer(512)  # larger than any system's `struct sigaction`
    is_saved = _sigaction is not None and _sigaction(number, None, action) == 0
    try:
        signal.signal(number, handler)
    finally:
        if is_saved and _sigaction:
            _sigaction(number, action, None)


class HeldInterrupts:
    """A context manager that holds back SIGINT, SIGALRM and SIGTERM, and delivers them when its block ends."""

    def __init__(self) -> None:
        self._handlers: dict[int, Handler] = {}
        self._held: dict[int, float] = {}  # when each signal first came
        self._is_holding = False

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():  # only that one is ever interrupted
            return
        self._handlers = {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}
        try:
            for number in self._handlers:
                _swap_handler(number, self._on_signal)
            self._is_holding = True
        except BaseException:  # an interrupt came before its own handler was replaced
            self._put_handlers_back()
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self._put_handlers_back()
        except BaseException:  # an interrupt came as soon as its own handler was back
            self._put_handlers_back()
            raise
        self._deliver(None)

    def _deliver(self, frame: FrameType | None) -> None:
        """Calls the handler of each held signal, even if an earlier one raises."""
        if self._held:
            del self._held[number := next(iter(self._held))]
            try:
                self._handlers[number](number, frame)
            finally:
                self._deliver(frame)

    def _put_handlers_back(self) -> None:
        self._is_holding = False
        for number, handler in self._handlers.items():
            _swap_handler(number, handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        self._held.setdefault(number, now)
        if not self._is_holding or now - min(self._held.values()) > _PATIENCE_S:
            self._put_handlers_back()
            self._deliver(frame)


def explain_interrupt(interrupt: KeyboardInterrupt, text: str) -> None:
    """Says on an interrupt what became of the work. It should still be raised, so that a script or Run All stops."""
    interrupt.add_note(text)
    # IPython shows these lines in place of the traceback. Unlike a lambda, a partial can be pickled.
    interrupt._render_traceback_ = functools.partial(list, text.splitlines())  # type: ignore[attr-defined]
