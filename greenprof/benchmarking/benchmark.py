"""`benchmark()`."""

import contextlib

from greenprof._util import clocks
from greenprof._util.arguments import check_name
from greenprof._util.names import default_name
from greenprof.benchmarking import cost_per_call
from greenprof.benchmarking.assembly import Measurements, benchmark_from
from greenprof.benchmarking.options import BenchmarkOptions
from greenprof.benchmarking.progress_bar import progress
from greenprof.benchmarking.rounds import sensor_periods, take_rounds, timer_for
from greenprof.benchmarking.timer import Timer
from greenprof.energy import summary as idle_power
from greenprof.results.benchmark import Benchmark
from greenprof.results.history import remember
from greenprof.runtimes.protocol import Runtime
from greenprof.runtimes.registry import runtime_for
from greenprof.torch_utils.restoring import random_state_kept
from greenprof.totals.job_meter import JobMeter


def benchmark(
    model: object,
    inputs: object = None,
    *,
    name: str | None = None,
    items: float = 1,
    warmup: int | None = None,
    iterations: int | None = None,
    seconds: float | None = None,
    device: str | None = None,
    layers: bool = True,
    energy: bool = True,
    estimate: bool = True,
    roofline: bool = False,
    layer_energy: bool | float = False,
    idle: bool = False,
) -> Benchmark:
    """Measure what one call costs, by making it many times.

    model: a callable, a `torch.nn.Module`, the path of an .onnx file, or an ONNX Runtime session.
    inputs: one value, a tuple (positional) or a mapping (keywords, feeds). A module or ONNX model also takes shapes.
    items: how many samples or tokens one call handles.
    warmup, iterations, seconds: fix the warm-up calls, the timed calls or the time, which otherwise adapt.
    device: where to run a module or an ONNX file: "cpu", "cuda", "cuda:1", or for ONNX "tensorrt".
    layers: add a layer table, from separate calls.
    energy, estimate: as for `profile`.
    roofline: measure this machine's ceilings, once, and say what bounds each layer.
    layer_energy: measure each distinct layer's energy, by repeating it. A number is its budget in seconds (60).
    idle: first measure idle power for a second, to give energy above idle.
    """
    check_name(name)
    options = BenchmarkOptions(
        items, warmup, iterations, seconds, device, layers, energy, estimate, roofline, layer_energy, idle
    )
    runtime, name = runtime_for(model, inputs, options.device), name or default_name(model)
    with JobMeter(name, "benchmark", energy=energy, estimate=estimate) as job:
        result, _ = measured(runtime, options, name)
        job.stop_for(result)
    remember(result)
    return result


def measured(runtime: Runtime, options: BenchmarkOptions, name: str) -> tuple[Benchmark, Timer]:
    """The benchmark, and its timer, which holds the output of the first call."""
    with contextlib.ExitStack() as undo:
        report = undo.enter_context(progress(name))
        undo.enter_context(random_state_kept())
        cost_per_call.let_threads_rest()
        idle_w = None
        with runtime.failures.contained("Measuring idle power"):  # first: a GPU is slow to come to rest
            idle_w = idle_power.measure(clocks.current) if options.idle else None
        periods = sensor_periods(options, runtime.failures)
        timer = timer_for(runtime, options, undo)
        timer.warm_up(options)

        def make_calls() -> int:
            take_rounds(
                [timer], options, report, least_s=max(0.25, periods.ample_window_s, periods.window_s(timer.usual_s))
            )
            return sum(sample.calls for sample in timer.samples)

        repeated = cost_per_call.usage_during(make_calls, timer, options, periods, idle_w)
        report(1, "layers")
        measurements = Measurements(timer, periods, repeated, repeated.energy_per_call_j, timer.token_rates())
        return benchmark_from(measurements, name, options, report), timer
