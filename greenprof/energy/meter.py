"""Reads every energy sensor over a window, each device in a thread of its own and as often as its cost allows."""

import dataclasses
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from greenprof._util.clocks import Clock
from greenprof.energy.counters import MIN_UPDATES
from greenprof.energy.domain_meter import DomainMeter
from greenprof.energy.sensors.protocol import Domain, DomainKey, ReadError
from greenprof.energy.sensors.registry import all_domains
from greenprof.energy.tick_to_tick import TickSchedule
from greenprof.results.records.energy import EnergyRow, EnergyUse
from greenprof.system.device_thread import HUNG, DeviceThread, Pace

_PROMPT_S, _LONGEST_CONFIRMATION_S = 0.05, 0.15
_POWER_GAPS_S = (0.07, 1.0)  # power keeps no record, so it is read in good time whatever that costs
_LONGEST_GAP_S = 30.0  # well before a counter can wrap
_UNATTENDED_GAP_S = 1.0
_WEIGHT, _STEADY_WEIGHT = 3, 5  # against readings of memory and utilisation, on which no figure of energy rests


class Steady(NamedTuple):
    """Says that the same work is repeated throughout a window, so that slow counters are read from tick to tick."""

    schedules: Mapping[DomainKey, TickSchedule]
    longest_gap_s: float  # between two readings, so that the shortest window holds three
    call_s: float = 0.0  # how long one repetition takes


class EnergyMeter:
    """Measures the energy of all domains from `start` to `close`. `is_attended` promises regular calls of `poll`."""

    def __init__(self, clock: Clock, steady: Steady | None = None, *, is_attended: bool = True) -> None:
        self._clock, self._steady, self._is_attended = clock, steady, is_attended
        schedules = steady.schedules if steady else {}
        self.meters = [
            DomainMeter(domain, clock, schedules.get(domain.key), steady.call_s if steady else None)
            for domain in all_domains()
        ]
        self.readers: list[DeviceReader] = []
        self.gaps_s: dict[DomainKey, float] = {}  # between readings, as their cost set them by the end
        self._mirrors = Mirrors(self.meters)

    @property
    def cpu_s(self) -> float:
        """The CPU time that the reading itself has taken."""
        return sum(reader.thread.cpu_s for reader in self.readers)

    def start(self) -> None:
        longest_gap_s = self._steady.longest_gap_s if self._steady else math.inf
        for meters in self._by_device():
            self.readers.append(DeviceReader(meters, self._clock, longest_gap_s, is_attended=self._is_attended))
        began = self._clock.now()
        _run_on_each(self.readers, DeviceReader.start)
        if self._clock.now() - began > _PROMPT_S:  # the others would count the time spent waiting for a slow one
            prompt = [reader for reader in self.readers if reader.meters[-1].answered_at - began < _PROMPT_S]
            _run_on_each(prompt, DeviceReader.start)

    def poll(self) -> None:
        """Asks for the readings that are due, and waits for none."""
        if all(reader.thread.is_free for reader in self.readers if reader.meters[0].domain.may_mirror):
            self._mirrors.compare()
        for reader in self.readers:
            reader.poll()

    def close(self) -> None:
        try:
            self.gaps_s = {meter.domain.key: one.pace.gap_s() for one in self.readers for meter in one.meters}
            _run_on_each(self.readers, DeviceReader.finish)
            for reader in self.readers:
                reader.give_up_on_unread()
            self._confirm_periods()
        finally:
            for reader in self.readers:
                reader.close()
        self._mirrors.compare()

    def powers_w(self) -> tuple[dict[str, float], float | None]:
        """Gives each domain's power now, and their total."""
        mirrors = self._mirrors.originals()
        known = {m: watts for m in self.meters if m not in mirrors and (watts := m.power_w()) is not None}
        return {meter.domain.name: watts for meter, watts in known.items()}, total_power_w(known)

    def use(self, wall_s: float) -> EnergyUse:
        """Gives each domain's energy and their total."""
        return total_energy({meter: meter.row(wall_s) for meter in self.meters}, self._mirrors.originals())

    def domain_called(self, sensor: str, name: str) -> Domain:
        return next(meter.domain for meter in self.meters if (meter.domain.sensor, meter.domain.name) == (sensor, name))

    def covers_cpu(self, wall_s: float) -> bool:
        """Says whether a sensor measures the CPU, or would in a longer window, so that no estimate is needed."""
        return any(
            meter.is_too_short(wall_s) or meter.row(wall_s).counted
            for meter in self.meters
            if meter.domain.part == "cpu" or (meter.domain.part == "machine" and meter.domain.overlap is None)
        )

    def _confirm_periods(self) -> None:
        """Watches counters a little longer, if they were read too seldom to show their period."""
        for _ in range(5):  # a change, an update that is held back, and three changes in a row
            if unsure := [one for one in self.readers if one.thread.is_free and one.meters[0].is_period_unconfirmed()]:
                expected_s = max(reader.meters[0].domain.period_s for reader in unsure)
                self._clock.sleep(min(1.25 * expected_s, _LONGEST_CONFIRMATION_S))
                _run_on_each(unsure, lambda reader: reader.ask(DomainMeter.confirm_period))

    def _by_device(self) -> list[list[DomainMeter]]:
        devices: dict[object, list[DomainMeter]] = defaultdict(list)
        for meter in self.meters:
            if meter.domain.joules or meter.domain.watts:
                together = devices[meter.domain.read_with or meter]
                if together and meter.domain.may_rest:
                    meter.tick_with(together[0])
                together.append(meter)
        return list(devices.values())


