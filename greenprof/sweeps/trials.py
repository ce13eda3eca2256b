"""Builds and measures a sweep's trials, in jobs that can be sent to another process."""

from __future__ import annotations

import functools
import gc
import inspect
import math
import platform
import statistics
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from greenprof._util import clocks
from greenprof._util.arguments import check_count
from greenprof.analysis import output_error
from greenprof.analysis.ranking import HAS_GAPS
from greenprof.analysis.statistics import mean_interval, paired_ratio
from greenprof.analysis.verdicts import Candidate
from greenprof.benchmarking import kept_memory
from greenprof.benchmarking.benchmark import measured
from greenprof.benchmarking.interleaving import Accuracy, Interleaving, accuracy_of, outcome_of
from greenprof.benchmarking.options import BenchmarkOptions
from greenprof.benchmarking.workload import Workload
from greenprof.errors import ArgumentError, NotApplicableError, is_out_of_memory, suggestion
from greenprof.results.benchmark import Benchmark
from greenprof.results.sweep import GPU_METRICS, TRIAL_METRICS, Trial
from greenprof.runtimes.protocol import Runtime
from greenprof.runtimes.registry import runtime_for
from greenprof.sweeps.search import Space
from greenprof.torch_utils import devices, nested
from greenprof.torch_utils.example_inputs import Arguments, is_module
from greenprof.torch_utils.restoring import random_state_kept

Uncertainties = tuple[float, float]  # in the ratio of two finalists' times, and of their energies


Parameters = Mapping[str, Any]  # the user's own values, by name
Items = float | str | Callable[..., float] | None

_COUNTS = ("batch_size", "threads", "concurrency")
_CHOICES = {
    "precision": ("fp32", "bf16", "fp16", "int8", "static_int8"),
    "backend": ("torch", "compile", "onnx", "onnxruntime"),
}


@dataclass(frozen=True)
class FinalRound:
    """The best trials, measured again in interleaved rounds."""

    trials: Sequence[Trial]
    uncertainties: Sequence[Sequence[Uncertainties]]  # for each pair


Outcome = Trial | FinalRound  # a final round that fails gives one failed trial


@dataclass(frozen=True)
class TrialJobs:
    """The two jobs that a runner can be given: one trial, and the final round. Each gives a failure as a trial."""

    builder: TrialBuilder
    options: BenchmarkOptions
    accuracy: Accuracy | None
    sweep_id: uuid.UUID = field(default_factory=uuid.uuid4)

    def trial(self, parameters: Parameters) -> Trial:
        earlier = _memory_of_trials(self.sweep_id)
        earlier.begin()
        try:
            with random_state_kept():
                trial = self._measured(self.builder.prepare(parameters, self.options), earlier)
        except (Exception, SystemExit) as error:
            trial = failed_trial(error)
        if trial.out_of_memory:
            gc.collect()
        devices.release_cache()
        return trial

    def final_round(self, finalists: Sequence[Parameters]) -> Outcome:
        """Measures the finalists' times and energies again, interleaved."""
        try:
            with Interleaving(self.options, None) as interleaving:
                for number, parameters in enumerate(finalists):
                    prepared = self.builder.prepare(parameters, self.options)
                    interleaving.add(str(number), lambda: prepared.runtime, prepared.options)  # noqa: B023
                candidates = interleaving.run(lambda share, step: None, self.options.with_rounds_for(len(finalists)))
        except (Exception, SystemExit) as error:
            return failed_trial(error)
        trials = []
        for candidate in candidates:
            if not isinstance(candidate.result, Benchmark):
                return Trial(status=candidate.status, reason=candidate.reason)
            trials.append(_trial_of(candidate.result))
        return FinalRound(trials, [[_uncertainties(one, other) for other in candidates] for one in candidates])

    def _measured(self, prepared: _TrialModel, earlier: kept_memory.Trials) -> Trial:
        result, timer = measured(prepared.runtime, prepared.options, "trial")
        kept_memory.leave_out(result, kept := earlier.kept_by_earlier(prepared.runtime))
        trial = replace(_trial_of(result), left_out_bytes=max(kept.values(), default=None))
        if notes := prepared.runtime.failures.notes:
            trial = replace(trial, reason=notes[0].text)
        if self.accuracy:
            with prepared.runtime.borrowed():
                accuracy, reason = accuracy_of(self.accuracy, Workload(prepared.runtime, clocks.current))
            trial = replace(trial, metrics=trial.metrics | {"accuracy": accuracy}, reason=reason or trial.reason)
        if prepared.original is None:
            return trial
        with prepared.original.borrowed():
            reference, _ = Workload(prepared.original, clocks.current).first_call()
        error = output_error.between(reference, timer.output)
        return replace(
            trial,
            status="failed" if error.is_broken else "ok",
            reason=error.problem or trial.reason,
            metrics=trial.metrics | {"max_abs_error": error.max_abs, "relative_error": error.relative},
        )


def failed_trial(error: BaseException) -> Trial:
    status, reason = outcome_of(error)
    ran_out = is_out_of_memory(error)
    return Trial(
        status=status,
        reason=reason,
        out_of_memory=ran_out,
        raised=not ran_out and not isinstance(error, NotApplicableError),
        machine=platform.node(),
    )


@functools.lru_cache(maxsize=4)
def _memory_of_trials(sweep_id: uuid.UUID) -> kept_memory.Trials:
    """Gives this process's record of a sweep's memory. A cluster's worker gets a new `TrialJobs` for each trial."""
    return kept_memory.Trials()


