"""The work of a sweep, in a form that can be sent to another process: one trial, and the final round."""

import contextlib
import dataclasses
import functools
import gc
import math
import platform
import statistics
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from greenprof._util import clocks
from greenprof.analysis import output_error
from greenprof.analysis.ranking import HAS_GAPS
from greenprof.analysis.statistics import mean_interval, paired_ratio
from greenprof.analysis.verdicts import Candidate
from greenprof.benchmarking import kept_memory
from greenprof.benchmarking.benchmark import measured
from greenprof.benchmarking.interleaving import Accuracy, Interleaving, accuracy_of, outcome_of
from greenprof.benchmarking.options import BenchmarkOptions
from greenprof.benchmarking.workload import Workload
from greenprof.errors import is_out_of_memory
from greenprof.results.benchmark import Benchmark
from greenprof.results.sweep import GPU_METRICS, TRIAL_METRICS, Trial
from greenprof.sweeps.parameters import Builder, Parameters, Prepared
from greenprof.torch_utils import devices
from greenprof.torch_utils.restoring import random_state_kept

Doubts = tuple[float, float]  # in the ratio of two finalists' times, and of their energies


@dataclass(frozen=True)
class FinalRound:
    trials: Sequence[Trial]
    doubts: Sequence[Sequence[Doubts]]  # for each pair


Outcome = Trial | FinalRound  # a final round that fails gives one failed trial


def failure(error: BaseException) -> Trial:
    status, reason = outcome_of(error)
    return Trial(status=status, reason=reason, out_of_memory=is_out_of_memory(error), machine=platform.node())


@dataclass(frozen=True)
class TrialJobs:
    builder: Builder
    options: BenchmarkOptions
    accuracy: Accuracy | None
    sweep_id: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)

    def trial(self, parameters: Parameters) -> Trial:
        earlier = _trials_here(self.sweep_id)
        earlier.begin()
        try:
            with random_state_kept():
                trial = self._measured(self.builder.prepare(parameters, self.options), earlier)
        except (Exception, SystemExit) as error:
            trial = failure(error)
        if trial.out_of_memory:
            gc.collect()
        devices.release_cache()
        return trial

    def final_round(self, finalists: Sequence[Parameters]) -> Outcome:
        """Their times and energies again, interleaved."""
        try:
            with contextlib.ExitStack() as undo:
                undo.enter_context(random_state_kept())
                interleaving = Interleaving(self.options, None, undo)
                for number, parameters in enumerate(finalists):
                    prepared = self.builder.prepare(parameters, self.options)
                    interleaving.add(str(number), lambda: prepared.runtime, prepared.options)  # noqa: B023
                candidates = interleaving.run(lambda share, step: None, self.options.with_rounds_for(len(finalists)))
        except (Exception, SystemExit) as error:
            return failure(error)
        trials = []
        for candidate in candidates:
            if not isinstance(candidate.result, Benchmark):
                return Trial(status=candidate.status, reason=candidate.reason)
            trials.append(_trial_of(candidate.result))
        return FinalRound(trials, [[_doubts(first, second) for second in candidates] for first in candidates])

    def _measured(self, prepared: Prepared, earlier: kept_memory.Trials) -> Trial:
        result, timer = measured(prepared.runtime, prepared.options, "trial")
        kept_memory.leave_out(result, kept := earlier.kept_by_earlier(prepared.runtime))
        trial = dataclasses.replace(_trial_of(result), left_out_bytes=max(kept.values(), default=None))
        if notes := prepared.runtime.failures.notes:
            trial = dataclasses.replace(trial, reason=notes[0].text)
        if self.accuracy:
            with prepared.runtime.borrowed():
                accuracy, reason = accuracy_of(self.accuracy, Workload(prepared.runtime, clocks.current))
            trial = dataclasses.replace(
                trial, metrics=trial.metrics | {"accuracy": accuracy}, reason=reason or trial.reason
            )
        if prepared.original is None:
            return trial
        with prepared.original.borrowed():
            reference, _ = Workload(prepared.original, clocks.current).first_call()
        error = output_error.between(reference, timer.output)
        return dataclasses.replace(
            trial,
            status="failed" if error.is_broken else "ok",
            reason=error.problem or trial.reason,
            metrics=trial.metrics | {"max_abs_error": error.max_abs, "relative_error": error.relative},
        )


@functools.lru_cache(maxsize=4)
def _trials_here(sweep_id: uuid.UUID) -> kept_memory.Trials:
    """Each process has its own, such as a cluster's worker, which is sent a new copy of the job for every trial."""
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


def _doubts(first: Candidate, second: Candidate) -> Doubts:
    """What the rounds cannot settle, and how far the means that are ranked stray from the paired median."""
    ratio, times = paired_ratio(first.times_s, second.times_s)
    stray = abs(math.log(statistics.fmean(first.times_s) / statistics.fmean(second.times_s) / ratio))
    time_doubt = max(math.log(times[1] / ratio), math.log(ratio / times[0])) + stray if times else 0.1
    energies = mean_interval([math.log(a / b) for a, b in zip(first.energies_j, second.energies_j, strict=False)])
    return time_doubt, (energies[1] - energies[0]) / 2 if energies else 0.1