class DeviceReader:
    """Decides when one device is read. `meters` are the domains that one reading of it serves."""

    def __init__(self, meters: Sequence[DomainMeter], clock: Clock, longest_gap_s: float, *, is_attended: bool) -> None:
        weight = _WEIGHT if is_attended else 1
        if any(meter.schedule for meter in meters):
            weight = _STEADY_WEIGHT
        self.meters, self.pace = meters, Pace(clock, weight)
        self._clock, self._longest_gap_s, self._is_attended = clock, longest_gap_s, is_attended
        self._is_started, self._phase = False, 0.0
        self.thread = DeviceThread(meters[0].domain.sensor, clock, self._poll_if_due, self._wait_s)

    def start(self) -> None:
        self.ask(DomainMeter.start)
        self._is_started = True

    def poll(self) -> None:
        if self.thread.is_free and not self._aligned_meter() and self.pace.has_waited(self._gap_s()):
            self.ask(DomainMeter.poll)

    def poll_counters_now(self) -> None:
        """Reads the counters whatever that costs, to learn when they tick while no work is being timed."""
        if self.thread.is_free:
            self.thread.ask(functools.partial(self._on_each, DomainMeter.poll_counter))

    def finish(self) -> None:
        self._is_started = False
        self.ask(DomainMeter.close)

    def give_up_on_unread(self) -> None:
        """Closes the meters that `finish` could not."""
        failure = self.thread.failure if self.thread.is_free else None
        for meter in self.meters:
            meter.give_up(
                ReadError(f"A reading failed ({failure})." if failure else HUNG, "Check the device's driver.")
            )

    def close(self) -> None:
        self.pace.close()
        self.thread.close()

    def ask(self, job: Callable[[DomainMeter], None]) -> None:
        self.thread.ask(functools.partial(self._timed, job))

    def _timed(self, job: Callable[[DomainMeter], None]) -> None:
        self.pace.timed(functools.partial(self._on_each, job))

    def _on_each(self, job: Callable[[DomainMeter], None]) -> None:
        for meter in self.meters:
            job(meter)

    def _poll_if_due(self) -> None:
        if self._aligned_meter() or self.pace.has_waited(self._gap_s()):
            self._timed(DomainMeter.poll)

    def _aligned_meter(self) -> DomainMeter | None:
        """Gives the meter whose counter is read between its ticks."""
        return next((meter for meter in self.meters if meter.follows_ticks), None)

    def _wait_s(self) -> float | None:
        """Gives the time until the thread reads without being asked."""
        if not self._is_started:
            return None
        now, gap_s = self._clock.now(), self._gap_s()
        if (meter := self._aligned_meter()) and meter.aligned:
            return meter.aligned.next_time(now, min(gap_s, self._longest_gap_s)) - now
        if self._is_attended and not any(meter.domain.watts for meter in self.meters):
            return None  # each waking takes the GIL, so the sampling thread's are enough
        self._phase = (self._phase + 0.618) % 1  # the gap varies, or it could fall into step with a loop
        return max(self.pace.read_at + max(gap_s, _POWER_GAPS_S[0]) * (1 + 0.6 * self._phase) - now, 0.001)

    def _gap_s(self) -> float:
        gap_s = max(self.pace.gap_s(), min(meter.domain.period_s for meter in self.meters) / 2)
        if any(meter.depends_on_power for meter in self.meters):
            return min(gap_s, _POWER_GAPS_S[1])
        return min(gap_s if self._is_attended else max(gap_s, _UNATTENDED_GAP_S), _LONGEST_GAP_S)


