"""The sensors' self-test: it records every sensor at rest and under load, and then judges that trace.

Judging reads no sensor, so a saved trace gives the same lines on any machine.
"""

import contextlib
import functools
import hashlib
import importlib.util
import itertools
import json
import math
import statistics
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from greenprof._util.clocks import Clock
from greenprof._util.files import FileKind, read_text
from greenprof.energy.counters import MIN_UPDATES, EnergyCounter, Tick
from greenprof.energy.sensors.protocol import Domain, ReadError, checked_reading
from greenprof.energy.sensors.registry import all_domains
from greenprof.energy.tick_to_tick import fit_schedule
from greenprof.energy.update_periods import WATCH_S
from greenprof.errors import FileError
from greenprof.results.loading import is_plain
from greenprof.results.records import Facts, plain, record
from greenprof.results.units import quantity
from greenprof.system.device_thread import HUNG, DeviceThread
from greenprof.system.machine import describe_system, usable_cores

_FORMAT, _VERSION = "greenprof sensor trace", 1
_FILE = FileKind("a trace from `system-info --check --output`", 20_000_000, lambda start: f'"{_FORMAT}"' in start)


IDLE_S, LOAD_S = 7.0, 9.0  # each holds three ticks of the slowest counters that are known
_GAP_UNDER_LOAD_S = 0.05


_HASHED_BYTES = 1 << 22  # hashing loads a core without holding the GIL, which the sensors' threads need


_Outcome = Literal["pass", "fail", "skip"]
_Finding = tuple[_Outcome, str]

_SETTLING_S = 1.5  # power may be a mean over a second, and a device takes a moment to follow its load
_SLOWEST_READ_S = 0.02
_LEAST_RISE, _AGREEMENT = 1.1, 0.1
_MOST_FAILURES = 0.01


@record
class Readings:
    """The readings of a counter in joules, or of power in watts. Times count from the start of the check."""

    times_s: Sequence[float] = ()
    costs_s: Sequence[float] = ()
    values: Sequence[float] = ()
    failures: int = 0
    reason: str | None = None  # of the latest failure
    fix: str | None = None

    def __post_init__(self) -> None:
        if not len(self.times_s) == len(self.costs_s) == len(self.values):
            raise ValueError("a sensor's times, costs and values differ in number")

    def pairs(self) -> Iterator[tuple[float, float]]:
        return zip(self.times_s, self.values, strict=True)


@record
class SensorTrace:
    """All that was read from one domain."""

    sensor: str
    domain: str
    part: str
    is_counted: bool
    is_loaded: bool  # the check's load ran on it
    may_rest: bool = False
    wrap_j: float | None = None
    joules: Readings
    watts: Readings


@record
class CrossCheck:
    """One of greenprof's figures beside an independent reading."""

    device: str
    what: str
    unit: str = ""
    ours: float | None = None
    theirs: float | None = None
    method: str  # how the independent reading was taken, or why there is none
    tolerance: float = 0.0


@record
class CheckTrace:
    """The raw readings of a whole self-test, as `--output` saves them."""

    system: Facts
    load_from_s: float
    load_until_s: float
    sensors: Sequence[SensorTrace]
    cross_checks: Sequence[CrossCheck] = ()


class CheckLine(NamedTuple):
    """The outcome of one check of one sensor or device."""

    subject: str
    check: str
    outcome: _Outcome
    reason: str


def trace_as_json(trace: CheckTrace) -> str:
    return json.dumps({"format": _FORMAT, "format_version": _VERSION} | plain(trace)) + "\n"


def read_trace(path: Path) -> CheckTrace:
    import pydantic

    text = read_text(path, _FILE)
    try:
        content = json.loads(text)
        if content["format"] == _FORMAT and content["format_version"] <= _VERSION:
            if not is_plain(content["system"]):
                raise ValueError("its system cannot be saved again")
            return pydantic.TypeAdapter(CheckTrace).validate_python(content)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise FileError(f"{path} is damaged, or is not a trace from `system-info --check --output`.") from error
    raise FileError(f"{path} is not a trace from `system-info --check --output`, or is from a newer greenprof.")


