"""Repeats timers' calls: in rounds for their times, and within a window for their memory, CPU time and energy."""

import gc
import itertools
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from greenprof._util import clocks
from greenprof._util.progress_bar import Report
from greenprof.analysis.statistics import median_interval, paired_ratio
from greenprof.benchmarking.kept_memory import trim_heap
from greenprof.benchmarking.options import BenchmarkOptions
from greenprof.benchmarking.timer import Timer
from greenprof.energy import update_periods
from greenprof.energy.summary import IdlePowers
from greenprof.energy.update_periods import UpdatePeriods
from greenprof.profiling.window import EnergyOptions, open_window
from greenprof.results.records.energy import TICK_TO_TICK
from greenprof.results.records.notes import Failures
from greenprof.results.records.usage import Usage

_WANTED_PRECISION = 0.01  # half the width of an interval, relative to its middle
_SHORTEST_BUDGET_S, _USUAL_BUDGET_S, _LONGEST_BUDGET_S = 0.25, 1.5, 15.0
_WANTED_ROUNDS = 60


_LONGEST_REST_S = 0.4
_NEGLIGIBLE = 0.02


def take_rounds(timers: Sequence[Timer], options: BenchmarkOptions, report: Report, least_s: float = 0.0) -> None:
    """Samples each timer once per round, in a new random order, until the result is precise or the budget is spent.

    Of several timers, one that fails drops out and keeps its error. An adaptive budget is at least `least_s`.
    """
    least_s = max(least_s, _SHORTEST_BUDGET_S)
    round_s = sum(timer.usual_s * timer.batch for timer in timers)
    budget_s = options.seconds or max(least_s, _USUAL_BUDGET_S, min(_WANTED_ROUNDS * round_s, _LONGEST_BUDGET_S))
    least_rounds = 1 if options.seconds and len(timers) == 1 else 6
    has_time_limit = options.seconds or not options.iterations
    may_stop_early = not options.seconds and not options.iterations
    now, shuffle = timers[0].clock.now, random.Random().shuffle
    order, began, next_check = list(timers), now(), 20
    for rounds in itertools.count(1):
        shuffle(order)
        for timer in order:
            try:
                timer.samples.append(timer.take())
            except Exception as error:
                if len(timers) == 1:
                    raise
                timer.error = error
        order = [timer for timer in order if timer.error is None]
        elapsed_s = now() - began
        if rounds == options.iterations or not order:
            return
        if has_time_limit and elapsed_s >= budget_s and rounds >= least_rounds:
            return
        if may_stop_early and rounds >= next_check and elapsed_s >= least_s:
            if _is_precise([timer for timer in timers if timer.error is None]):
                return
            next_check = math.ceil(rounds * 1.3)
        report(rounds / options.iterations if options.iterations else elapsed_s / budget_s, "timing")


def _is_precise(timers: Sequence[Timer]) -> bool:
    """Says whether the intervals are narrow enough. Stopping at a pleasing verdict instead would bias it."""
    first, *others = timers
    intervals = [paired_ratio(first.times_s, other.times_s)[1] for other in others] or [median_interval(first.times_s)]
    width = _WANTED_PRECISION if others else 2 * _WANTED_PRECISION
    return all(interval is not None and interval[1] / interval[0] <= 1 + width for interval in intervals)


@dataclass(frozen=True)
class RepeatedUsage:
    """The memory, CPU time and energy of a window in which one call was repeated."""

    usage: Usage
    calls: int
    work_share: float = 1.0  # of the window's time. The rest was greenprof's, such as copying inputs.

    @property
    def equivalent_calls(self) -> float:
        """The number of calls that would have filled the window. Its energy is divided by this."""
        return self.calls / self.work_share

    @property
    def edge_error(self) -> float:
        """The share of the energy that a slow counter may have put outside the window, alike in every window."""
        rows = [row for row in self.usage.energy.domains if row.counted and row.method != TICK_TO_TICK]
        share = sum(row.uncertainty_j or 0.0 for row in rows) / (self.usage.energy.energy_j or math.inf)
        return share if share > _NEGLIGIBLE else 0.0

    @property
    def energy_per_call_j(self) -> float | None:
        energy_j = self.usage.energy.energy_j
        return None if energy_j is None else energy_j / self.equivalent_calls


def usage_during(
    make_calls: Callable[[], int],
    timer: Timer,
    options: BenchmarkOptions,
    periods: UpdatePeriods,
    idle_w: IdlePowers | None = None,
) -> RepeatedUsage:
    """Measures a window around `make_calls`, which does the work and gives the number of calls that it made."""
    timer.workload.runtime.release_memory()
    gc.collect(1)
    trim_heap()
    energy = None
    if options.energy:
        energy = EnergyOptions(options.estimate, idle_w, periods.for_next_window(timer.clock, timer.usual_s))
    work_s, work_cpu_s = timer.work_s, timer.work_cpu_s
    with open_window(timer.clock, energy) as window:
        calls = make_calls()
    usage = window.usage()
    share = min(1.0, (timer.work_s - work_s) / usage.wall_s) if timer.work_s > work_s and usage.wall_s else 1.0
    cpu_s = min(usage.cpu_s, timer.work_cpu_s - work_cpu_s + (usage.children_cpu_s or 0.0))
    return RepeatedUsage(_of_calls_only(usage, cpu_s, share * usage.wall_s), calls, share)


def usage_alone(timer: Timer, options: BenchmarkOptions, periods: UpdatePeriods) -> RepeatedUsage:
    """Measures a window of further calls, which are not among the samples, for as long as the sensors need."""

    def make_calls() -> int:
        calls, end = 0, timer.clock.now() + periods.window_s(timer.usual_s)
        while not calls or timer.clock.now() < end:
            calls += timer.take().calls
        return calls

    return usage_during(make_calls, timer, options, periods)


def _of_calls_only(usage: Usage, cpu_s: float, wall_s: float) -> Usage:
    """Leaves greenprof's own work between the calls out of the CPU time and the energy estimate."""
    if estimate := usage.energy.estimate:
        servers_s = usage.server_cpu_s or 0.0
        share = (cpu_s + servers_s) / (usage.cpu_s + servers_s) if usage.cpu_s + servers_s else 0.0
        busy_j = estimate.busy_j(usage.wall_s).times(share)
        estimate = replace(estimate, energy_j=busy_j.plus(estimate.idle_w.times(wall_s)))
    return replace(usage, cpu_s=cpu_s, energy=replace(usage.energy, estimate=estimate))


def sensor_periods(options: BenchmarkOptions, failures: Failures) -> UpdatePeriods:
    """Finds how often the energy sensors update, which sets how long the calls must go on."""
    with failures.contained("Timing the energy sensors"):
        return update_periods.probe(clocks.current) if options.energy else UpdatePeriods()
    return UpdatePeriods()


def wait_for_idle_threads() -> None:
    """Waits for a BLAS library's idle threads to stop spinning, which can make other work fifty times slower."""
    give_up_at = time.perf_counter() + _LONGEST_REST_S
    while (began := time.perf_counter()) < give_up_at:
        cpu_s = time.process_time()
        time.sleep(0.01)
        if time.process_time() - cpu_s < 0.2 * (time.perf_counter() - began):
            return
