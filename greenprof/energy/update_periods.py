"""Learns how often the sensors update, which sets how long work must be repeated for them to see it.

Counters are watched closely only here, while no work is being timed.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from greenprof.clocks import Clock
from greenprof.energy import rhythm as rhythms
from greenprof.energy.counter_period import MIN_UPDATES, learned_periods_s
from greenprof.energy.domain_meter import DomainMeter
from greenprof.energy.meter import EnergyMeter, Steady
from greenprof.energy.rhythm import Rhythm
from greenprof.energy.sensors.protocol import DomainKey

SLOW_PERIOD_S = 0.015  # from here up, it matters where in a window the ticks fall
WATCH_S = 0.005
_WANTED_ERROR, _FEWEST_TICKS = 0.002, 8
_LONGEST_FIT_S, _LONGEST_PERIOD_S, _BRIEF_S = 2.5, 5.0, 0.35
_EDGE_PERIODS = 2.3  # that a window can lose before its first reading between ticks, and after its last
_ROOM_FOR_OTHERS = 1.5  # a window also reads memory and utilisation
_STEADY_UPDATES, _LONGEST_STEADY_S = 11, 3.0

_known: dict[DomainKey, Rhythm] = {}
_never_ticked: set[DomainKey] = set()


@dataclass(frozen=True)
class UpdatePeriods:
    slowest_s: float | None = None  # None where no sensor can be read
    rhythms: Mapping[DomainKey, Rhythm] = field(default_factory=dict)  # of the slow counters
    gap_s: float = 0.0  # between two readings of those, given what a reading costs

    @property
    def shortest_window_s(self) -> float:
        if self.slowest_s is None:
            return 0.0
        return max(0.1, max(MIN_UPDATES * self.slowest_s, 2 * self.gap_s) + _EDGE_PERIODS * self.slowest_s)

    @property
    def ample_window_s(self) -> float:
        """Enough for the counter's own noise to average out."""
        return max(self.shortest_window_s, min(_STEADY_UPDATES * (self.slowest_s or 0.0), _LONGEST_STEADY_S))

    def window_s(self, call_s: float) -> float:
        """Calls that outlast a slow counter's period may be uneven, so they need a longer window."""
        if not self.rhythms or call_s <= (slowest_s := self.slowest_s or 0.0):
            return self.shortest_window_s
        return max(self.shortest_window_s, min(2 * _STEADY_UPDATES * slowest_s, _LONGEST_STEADY_S))

    def for_next_window(self, clock: Clock, call_s: float = 0.0) -> Steady:
        """Waits for a tick of each counter whose ticks can no longer be foretold."""
        soon = clock.now() + self.shortest_window_s / 2
        if stale := [key for key in self.rhythms if not _known[key].is_in_phase_at(soon)]:
            _watch(clock, lambda meter, elapsed_s: meter.domain.key not in stale or _has_phase(meter, elapsed_s))
        longest_gap_s = (self.shortest_window_s - _EDGE_PERIODS * (self.slowest_s or 0.0)) / 2
        return Steady({key: _known[key] for key in self.rhythms}, longest_gap_s, call_s)


def probe(clock: Clock) -> UpdatePeriods:
    """The first time, this takes up to a few seconds for a slow counter. Later, two ticks confirm what is known."""
    found: dict[DomainKey, Rhythm | None] = {}

    def is_learned(meter: DomainMeter, elapsed_s: float) -> bool:
        if meter.domain.key not in found:
            rhythm = _rhythm_so_far(meter, elapsed_s)
            if rhythm or _is_standing_still(meter, elapsed_s):
                found[meter.domain.key] = rhythm
        return meter.domain.key in found

    meter = _watch(clock, is_learned)
    slow = {key: rhythm for key, rhythm in found.items() if rhythm and rhythm.period_s >= SLOW_PERIOD_S}
    _known.update(slow)
    counted = [one.domain for one in meter.meters if one.is_readable and one.domain.overlap is None]
    for domain in counted:
        if rhythm := found.get(domain.key):  # a fast counter is at least as fast as the readings that saw it
            is_slow = domain.key in slow
            learned_periods_s[domain.key] = rhythm.period_s if is_slow else min(rhythm.period_s, domain.period_s)
    periods_s = [learned_periods_s[d.key] if found.get(d.key) else d.period_s for d in counted if not d.may_rest]
    gaps_s = [rhythm.in_whole_periods(_ROOM_FOR_OTHERS * meter.gaps_s[key]) for key, rhythm in slow.items()]
    return UpdatePeriods(max(periods_s, default=None), slow, max(gaps_s, default=0.0))


def _rhythm_so_far(meter: DomainMeter, elapsed_s: float) -> Rhythm | None:
    """None while more ticks are needed."""
    ticks = list(meter.counter.history.ticks.copy()) if meter.counter else []
    if len(ticks) >= 2 and (known := _known.get(meter.domain.key)) and (same := known.confirmed_by(*ticks[-2:])):
        return same
    if (rhythm := rhythms.fit(ticks)) is None:
        return None
    is_tight = len(ticks) >= _FEWEST_TICKS and rhythm.error <= _WANTED_ERROR
    return rhythm if is_tight or rhythm.period_s < SLOW_PERIOD_S or elapsed_s > _LONGEST_FIT_S else None


def _is_standing_still(meter: DomainMeter, elapsed_s: float) -> bool:
    """A counter that never ticks is waited for only once."""
    assert meter.counter
    history, key = meter.counter.history, meter.domain.key
    is_unlikely = not history.changes and (meter.domain.is_period_certain or key in _never_ticked)
    still_s = elapsed_s - (history.changed_at - meter.counter.began_at)
    if still_s < max(_BRIEF_S if is_unlikely else _LONGEST_PERIOD_S, 1.5 * meter.domain.period_s):
        return False
    _never_ticked.add(key)
    return True


def _has_phase(meter: DomainMeter, elapsed_s: float) -> bool:
    assert meter.counter
    key, ticks = meter.domain.key, meter.counter.history.ticks
    if ticks:
        _known[key] = _known[key].from_tick(ticks[-1])
    return bool(ticks) or elapsed_s > MIN_UPDATES * _known[key].period_s


def _watch(clock: Clock, has_enough: Callable[[DomainMeter, float], bool]) -> EnergyMeter:
    """Reads each device's counters often, until `has_enough` says so of all that go into the total."""
    meter = EnergyMeter(clock)
    try:
        meter.start()
        began, readers = clock.now(), meter.readers
        while True:
            elapsed_s = clock.now() - began
            watched = filter(_is_worth_watching, (one for reader in readers for one in reader.meters))
            waiting = {one for one in watched if not has_enough(one, elapsed_s)}
            readers = [reader for reader in readers if not waiting.isdisjoint(reader.meters)]
            if not readers:
                return meter
            clock.sleep(max(WATCH_S, elapsed_s / 400))
            for reader in readers:
                reader.poll_counters_now()
    finally:
        meter.close()


def _is_worth_watching(meter: DomainMeter) -> bool:
    domain, counter = meter.domain, meter.counter
    return bool(counter and counter.readings and not counter.is_failing and not domain.overlap and not domain.may_rest)
