"""Waits for the user's async code from a plain function, also inside Jupyter's running event loop."""

import asyncio
import collections
import contextlib
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

from greenprof.errors import NotApplicableError

Value = TypeVar("Value")

_kept = threading.local()


def run(work: Coroutine[Any, Any, Value], *, keeps_loop: Callable[[], bool] = lambda: True) -> Value:
    """Runs a coroutine to its end. An interrupt cancels it, and lets it clean up.

    An async client's connections belong to the loop that opened them. So this uses the caller's loop if one is running,
    and otherwise one that stays open for later calls, unless `keeps_loop` says that no client has used it.
    """
    if running := asyncio._get_running_loop():
        if not isinstance(running, asyncio.BaseEventLoop):
            work.close()
            raise NotApplicableError("This event loop cannot be entered twice. Call greenprof from a thread instead.")
        with _stepped_out_of(running):
            return _finished(running.create_task(work), _run_nested)
    was_kept = hasattr(_kept, "loop")
    loop = _kept.loop if was_kept else asyncio.new_event_loop()
    try:
        return _finished(loop.create_task(work), lambda task: loop.run_until_complete(asyncio.wait([task])))
    finally:
        if was_kept or keeps_loop():
            _kept.loop = loop
        else:
            loop.close()


def _finished(task: asyncio.Task[Value], wait_for: Callable[[asyncio.Task[Value]], object]) -> Value:
    try:
        wait_for(task)
    except BaseException:
        task.cancel()
        wait_for(task)
        raise
    return task.result()


def _run_nested(task: asyncio.Task[Value]) -> None:
    while not task.done():
        task.get_loop()._run_once()  # type: ignore[attr-defined]


@contextlib.contextmanager
def _stepped_out_of(loop: Any) -> Iterator[None]:
    """Sets aside the task that is running, and the callbacks that the loop is about to run, until the block ends."""
    outer, waiting = asyncio.current_task(loop), collections.deque(loop._ready)
    for _ in waiting:
        loop._ready.popleft()
    if outer:
        asyncio.tasks._leave_task(loop, outer)
    try:
        yield
    finally:
        if outer:
            asyncio.tasks._enter_task(loop, outer)
        loop._ready.extendleft(reversed(waiting))
