"""Times a workload: its first call, its warm-up, and one sample at a time."""

import contextlib
import dataclasses
import itertools
import math
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from greenprof._util import clocks
from greenprof.analysis import latency
from greenprof.analysis.latency import Latencies, Timing, TokenRates
from greenprof.benchmarking.options import BenchmarkOptions
from greenprof.benchmarking.workload import Workload
from greenprof.runtimes.protocol import Runtime
from greenprof.torch_utils import devices

_MOST_SAMPLES = 5000
_SHORTEST_SAMPLE_S = 2e-4  # faster calls are timed in batches
_LONGEST_WARM_UP_S = 1.5


_ROUND_S = 0.03  # long enough that the callers overlap, even where they take turns at the GIL


class Timer:
    """Times a workload's calls and keeps the samples. Making a timer makes the first call."""

    def __init__(self, workload: Workload) -> None:
        self.workload, self.clock = workload, workload.clock
        self.output, self.first_call_s = workload.first_call()
        self.work_s = self.work_cpu_s = 0.0  # of all calls so far, without what greenprof does between them
        self.usual_s, self.batch, self.warmup_calls = self.first_call_s, 1, 1
        self.samples: list[Timing] = []
        self.error: Exception | None = None
        self._wait = devices.synchronize if devices.may_queue_work() else bool

    @property
    def times_s(self) -> list[float]:
        return [sample.latency_s for sample in self.samples]

    def latencies(self, items: float) -> Latencies:
        return latency.summarised(self.samples, items)

    def token_rates(self) -> TokenRates | None:
        """Gives the rates of generation in the samples. Call it before any further call is made."""
        log = self.workload.token_log
        return latency.token_rates(log.generations, log.tokens(), sum(sample.calls for sample in self.samples))

    def take(self) -> Timing:
        """Takes one sample: the mean time of `batch` calls in a row, with the GPU's queue awaited."""
        if self.workload.changes_inputs:
            self.workload.renew_inputs()
        call, wait, now = self.workload.call, self._wait, self.clock.now
        repeats = itertools.repeat(None, self.batch)
        with self.workload.calling():
            began_cpu_s, began = time.process_time(), now()
            for _ in repeats:
                call()
            wait()
            elapsed_s = now() - began
            self.work_cpu_s += time.process_time() - began_cpu_s
        self.work_s += elapsed_s
        return Timing(began, max(elapsed_s, 1e-9) / self.batch, self.batch)

    def warm_up(self, options: BenchmarkOptions) -> None:
        """Makes the warm-up calls, which give the usual time of a call and the calls per sample."""
        if options.warmup is None:
            self._call_until_settled(options.seconds / 4 if options.seconds else _LONGEST_WARM_UP_S)
        else:
            times_s = [self.take().latency_s for _ in range(options.warmup - 1)]
            self.warmup_calls = max(1, options.warmup)
            self.usual_s = min(times_s, default=self.first_call_s)
        if options.iterations is None and not self.workload.changes_inputs:
            shortest_s = max(_SHORTEST_SAMPLE_S, (options.seconds or 0) / _MOST_SAMPLES)
            self.batch = max(1, int(shortest_s / self.usual_s))
        self.workload.token_log.clear()

    def _call_until_settled(self, longest_s: float) -> None:
        """Calls until a few calls are no faster than the few before them."""
        now = self.clock.now
        give_up_at, before_s = now() + longest_s, math.inf
        while True:
            group_ends_at, times_s = now() + 0.01, [self.take().latency_s]
            while (len(times_s) < 3 or now() < group_ends_at) and now() < give_up_at:
                times_s.append(self.take().latency_s)
            self.warmup_calls += len(times_s)
            self.usual_s = statistics.median(times_s)
            if self.usual_s > 0.97 * before_s or now() > give_up_at:
                return
            before_s = self.usual_s


class ConcurrentTimer(Timer):
    """Times calls from several threads at once. A sample gives the throughput, and each call its own latency."""

    def __init__(self, workload: Workload, callers: int, undo: contextlib.ExitStack) -> None:
        super().__init__(workload)
        self._callers, self._pool = callers, undo.enter_context(ThreadPoolExecutor(callers, "greenprof-caller"))
        self._calls_of_sample: dict[float, list[Timing]] = {}

    def latencies(self, items: float) -> Latencies:
        calls = [call for sample in self.samples for call in self._calls_of_sample[sample.began_at]]
        kept = sorted(calls[:: math.ceil(len(calls) / _MOST_SAMPLES)])
        each, overall = latency.summarised(kept, items), super().latencies(items)
        return dataclasses.replace(each, items_per_s=overall.items_per_s, calls=overall.calls)

    def take(self) -> Timing:
        ready, began_cpu_s = threading.Barrier(self._callers), time.process_time()
        with self.workload.calling():
            futures = [self._pool.submit(self._call_repeatedly, ready) for _ in range(self._callers)]
            calls = [call for future in futures for call in future.result()]
        began = min(call.began_at for call in calls)
        ended = max(call.began_at + call.latency_s for call in calls)
        self._calls_of_sample[began] = calls
        self.work_s += ended - began
        self.work_cpu_s += time.process_time() - began_cpu_s
        return Timing(began, (ended - began) / len(calls), len(calls))

    def _call_repeatedly(self, ready: threading.Barrier) -> list[Timing]:
        calls: list[Timing] = []
        with self.workload.runtime.calling():
            ready.wait(60)
            began = self.clock.now()
            end = began + _ROUND_S
            while len(calls) < 2 or began < end:
                call = self.workload.call
                if self.workload.changes_inputs:
                    call, began = self.workload.fresh_call(), self.clock.now()
                call()
                self._wait()
                now = self.clock.now()
                calls.append(Timing(began, max(now - began, 1e-9), 1))
                began = now
        return calls


def warm_timer(runtime: Runtime, options: BenchmarkOptions, undo: contextlib.ExitStack) -> Timer:
    """Gives a timer that has warmed up. Closing `undo` leaves the user's model as it was found."""
    undo.enter_context(runtime.borrowed())
    workload = Workload(runtime, clocks.current, options.threads)
    timer = Timer(workload) if options.concurrency == 1 else ConcurrentTimer(workload, options.concurrency, undo)
    timer.warm_up(options)
    return timer
