"""Learns that a training loop which is already running has failed, where its framework has no event for that."""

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

from greenprof._util.patching import Function, Patch
from greenprof._util.patching_tracebacks import hide_this_frame
from greenprof._util.stacks import stack_of
from greenprof._util.threads import BackgroundThread

_CHECK_EVERY_S = 0.1


class LoopWatch:
    """A running function cannot be wrapped, but the methods that it calls can, until `stop`.

    An exception that passes from one of those to the loop is reported at once. For any other, such as an interrupt
    in the loop's own lines, a thread notices that the call of the whole training is over.
    """

    def __init__(self, training: FrameType, on_error: Callable[[BaseException], None]) -> None:
        self.thread_id = threading.get_ident()
        self._training, self._on_error = training, on_error
        self._patches = contextlib.ExitStack()
        self._stopped = threading.Event()
        self._watcher = BackgroundThread("greenprof-training", self._watch)

    def start(self, loop: CodeType, owners: Iterable[object], is_retried: Callable[[BaseException], bool]) -> None:
        """`owners` are the objects whose methods the loop calls. After an error that `is_retried`, it begins again."""
        self._watcher.start()
        if _has_try_statement(loop):  # it may handle an exception and go on
            return
        for kind in set(map(type, owners)):
            for name in loop.co_names:
                if inspect.isfunction(inspect.getattr_static(kind, name, None)):
                    self._patches.enter_context(Patch(kind, name, functools.partial(self._wrap, loop, is_retried)))

    def check(self) -> None:
        """Reports an error if the training is over, and nobody has called `stop`."""
        if self._training not in stack_of(self.thread_id):
            self._on_error(self._error_that_ended_it())

    def stop(self) -> None:
        self._stopped.set()
        self._patches.close()

    def join(self) -> None:
        if threading.get_ident() != self._watcher.ident:
            self._watcher.join(1)

    def _watch(self) -> None:
        while not self._stopped.wait(_CHECK_EVERY_S):
            self.check()

    def _error_that_ended_it(self) -> BaseException:
        """It can be found while it is being handled, and after a notebook has shown it."""
        for error in (sys.exception(), getattr(sys, "last_value", None)):
            if error and any(frame is self._training for frame, _ in traceback.walk_tb(error.__traceback__)):
                return error
        return KeyboardInterrupt("Training stopped before its end")

    def _wrap(
        self,
        loop: CodeType,
        is_retried: Callable[[BaseException], bool],
        original: Function,
        is_active: Callable[[], bool],
    ) -> Function:
        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                hide_this_frame(error)
                # Not `is_active`: undoing another callback's patch below this one retires it in mid-call.
                is_ours = not self._stopped.is_set() and threading.get_ident() == self.thread_id
                if is_ours and _callers_code() is loop and not is_retried(error):
                    self._on_error(error)
                raise

        return watched


def _callers_code() -> CodeType | None:
    """That which called a wrapper. Another callback's wrappers may lie in between."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((frame.f_code for frame in frames if frame.f_globals is not globals()), None)


def _has_try_statement(code: CodeType) -> bool:
    """Each handler of exceptions begins with the first of these instructions. That of a `with` has the second too."""
    counts = Counter(instruction.opname for instruction in dis.get_instructions(code))
    return counts["PUSH_EXC_INFO"] > counts["WITH_EXCEPT_START"]
