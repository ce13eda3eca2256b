"""Finds when a GPU really reached each point of the program, on the host's clock.

The host only queues a GPU's work. A CUDA event in that queue says when the work before it was done. Events are read
later, so nothing waits for them, and whatever depends on them waits in the same queue, in order.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from greenprof._util.clocks import Clock
from greenprof.torch_utils import devices

if TYPE_CHECKING:
    from torch.cuda import Event

_STREAMS_IN_POOL = 32


class Mark:
    """A point of the program. Once it has been read, `at` is when both the host and the GPUs had reached it."""

    __slots__ = ("at", "events", "host_at")

    def __init__(self, now: float) -> None:
        self.at = self.host_at = now
        self.events: list[tuple[_Device, Event]] = []


class GpuTimeline:
    """A queue of marks on the GPUs, and of the actions that wait for their times."""

    def __init__(self, clock: Clock) -> None:
        self.is_in_use = False
        self.cost_s = 0.0  # the host's time in recording events and reading them
        self.marks = 0
        self._clock = clock
        self._devices: dict[int, _Device] = {}
        self._latest_index: int | None = None
        self._queue: deque[Mark | Callable[[], None]] = deque()
        self._reading = threading.Lock()

    def mark_all(self) -> Mark:
        """Puts a mark on every GPU that the process uses."""
        return self._mark(devices.cuda_devices_in_use())

    def mark(self, index: int | None) -> Mark:
        """Puts a mark on one GPU, by default the latest. Where work moves on to another, the mark is on both."""
        latest = self._latest_index
        if index is None and latest is None:
            return self.mark_all()
        self._latest_index = latest if index is None else index
        return self._mark({number for number in (latest, index) if number is not None})

    def then(self, action: Callable[[], None]) -> None:
        """Runs `action` once every mark so far has been read."""
        if self.is_in_use:
            self._queue.append(action)
        else:
            action()

    def at_this_point(self, action: Callable[[float], None]) -> None:
        """Calls `action` with the time at which both the host and the GPUs have come this far."""
        mark = self.mark_all()
        self.then(lambda: action(mark.at))
        self.read()

    def read(self, *, wait: bool = False) -> None:
        """Reads the marks that the GPUs have reached, or with `wait` all of them, and runs the actions between."""
        if not self._queue or not devices.can_record_events() or not self._reading.acquire(blocking=wait):
            return
        began_at = self._clock.now()
        try:
            while self._queue and self._is_ready(self._queue[0], wait):
                item = self._queue.popleft()
                if isinstance(item, Mark):
                    times = [device.time_of(event, item.at, self._clock.now()) for device, event in item.events]
                    item.at, item.events = max(times), []
                else:
                    item()
        finally:
            self._reading.release()
        self.cost_s += 0.0 if wait else self._clock.now() - began_at

    def now(self) -> float:
        return self._clock.now()

    def cost_per_mark_s(self) -> float:
        """Gives what a mark has cost the host so far, with its reading and the tracer's work round it."""
        return self.cost_s / (self.marks or 1)

    def backlog_s(self) -> float:
        """Gives how long the oldest mark that the GPUs have not reached has been waiting."""
        self.read()
        with contextlib.suppress(IndexError):  # another thread may empty the queue
            if isinstance(oldest := self._queue[0], Mark):
                return self._clock.now() - oldest.at
        return 0.0

    def has_reached(self, mark: Mark) -> bool:
        return devices.can_record_events() and self._is_ready(mark, False)

    def _is_ready(self, item: Mark | Callable[[], None], wait: bool) -> bool:
        return not isinstance(item, Mark) or all(device.has_reached(event, wait=wait) for device, event in item.events)

    def _mark(self, indexes: Iterable[int]) -> Mark:
        mark = Mark(self._clock.now())
        for index in indexes if devices.can_record_events() else ():
            if index not in self._devices:
                self._devices.setdefault(index, _Device(index, self._clock))
            device = self._devices[index]
            mark.events.append((device, device.record()))
        if mark.events:
            self.is_in_use, self.marks = True, self.marks + 1
            self._queue.append(mark)
            self.cost_s += self._clock.now() - mark.at
        return mark


class _Device:
    """Records one GPU's events, and turns them into times on the host's clock.

    Each event is timed from the one before, because CUDA gives a long interval with too few digits.
    """

    def __init__(self, index: int, clock: Clock) -> None:
        self._cuda, self._index = devices.cuda(), index
        self._spare: list[Event] = []
        # An event on an idle stream ties this GPU's clock to the host's. Streams come from a pool that the user shares.
        streams = (self._cuda.Stream(index) for _ in range(_STREAMS_IN_POOL))
        idle = next((stream for stream in streams if stream.query()), self._cuda.current_stream(index))
        self._latest = self._cuda.Event(enable_timing=True)
        self._latest.record(idle)
        self._latest_at = clock.now()

    def record(self) -> Event:
        try:
            event = self._spare.pop()
        except IndexError:
            event = self._cuda.Event(enable_timing=True)
        event.record(self._cuda.current_stream(self._index))
        return event

    def has_reached(self, event: Event, *, wait: bool) -> bool:
        if wait:
            self._latest.synchronize()
            event.synchronize()
        return event.query() and self._latest.query()

    def time_of(self, event: Event, recorded_at: float, now: float) -> float:
        """Gives when an event happened. The clocks drift, so that is kept between its recording and its reading."""
        at = self._latest_at + self._latest.elapsed_time(event) / 1e3
        self._spare.append(self._latest)
        self._latest, self._latest_at = event, min(max(at, recorded_at), now)
        return self._latest_at
