"""Runs candidates against each other: interleaved for time and for energy, and alone for memory."""

import contextlib
import math
import numbers
import random
import statistics
from collections.abc import Callable
from typing import Any

from greenprof.benchmarking import cost_per_call as windows
from greenprof.benchmarking import latency as timing_figures
from greenprof.benchmarking import output_error as outputs
from greenprof.benchmarking.benchmark import assembled
from greenprof.benchmarking.progress_bar import Report
from greenprof.benchmarking.timer import BenchmarkOptions, Sampler, sample, sampler_of
from greenprof.benchmarking.verdicts import Entry
from greenprof.benchmarking.workload import Target
from greenprof.energy.domain_meter import shortest_window_s
from greenprof.errors import ArgumentError, GreenprofError, NotApplicableError, describe

ENERGY_ROUNDS = 4


class Contest:
    def __init__(self, options: BenchmarkOptions, accuracy: Callable[[Any], float] | None, undo: contextlib.ExitStack):
        if accuracy is not None and not callable(accuracy):
            raise ArgumentError(f"accuracy must be a function from a candidate to a number, not {accuracy!r:.80}.")
        self.entries: dict[str, Entry] = {}
        self.samplers: dict[str, Sampler] = {}
        self._own_options: dict[str, BenchmarkOptions] = {}
        self._options, self._accuracy, self._undo = options, accuracy, undo

    def enter(self, name: str, build: Callable[[], Any], inputs: Any, options: BenchmarkOptions | None = None) -> None:
        """Make a candidate and warm it up. It may have options of its own."""
        options = self._own_options[name] = options or self._options
        self.entries[name] = Entry(name)
        with self._contained(name):
            sampler = sampler_of(Target(build(), inputs, options.device, self._undo), options, self._undo)
            sampler.warm_up(options)
            self.samplers[name] = sampler
            self.entries[name].row |= accuracy_of(self._accuracy, sampler.target) if self._accuracy else {}

    def skip(self, name: str, reason: str) -> None:
        self.entries[name] = Entry(name, row={"status": "skipped", "reason": reason})

    def run(self, report: Report, options: BenchmarkOptions | None = None) -> list[Entry]:
        options = options or self._options
        if len(self.samplers) == 1:
            with self._contained(next(iter(self.samplers))):
                sample(list(self.samplers.values()), options, report)
        elif self.samplers:
            sample(list(self.samplers.values()), options, report)
        for name, sampler in list(self.samplers.items()):
            with self._contained(name):
                if sampler.error:
                    raise sampler.error
        tokens = {name: timing_figures.token_figures(s.target.token_times) for name, s in self.samplers.items()}
        for name, measured in self._windows(report).items():
            if (found := self.samplers.get(name)) is None:
                continue
            entry, window = self.entries[name], measured[-1] | tokens[name]
            if all(energies := [one["energy_per_call_j"] for one in measured]):
                entry.energies_j, window["energy_per_call_j"] = energies, statistics.fmean(energies)
            with self._contained(name):
                entry.result = assembled(
                    name, found, self._own_options[name], window | {"accuracy": entry.row.get("accuracy")}, report
                )
                entry.times_s = found.times_s
                entry.row |= outputs.error_between(next(iter(self.samplers.values())).output, found.output)
        if not self.samplers:
            reasons = " ".join(f"{name}: {entry.row['reason']}" for name, entry in list(self.entries.items())[:3])
            raise GreenprofError(f"Every candidate failed. {reasons}")
        return list(self.entries.values())

    def _windows(self, report: Report) -> dict[str, list[dict[str, Any]]]:
        """A sensor is too slow to follow interleaved calls, so whole windows are interleaved."""
        period_s = windows.sensor_period_s(self._options)
        rounds, least_s = (ENERGY_ROUNDS, shortest_window_s(period_s)) if period_s else (1, 0.0)
        measured: dict[str, list[dict[str, Any]]] = {name: [] for name in self.samplers}
        for number in range(rounds):
            for name in random.Random().sample(list(self.samplers), len(self.samplers)):
                report(number / rounds, "energy" if period_s else "memory")
                with self._contained(name):
                    measured[name].append(windows.repeated(self.samplers[name], self._options, least_s))
        return measured

    @contextlib.contextmanager
    def _contained(self, name: str) -> Any:
        try:
            yield
        except Exception as error:
            self.samplers.pop(name, None)
            self.entries[name] = Entry(name, row=outcome_of(error))


def outcome_of(error: BaseException) -> dict[str, Any]:
    status = "skipped" if isinstance(error, NotApplicableError | ImportError) else "failed"
    return {"status": status, "reason": str(error) if isinstance(error, GreenprofError) else describe(error)}


def accuracy_of(accuracy: Callable[[Any], float], target: Target) -> dict[str, Any]:
    try:
        with target.mode():
            value: Any = accuracy(target.module if target.is_module else target.given)
        value = value.item() if hasattr(value, "item") else value
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise ValueError(f"it gave {value!r:.40}")
        return {"accuracy": float(value)}
    except Exception as error:
        return {"reason": f"Its accuracy is unknown ({describe(error)})."}
