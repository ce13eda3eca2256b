"""Runs one load on a server: so many users who each wait for their answer, or requests that arrive at a rate."""

import asyncio
import math
import random
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from greenprof.serving.sender import Sender, Sent, now

_MOST_IN_FLIGHT = 2048
_FAILURES_TO_GIVE_UP = 20
_SHOW_EVERY_S = 0.5


class Load:
    """What the kinds of load share. `measured` leaves out the warm-up, and can be read after an interrupt too."""

    concurrency: int | None = None
    rate: float | None = None

    def __init__(self, sender: Sender, seconds: float) -> None:
        self.measured: list[Sent] = []
        self.warm_up: list[Sent] = []
        self.began_at, self.seconds = now(), seconds
        self._sender = sender

    async def run_showing(self, show: Callable[[float], None]) -> None:
        """Runs the load, and keeps telling `show` what share of its time has passed."""
        task = asyncio.create_task(self._run())
        try:
            while not task.done():
                await asyncio.wait([task], timeout=_SHOW_EVERY_S)
                show(min(1.0, (now() - self.began_at) / self.seconds))
            task.result()
        finally:
            await _cancelled({task})

    async def _run(self) -> None:
        raise NotImplementedError

    def per_s(self, amounts: Iterable[tuple[Sent, float]]) -> float:
        """Gives the rate at which measured requests delivered these amounts, such as their tokens."""
        raise NotImplementedError

    def _is_hopeless(self) -> bool:
        return len(self.measured) >= _FAILURES_TO_GIVE_UP and all(one.error for one in self.measured)


class Users(Load):
    """Users who each send their next request as soon as the last is answered. Each one's first is a warm-up."""

    def __init__(self, sender: Sender, seconds: float, users: int, most_requests: float = math.inf) -> None:
        super().__init__(sender, seconds)
        self.concurrency = self._users = users
        self._most_each = most_requests / users
        self._user_of: dict[int, int] = {}  # by the `id` of a request
        self._busy_s = [0.0] * users

    async def _run(self) -> None:
        self.began_at = now()
        await _all_of(self._user(number) for number in range(self._users))

    def per_s(self, amounts: Iterable[tuple[Sent, float]]) -> float:
        """Adds up the users' own rates, so that it does not matter that they start and end at different times."""
        return sum(amount / self._busy_s[self._user_of[id(one)]] for one, amount in amounts)

    async def _user(self, number: int) -> None:
        self.warm_up.append(await self._sender.send(now()))
        began_at, count = now(), 1
        while count == 1 or (now() < self.began_at + self.seconds and count + 1 <= self._most_each):
            self.measured.append(one := await self._sender.send(now()))
            self._user_of[id(one)], self._busy_s[number] = number, now() - began_at
            count += 1
            if self._is_hopeless():
                return
            await asyncio.sleep(0)  # an answer that came without any wait must not shut out the other users


class Arrivals(Load):
    """Requests that arrive at random, as in a Poisson process, whether or not earlier ones have been answered."""

    def __init__(self, sender: Sender, seconds: float, rate: float) -> None:
        super().__init__(sender, seconds)
        self.rate, self._count = rate, max(1, round(rate * seconds))
        self._spread_s = self._count / rate

    async def _run(self) -> None:
        # Given their number, Poisson arrivals are uniform. Fixing the number keeps the rate exact in a short run.
        draw, room = random.Random(0), asyncio.Semaphore(_MOST_IN_FLIGHT)
        offsets = sorted(draw.uniform(0, self._spread_s) for _ in range(self._count))

        async def send(due_at: float) -> None:
            self.measured.append(await self._sender.send(due_at))
            room.release()

        self.began_at, pending = now(), set[asyncio.Task[None]]()
        try:
            for offset in offsets:
                await asyncio.sleep(self.began_at + offset - now())
                await room.acquire()
                if self._is_hopeless():
                    break
                pending.add(task := asyncio.create_task(send(self.began_at + offset)))
                task.add_done_callback(pending.discard)
            await asyncio.gather(*pending)
        finally:
            await _cancelled(pending)

    def per_s(self, amounts: Iterable[tuple[Sent, float]]) -> float:
        """Divides by the time of the arrivals, or by longer if a queue had built up by their end."""
        quickest_s = min(one.ended_at - one.due_at for one in self.measured if not one.error)
        span_s = max(one.ended_at for one in self.measured if not one.error) - self.began_at - quickest_s
        return sum(amount for _, amount in amounts) / max(span_s, self._spread_s * len(self.measured) / self._count)


async def _all_of(work: Iterable[Coroutine[Any, Any, None]]) -> None:
    tasks = set(map(asyncio.create_task, work))
    try:
        await asyncio.gather(*tasks)
    finally:
        await _cancelled(tasks)


async def _cancelled(tasks: set[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