def _run_on_each(readers: list[DeviceReader], job: Callable[[DeviceReader], None]) -> None:
    """Runs a job on all devices at once, and waits for those that do not hang."""
    for reader in readers:
        job(reader)
    for reader in readers:
        reader.thread.wait()


class Mirrors:
    """Finds counters that a CPU shows under several names. Names cannot tell, but equal values at every poll can."""

    def __init__(self, meters: Sequence[DomainMeter]) -> None:
        self.suspects = [
            (first, second)
            for first, second in itertools.combinations(meters, 2)
            if first.domain.may_mirror and first.domain.may_mirror == second.domain.may_mirror
        ]
        self._votes: Counter[tuple[DomainMeter, DomainMeter]] = Counter()

    def compare(self) -> None:
        for pair in self.suspects:
            first, second = (meter.counter for meter in pair)
            if first and second and first.energy_j and first.value is not None and second.value is not None:
                apart_s = abs(second.read_at - first.read_at) + MIN_UPDATES * pair[0].domain.period_s
                tolerance_j = first.energy_j / (first.read_at - first.began_at) * apart_s
                self._votes[pair] += 1 if abs(first.value - second.value) <= tolerance_j else -1

    def originals(self) -> dict[DomainMeter, DomainMeter]:
        """Maps each mirror to the meter that it repeats."""
        return {second: first for (first, second), votes in reversed(self._votes.items()) if votes > 0}


def total_power_w(powers_w: Mapping[DomainMeter, float]) -> float | None:
    counted = [meter for meter in powers_w if meter.domain.overlap is None]
    if whole := [meter for meter in counted if meter.domain.part == "machine"]:
        counted = [whole[-1], *(meter for meter in counted if meter.domain.part == "extra")]
    return sum(powers_w[meter] for meter in counted) if counted else None


def total_energy(read: Mapping[DomainMeter, EnergyRow], originals: Mapping[DomainMeter, DomainMeter]) -> EnergyUse:
    """Adds up the domains so that no joule is counted twice, and says of each why it is left out."""
    rows = dict(read)
    left_out = {
        meter: f"It is left out of the total, because it mirrors {original.domain.name}."
        for meter, original in originals.items()
    }
    needed = [meter for meter in rows if meter.domain.overlap is None and meter not in left_out]
    whole = _whole_machine(needed, rows)
    for meter in needed:
        if whole and meter is not whole and meter.domain.part != "extra":
            left_out[meter] = f"It is left out of the total, because {whole.domain.name} covers the whole machine."
        elif not whole and meter.domain.part == "machine":  # it has a gap, so its parts are added up instead
            rows[meter] = dataclasses.replace(rows[meter], counted=False)
    for meter, reason in left_out.items():
        row = rows[meter]
        rows[meter] = dataclasses.replace(row, counted=False, reason=reason if row.status == "measured" else row.reason)
    counted = [row.energy_j or 0.0 for row in rows.values() if row.counted]
    if not counted:
        return EnergyUse(status="unavailable", domains=list(rows.values()))
    is_complete = all(rows[meter].status == "measured" for meter in needed if meter not in left_out)
    return EnergyUse(
        status="measured" if is_complete else "partial", domains=list(rows.values()), energy_j=sum(counted)
    )


def _whole_machine(meters: Sequence[DomainMeter], rows: Mapping[DomainMeter, EnergyRow]) -> DomainMeter | None:
    """Gives the meter that stands for all the parts: one without a gap, or any where no part was read."""
    read = [meter for meter in meters if rows[meter].counted]
    has_parts = any(meter.domain.part not in ("machine", "extra") for meter in read)
    whole = [m for m in read if m.domain.part == "machine" and (rows[m].status == "measured" or not has_parts)]
    return whole[-1] if whole else None
