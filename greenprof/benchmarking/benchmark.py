"""`benchmark()` times repeated calls, and builds a `Benchmark` from the timings and a further pass for layers."""

import contextlib
import dataclasses
from dataclasses import dataclass

from greenprof._util import clocks
from greenprof._util.arguments import check_name
from greenprof._util.names import default_name
from greenprof._util.progress_bar import Report, progress
from greenprof.analysis import latency
from greenprof.analysis.advice.hardware import unused_gpus
from greenprof.analysis.latency import TokenRates
from greenprof.benchmarking.layer_energy import DEFAULT_BUDGET_S, measure_layers
from greenprof.benchmarking.options import BenchmarkOptions
from greenprof.benchmarking.rounds import (
    RepeatedUsage,
    sensor_periods,
    take_rounds,
    usage_during,
    wait_for_idle_threads,
)
from greenprof.benchmarking.timer import Timer, warm_timer
from greenprof.energy import summary
from greenprof.energy.update_periods import UpdatePeriods
from greenprof.errors import describe
from greenprof.results.benchmark import Benchmark, BenchmarkRecords
from greenprof.results.history import remember
from greenprof.results.metered import metered_fields, sampled_metrics
from greenprof.results.records.energy import EnergyRow
from greenprof.results.records.layers import with_attributed_energy
from greenprof.results.records.notes import Note, warning
from greenprof.results.result import add_notes
from greenprof.runtimes import module_layers
from greenprof.runtimes.protocol import ModelFacts, Runtime, RuntimeLayers
from greenprof.runtimes.registry import runtime_for
from greenprof.system.ceilings import Ceilings, ceilings_of, with_bounds
from greenprof.torch_utils.restoring import random_state_kept
from greenprof.totals.job_meter import JobMeter
from greenprof.totals.spending import of_benchmarks_calls

