"""Energy over a window, from every sensor, with nothing counted twice."""

import dataclasses
import itertools
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from greenprof.energy.domain_meter import MIN_UPDATES, SLOW_PERIOD_S, DomainMeter
from greenprof.energy.sensors.protocol import Domain
from greenprof.energy.sensors.registry import all_domains
from greenprof.results.schema import Row
from greenprof.system.device_thread import Worker

_TICK_WATCH_S, _POWER_WATCH_S, _PROMPT_S, _PROBE_S = 0.003, 0.1, 0.05, 0.35

_observed_periods_s: dict[tuple[str, str], float] = {}


def slowest_period_s() -> float | None:
    """How often the slowest readable sensor updates. Counters that should be fast are watched, since some are not."""
    _observed_periods_s.clear()
    meter, began = EnergyMeter(), time.perf_counter()
    try:
        meter.start()
        doubted = [m for m in meter.meters if m.counter and m.counter.readings and m.domain.period_s < SLOW_PERIOD_S]
        while any(m.counter and m.counter.changes < 3 for m in doubted) and time.perf_counter() - began < _PROBE_S:
            time.sleep(_TICK_WATCH_S)
            meter.poll()
    finally:
        meter.close()
    for one in doubted:
        if (period_s := one.observed_period_s()) and period_s >= 3 * SLOW_PERIOD_S:
            _observed_periods_s[one.domain.sensor, one.domain.name] = period_s
    counted = (_as_observed(m.domain) for m in meter.meters if m.is_readable and m.domain.overlap is None)
    return max((domain.period_s for domain in counted), default=None)


def _as_observed(domain: Domain) -> Domain:
    return dataclasses.replace(domain, period_s=_observed_periods_s.get((domain.sensor, domain.name), domain.period_s))


class EnergyMeter:
    """From `start` to `close`, each domain is read in a thread of its own."""

    def __init__(self, *, aligned: bool = False) -> None:
        self.meters = [DomainMeter(_as_observed(d) if aligned else d, aligned=aligned) for d in all_domains()]
        self._workers: dict[DomainMeter, Worker] = {}
        self._possible_mirrors = [
            (first, second)
            for first, second in itertools.combinations(self.meters, 2)
            if first.domain.may_mirror and first.domain.may_mirror == second.domain.may_mirror
        ]
        self._agreement: Counter[tuple[DomainMeter, DomainMeter]] = Counter()

    @property
    def cpu_s(self) -> float:
        return sum(worker.cpu_s for worker in self._workers.values())

    def start(self) -> None:
        for meter in self.meters:
            if meter.domain.joules or meter.domain.watts:
                # Power keeps no record, so it is read as often as it changes.
                watch = (meter.poll_counter, _TICK_WATCH_S) if meter.is_aligned else (meter.poll, _POWER_WATCH_S)
                is_watched = meter.is_aligned or meter.domain.watts
                self._workers[meter] = Worker(meter.domain.sensor, *watch if is_watched else ())
        began = time.perf_counter()
        self._read_all(list(self._workers), lambda meter: meter.start)
        if time.perf_counter() - began > _PROMPT_S:  # the others would count the wait for a slow one
            prompt = [meter for meter in self._workers if meter.answered_at - began < _PROMPT_S]
            self._read_all(prompt, lambda meter: meter.start)

    def poll(self) -> None:
        """Asks for readings, and waits for none."""
        if self._possible_mirrors and all(
            self._workers[meter].is_free for pair in self._possible_mirrors for meter in pair
        ):
            self._compare_mirrors()
        for meter, worker in self._workers.items():
            if worker.is_free:
                worker.ask(meter.poll)

    def close(self) -> None:
        try:
            for meter in self._read_all(list(self._workers), lambda meter: meter.close):
                meter.give_up()
        finally:
            for worker in self._workers.values():
                worker.close()
        self._compare_mirrors()

    def _read_all(self, meters: list[DomainMeter], job: Callable[[DomainMeter], Any]) -> list[DomainMeter]:
        """Gives those that hang."""
        for meter in meters:
            self._workers[meter].ask(job(meter))
        return [meter for meter in meters if not self._workers[meter].wait()]

    def powers_w(self) -> tuple[dict[str, float], float | None]:
        """Each domain's power now, and their total."""
        if not self._workers:
            return {}, None
        mirrors = self._mirrors()
        known = {m: w for m in self.meters if m not in mirrors and (w := m.power_w()) is not None}
        counted = [meter for meter in known if meter.domain.overlap is None]
        if whole := [meter for meter in counted if meter.domain.part == "machine"]:
            counted = [whole[-1], *(meter for meter in counted if meter.domain.part == "extra")]
        return {m.domain.name: watts for m, watts in known.items()}, sum(known[m] for m in counted) if counted else None

    def figures(self, wall_s: float) -> dict[str, Any]:
        rows = {meter: meter.row(wall_s) for meter in self.meters}
        apart = {meter: f"Shown apart: it mirrors {other.domain.name}." for meter, other in self._mirrors().items()}
        needed = [meter for meter in self.meters if meter.domain.overlap is None and meter not in apart]
        whole = _whole_machine(needed, rows)
        for meter in needed:
            if whole and meter is not whole and meter.domain.part != "extra":
                apart[meter] = f"Shown apart: {whole.domain.name} covers the whole machine."
            elif not whole and meter.domain.part == "machine":  # it has a gap, so its parts stand in
                rows[meter]["counted"] = False
        for meter, reason in apart.items():
            is_sound = rows[meter]["status"] == "measured"
            rows[meter] |= {"counted": False, "reason": reason if is_sound else rows[meter]["reason"]}
        is_whole = all(rows[meter]["status"] == "measured" for meter in needed if meter not in apart)
        counted = [row["energy_j"] for row in rows.values() if row["counted"]]
        status = "unavailable" if not counted else "measured" if is_whole else "partial"
        return {"energy": list(rows.values()), "energy_j": sum(counted) if counted else None, "energy_status": status}

    def covers_cpu(self, wall_s: float) -> bool:
        return any(
            meter.is_too_short(wall_s) or meter.row(wall_s)["counted"]
            for meter in self.meters
            if meter.domain.part == "cpu" or (meter.domain.part == "machine" and meter.domain.overlap is None)
        )

    def _compare_mirrors(self) -> None:
        """Names cannot tell a mirror from a second counter; equal values, poll after poll, can."""
        for pair in self._possible_mirrors:
            first, second = (meter.counter for meter in pair)
            if first and second and first.energy_j and first.value is not None and second.value is not None:
                apart_s = abs(second.read_at - first.read_at) + MIN_UPDATES * pair[0].domain.period_s
                tolerance_j = first.energy_j / (first.read_at - first.began_at) * apart_s
                self._agreement[pair] += 1 if abs(first.value - second.value) <= tolerance_j else -1

    def _mirrors(self) -> dict[DomainMeter, DomainMeter]:
        return {second: first for (first, second), votes in reversed(self._agreement.items()) if votes > 0}


def _whole_machine(meters: list[DomainMeter], rows: dict[DomainMeter, Row]) -> DomainMeter | None:
    """The meter that stands for all the parts: one without a gap, or any where no part was read."""
    read = [meter for meter in meters if rows[meter]["counted"]]
    has_parts = any(meter.domain.part not in ("machine", "extra") for meter in read)
    whole = [m for m in read if m.domain.part == "machine" and (rows[m]["status"] == "measured" or not has_parts)]
    return whole[-1] if whole else None
