"""`benchmark()`."""

import contextlib
from typing import Any

from greenprof.advice.findings import unused_gpus
from greenprof.arguments import check_name
from greenprof.benchmarking import cost_per_call as windows
from greenprof.benchmarking import latency as timing_figures
from greenprof.benchmarking import layer_energy
from greenprof.benchmarking import layer_table as layer_pass
from greenprof.benchmarking import roofline as ceilings
from greenprof.benchmarking.progress_bar import Report, progress
from greenprof.benchmarking.timer import BenchmarkOptions, Sampler, sample, sampler_of
from greenprof.benchmarking.workload import Target
from greenprof.errors import describe
from greenprof.profiling import idle
from greenprof.results import attribution
from greenprof.results.benchmark import Benchmark
from greenprof.results.history import remember
from greenprof.results.result import now
from greenprof.results.schema import Row
from greenprof.static.analyze import default_name
from greenprof.tracing.restoring import random_state_kept


def benchmark(
    model: Any,
    inputs: Any = None,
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
    result, _ = measured(model, inputs, options, name or default_name(model))
    remember(result)
    return result


def measured(model: Any, inputs: Any, options: BenchmarkOptions, name: str) -> tuple[Benchmark, list[Any]]:
    """The benchmark, and the arrays that its first call gave."""
    with contextlib.ExitStack() as undo:
        report = undo.enter_context(progress(name))
        undo.enter_context(random_state_kept())
        target = Target(model, inputs, options.device, undo)
        windows.let_threads_rest()
        idle_w = idle.powers_w() if options.idle else None  # before any work: a GPU takes a while to come to rest
        sampler, period_s = sampler_of(target, options, undo), windows.sensor_period_s(options)
        sampler.warm_up(options)
        window: dict[str, Any] = {}
        with windows.watched(sampler, options, window):
            sample([sampler], options, report, least_s=max(0.25, 11 * (period_s or 0)))
        if idle_w is not None:
            idle.subtract(window, idle_w)
        window = windows.per_call(window, sum(calls for *_, calls in sampler.samples))
        report(1, "layers")
        window |= timing_figures.token_figures(target.token_times)
        return assembled(name, sampler, options, window, report), sampler.output


def assembled(name: str, sampler: Sampler, options: BenchmarkOptions, window: Row, report: Report) -> Benchmark:
    """A benchmark from a sampler's times and a window's figures per call."""
    data = window | sampler.figures(options.items) | sampler.target.facts()
    data |= layer_pass.figures(sampler, name, with_layers=options.layers)
    attribution.share_out(data["layers"], data["energy_per_call_j"], data.get("traced_call_s"))
    if options.layer_energy:
        data |= _layer_energy(sampler.target, data, options, report)
    if options.roofline:
        data |= _roofline(sampler.target, data)
    if energy_j := data["energy_per_call_j"]:
        data |= {"energy_per_item_j": energy_j / options.items, "energy_delay_js": energy_j * data["mean_s"]}
        data["energy_per_token_j"] = energy_j / data["tokens_per_call"] if "tokens_per_call" in data else None
    data |= {"name": name, "created": now(), "first_call_s": sampler.first_call_s, "warmup_calls": sampler.warmup_calls}
    data["notes"] = [*sampler.target.notes, *timing_figures.warnings(sampler.times_s), *data["notes"]]
    result = Benchmark._from(data)
    if unused := unused_gpus(result):
        counted = " Its idle energy is in the total." if energy_j else ""
        result.notes.append(f"{', '.join(unused)} was not used.{counted}")
    return result


def _layer_energy(target: Target, data: Row, options: BenchmarkOptions, report: Report) -> Row:
    period_s = windows.sensor_period_s(options)
    if not data.get("find_layer") or not data["energy_per_call_j"] or period_s is None:
        cause = "no sensor gave a reading" if data.get("find_layer") else "only torch modules can be repeated alone"
        target.notes.append(f"Energy by layer was not measured: {cause}.")
        return {}
    budget_s = layer_energy.DEFAULT_BUDGET_S if options.layer_energy is True else options.layer_energy
    return layer_energy.measure(target, data["find_layer"], data, budget_s, period_s, report)


def _roofline(target: Target, data: dict[str, Any]) -> dict[str, float]:
    weights = target.module.parameters() if target.module is not None else ()
    try:
        limits = ceilings.of(
            data.get("device") or "cpu", next((w.dtype for w in weights if w.is_floating_point()), None)
        )
    except Exception as error:
        target.notes.append(f"The roofline is missing ({describe(error)}).")
        return {}
    for row in data["layers"]:
        row["bound"] = ceilings.bound_of(row, limits | ({"dispatch_s": 0.0} if target.session else {}))
    return limits
