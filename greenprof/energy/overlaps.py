"""Decides which domains go into the total, so that no joule is counted twice."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

from greenprof.energy.counters import MIN_UPDATES
from greenprof.energy.domain_meter import DomainMeter
from greenprof.results.records.energy import EnergyRow, EnergyUse


class Mirrors:
    """Some CPUs show one counter under several names. Names cannot tell, but equal values at every poll can."""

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
        """Each mirror, and the meter that it repeats."""
        return {second: first for (first, second), votes in reversed(self._votes.items()) if votes > 0}


def total_power_w(powers_w: Mapping[DomainMeter, float]) -> float | None:
    counted = [meter for meter in powers_w if meter.domain.overlap is None]
    if whole := [meter for meter in counted if meter.domain.part == "machine"]:
        counted = [whole[-1], *(meter for meter in counted if meter.domain.part == "extra")]
    return sum(powers_w[meter] for meter in counted) if counted else None


def total_energy(read: Mapping[DomainMeter, EnergyRow], originals: Mapping[DomainMeter, DomainMeter]) -> EnergyUse:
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
    """The meter that stands for all the parts: one without a gap, or any where no part was read."""
    read = [meter for meter in meters if rows[meter].counted]
    has_parts = any(meter.domain.part not in ("machine", "extra") for meter in read)
    whole = [m for m in read if m.domain.part == "machine" and (rows[m].status == "measured" or not has_parts)]
    return whole[-1] if whole else None
