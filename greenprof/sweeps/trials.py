"""The work of a sweep, in a form that can be sent to another process: one trial, and the final round."""

import contextlib
import gc
import math
import platform
import statistics
from dataclasses import dataclass
from typing import Any

from greenprof.benchmarking import differences
from greenprof.benchmarking import output_error as outputs
from greenprof.benchmarking.benchmark import measured
from greenprof.benchmarking.interleaving import Contest, accuracy_of, outcome_of
from greenprof.benchmarking.statistics import mean_interval, paired_ratio
from greenprof.benchmarking.timer import BenchmarkOptions
from greenprof.benchmarking.verdicts import Entry
from greenprof.benchmarking.workload import Target
from greenprof.errors import is_out_of_memory
from greenprof.results.benchmark import Benchmark
from greenprof.results.schema import Row
from greenprof.results.sweep import GPU_METRICS, TRIAL_METRICS
from greenprof.sweeps import objective as goals
from greenprof.sweeps.parameters import Builder, Prepared
from greenprof.system import torch_devices
from greenprof.tracing.restoring import random_state_kept


def failure(error: BaseException) -> Row:
    return outcome_of(error) | {"out_of_memory": is_out_of_memory(error), "machine": platform.node()}


@dataclass(frozen=True)
class Lab:
    builder: Builder
    options: BenchmarkOptions
    accuracy: Any

    def trial(self, parameters: dict[str, Any]) -> Row:
        try:
            with random_state_kept():
                row = self._measured(self.builder.prepare(parameters, self.options))
        except (Exception, SystemExit) as error:
            row = failure(error)
        if row.get("out_of_memory"):
            gc.collect()
        torch_devices.release_cache()  # or the next trial's memory would include this one's
        return row

    def _measured(self, prepared: Prepared) -> Row:
        result, output = measured(prepared.model, prepared.inputs, prepared.options, "trial")
        row = row_of(result)
        with contextlib.ExitStack() as undo:
            if self.accuracy:
                row |= accuracy_of(
                    self.accuracy, Target(prepared.model, prepared.inputs, prepared.options.device, undo)
                )
            if prepared.original is not None:
                reference, _ = Target(prepared.original, prepared.inputs, None, undo).first_call()
                errors = outputs.error_between(outputs.as_numbers(reference), output)
                row |= {"status": "failed"} if errors.pop("acceptable", True) is False else {}
                row |= errors
        return row

    def final(self, finalists: list[dict[str, Any]]) -> Row:
        """Their times and energies again, interleaved; and for each pair, the doubt in their ratios."""
        try:
            with contextlib.ExitStack() as undo:
                undo.enter_context(random_state_kept())
                contest = Contest(self.options, None, undo)
                for number, parameters in enumerate(finalists):
                    one = self.builder.prepare(parameters, self.options)
                    contest.enter(str(number), lambda one=one: one.model, one.inputs, one.options)  # type: ignore[misc]
                entries = contest.run(lambda share, step: None, self.options.with_rounds_for(len(finalists)))
        except (Exception, SystemExit) as error:
            return failure(error)
        if lost := next((entry for entry in entries if entry.result is None), None):
            return lost.row
        # Memory is left as it was first measured: here the finalists share a process.
        tags = [tag for tag in TRIAL_METRICS if goals.is_time(tag) or goals.is_energy(tag)]
        rows = [{tag: row[tag] for tag in (*tags, "energy_status")} for row in (row_of(e.result) for e in entries)]
        return {"status": "ok", "rows": rows, "doubts": [[_doubts(a, b) for b in entries] for a in entries]}


def row_of(result: Benchmark) -> Row:
    row = {tag: getattr(result, tag, None) for tag in TRIAL_METRICS}
    for tag in GPU_METRICS:
        known = [gpu[tag] for gpu in result._rows("gpus") if gpu[tag] is not None]
        row[tag] = (max if tag == "gpu_percent" else sum)(known) if known else None
    has_gaps = any(status.endswith("partial") for *_, status in differences.sensors_of(result))
    system = result.system
    hardware = [system.get("gpus"), system.get("cpu"), f"{system.get('usable_cores')} cores"]
    return row | {
        "status": "ok",
        "energy_status": "gaps" if has_gaps else result.energy_status,
        "machine": system.get("host"),
        "hardware": ", ".join(filter(None, hardware)),
    }


def _doubts(first: Entry, second: Entry) -> tuple[float, float]:
    """What the rounds cannot settle, and how far the means that are ranked stray from the paired median."""
    ratio, times = paired_ratio(first.times_s, second.times_s)
    stray = abs(math.log(statistics.fmean(first.times_s) / statistics.fmean(second.times_s) / ratio))
    logs = [math.log(a / b) for a, b in zip(first.energies_j, second.energies_j, strict=False)]
    energies = mean_interval(logs)
    time_doubt = max(math.log(times[1] / ratio), math.log(ratio / times[0])) + stray if times else 0.1
    return time_doubt, (energies[1] - energies[0]) / 2 if energies else 0.1
