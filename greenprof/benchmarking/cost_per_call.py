"""Memory and energy over a stretch of repeated calls."""

import contextlib
import ctypes
import gc
import sys
import time
from collections.abc import Iterator
from typing import Any

from greenprof.benchmarking.timer import BenchmarkOptions, Sampler
from greenprof.energy.meter import slowest_period_s
from greenprof.profiling.monitor import Monitor

_LONGEST_REST_S = 0.4
_PER_CALL = ("above_idle_j", "energy_estimate_j", "energy_estimate_low_j", "energy_estimate_high_j")


def sensor_period_s(options: BenchmarkOptions) -> float | None:
    """How often the slowest readable sensor updates; None where there is no energy to read."""
    return slowest_period_s() if options.energy else None


def let_threads_rest() -> None:
    """A BLAS library's idle threads spin on after its work, and can make another library's fifty times slower."""
    give_up_at = time.perf_counter() + _LONGEST_REST_S
    while (began := time.perf_counter()) < give_up_at:
        cpu_s = time.process_time()
        time.sleep(0.01)
        if time.process_time() - cpu_s < 0.2 * (time.perf_counter() - began):
            return


@contextlib.contextmanager
def watched(sampler: Sampler, options: BenchmarkOptions, figures: dict[str, Any]) -> Iterator[None]:
    """Fills `figures` with the totals over the block."""
    sampler.target.release_memory()
    gc.collect(1)
    if sys.platform == "linux":  # the allocator keeps what earlier calls freed, which would hide what a call needs
        getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)
    monitor = Monitor(energy=options.energy, estimate=options.estimate, aligned=True)
    try:
        yield
    finally:
        monitor.stop()
    figures |= monitor.figures() | {"notes": monitor.notes}


def repeated(sampler: Sampler, options: BenchmarkOptions, least_s: float) -> dict[str, Any]:
    """The figures per call, from a window of its own."""
    figures: dict[str, Any] = {}
    with watched(sampler, options, figures):
        calls, end = 0, time.perf_counter() + least_s
        while not calls or time.perf_counter() < end:
            calls += sampler.take()[2]
    return per_call(figures, calls)


def per_call(figures: dict[str, Any], calls: int) -> dict[str, Any]:
    def shared(total: float | None) -> float | None:
        return None if total is None else total / calls

    for row in figures["energy"]:
        row["energy_per_call_j"] = shared(row.get("energy_j"))
        if "gp.benchmark" in (row.get("fix") or ""):
            row["fix"] = "Give more iterations or seconds, or leave both out."
    energy_j = figures.get("energy_j")
    return (
        figures
        | {tag: shared(figures.get(tag)) for tag in _PER_CALL}
        | {"cpu_per_call_s": shared(figures["cpu_s"]), "energy_per_call_j": shared(energy_j)}
        | {"power_w": None if energy_j is None else energy_j / figures["wall_s"]}
    )
