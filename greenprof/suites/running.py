"""Measures every case of a suite file, in each precision and on each backend."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import shlex
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from greenprof._util.progress_bar import Report
from greenprof.analysis import output_error
from greenprof.benchmarking import kept_memory, rounds
from greenprof.benchmarking.benchmark import measured
from greenprof.benchmarking.interleaving import outcome_of
from greenprof.benchmarking.options import BenchmarkOptions
from greenprof.energy.update_periods import UpdatePeriods
from greenprof.errors import NotApplicableError, is_out_of_memory
from greenprof.results.records.notes import Failures
from greenprof.results.suite import CaseRow, Suite, SuiteRecords
from greenprof.runtimes.protocol import Runtime
from greenprof.runtimes.recipes.for_onnx import quantised
from greenprof.runtimes.registry import runtime_for
from greenprof.suites import backends, cases, output_folder, suite_file
from greenprof.suites.suite_file import SuiteFile
from greenprof.system.machine import describe_system
from greenprof.totals.job_meter import JobMeter


def run_and_keep(text: str, report: Report, folder: Path, *, energy: bool) -> tuple[Suite, Path]:
    """Runs a form's suite file, and gives the result and the folder in which it is kept."""
    plan, command = (
        suite_file.parse(text, "The suite", Path()),
        command_for("suite.yaml", folder, history=False, energy=energy),
    )
    result = run(plan, report, name="suite", folder=folder, command=command, energy=energy)
    report(1, "Writing the files")
    return result, output_folder.write(result, text, keep=True)


def command_for(file: str, output_dir: Path | None, *, history: bool, energy: bool) -> str:
    """Writes the command line that repeats a run."""
    words = ["greenprof", "suite", file, *(["--output-dir", str(output_dir)] if output_dir else [])]
    return shlex.join(words + ["--history"] * history + ["--no-energy"] * (not energy))


def run(plan: SuiteFile, report: Report, *, name: str, folder: Path, command: str, energy: bool) -> Suite:
    with JobMeter(name, "suite", energy=energy) as job:
        records = SuiteRecords(table=list(_rows(plan, energy, report)))
        result = Suite(name=name, output_dir=str(folder), command=command, system=describe_system(), records=records)
        job.stop_for(result)
    return result


def _rows(plan: SuiteFile, energy: bool, report: Report) -> Iterator[CaseRow]:
    """Measures each case in each of its precisions, on each backend."""
    options = BenchmarkOptions(warmup=plan.warmup, iterations=plan.runs, layers=False, energy=energy, estimate=False)
    periods, trials = rounds.sensor_periods(options, Failures()), kept_memory.Trials()
    for number, case in enumerate(plan.cases):
        report(number / len(plan.cases), case.name)
        work = _ModelCase(case) if case.model else _OperatorCase(case, plan.seed)
        for precision, backend in itertools.product(case.precision_modes, plan.backends):
            row = CaseRow(
                name=case.name,
                operator=case.operator,
                precision=precision,
                backend=backend,
                inputs=cases.described(case),
                simulated=precision in cases.SIMULATED,
                status="ok",
            )
            try:
                with np.errstate(all="ignore"):
                    row = _measured(row, work, options, periods, trials)
            except Exception as error:  # one case that fails must not cost the others
                status, reason = outcome_of(error)
                row = dataclasses.replace(row, status=status, reason=reason, out_of_memory=is_out_of_memory(error))
            yield row


class _OperatorCase:
    """Makes the runtimes of a case that is one operator. Its `reference` output is NumPy's in fp32."""

    def __init__(self, case: cases.Case, seed: int) -> None:
        self._case, self._seed, self.arithmetic = case, seed, cases.arithmetic(case)

    @functools.cached_property
    def _operands(self) -> list[output_error.Numbers]:
        return cases.operands(self._case, self._seed)

    @functools.cached_property
    def reference(self) -> list[output_error.Output]:
        return output_error.outputs_of(backends.prepare(self._case, self._operands, "fp32", "cpu")())

    def runtime(self, precision: str, backend: str) -> Runtime:
        return runtime_for(backends.prepare(self._case, self._operands, precision, backend), None)


class _ModelCase:
    """Makes the runtimes of a case that is an ONNX file. Its `reference` output is the CPU's in fp32."""

    arithmetic = None  # the benchmark counts it

    def __init__(self, case: cases.Case) -> None:
        self._path, self._shape = Path(case.model or ""), case.input_shape

    @functools.cached_property
    def reference(self) -> list[output_error.Output]:
        runtime = self.runtime("fp32", "onnxruntime_cpu")
        return output_error.outputs_of(runtime.readable(runtime.function(**runtime.inputs.kwargs)))

    def runtime(self, precision: str, backend: str) -> Runtime:
        library, _, device = backend.partition("_")
        if library != "onnxruntime" or precision not in ("fp32", "int8"):
            raise NotApplicableError("A model file runs only on the onnxruntime backends, in fp32 or int8.")
        source = quantised(self._path, None) if precision == "int8" else self._path
        session = backends.session_on(source, device)
        return runtime_for(session, {entry.name: self._shape for entry in session.get_inputs()})


def _measured(
    row: CaseRow,
    work: _OperatorCase | _ModelCase,
    options: BenchmarkOptions,
    periods: UpdatePeriods,
    trials: kept_memory.Trials,
) -> CaseRow:
    """Benchmarks one row's case, and fills in its time, error, memory and energy."""
    trials.begin()
    runtime = work.runtime(row.precision, row.backend)
    result, timer = measured(runtime, dataclasses.replace(options, energy=False), "case")
    kept_memory.leave_out(result, trials.kept_by_earlier(runtime))
    error = output_error.between(work.reference, timer.output)
    arithmetic = work.arithmetic or 2 * (result.macs or 0)
    gpus = result.records.gpus if row.backend == "torch_cuda" else ()
    row = dataclasses.replace(
        row,
        status="failed" if error.max_abs is None else "ok",
        reason=error.problem,
        median_s=result.median_s,
        p90_s=result.p90_s,
        std_s=result.std_s,
        calls=result.calls,
        flops_per_s=arithmetic / result.median_s or None,
        mean_abs_error=error.mean_abs,
        max_abs_error=error.max_abs,
        peak_rss_bytes=result.peak_rss_bytes,
        peak_allocated_bytes=sum(gpu.peak_allocated_bytes or 0 for gpu in gpus) or None,
        peak_reserved_bytes=sum(gpu.peak_reserved_bytes or 0 for gpu in gpus) or None,
    )
    if periods.slowest_s is None:
        return row
    # A few runs are too short for a sensor, so energy has a window of its own.
    window, _ = measured(
        runtime, dataclasses.replace(options, iterations=None, seconds=periods.shortest_window_s), "case"
    )
    return dataclasses.replace(
        row, power_w=window.power_w, energy_per_call_j=window.energy_per_call_j, energy_status=window.energy_status
    )