class _SensorLog:
    """Takes and keeps the readings of one counter, or of one power sensor."""

    def __init__(self, read: Callable[[], float] | None, problem: ReadError | None, now: Callable[[], float]) -> None:
        self._read, self._now, self._problem = read, now, problem
        self.rows: list[tuple[float, float, float]] = []  # each reading's time, cost and value
        self._failures = 0

    def take(self) -> None:
        if self._read is None:
            return
        asked_s = self._now()
        value = checked_reading(self._read)
        if isinstance(value, ReadError):
            self.fail(value.reason, value.fix)
        else:
            self.rows.append((asked_s, self._now() - asked_s, value))

    def fail(self, reason: str, fix: str | None = None) -> None:
        self._problem = ReadError(reason, fix)
        self._failures += 1

    def readings(self) -> Readings:
        rows, problem = self.rows[:], self._problem
        return Readings(
            times_s=[round(row[0], 6) for row in rows],
            costs_s=[round(row[1], 7) for row in rows],
            values=[row[2] for row in rows],
            failures=self._failures,
            reason=problem.reason if problem else None,
            fix=problem.fix if problem else None,
        )


def record_trace(clock: Clock, gpu_loads: Sequence[Callable[[], object]]) -> CheckTrace:
    """Reads every sensor at rest and then under load. With no sensor to read, it does not wait."""
    began, domains = clock.now(), all_domains()

    def now() -> float:
        return clock.now() - began

    logs = [(_SensorLog(one.joules, one.problem, now), _SensorLog(one.watts, one.problem, now)) for one in domains]
    by_device: dict[object, list[_SensorLog]] = defaultdict(list)
    for number, domain in enumerate(domains):
        by_device[domain.read_with or number] += logs[number]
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
        if any(log.rows for pair in logs for log in pair):
            load_from_s = read_for(IDLE_S, WATCH_S)
            cpu_loads = [functools.partial(hashlib.sha256, bytes(_HASHED_BYTES))] * usable_cores()
            with _running([*cpu_loads, *gpu_loads]):
                load_until_s = read_for(LOAD_S, _GAP_UNDER_LOAD_S)
        for thread, own in threads.items():
            if not thread.wait():
                for log in own:
                    log.fail(HUNG, "Check the device's driver.")
    finally:
        for thread in threads:
            thread.close()
    return CheckTrace(
        system=describe_system(),
        load_from_s=load_from_s,
        load_until_s=load_until_s,
        sensors=[_trace_of(one, *pair, bool(gpu_loads)) for one, pair in zip(domains, logs, strict=True)],
    )


def _take_each(logs: list[_SensorLog]) -> None:
    for log in logs:
        log.take()


def _trace_of(domain: Domain, joules: _SensorLog, watts: _SensorLog, has_gpu_load: bool) -> SensorTrace:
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


