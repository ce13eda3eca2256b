"""Reads every energy sensor over a window."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from greenprof.clocks import Clock
from greenprof.energy import overlaps
from greenprof.energy.domain_meter import DomainMeter
from greenprof.energy.domain_row import row_of
from greenprof.energy.reader import Reader
from greenprof.energy.rhythm import Rhythm
from greenprof.energy.sensors.protocol import Domain, DomainKey
from greenprof.energy.sensors.registry import all_domains
from greenprof.results.records.energy import EnergyUse

_PROMPT_S, _LONGEST_LOOK_S = 0.05, 0.15


class Steady(NamedTuple):
    """Says that the same work is repeated throughout a window, so that slow counters are read from tick to tick."""

    rhythms: Mapping[DomainKey, Rhythm]
    longest_gap_s: float  # between two readings, so that the shortest window holds three
    call_s: float = 0.0  # how long one repetition takes


class EnergyMeter:
    """From `start` to `close`, each device is read in a thread of its own. `is_attended` promises calls of `poll`."""

    def __init__(self, clock: Clock, steady: Steady | None = None, *, is_attended: bool = True) -> None:
        self._clock, self._steady, self._is_attended = clock, steady, is_attended
        rhythms = steady.rhythms if steady else {}
        self.meters = [
            DomainMeter(domain, clock, rhythms.get(domain.key), steady.call_s if steady else None)
            for domain in all_domains()
        ]
        self.readers: list[Reader] = []
        self.gaps_s: dict[DomainKey, float] = {}  # between readings, as their cost set them by the end
        self._mirrors = overlaps.Mirrors(self.meters)

    @property
    def cpu_s(self) -> float:
        """What the reading itself has cost."""
        return sum(reader.thread.cpu_s for reader in self.readers)

    def start(self) -> None:
        longest_gap_s = self._steady.longest_gap_s if self._steady else math.inf
        for meters in self._by_device():
            self.readers.append(Reader(meters, self._clock, longest_gap_s, is_attended=self._is_attended))
        began = self._clock.now()
        _run_on_each(self.readers, Reader.start)
        if self._clock.now() - began > _PROMPT_S:  # the others would count the time spent waiting for a slow one
            _run_on_each([one for one in self.readers if one.meters[-1].answered_at - began < _PROMPT_S], Reader.start)

    def poll(self) -> None:
        """Asks for the readings that are due, and waits for none."""
        if all(reader.thread.is_free for reader in self.readers if reader.meters[0].domain.may_mirror):
            self._mirrors.compare()
        for reader in self.readers:
            reader.poll()

    def close(self) -> None:
        self.gaps_s = {meter.domain.key: reader.pace.gap_s() for reader in self.readers for meter in reader.meters}
        try:
            for reader in _run_on_each(self.readers, Reader.finish):
                for meter in reader.meters:
                    meter.give_up()
            self._look_again()
        finally:
            for reader in self.readers:
                reader.close()
        self._mirrors.compare()

    def powers_w(self) -> tuple[dict[str, float], float | None]:
        """Each domain's power now, and their total."""
        mirrors = self._mirrors.originals()
        known = {m: watts for m in self.meters if m not in mirrors and (watts := m.power_w()) is not None}
        return {meter.domain.name: watts for meter, watts in known.items()}, overlaps.total_power_w(known)

    def use(self, wall_s: float) -> EnergyUse:
        return overlaps.total_energy({meter: row_of(meter, wall_s) for meter in self.meters}, self._mirrors.originals())

    def domain_called(self, sensor: str, name: str) -> Domain:
        return next(meter.domain for meter in self.meters if (meter.domain.sensor, meter.domain.name) == (sensor, name))

    def covers_cpu(self, wall_s: float) -> bool:
        return any(
            meter.is_too_short(wall_s) or row_of(meter, wall_s).counted
            for meter in self.meters
            if meter.domain.part == "cpu" or (meter.domain.part == "machine" and meter.domain.overlap is None)
        )

    def _look_again(self) -> None:
        """Work that holds the GIL keeps a counter from being read. How it ticks can still be seen afterwards."""
        for _ in range(2):
            free = (reader for reader in self.readers if reader.thread.is_free)
            if unsure := [reader for reader in free if reader.meters[0].period.was_read_too_seldom()]:
                self._clock.sleep(min(1.25 * max(one.meters[0].domain.period_s for one in unsure), _LONGEST_LOOK_S))
                _run_on_each(unsure, Reader.look_again)

    def _by_device(self) -> list[list[DomainMeter]]:
        devices: dict[object, list[DomainMeter]] = defaultdict(list)
        for meter in self.meters:
            if meter.domain.joules or meter.domain.watts:
                together = devices[meter.domain.read_with or meter]
                if together and meter.domain.may_rest:
                    meter.tick_with(together[0])
                together.append(meter)
        return list(devices.values())


def _run_on_each(readers: list[Reader], job: Callable[[Reader], None]) -> list[Reader]:
    """Gives the readers whose device hangs."""
    for reader in readers:
        job(reader)
    return [reader for reader in readers if not reader.thread.wait()]
