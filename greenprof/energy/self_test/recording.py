"""Reads every sensor at rest and then under load, and keeps each reading."""

import contextlib
import functools
import hashlib
import importlib.util
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from greenprof._util.clocks import Clock
from greenprof.energy.self_test.trace import CheckTrace, Readings, SensorTrace
from greenprof.energy.sensors.protocol import Domain, ReadError, checked_reading
from greenprof.energy.sensors.registry import all_domains
from greenprof.energy.update_periods import WATCH_S
from greenprof.system.device_thread import HUNG, DeviceThread
from greenprof.system.machine import describe_system, usable_cores

IDLE_S, LOAD_S = 7.0, 9.0  # each holds three ticks of the slowest counters that are known
_GAP_UNDER_LOAD_S = 0.05


class _Tape:
    def __init__(self, read: Callable[[], float] | None, problem: ReadError | None, now: Callable[[], float]) -> None:
        self._read, self._now, self._problem = read, now, problem
        self._rows: list[tuple[float, float, float]] = []
        self._failures = 0

    def take(self) -> None:
        if self._read is None:
            return
        asked_s = self._now()
        value = checked_reading(self._read)
        if isinstance(value, ReadError):
            self.fail(value.reason, value.fix)
        else:
            self._rows.append((asked_s, self._now() - asked_s, value))

    def fail(self, reason: str, fix: str | None = None) -> None:
        self._problem = ReadError(reason, fix)
        self._failures += 1

    def readings(self) -> Readings:
        rows, problem = self._rows[:], self._problem
        return Readings(
            times_s=[round(row[0], 6) for row in rows],
            costs_s=[round(row[1], 7) for row in rows],
            values=[row[2] for row in rows],
            failures=self._failures,
            reason=problem.reason if problem else None,
            fix=problem.fix if problem else None,
        )

    @property
    def has_worked(self) -> bool:
        return bool(self._rows)


def record(clock: Clock, gpu_loads: Sequence[Callable[[], object]]) -> CheckTrace:
    """With no sensor to read, it does not wait."""
    began, domains = clock.now(), all_domains()

    def now() -> float:
        return clock.now() - began

    tapes = [(_Tape(one.joules, one.problem, now), _Tape(one.watts, one.problem, now)) for one in domains]
    by_device: dict[object, list[_Tape]] = defaultdict(list)
    for number, domain in enumerate(domains):
        by_device[domain.read_with or number] += tapes[number]
    threads = {DeviceThread("check", clock): own for own in by_device.values()}

    def read_for(seconds: float, gap_s: float) -> float:
        end = now() + seconds
        while True:
            for thread, own in threads.items():
                if thread.is_free:
                    thread.ask(functools.partial(_take_each, own))
            if now() >= end:
                return now()
            clock.sleep(gap_s)

    try:
        load_from_s = load_until_s = read_for(0, 0)
        for thread in threads:
            thread.wait()
        if any(tape.has_worked for pair in tapes for tape in pair):
            load_from_s = read_for(IDLE_S, WATCH_S)
            with running([*on_cpu(), *gpu_loads]):
                load_until_s = read_for(LOAD_S, _GAP_UNDER_LOAD_S)
        for thread, own in threads.items():
            if not thread.wait():
                for tape in own:
                    tape.fail(HUNG, "Check the device's driver.")
    finally:
        for thread in threads:
            thread.close()
    return CheckTrace(
        system=describe_system(),
        load_from_s=load_from_s,
        load_until_s=load_until_s,
        sensors=[_trace_of(one, *pair, bool(gpu_loads)) for one, pair in zip(domains, tapes, strict=True)],
    )


def _take_each(tapes: list[_Tape]) -> None:
    for tape in tapes:
        tape.take()


def _trace_of(domain: Domain, joules: _Tape, watts: _Tape, has_gpu_load: bool) -> SensorTrace:
    is_card = domain.part == "gpu" and domain.sensor in ("nvml", "amdsmi")
    return SensorTrace(
        sensor=domain.sensor,
        domain=domain.name,
        part=domain.part,
        is_counted=domain.overlap is None,
        is_loaded=domain.part in ("cpu", "machine") or (is_card and has_gpu_load),
        may_rest=domain.may_rest,
        wrap_j=domain.wrap_j,
        joules=joules.readings(),
        watts=watts.readings(),
    )


# A known load on every core and every CUDA device. Neither keeps the GIL from the threads that read sensors.

_BLOCK = 1 << 22


def cuda_devices() -> list[str]:
    if importlib.util.find_spec("torch") is None:
        return []
    import torch

    return [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []


def on_cpu() -> list[Callable[[], object]]:
    return [functools.partial(hashlib.sha256, bytes(_BLOCK))] * usable_cores()


def on_gpu(device: str) -> Callable[[], object]:
    """It runs once here, so that a failure shows now, and the start of CUDA is over before the rest is measured."""
    import torch

    matrix = torch.randn(4096, 4096, device=device)

    def multiply() -> Any:
        for _ in range(8):
            product = matrix @ matrix
        return product[0, 0].item()  # this waits for the GPU

    multiply()
    return multiply


@contextlib.contextmanager
def running(loads: list[Callable[[], object]]) -> Iterator[None]:
    done = threading.Event()

    def repeat(load: Callable[[], object]) -> None:
        while not done.is_set():
            load()

    threads = [threading.Thread(target=repeat, args=(load,), name="load", daemon=True) for load in loads]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()