def _trial_of(result: Benchmark) -> Trial:
    values = {tag: getattr(result, tag, None) for tag in TRIAL_METRICS}
    for tag in GPU_METRICS:
        if known := [value for gpu in result.records.gpus if (value := getattr(gpu, tag)) is not None]:
            values[tag] = max(known) if tag == "gpu_percent" else sum(known)
    has_gaps = any(row.counted and row.status == "partial" for row in result.records.energy)
    system = result.system
    hardware = [system.get("gpus"), system.get("cpu"), f"{system.get('usable_cores')} cores"]
    return Trial(
        status="ok",
        metrics={tag: None if value is None else float(value) for tag, value in values.items()},
        energy_status=HAS_GAPS if has_gaps else result.energy_status,
        machine=platform.node(),
        hardware=", ".join(str(part) for part in hardware if part),
    )


def _uncertainties(first: Candidate, second: Candidate) -> Uncertainties:
    """Gives the uncertainty in the log of two finalists' ratio of times, and of energies.

    The first includes how far the means, which are ranked, stray from the paired median.
    """
    ratio, times = paired_ratio(first.times_s, second.times_s)
    stray = abs(math.log(statistics.fmean(first.times_s) / statistics.fmean(second.times_s) / ratio))
    time_error = max(math.log(times[1] / ratio), math.log(ratio / times[0])) + stray if times else 0.1
    energies = mean_interval([math.log(a / b) for a, b in zip(first.energies_j, second.energies_j, strict=False)])
    return time_error, (energies[1] - energies[0]) / 2 if energies else 0.1


@dataclass(frozen=True)
class _TrialModel:
    """A trial's model, loaded and with the sweep's own parameters applied."""

    runtime: Runtime
    options: BenchmarkOptions
    original: Runtime | None = None  # before its precision or backend was changed


class TrialBuilder:
    """Calls the user's `build` with the parameters that it names.

    Any other batch_size, threads, concurrency, precision or backend is applied to what `build` returns.
    """

    def __init__(self, build: object, space: Space, items: Items) -> None:
        is_pair = isinstance(build, tuple) and len(build) == 2
        if is_module(build) or not (is_pair or callable(build)):
            raise ArgumentError("build must be a function that returns what to benchmark, or a (model, inputs) pair.")
        signature = inspect.signature(build) if callable(build) else inspect.Signature()
        takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        self._build, self._items = build, items
        self._passed = [name for name in space.values if takes_any or name in signature.parameters]
        self._applied = [n for n in space.values if n in (*_COUNTS, *_CHOICES) and n not in signature.parameters]
        for name in space.values.keys() - {*self._passed, *self._applied}:
            hint = suggestion(name, [*signature.parameters, *_COUNTS, *_CHOICES])
            raise ArgumentError(f"build takes no parameter {name!r}. {hint}")
        try:
            signature.bind(**dict.fromkeys(self._passed))
        except TypeError as error:
            raise ArgumentError(f"The space does not fit the parameters of build: {error}.") from None
        self._applied = [name for name in self._applied if self._can_apply(name, space.values[name])]
        if isinstance(items, str) and items not in space.values:
            raise ArgumentError(f"items must name a parameter of the space. {suggestion(items, space.values)}")

    def prepare(self, parameters: Parameters, options: BenchmarkOptions) -> _TrialModel:
        made = self._build
        if callable(made):
            made = made(**{name: parameters[name] for name in self._passed})
        model, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        runtime = runtime_for(model, inputs, options.device)
        applied = {name: parameters[name] for name in self._applied}
        if "batch_size" in applied:
            is_needed = "batch_size" not in self._passed
            runtime = runtime_for(runtime.model, _rebatched(runtime.inputs, applied["batch_size"], is_needed=is_needed))
        concurrency, threads = applied.get("concurrency", 1), applied.get("threads")
        options = replace(options, items=self._items_of(parameters), concurrency=concurrency, threads=threads)
        try:
            recipes = runtime.recipes()
        except ArgumentError:
            for name in (applied.keys() & _CHOICES) - set(self._passed):
                text = f"To change its {name}, build must return a module or an ONNX model, with inputs."
                raise ArgumentError(text) from None
            return _TrialModel(runtime, options)
        if recipe := recipes.for_settings(applied.get("backend"), applied.get("precision"), options.threads):
            return _TrialModel(runtime_for(recipes.apply(recipe), runtime.inputs), options, runtime)
        return _TrialModel(runtime, options)

    def _can_apply(self, name: str, values: Sequence[object]) -> bool:
        """Says whether the sweep knows these values. Unknown ones are an error, unless `build` gets them."""
        try:
            for value in values:
                if name in _COUNTS:
                    check_count(name, value)
                elif value not in _CHOICES[name]:
                    raise ArgumentError(f"There is no {name} {value!r}. {suggestion(value, _CHOICES[name])}")
        except ArgumentError:
            if name not in self._passed:
                raise
            return False
        return True

    def _items_of(self, parameters: Parameters) -> float:
        if self._items is None:
            size = parameters.get("batch_size")
            return size if type(size) is int and size > 0 else 1
        if isinstance(self._items, str):
            return parameters[self._items]
        return self._items(**parameters) if callable(self._items) else self._items


def _rebatched(inputs: Arguments, size: int, *, is_needed: bool) -> Arguments:
    """Cuts or repeats the example inputs along their first axis."""
    arrays: list[nested.Array] = []
    nested.with_loose_arrays_mapped(arrays.append, inputs)
    lengths = [len(array) for array in arrays if array.shape]
    if not lengths and is_needed:
        raise ArgumentError("To change batch_size, build must take it, or return (model, inputs) with arrays.")
    if not lengths or size == lengths[0]:
        return inputs
    rows = [number % lengths[0] for number in range(size)]

    def resized(array: nested.Array) -> nested.Array:
        return array[rows] if array.shape and len(array) == lengths[0] else array

    return nested.with_loose_arrays_mapped(resized, inputs)
