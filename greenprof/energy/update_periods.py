"""How often the sensors update, which sets how long work must be repeated for them to see it."""

from dataclasses import dataclass, field

from greenprof.clocks import Clock
from greenprof.energy.domain_meter import MIN_UPDATES, SLOW_PERIOD_S
from greenprof.energy.meter import TICK_WATCH_S, EnergyMeter, Periods

_LONGEST_PROBE_S = 0.35


@dataclass(frozen=True)
class UpdatePeriods:
    slowest_s: float | None = None  # None where no sensor can be read
    observed: Periods = field(default_factory=dict)  # of the counters that are slower than their kind should be

    @property
    def shortest_window_s(self) -> float:
        return 0.0 if self.slowest_s is None else max(0.1, (MIN_UPDATES + 2.2) * self.slowest_s)


def probe(clock: Clock) -> UpdatePeriods:
    """Counters that should be fast are watched for a moment, since some are not."""
    meter, give_up_at = EnergyMeter(clock), clock.now() + _LONGEST_PROBE_S
    try:
        meter.start()
        doubted = [m for m in meter.meters if m.counter and m.counter.readings and m.domain.period_s < SLOW_PERIOD_S]
        while any(m.counter and m.counter.changes < 3 for m in doubted) and clock.now() < give_up_at:
            clock.sleep(TICK_WATCH_S)
            meter.poll()
    finally:
        meter.close()
    observed = {
        (one.domain.sensor, one.domain.name): period_s
        for one in doubted
        if (period_s := one.observed_period_s()) and period_s >= 3 * SLOW_PERIOD_S
    }
    counted = [one.domain for one in meter.meters if one.is_readable and one.domain.overlap is None]
    periods_s = (observed.get((domain.sensor, domain.name), domain.period_s) for domain in counted)
    return UpdatePeriods(max(periods_s, default=None), observed)
