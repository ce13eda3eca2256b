"""Turns one domain's readings into joules, or into the reason why there are none."""

import dataclasses

from greenprof.energy.channels import Channel, CounterChannel, PowerChannel
from greenprof.energy.counter_period import MIN_UPDATES, STUCK_AFTER_S
from greenprof.energy.domain_meter import DomainMeter
from greenprof.energy.rhythm import SteadyPower
from greenprof.energy.sensors.protocol import ReadError
from greenprof.results.records.energy import COUNTER, INTEGRATED_POWER, TICK_TO_TICK, EnergyRow
from greenprof.results.units import quantity


def row_of(meter: DomainMeter, wall_s: float) -> EnergyRow:
    """It prefers the domain's counter, and integrates its power where the counter does worse."""
    domain = meter.domain
    unread = EnergyRow(
        sensor=domain.sensor, domain=domain.name, scope=domain.scope, counted=False, status="unavailable"
    )
    try:
        channel, remark = _best_channel(meter, wall_s)
    except ReadError as problem:
        return dataclasses.replace(unread, reason=problem.reason, fix=problem.fix)
    gap = _gap(meter, channel)
    power_w = channel.energy_j / max(wall_s - channel.missing_s, min(domain.period_s, meter.period_s()))
    row = dataclasses.replace(
        unread,
        energy_j=channel.energy_j,
        uncertainty_j=_uncertainty_j(meter, channel, power_w, wall_s),
        power_w=power_w,
        counted=domain.overlap is None,
        status="partial" if gap else "measured",
        method=COUNTER if channel is meter.counter else INTEGRATED_POWER,
        reason=" ".join(filter(None, [gap, remark, domain.overlap, domain.remark])) or None,
        fix="Measure again to get a complete figure." if gap else None,
    )
    if channel is meter.counter and not gap and (steady := _steady_power(meter, channel.energy_j, wall_s)):
        energy_j, uncertainty_j = steady.power_w * wall_s, steady.uncertainty_w * wall_s
        row = dataclasses.replace(
            row, energy_j=energy_j, power_w=steady.power_w, uncertainty_j=uncertainty_j, method=TICK_TO_TICK
        )
    return _with_doubts_from_power(row, meter, wall_s)


def _best_channel(meter: DomainMeter, wall_s: float) -> tuple[Channel, str | None]:
    """The channel to report, and a remark on that choice. Raises a ReadError if neither has a figure."""
    domain, counter, power = meter.domain, meter.counter, meter.power
    if domain.problem:
        raise ReadError(domain.problem.reason, domain.problem.fix)
    if power and power.energy_j > 0 and (fault := _counter_fault(meter, power, wall_s)):
        if wall_s < MIN_UPDATES * domain.period_s:
            raise _too_short(meter)
        return power, f"This is integrated from power readings, because {fault}."
    if meter.is_too_short(wall_s):
        raise _too_short(meter)
    if counter and (counter.energy_j > 0 or (domain.may_rest and not counter.fault)):
        figures = _disagreement(meter, wall_s)
        return counter, figures and f"The counter disagrees with the few power readings there are ({figures})."
    for channel in meter.channels:
        if channel.fault and (channel.readings or not meter.is_readable):
            raise ReadError(channel.fault.reason, channel.fault.fix or "Measure again.")
    if wall_s < STUCK_AFTER_S:
        raise _too_short(meter)
    raise ReadError(
        f"The sensor's reading did not change for {wall_s:.1f} s, so it is stuck or updates less often than that.",
        "Run `greenprof system-info --check` to see which.",
    )


