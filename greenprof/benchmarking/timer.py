"""Times a target: warm-up, batches of fast calls, and rounds until the answer is tight."""

import contextlib
import dataclasses
import itertools
import math
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from greenprof.arguments import check_count, check_flag, check_idle, check_positive
from greenprof.benchmarking import latency as timing_figures
from greenprof.benchmarking import output_error as outputs
from greenprof.benchmarking.progress_bar import Report
from greenprof.benchmarking.statistics import median_interval, paired_ratio
from greenprof.benchmarking.workload import Target
from greenprof.errors import ArgumentError
from greenprof.system import torch_devices

TIGHT = 0.01  # half the width of an interval, relative to its middle
_SHORTEST_SAMPLE_S, _CROWD_ROUND_S, _MOST_SAMPLES = 2e-4, 0.03, 5000
_USUAL_BUDGET_S, _LONGEST_BUDGET_S, _WANTED_ROUNDS = 1.5, 15.0, 60


@dataclass(frozen=True)
class BenchmarkOptions:
    items: float = 1
    warmup: int | None = None
    iterations: int | None = None
    seconds: float | None = None
    device: str | None = None
    layers: bool = True
    energy: bool = True
    estimate: bool = True
    roofline: bool = False
    layer_energy: bool | float = False
    idle: bool = False
    threads: int | None = None
    concurrency: int = 1

    def __post_init__(self) -> None:
        check_positive("items", self.items)
        for name in ("layers", "energy", "estimate", "roofline"):
            check_flag(name, getattr(self, name))
        check_idle(self.idle, self.energy)
        if not isinstance(self.layer_energy, bool):
            check_positive("layer_energy, if not True or False,", self.layer_energy)
        if self.layer_energy and not self.energy:
            raise ArgumentError("layer_energy= measures energy, so energy cannot be False.")
        if (self.roofline or self.layer_energy) and not self.layers:
            raise ArgumentError("roofline= and layer_energy= need the layer table, so layers cannot be False.")
        if self.warmup is not None:
            check_count("warmup", self.warmup, least=0)
        if self.iterations is not None:
            check_count("iterations", self.iterations)
        if self.seconds is not None:
            check_positive("seconds", self.seconds)
        if self.device is not None and not isinstance(self.device, str):
            if not hasattr(self.device, "type"):
                raise ArgumentError(f'device must be text, such as "cuda", not {self.device!r:.80}.')
            object.__setattr__(self, "device", str(self.device))

    def with_rounds_for(self, candidates: int) -> "BenchmarkOptions":
        """For candidates that share one budget, and need an interval."""
        iterations, seconds = self.iterations and max(self.iterations, 12), self.seconds and self.seconds * candidates
        return dataclasses.replace(self, iterations=iterations, seconds=seconds)


class Sampler:
    def __init__(self, target: Target) -> None:
        self.target = target
        output, self.first_call_s = target.first_call()
        self.output = outputs.as_numbers(output)
        self.usual_s, self.batch, self.warmup_calls = self.first_call_s, 1, 1
        self.samples: list[tuple[float, float, int]] = []  # when it began, seconds per call, calls
        self.error: Exception | None = None
        torch = torch_devices.loaded_torch()
        may_queue = torch is not None and (torch.cuda.is_initialized() or sys.platform == "darwin")
        self._wait: Callable[[], object] = torch_devices.synchronize if may_queue else bool

    @property
    def times_s(self) -> list[float]:
        return [time_s for _, time_s, _ in self.samples]

    def figures(self, items: float) -> dict[str, Any]:
        return timing_figures.latency_figures(self.samples, items)

    def take(self) -> tuple[float, float, int]:
        if self.target.changes_inputs:
            self.target.renew_inputs()
        call, wait, repeats = self.target.call, self._wait, itertools.repeat(None, self.batch)
        with self.target.mode():
            began = time.perf_counter()
            for _ in repeats:
                call()
            wait()
            return began, max(time.perf_counter() - began, 1e-9) / self.batch, self.batch

    def warm_up(self, options: BenchmarkOptions) -> None:
        """Until a few calls are no faster than the few before them."""
        if options.warmup is not None:
            recent = [self.take()[1] for _ in range(options.warmup - 1)]
            self.warmup_calls, self.usual_s = max(1, options.warmup), min(recent, default=self.first_call_s)
        else:
            give_up_at, before_s = time.perf_counter() + (options.seconds or _USUAL_BUDGET_S * 4) / 4, math.inf
            while True:
                recent, end = [], time.perf_counter() + 0.01
                while not recent or (
                    (len(recent) < 3 or time.perf_counter() < end) and time.perf_counter() < give_up_at
                ):
                    recent.append(self.take()[1])
                self.warmup_calls, self.usual_s = self.warmup_calls + len(recent), statistics.median(recent)
                if self.usual_s > 0.97 * before_s or time.perf_counter() > give_up_at:
                    break
                before_s = self.usual_s
        if options.iterations is None and not self.target.changes_inputs:
            shortest_s = max(_SHORTEST_SAMPLE_S, (options.seconds or 0) / _MOST_SAMPLES)
            self.batch = max(1, int(shortest_s / self.usual_s))
        self.target.token_times.clear()


