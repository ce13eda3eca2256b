"""`register_sensor()` adds a user's own meter to the sensors."""

import functools
import numbers
import os
import threading
from collections.abc import Callable

from greenprof.energy.sensors.protocol import Domain, Part, ReadError
from greenprof.errors import ArgumentError
from greenprof.system.device_thread import HANG_S, HUNG

_SCOPES = {"machine": "the whole machine, not this process alone", "extra": "a device of its own"}
_domains: dict[str, Domain] = {}


def register_sensor(sensor: object) -> Callable[[], None]:
    """Reads your own meter in later measurements, in place of any with its name. It gives a function that removes it.

    sensor: an object with a `name`, and `watts()`, or `joules()` as a running total, or both. `period_s` says how often
        its reading changes. It is taken to cover the whole machine, unless `covers = "extra"` adds it to the other
        sensors. A reading above `max_w`, by default 20,000, is a fault.

    >>> class WallMeter:
    ...     name, period_s = "wall", 0.5
    ...
    ...     def watts(self):
    ...         return 180.0  # ask your device here
    >>> remove = gp.register_sensor(WallMeter())
    >>> remove()
    """
    name = getattr(sensor, "name", None)
    covers: Part = getattr(sensor, "covers", "machine")
    joules, watts = (getattr(sensor, method, None) for method in ("joules", "watts"))
    reads = [read for read in (joules, watts) if read is not None]
    if isinstance(sensor, type) or not isinstance(name, str) or not name or not reads or not all(map(callable, reads)):
        raise ArgumentError("A sensor is an object with a `name`, and a method `joules()` or `watts()`.")
    if covers not in tuple(_SCOPES):
        raise ArgumentError(f"A sensor's `covers` must be 'machine' or 'extra', not {covers!r:.40}.")
    period_s, max_w = getattr(sensor, "period_s", 0.1), getattr(sensor, "max_w", 20_000)
    if not all(isinstance(value, numbers.Real) and 0 < float(value) < 1e9 for value in (period_s, max_w)):
        raise ArgumentError("A sensor's period_s and max_w must be numbers above zero.")
    locks: dict[int, threading.Lock] = {}  # by process, since a forked child would inherit one that is held
    joules, watts = (read and functools.partial(_in_turn, read, locks) for read in (joules, watts))
    domain = Domain(
        name, name, covers, _SCOPES[covers], joules, watts, float(period_s), max_w=float(max_w), source=object()
    )
    _domains[name] = domain

    def remove() -> None:
        if _domains.get(name) is domain:
            del _domains[name]

    return remove


class Custom:
    """The sensor that stands for all the meters that the user has registered."""

    name = "registered"

    def domains(self) -> list[Domain]:
        return list(_domains.values())


def _in_turn(read: Callable[[], float], locks: dict[int, threading.Lock]) -> float:
    """Takes one reading at a time. Profiles may nest, and a meter on a serial port cannot answer two at once."""
    lock = locks.setdefault(os.getpid(), threading.Lock())
    if not lock.acquire(timeout=HANG_S):
        raise ReadError(HUNG)
    try:
        return read()
    finally:
        lock.release()
