"""Reads every energy sensor over a window."""

import dataclasses
from collections.abc import Callable, Mapping

from greenprof.clocks import Clock
from greenprof.energy import overlaps
from greenprof.energy.domain_meter import DomainMeter
from greenprof.energy.sensors.registry import all_domains
from greenprof.results.records.energy import EnergyUse
from greenprof.system.device_thread import DeviceThread

Periods = Mapping[tuple[str, str], float]  # observed update periods, by sensor and domain

TICK_WATCH_S = 0.003
_POWER_WATCH_S = 0.1
_PROMPT_S = 0.05


class EnergyMeter:
    """From `start` to `close`, each domain is read in a thread of its own.

    Give `steady_periods` where the same work is repeated throughout, so that slow counters are read from tick to tick.
    """

    def __init__(self, clock: Clock, steady_periods: Periods | None = None) -> None:
        self._clock = clock
        self.meters = []
        for domain in all_domains():
            if period_s := (steady_periods or {}).get((domain.sensor, domain.name)):
                domain = dataclasses.replace(domain, period_s=period_s)
            self.meters.append(DomainMeter(domain, clock, is_steady=steady_periods is not None))
        self._threads: dict[DomainMeter, DeviceThread] = {}
        self._mirrors = overlaps.Mirrors(self.meters)

    @property
    def cpu_s(self) -> float:
        """What the reading itself has cost."""
        return sum(thread.cpu_s for thread in self._threads.values())

    def start(self) -> None:
        for meter in self.meters:
            if meter.domain.joules or meter.domain.watts:
                self._threads[meter] = self._thread_for(meter)
        began = self._clock.now()
        self._run_on_each(list(self._threads), lambda meter: meter.start)
        if self._clock.now() - began > _PROMPT_S:  # the others would count the time spent waiting for a slow one
            prompt = [meter for meter in self._threads if meter.answered_at - began < _PROMPT_S]
            self._run_on_each(prompt, lambda meter: meter.start)

    def poll(self) -> None:
        """Asks for readings, and waits for none."""
        if all(self._threads[meter].is_free for pair in self._mirrors.suspects for meter in pair):
            self._mirrors.compare()
        for meter, thread in self._threads.items():
            if thread.is_free:
                thread.ask(meter.poll)

    def close(self) -> None:
        try:
            for meter in self._run_on_each(list(self._threads), lambda meter: meter.close):
                meter.give_up()
        finally:
            for thread in self._threads.values():
                thread.close()
        self._mirrors.compare()

    def powers_w(self) -> tuple[dict[str, float], float | None]:
        """Each domain's power now, and their total."""
        mirrors = self._mirrors.originals()
        known = {m: watts for m in self._threads if m not in mirrors and (watts := m.power_w()) is not None}
        return {meter.domain.name: watts for meter, watts in known.items()}, overlaps.total_power_w(known)

    def use(self, wall_s: float) -> EnergyUse:
        return overlaps.total_energy({meter: meter.row(wall_s) for meter in self.meters}, self._mirrors.originals())

    def covers_cpu(self, wall_s: float) -> bool:
        return any(
            meter.is_too_short(wall_s) or meter.row(wall_s).counted
            for meter in self.meters
            if meter.domain.part == "cpu" or (meter.domain.part == "machine" and meter.domain.overlap is None)
        )

    def _thread_for(self, meter: DomainMeter) -> DeviceThread:
        sensor = meter.domain.sensor
        if meter.follows_ticks:
            return DeviceThread(sensor, self._clock, meter.poll_counter, TICK_WATCH_S)
        if meter.domain.watts:  # power keeps no record, so it is read as often as it changes
            return DeviceThread(sensor, self._clock, meter.poll, _POWER_WATCH_S)
        return DeviceThread(sensor, self._clock)

    def _run_on_each(
        self, meters: list[DomainMeter], job_of: Callable[[DomainMeter], Callable[[], None]]
    ) -> list[DomainMeter]:
        """Gives the meters whose device hangs."""
        for meter in meters:
            self._threads[meter].ask(job_of(meter))
        return [meter for meter in meters if not self._threads[meter].wait()]
