"""Sends one request through the user's function, whether that is plain or async, and times its answer."""

import asyncio
import contextlib
import contextvars
import inspect
import itertools
import queue
import threading
import time
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import Any, NamedTuple

from greenprof.errors import describe
from greenprof.tracing.streams import Reply, is_async

now = time.perf_counter


class Sent(NamedTuple):
    """One request that has ended."""

    request: int
    due_at: float
    sent_at: float
    ended_at: float
    times: Sequence[float]  # of its first and its last chunk with content
    tokens: int | None
    error: str | None


class Sender:
    """Takes the requests in turn. A plain function runs in threads, so that any number can wait at once."""

    def __init__(self, send: Callable[[Any], object], requests: Sequence[object], timeout_s: float) -> None:
        # A plain function may give a coroutine too, which its first call shows.
        self.is_async = inspect.iscoroutinefunction(send) or inspect.isasyncgenfunction(send)
        self.counts_chunks = False
        self.count = 0
        self.first_errors: dict[str, str] = {}  # by kind
        self._send, self._timeout_s = send, timeout_s
        self._requests = itertools.cycle(enumerate(requests))
        self._threads = _Threads()

    async def send(self, due_at: float) -> Sent:
        (number, request), reply, error = next(self._requests), Reply(now), None
        self.count += 1
        edges: list[float] = []  # read where the call is made, so that handing it to a thread is not timed

        def call() -> object:
            edges.append(now())
            if is_async(answer := self._send(request)):
                return answer
            reply.read(answer)
            edges.append(now())
            return None

        limit = asyncio.timeout(self._timeout_s)
        try:
            async with limit:
                if (answer := call() if self.is_async else await self._threads.run(call)) is not None:
                    self.is_async = True
                    await reply.read_async(answer)
        except Exception as raised:  # the user's client may raise anything
            error = "timeout" if limit.expired() else type(raised).__name__
            late = f"no whole answer came in {self._timeout_s:g} s"
            self.first_errors.setdefault(error, late if limit.expired() else describe(raised))
        finally:
            reply.is_abandoned = True
        if isinstance(reply.status, int) and reply.status >= HTTPStatus.BAD_REQUEST:  # such clients do not raise
            error = f"HTTP {reply.status}"
            self.first_errors.setdefault(error, f"the server answered with {error}")
        self.counts_chunks |= error is None and reply.is_streamed and reply.counted is None
        sent_at, ended_at = [*edges, now(), now()][:2]
        return Sent(number, due_at, sent_at, ended_at, reply.times[:1] + reply.times[1:][-1:], reply.tokens, error)

    def close(self) -> None:
        self._threads.close()


class _Threads:
    """A pool that grows as needed. Unlike Python's own, it lets the process end while a request hangs."""

    def __init__(self) -> None:
        self._idle: list[tuple[threading.Thread, queue.SimpleQueue[Callable[[], None] | None]]] = []
        self._is_closed = False

    async def run(self, call: Callable[[], object]) -> object:
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()
        done: asyncio.Future[tuple[object, BaseException | None]] = loop.create_future()
        thread, inbox = self._idle.pop() if self._idle else self._new()

        def job() -> None:
            try:
                outcome: tuple[object, BaseException | None] = context.run(call), None
            except BaseException as error:
                outcome = None, error
            self._idle.append((thread, inbox))
            if self._is_closed:
                inbox.put(None)
            with contextlib.suppress(RuntimeError):  # the loop has closed since the request timed out
                loop.call_soon_threadsafe(lambda: None if done.done() else done.set_result(outcome))

        inbox.put(job)
        answer, error = await done
        if error:
            raise error
        return answer

    def close(self) -> None:
        self._is_closed = True
        for thread, inbox in list(self._idle):
            inbox.put(None)
            thread.join()

    def _new(self) -> tuple[threading.Thread, "queue.SimpleQueue[Callable[[], None] | None]"]:
        inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

        def work() -> None:
            while job := inbox.get():
                job()

        thread = threading.Thread(target=work, name="greenprof user", daemon=True)
        thread.start()
        return thread, inbox
