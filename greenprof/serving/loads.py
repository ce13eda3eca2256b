"""Runs one load on a server: so many users who each wait for their answer, or requests that arrive at a rate."""

import asyncio
import contextlib
import math
import random
import statistics
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from greenprof.serving.sender import Sender, Sent, now

_MOST_IN_FLIGHT = 2048
_FAILURES_TO_GIVE_UP = 20
_SHOW_EVERY_S = 0.5
_CLEAR_TREND = 2.0  # standard errors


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

    def per_s(self, amount: float) -> float:
        """Gives the rate at which measured requests delivered this amount, such as their tokens."""
        raise NotImplementedError

    def _is_hopeless(self) -> bool:
        return len(self.measured) >= _FAILURES_TO_GIVE_UP and all(one.error for one in self.measured)


class Users(Load):
    """Users who each send their next request as soon as the last is answered. Each one's first is a warm-up."""

    def __init__(self, sender: Sender, seconds: float, users: int, most_requests: float = math.inf) -> None:
        super().__init__(sender, seconds)
        self.concurrency = self._users = users
        self._most_each = most_requests / users
        self._busy_s = [0.0] * users

    async def _run(self) -> None:
        self.began_at = now()
        await _all_of(self._user(number) for number in range(self._users))

    def per_s(self, amount: float) -> float:
        """Divides by the users' mean time, so that it does not matter that they start and end at different moments."""
        return amount / statistics.fmean(filter(None, self._busy_s))

    async def _user(self, number: int) -> None:
        self.warm_up.append(one := await self._sender.send(now()))
        began_at, count = one.ended_at, 1
        while count == 1 or (now() < self.began_at + self.seconds and count + 1 <= self._most_each):
            await asyncio.sleep(0)  # an answer that came without any wait must not shut out the other users
            self.measured.append(one := await self._sender.send(one.ended_at))
            self._busy_s[number] = one.ended_at - began_at
            count += 1
            if self._is_hopeless():
                return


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

    def per_s(self, amount: float) -> float:
        """Divides by the time of the arrivals. Where latency kept rising, a queue grew, and the answers took longer."""
        span_s = self._spread_s * len(self.measured) / self._count
        good = [one for one in self.measured if not one.error]
        arrivals, latencies_s = [one.due_at for one in good], [one.ended_at - one.due_at for one in good]
        with contextlib.suppress(statistics.StatisticsError):  # there are too few, or they are all alike
            if statistics.correlation(arrivals, latencies_s) * math.sqrt(len(good)) > _CLEAR_TREND:
                span_s += (max(arrivals) - min(arrivals)) * statistics.linear_regression(arrivals, latencies_s).slope
        return amount / span_s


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
