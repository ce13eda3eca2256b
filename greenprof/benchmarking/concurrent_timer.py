"""Times a workload that several threads call at once."""

import dataclasses
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from greenprof.analysis import latency
from greenprof.analysis.latency import Latencies, Timing
from greenprof.benchmarking.timer import MOST_SAMPLES, Timer
from greenprof.benchmarking.workload import Workload

_ROUND_S = 0.03  # long enough that the callers overlap, even where they take turns at the GIL


class ConcurrentTimer(Timer):
    """A sample is the wall time over all the threads' calls, and each call has its own latency."""

    def __init__(self, workload: Workload, callers: int, pool: ThreadPoolExecutor) -> None:
        super().__init__(workload)
        self._callers, self._pool = callers, pool
        self._calls_of_sample: dict[float, list[Timing]] = {}

    def latencies(self, items: float) -> Latencies:
        calls = [call for sample in self.samples for call in self._calls_of_sample[sample.began_at]]
        kept = sorted(calls[:: math.ceil(len(calls) / MOST_SAMPLES)])
        overall = super().latencies(items)
        return dataclasses.replace(
            latency.summarised(kept, items), items_per_s=overall.items_per_s, calls=overall.calls
        )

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