_LAYER_PASS_S, _MOST_LAYER_CALLS = 0.3, 20
_MOST_COPIES = 3  # of inputs that the work changes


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
    """Times repeated calls after a warm-up, as a `Benchmark`.

    A module runs in eval and inference mode, and is left as it was found. A generator, or a stream of the OpenAI or
    Ollama client, is read to its end and gets times per token. An async function is awaited.

    model: a callable, an `nn.Module`, the path of an .onnx file, or an ONNX Runtime session.
    inputs: one value, a tuple of positional arguments, or a mapping of keywords or feeds. For a module or an ONNX
        model, shapes may stand in for values.
    name: the result's name.
    items: how many samples or tokens one call handles.
    warmup, iterations, seconds: fix the warm-up calls, the timed calls or the time, which otherwise adapt.
    device: where a module or an ONNX file runs, such as `"cpu"`, `"cuda:1"`, or for ONNX `"tensorrt"`.
    layers: whether to add a table of layers, from separate calls.
    energy, estimate, idle: as for `profile`.
    roofline: measure this machine's ceilings, once, and fill the layers' `bound`.
    layer_energy: measure each distinct layer's energy. A number is the budget in seconds, which is otherwise 60.

    >>> result = gp.benchmark(model, batch, items=len(batch), iterations=20)
    >>> latency_s, throughput = result.p95_s, result.items_per_s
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
    """Benchmarks a loaded model. Also gives its timer, which holds the output of the first call."""
    failures, idle_w = runtime.failures, None
    with progress(name) as report, random_state_kept(), contextlib.ExitStack() as undo:
        wait_for_idle_threads()
        if options.idle:  # this comes first, since a GPU is slow to come to rest
            idle_w = failures.attempt("Measuring idle power", summary.measure, clocks.current)
        periods = sensor_periods(options, failures)
        timer = warm_timer(runtime, options, undo)

        def make_calls() -> int:
            take_rounds([timer], options, report, max(periods.ample_window_s, periods.window_s(timer.usual_s)))
            return sum(sample.calls for sample in timer.samples)

        repeated = usage_during(make_calls, timer, options, periods, idle_w)
        report(1, "layers")
        measurements = Measurements(timer, periods, repeated, repeated.energy_per_call_j, timer.token_rates())
        return benchmark_from(measurements, name, options, report), timer


@dataclass(frozen=True)
class Measurements:
    """All that is known of a model once its timed calls are over."""

    timer: Timer
    periods: UpdatePeriods
    repeated: RepeatedUsage
    energy_per_call_j: float | None
    tokens: TokenRates | None
    accuracy: float | None = None


def benchmark_from(measured: Measurements, name: str, options: BenchmarkOptions, report: Report) -> Benchmark:
    """Builds the result, and makes the further calls that its layers, their energy and the roofline need."""
    timer, tokens, energy_j = measured.timer, measured.tokens, measured.energy_per_call_j
    runtime, usage, calls = timer.workload.runtime, measured.repeated.usage, measured.repeated.calls
    latencies, facts, inputs = timer.latencies(options.items), ModelFacts(), None
    with runtime.failures.contained("Describing the model and its inputs"):
        facts = runtime.facts(with_layers=options.layers)
        inputs = timer.workload.input_shapes()
    table = _layer_table(timer, name, options) if options.layers else RuntimeLayers()
    rows, layers_j, ceilings = table.rows, None, None
    if options.layer_energy:
        budget_s = DEFAULT_BUDGET_S if options.layer_energy is True else options.layer_energy
        with runtime.failures.contained("Measuring energy by layer"):
            rows, layers_j = measure_layers(timer.workload, table, usage.energy, measured.periods, budget_s, report)
    with runtime.failures.contained("Measuring the roofline"):
        if options.roofline and (ceilings := _model_ceilings(facts, table, runtime.notes)):
            rows = with_bounds(rows, ceilings, runs_from_python=facts.runs_layers_from_python)
    records = BenchmarkRecords(
        samples=latencies.samples,
        layers=with_attributed_energy(rows, energy_j, table.call_s),
        energy=[_with_energy_per_call(row, measured.repeated.equivalent_calls) for row in usage.energy.domains],
        grid=usage.energy.grid,
        estimate_idle_w=usage.energy.estimate.idle_w if usage.energy.estimate else None,
        symptoms=table.symptoms,
        gpus=usage.gpus,
        timeline=usage.timeline,
        sampled_metrics=sampled_metrics(usage),
        note_details=[*runtime.notes, *runtime.failures.notes, *latency.warnings(timer.times_s), *usage.notes],
    )
    result = Benchmark(
        name=name,
        calls=latencies.calls,
        items=options.items,
        items_per_s=latencies.items_per_s,
        first_call_s=timer.first_call_s,
        warmup_calls=timer.warmup_calls,
        cpu_per_call_s=usage.cpu_s / calls,
        first_token_s=tokens.first_token_s if tokens else None,
        inter_token_s=tokens.inter_token_s if tokens else None,
        inter_token_p99_s=tokens.inter_token_p99_s if tokens else None,
        tokens_per_s=tokens.tokens_per_s if tokens else None,
        prefill_s=tokens.prefill_per_call_s if tokens else None,
        decode_s=tokens.decode_per_call_s if tokens else None,
        tokens=tokens.tokens_per_call if tokens else None,
        kv_cache_bytes=timer.workload.token_log.cache_bytes,
        device=facts.device,
        inputs=inputs,
        model_bytes=facts.model_bytes,
        params=facts.params,
        macs=facts.macs,
        accuracy=measured.accuracy,
        energy_per_call_j=energy_j,
        energy_per_item_j=energy_j / options.items if energy_j else None,
        energy_per_token_j=energy_j / tokens.tokens_per_call if energy_j and tokens else None,
        energy_delay_js=energy_j * latencies.distribution["mean_s"] if energy_j else None,
        power_w=None if usage.energy.energy_j is None else usage.energy.energy_j / usage.wall_s,
        layers_energy_j=layers_j,
        unexplained_energy_j=None if layers_j is None or energy_j is None else energy_j - layers_j,
        traced_call_s=table.call_s,
        outside_s=table.outside_s,
        backward_s=table.backward_s,
        peak_flops_per_s=ceilings.flops_per_s if ceilings else None,
        peak_bytes_per_s=ceilings.bytes_per_s if ceilings else None,
        dispatch_s=ceilings.dispatch_s if ceilings else None,
        records=records,
        **latencies.distribution,
        **metered_fields(usage, calls, measured.repeated.work_share),
    )
    spent = of_benchmarks_calls(result, timer.clock.date_of(timer.clock.now()))  # for a candidate that is saved alone
    result.records = dataclasses.replace(result.records, spent=spent)
    if unused := unused_gpus(result):
        counted = " Its idle energy is in the total." if energy_j else ""
        add_notes(result, [warning("gpu_unused", f"{', '.join(unused)} was not used.{counted}")])
    return result


def _layer_table(timer: Timer, name: str, options: BenchmarkOptions) -> RuntimeLayers:
    """Traces a few more calls. If that fails, the table is empty and a note says why."""
    workload = timer.workload
    calls = max(1, min(_MOST_LAYER_CALLS, int(_LAYER_PASS_S / timer.usual_s)))
    calls = min(calls, _MOST_COPIES) if workload.changes_inputs else calls
    try:
        call = workload.prepared_calls(calls)
        with workload.calling():
            table = workload.runtime.layers(call, calls, name)
            if options.roofline and table.trace and all(row.flops is None for row in table.rows):
                table = module_layers.with_operator_counts(table, call, workload.runtime.notes)
    except Exception as error:  # the timings are worth keeping without the layers
        workload.runtime.notes.append(warning("layers_missing", f"The layer table is missing ({describe(error)})."))
        return RuntimeLayers()
    rows = [
        dataclasses.replace(row, flops_per_s=2 * row.macs / row.self_s if row.macs and row.self_s else None)
        for row in table.rows
    ]
    return dataclasses.replace(table, rows=rows)


def _with_energy_per_call(row: EnergyRow, calls: float) -> EnergyRow:
    return dataclasses.replace(row, energy_per_call_j=None if row.energy_j is None else row.energy_j / calls)


def _model_ceilings(facts: ModelFacts, table: RuntimeLayers, notes: list[Note]) -> Ceilings | None:
    """Gives the roofline of the model's device and dtype. For a function, its operators show which those are."""
    of_convolutions = sum(row.flops or 0 for row in table.rows if "conv" in row.type.lower())
    is_convolutional = 2 * of_convolutions > sum(row.flops or 0 for row in table.rows)
    device, dtype = "cuda" if facts.device == "tensorrt" else facts.device or "cpu", facts.dtype
    if (counted := table.counted) and counted.device:
        device, dtype = counted.device, counted.dtype
    return ceilings_of(device, dtype, notes, is_convolutional=is_convolutional)