def cuda_devices() -> list[str]:
    if importlib.util.find_spec("torch") is None:
        return []
    import torch

    return [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []


def gpu_load(device: str) -> Callable[[], object]:
    """Gives a load for a GPU. It runs once here, so that a failure and CUDA's start-up come before the test."""
    import torch

    matrix = torch.randn(4096, 4096, device=device)

    def multiply() -> Any:
        for _ in range(8):
            product = matrix @ matrix
        return product[0, 0].item()  # this waits for the GPU

    multiply()
    return multiply


@contextlib.contextmanager
def _running(loads: list[Callable[[], object]]) -> Iterator[None]:
    """Repeats each load in a thread of its own until the block ends."""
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


def judge(trace: CheckTrace) -> list[CheckLine]:
    """Gives a line for each check of each sensor that goes into the total, and for each cross-check."""
    counted = [sensor for sensor in trace.sensors if sensor.is_counted]
    any_works = any(sensor.joules.values or sensor.watts.values for sensor in counted)
    lines = [
        CheckLine(f"{sensor.sensor} {sensor.domain}", check, *finding)
        for sensor in counted
        for check, finding in _findings(sensor, trace, any_works)
    ]
    return lines + [CheckLine(one.device, one.what, *_check_against_other(one)) for one in trace.cross_checks]


def _findings(sensor: SensorTrace, trace: CheckTrace, any_works: bool) -> Iterator[tuple[str, _Finding]]:
    readings = sensor.joules if sensor.joules.values else sensor.watts
    if not readings.values:
        # Hardware that has no sensor is no fault, unless that leaves nothing to measure with.
        failed = next((one for one in (sensor.joules, sensor.watts) if one.failures), None)
        told = failed or readings
        yield "reads", ("skip" if any_works and not failed else "fail", f"{told.reason} {told.fix or ''}".strip())
        return
    yield "reads", _check_reads(sensor, readings)
    yield "period", _check_period(sensor, trace)
    yield "cost", _check_cost(sensor, trace)
    yield "responds", _check_responds(sensor, trace)
    yield "agrees", _check_agrees(sensor, trace)


def _check_reads(sensor: SensorTrace, readings: Readings) -> _Finding:
    count = len(readings.values) + readings.failures
    if readings.failures > _MOST_FAILURES * count or (readings.failures and readings.fix):
        cause = f"{readings.reason} {readings.fix or ''}".strip()
        return "fail", f"{readings.failures:,} of {count:,} readings failed. {cause}"
    if any(step_j < 0 for _, step_j in _steps(sensor)):
        return "fail", "The counter stepped back, so it was reset or its range is unknown."
    what = "the counter" if sensor.joules.values else "power, which is integrated because there is no counter,"
    return "pass", f"{len(readings.values):,} readings of {what} worked."


def _check_period(sensor: SensorTrace, trace: CheckTrace) -> _Finding:
    if not sensor.joules.values:
        return "skip", "There is no counter, and steady power need not change."
    ticks = [tick for tick, _ in _steps(sensor)]
    at_rest = [tick for tick in ticks if tick.at < trace.load_from_s]
    found = fit_schedule(at_rest) or fit_schedule(ticks)
    if sensor.may_rest:
        return "skip", "This part powers down, so its counter may stand still."
    if found is None:
        changes = f"{len(ticks)} times in {quantity(trace.load_until_s, 's')}"
        return "fail", f"The counter changed {changes}, so it is stuck. Check the device's driver."
    if stalled_s := _stalled_s(sensor, found.period_s):
        return "fail", f"The counter stood still for {quantity(stalled_s, 's')}, and did not make up for that."
    period = quantity(found.period_s, "s")
    if len(at_rest) > 0.8 * sum(time_s < trace.load_from_s for time_s in sensor.joules.times_s):
        return "pass", f"The counter changed at every reading, so it updates at least every {period}."
    shortest = quantity(MIN_UPDATES * found.period_s, "s")
    return "pass", f"The counter updates every {period}, so a block must last {shortest} to get a figure."


def _check_cost(sensor: SensorTrace, trace: CheckTrace) -> _Finding:
    cost_s = sum(_cost_at_rest_s(readings, trace) for readings in (sensor.joules, sensor.watts))
    cost, gap = quantity(cost_s, "s"), quantity(100 * cost_s, "s")
    if cost_s > _SLOWEST_READ_S:
        return "fail", f"A reading takes {cost}, so it can be read only every {gap} within 1% of the time."
    return "pass", f"A reading takes {cost}, so one every {gap} is 1% of the time."


def _cost_at_rest_s(readings: Readings, trace: CheckTrace) -> float:
    costs_s = [cost_s for at, cost_s in zip(readings.times_s, readings.costs_s, strict=True) if at <= trace.load_from_s]
    return statistics.median(costs_s) if costs_s else 0.0


def _check_responds(sensor: SensorTrace, trace: CheckTrace) -> _Finding:
    if not sensor.is_loaded:
        fix = " Install torch with CUDA or ROCm to load it." if sensor.sensor in ("nvml", "amdsmi") else ""
        return "skip", f"The check puts no known load on this part.{fix}"
    mean_w = _counted_w if sensor.joules.values else _read_w
    idle_w = mean_w(sensor, -_SETTLING_S, trace.load_from_s)
    load_w = mean_w(sensor, trace.load_from_s, trace.load_until_s)
    if idle_w is None or load_w is None:
        return "fail", "It changed too seldom to give the power at rest and under load."
    figures = f"It read {quantity(idle_w, 'W')} at rest and {quantity(load_w, 'W')} under load"
    if load_w > _LEAST_RISE * idle_w:
        return "pass", f"{figures}."
    return "fail", f"{figures}, which is no clear rise. Stop other work on this machine, and check again."


def _check_agrees(sensor: SensorTrace, trace: CheckTrace) -> _Finding:
    if not sensor.joules.values or not sensor.watts.values:
        return "skip", f"It has no {'power reading' if sensor.joules.values else 'counter'} to compare with."
    counted_w, read_w = (mean_w(sensor, trace.load_from_s, trace.load_until_s) for mean_w in (_counted_w, _read_w))
    if not counted_w or not read_w:
        return "fail", "Under load, the counter or the power did not move."
    apart = abs(counted_w - read_w) / max(counted_w, read_w)
    figures = f"The counter gives {quantity(counted_w, 'W')} and the power readings {quantity(read_w, 'W')}"
    if apart <= _AGREEMENT:
        return "pass", f"{figures}, which is {quantity(apart, 'share')} apart."
    return "fail", f"{figures}, which is {quantity(apart, 'share')} apart. One is wrong; a newer driver may mend it."


def _check_against_other(one: CrossCheck) -> _Finding:
    if not one.theirs:
        return "fail", one.method
    ours = "no figure" if one.ours is None else quantity(one.ours, one.unit)
    figures = f"greenprof gives {ours}, against {quantity(one.theirs, one.unit)} from {one.method}."
    if one.ours is not None and abs(one.ours / one.theirs - 1) <= one.tolerance:
        return "pass", figures
    return "fail", f"{figures} They should be within {one.tolerance:.0%}."


def _steps(sensor: SensorTrace) -> list[tuple[Tick, float]]:
    """Gives each change of the counter, with its joules."""
    steps = []
    for (before_s, before_j), (after_s, after_j) in itertools.pairwise(sensor.joules.pairs()):
        if step_j := after_j - before_j:
            has_wrapped = sensor.wrap_j and step_j < -sensor.wrap_j / 2
            tick = Tick((before_s + after_s) / 2, (after_s - before_s) / 2)
            steps.append((tick, step_j + (sensor.wrap_j or 0.0) if has_wrapped else step_j))
    return steps


def _stalled_s(sensor: SensorTrace, period_s: float) -> float:
    """Gives the time for which the meter would take the counter to have stalled."""
    domain = Domain(sensor.sensor, sensor.domain, "other", "", wrap_j=sensor.wrap_j, max_w=math.inf)
    counter = EnergyCounter(domain, sensor.joules.times_s[0], period_s)
    for time_s, joules in sensor.joules.pairs():
        counter.add(time_s, joules)
    return counter.stalled_s()


def _counted_w(sensor: SensorTrace, since_s: float, until_s: float) -> float | None:
    """Gives the counter's mean power from one tick to a later one, once the device has settled."""
    steps = [(tick, step_j) for tick, step_j in _steps(sensor) if since_s + _SETTLING_S <= tick.at <= until_s]
    if len(steps) < 2 or (span_s := steps[-1][0].at - steps[0][0].at) <= 0:
        return None
    return sum(step_j for _, step_j in steps[1:]) / span_s


def _read_w(sensor: SensorTrace, since_s: float, until_s: float) -> float | None:
    powers_w = [watts for at, watts in sensor.watts.pairs() if since_s + _SETTLING_S <= at <= until_s]
    return statistics.fmean(powers_w) if powers_w else None