class Crowd(Sampler):
    """Several callers at once. A sample is the wall time over all their calls, and each call has its own latency."""

    def __init__(self, target: Target, callers: int, undo: contextlib.ExitStack) -> None:
        super().__init__(target)
        self._callers, self._pool = callers, undo.enter_context(ThreadPoolExecutor(callers, "greenprof-caller"))
        self._calls: dict[float, list[tuple[float, float, int]]] = {}

    def figures(self, items: float) -> dict[str, Any]:
        calls = [call for began, _, _ in self.samples for call in self._calls[began]]
        kept = sorted(calls[:: -(-len(calls) // _MOST_SAMPLES)])
        overall = super().figures(items)
        return timing_figures.latency_figures(kept, items) | {tag: overall[tag] for tag in ("items_per_s", "calls")}

    def take(self) -> tuple[float, float, int]:
        if self.target.changes_inputs:
            self.target.renew_inputs()
        ready = threading.Barrier(self._callers)
        with self.target.mode():
            futures = [self._pool.submit(self._call_in_turn, ready) for _ in range(self._callers)]
            calls = [call for future in futures for call in future.result()]
        began, ended = min(at for at, _, _ in calls), max(at + time_s for at, time_s, _ in calls)
        self._calls[began] = calls
        return began, (ended - began) / len(calls), len(calls)

    def _call_in_turn(self, ready: threading.Barrier) -> list[tuple[float, float, int]]:
        """For long enough that the callers overlap, even where they take turns at Python's lock."""
        calls: list[tuple[float, float, int]] = []
        with self.target.inference():
            ready.wait(60)
            began = time.perf_counter()
            end = began + _CROWD_ROUND_S
            while len(calls) < 2 or began < end:
                self.target.call()
                self._wait()
                calls.append((began, max((now := time.perf_counter()) - began, 1e-9), 1))
                began = now
        return calls


def sampler_of(target: Target, options: BenchmarkOptions, undo: contextlib.ExitStack) -> Sampler:
    if options.threads:
        target.limit_threads(options.threads)
    return Crowd(target, options.concurrency, undo) if options.concurrency > 1 else Sampler(target)


def sample(samplers: list[Sampler], options: BenchmarkOptions, report: Report, *, least_s: float = 0.25) -> None:
    """Rounds in a new random order each time. With several samplers, one that fails drops out with its error."""
    round_s = sum(sampler.usual_s * sampler.batch for sampler in samplers)
    budget_s = options.seconds or max(least_s, _USUAL_BUDGET_S, min(_WANTED_ROUNDS * round_s, _LONGEST_BUDGET_S))
    least_rounds = 1 if options.seconds and len(samplers) == 1 else 6
    order, shuffle, began, next_check = list(samplers), random.Random().shuffle, time.perf_counter(), 20
    for rounds in itertools.count(1):
        shuffle(order)
        for sampler in order:
            try:
                sampler.samples.append(sampler.take())
            except Exception as error:
                if len(samplers) == 1:
                    raise
                sampler.error = error
        order = [sampler for sampler in order if sampler.error is None]
        elapsed_s = time.perf_counter() - began
        if rounds == options.iterations or not order:
            return
        if (options.seconds or not options.iterations) and elapsed_s >= budget_s and rounds >= least_rounds:
            return
        if not options.seconds and not options.iterations and rounds >= next_check and elapsed_s >= least_s:
            if _is_tight([sampler for sampler in samplers if sampler.error is None]):
                return
            next_check = math.ceil(rounds * 1.3)
        report(rounds / options.iterations if options.iterations else elapsed_s / budget_s, "timing")


def _is_tight(samplers: list[Sampler]) -> bool:
    """Only the width decides, never the verdict: stopping at a pleasing answer would bias it."""
    first, *others = samplers
    intervals = [paired_ratio(first.times_s, other.times_s)[1] for other in others] or [median_interval(first.times_s)]
    width = TIGHT if others else 2 * TIGHT
    return all(interval is not None and interval[1] / interval[0] <= 1 + width for interval in intervals)
