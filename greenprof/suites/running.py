"""Measures every row of a plan."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from greenprof.benchmarking import cost_per_call as windows
from greenprof.benchmarking import output_error as outputs
from greenprof.benchmarking.benchmark import measured
from greenprof.benchmarking.interleaving import outcome_of
from greenprof.benchmarking.timer import BenchmarkOptions
from greenprof.energy.domain_meter import shortest_window_s
from greenprof.errors import NotApplicableError, is_out_of_memory
from greenprof.results.result import now
from greenprof.results.schema import Row
from greenprof.results.suite import Suite
from greenprof.runtimes.inputs import feeds_of
from greenprof.runtimes.recipes import onnx_steps
from greenprof.suites import backends, cases
from greenprof.suites import output_folder as folders
from greenprof.suites import suite_file as plans
from greenprof.system import nvidia as nvml
from greenprof.system.machine import describe_system


def run(
    plan: plans.Plan, name: str, folder: Path, command: str, energy: bool, report: Callable[[float, str], None]
) -> Suite:
    options = BenchmarkOptions(warmup=plan.warmup, iterations=plan.runs, layers=False, energy=energy, estimate=False)
    folders.check_writable(folder)
    rows: list[Row] = []
    period_s = windows.sensor_period_s(options)
    for number, case in enumerate(plan.cases):
        report(number / len(plan.cases), case.name)
        work = _Model(case) if case.model else _Operator(case, plan.seed)
        for precision, backend in itertools.product(case.precision_modes, plan.backends):
            row: Row = {"name": case.name, "operator": case.operator, "precision": precision, "backend": backend}
            row |= {"inputs": cases.described(case), "simulated": precision in cases.SIMULATED, "out_of_memory": False}
            try:
                with np.errstate(all="ignore"):
                    row |= _measured(work, precision, backend, options, period_s)
            except Exception as error:
                row |= outcome_of(error) | {"out_of_memory": is_out_of_memory(error)}
            rows.append(row)
    head = {"name": name, "created": now(), "notes": [], "output_dir": str(folder), "command": command}
    return Suite._from(head | {"table": rows, "system": describe_system(nvml.visible_gpus())})


class _Operator:
    def __init__(self, case: cases.Case, seed: int) -> None:
        self._case, self._seed, self.arithmetic = case, seed, cases.arithmetic(case)

    @functools.cached_property
    def _operands(self) -> list[Any]:
        return cases.operands(self._case, self._seed)

    @functools.cached_property
    def reference(self) -> list[Any]:
        return outputs.as_numbers(backends.prepare(self._case, self._operands, "fp32", "cpu")())

    def prepare(self, precision: str, backend: str) -> tuple[Any, Any]:
        return backends.prepare(self._case, self._operands, precision, backend), None


class _Model:
    arithmetic = None  # the benchmark counts it

    def __init__(self, case: cases.Case) -> None:
        self._path, self._shape = Path(case.model or ""), case.input_shape

    def _feeds(self, session: Any) -> dict[str, Any]:
        return feeds_of(session, {entry.name: self._shape for entry in session.get_inputs() if self._shape} or None, [])

    @functools.cached_property
    def reference(self) -> list[Any]:
        session = onnx_steps.session_of(self._path, "cpu")
        return outputs.as_numbers(session.run(None, self._feeds(session)))

    def prepare(self, precision: str, backend: str) -> tuple[Any, Any]:
        library, _, device = backend.partition("_")
        if library != "onnxruntime" or precision not in ("fp32", "int8"):
            raise NotApplicableError("A model file runs on the onnxruntime backends, in fp32 or int8.")
        session = backends.session_on(
            onnx_steps.quantised(self._path, None) if precision == "int8" else self._path, device
        )
        return session, self._feeds(session)


def _measured(
    work: _Operator | _Model, precision: str, backend: str, options: BenchmarkOptions, period_s: float | None
) -> Row:
    model, inputs = work.prepare(precision, backend)
    result, output = measured(model, inputs, dataclasses.replace(options, energy=False), "case")
    row = {tag: getattr(result, tag) for tag in ("median_s", "p90_s", "std_s", "peak_rss_bytes", "calls")}
    for tag in ("peak_allocated_bytes", "peak_reserved_bytes") if backend == "torch_cuda" else ():
        row[tag] = sum(gpu[tag] or 0 for gpu in result._rows("gpus")) or None
    if arithmetic := work.arithmetic or 2 * (result.macs or 0):
        row["flops_per_s"] = arithmetic / result.median_s
    if period_s:  # a few runs are too short for a sensor
        longer = dataclasses.replace(options, iterations=None, seconds=shortest_window_s(period_s))
        window, _ = measured(model, inputs, longer, "case")
        row |= {tag: getattr(window, tag) for tag in ("power_w", "energy_per_call_j", "energy_status")}
    errors = outputs.error_between(work.reference, output)
    status = "ok" if "max_abs_error" in errors else "failed"
    return row | errors | {"status": status}
