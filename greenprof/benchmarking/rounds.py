"""Takes samples from one or more timers, in rounds, until the answer is tight."""

import contextlib
import itertools
import math
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from greenprof._util import clocks
from greenprof.analysis.statistics import median_interval, paired_ratio
from greenprof.benchmarking import cost_per_call
from greenprof.benchmarking.options import BenchmarkOptions
from greenprof.benchmarking.progress_bar import Report
from greenprof.benchmarking.timer import ConcurrentTimer, Timer
from greenprof.benchmarking.workload import Workload
from greenprof.energy.update_periods import UpdatePeriods
from greenprof.results.records.notes import Failures
from greenprof.runtimes.protocol import Runtime

_TIGHT = 0.01  # half the width of an interval, relative to its middle
_USUAL_BUDGET_S, _LONGEST_BUDGET_S = 1.5, 15.0
_WANTED_ROUNDS = 60


def sensor_periods(options: BenchmarkOptions, failures: Failures) -> UpdatePeriods:
    """How slow the sensors are, which sets how long the calls must go on."""
    with failures.contained("Timing the energy sensors"):
        return cost_per_call.sensor_periods(options)
    return UpdatePeriods()


def timer_for(runtime: Runtime, options: BenchmarkOptions, undo: contextlib.ExitStack) -> Timer:
    """It has made its first call. The model stays borrowed until `undo` closes."""
    undo.enter_context(runtime.borrowed())
    workload = Workload(runtime, clocks.current, options.threads)
    if options.concurrency == 1:
        return Timer(workload)
    pool = undo.enter_context(ThreadPoolExecutor(options.concurrency, "greenprof-caller"))
    return ConcurrentTimer(workload, options.concurrency, pool)


def take_rounds(timers: Sequence[Timer], options: BenchmarkOptions, report: Report, *, least_s: float = 0.25) -> None:
    """Each round has a new random order. Of several timers, one that fails drops out and keeps its error."""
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
            if _is_tight([timer for timer in timers if timer.error is None]):
                return
            next_check = math.ceil(rounds * 1.3)
        report(rounds / options.iterations if options.iterations else elapsed_s / budget_s, "timing")


def _is_tight(timers: Sequence[Timer]) -> bool:
    """Only the width of the intervals ends the rounds. Stopping at a pleasing verdict would bias it."""
    first, *others = timers
    intervals = [paired_ratio(first.times_s, other.times_s)[1] for other in others] or [median_interval(first.times_s)]
    width = _TIGHT if others else 2 * _TIGHT
    return all(interval is not None and interval[1] / interval[0] <= 1 + width for interval in intervals)
