"""Puts the coroutines that wait back on a sampled stack, which shows only the event loop."""

import sys
import threading
from types import FrameType
from typing import Any

from greenprof._util import stacks
from greenprof._util.stacks import Call

_AWAITS_TASKS = ("_wait", "wait_for", "_wait_for_one", "__aexit__", "_aexit", "join", "get")  # in asyncio
_DEEPEST = 50  # tasks that wait for tasks


class Awaits:
    """Follows the asyncio task that a profile began in, or the one that its block runs with `asyncio.run`."""

    def __init__(self) -> None:
        self._owner = threading.get_ident()
        self._own: Any = None
        self._older: set[Any] = set()
        asyncio = sys.modules.get("asyncio")
        if asyncio and getattr(asyncio, "_get_running_loop", bool)():
            self._own, self._older = asyncio.current_task(), asyncio.all_tasks()

    def completed(self, stack: list[Call], turn: int, waiting: list[FrameType]) -> list[Call]:
        """Gives the stack with the coroutines that wait for what it runs, and adds their frames to `waiting`.

        Where several wait, they take turns.
        """
        is_selecting = stack[0][0].co_name in ("select", "_poll")
        is_in_own_task = self._own is not None and getattr(self._own.get_coro(), "cr_running", True)
        if "asyncio" not in sys.modules or (is_in_own_task and not is_selecting):
            return stack
        depth = next((depth for depth, (code, _, _) in enumerate(stack) if code.co_name == "_run_once"), None)
        if depth is None:
            return stack
        task = self._task_run_by(stack[depth:]) if is_in_own_task or self._own is None else self._own
        if task is None or getattr(task.get_coro(), "cr_running", True):
            return stack
        waiting += _frames_of(task)
        if not is_selecting:
            return [*stack[:depth], *map(stacks.call_of, reversed(waiting)), *stack[depth:]]
        seen = {task}
        while len(seen) < _DEEPEST and waiting and (awaited := self._awaited_by(task, waiting[-1], seen)):
            turn, choice = divmod(turn, len(awaited))
            seen.add(task := awaited[choice])
            waiting += _frames_of(task)
        return [*map(stacks.call_of, reversed(waiting)), *stack[depth:]]

    def _awaited_by(self, task: Any, innermost: FrameType, seen: set[Any]) -> list[Any]:
        """Gives the tasks that a task waits for. `wait` and a `TaskGroup` do not tell, so there it is all new ones."""
        asyncio, waiter = sys.modules["asyncio"], getattr(task, "_fut_waiter", None)
        awaited = getattr(waiter, "_children", [waiter])  # `gather` has children
        if innermost.f_code.co_name in _AWAITS_TASKS and innermost.f_globals.get("__package__") == "asyncio":
            awaited = sorted(asyncio.all_tasks(task.get_loop()) - self._older, key=id)
        return [one for one in awaited if isinstance(one, asyncio.Task) and not one.done() and one not in seen]

    def _task_run_by(self, stack: list[Call]) -> Any:
        call = next((call for call in stack if call[0].co_name == "run_until_complete"), None)
        frame = stacks.find_frame(call, stacks.stack_of(self._owner)) if call else None
        future = stacks.locals_of(frame).get("future") if frame else None
        return future if hasattr(future, "get_coro") else None


def _frames_of(task: Any) -> list[FrameType]:
    """Lists the frames of a task that waits, from the outermost."""
    frames, coroutine = [], task.get_coro()
    while frame := stacks.frame_of(coroutine):
        frames.append(frame)
        coroutine = coroutine.cr_await
    return frames