def _counter_fault(meter: DomainMeter, power: PowerChannel, wall_s: float) -> str | None:
    counter = meter.counter
    if counter is None or counter.readings < 2:
        return "the device has no energy counter"
    if meter.period.is_stuck() or not counter.energy_j:
        return "the energy counter is stuck"
    if (counter.missing_s or meter.period.stalled_s()) and not power.missing_s:
        return "the energy counter has a gap"
    if not meter.agreement or not meter.agreement.favours_power(wall_s, meter.domain.period_s):
        return None
    if meter.is_too_short(wall_s):
        return "the energy counter updates too seldom"
    if figures := _disagreement(meter, wall_s):
        return f"the energy counter disagrees with them ({figures})"
    return None


def _disagreement(meter: DomainMeter, wall_s: float) -> str | None:
    if meter.counter and meter.power and meter.agreement and meter.agreement.is_broken(wall_s, meter.period_s()):
        return f"{quantity(meter.counter.energy_j, 'J')} against {quantity(meter.power.energy_j, 'J')}"
    return None


def _too_short(meter: DomainMeter) -> ReadError:
    if meter.counter and meter.period.is_unproven and meter.counter.history.longest_still_s > meter.domain.period_s:
        reason = f"The work was too short for this sensor, which updated fewer than {MIN_UPDATES} times during it."
    else:
        reason = f"The work was too short for a sensor that updates about every {meter.period_s() * 1e3:.0f} ms."
    if meter.call_s is not None:
        return ReadError(reason, "Give more iterations or seconds, or leave both out.")
    return ReadError(reason, "Use gp.benchmark, which repeats the work for long enough.")


def _gap(meter: DomainMeter, channel: Channel) -> str | None:
    if channel.missing_s and channel.fault:
        return f"{channel.fault.reason} Readings for {channel.missing_s:.2g} s are missing, so this is a lower bound."
    if channel is meter.counter and (stalled_s := meter.period.stalled_s()):
        return f"The counter was stuck for at least {stalled_s:.1f} s, so this is a lower bound."
    return None


def _steady_power(meter: DomainMeter, counted_j: float, wall_s: float) -> SteadyPower | None:
    """The first tick holds energy from before the window, and the end has not ticked yet, so both are left out."""
    steady = meter.between_ticks.power(wall_s / 4) if meter.between_ticks else None
    if steady is None or (meter.call_s or 0.0) <= meter.period_s():
        return steady
    # The middle of a few long calls stands for the whole only if their power is constant.
    is_like_the_whole = abs(steady.power_w * wall_s - counted_j) <= 2.5 * meter.period_s() * steady.power_w
    return steady if steady.is_even and is_like_the_whole else None


def _uncertainty_j(meter: DomainMeter, channel: Channel, power_w: float, wall_s: float) -> float:
    """One update at the mean power or that at an edge, and for power readings, what they can have missed."""
    if isinstance(channel, PowerChannel):
        return power_w * meter.domain.period_s + channel.doubt_j(wall_s)
    assert isinstance(channel, CounterChannel)
    changes, period_s = channel.history.changes, meter.period_s()
    is_often_still = 0 < changes < channel.readings - 2
    last_w = meter.power.value if meter.power and not meter.power.fault else None
    edge_j = max(channel.history.update_at_the_edges_j(period_s), (last_w or 0.0) * period_s)
    return max(power_w * max(period_s, wall_s / changes if is_often_still else 0.0), edge_j)


def _with_doubts_from_power(row: EnergyRow, meter: DomainMeter, wall_s: float) -> EnergyRow:
    if (agreement := meter.agreement) is None:
        return row
    uncertainty_j = row.uncertainty_j or 0.0
    if agreement.is_broken(wall_s, meter.period_s()):
        return dataclasses.replace(row, uncertainty_j=max(uncertainty_j, agreement.apart_j()))
    if row.method != INTEGRATED_POWER and (short_j := agreement.shortfall_j()):
        text = f"The counter fell {quantity(short_j, 'J')} short of the power readings, so it may have stalled."
        reason = " ".join(filter(None, [row.reason, text]))
        return dataclasses.replace(row, uncertainty_j=uncertainty_j + short_j, reason=reason)
    return row
