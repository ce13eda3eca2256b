"""Runs candidates against each other: interleaved for time and for energy, and alone for memory."""

import contextlib
import functools
import math
import numbers
import random
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from greenprof._util.progress_bar import Report, progress
from greenprof.analysis import differences, latency, output_error, verdicts
from greenprof.analysis.output_error import OutputError
from greenprof.analysis.verdicts import Candidate
from greenprof.benchmarking import kept_memory
from greenprof.benchmarking.acceptance import USUAL_ACCURACY_TOLERANCE, AcceptanceRule
from greenprof.benchmarking.benchmark import Measurements, benchmark_from
from greenprof.benchmarking.options import BenchmarkOptions
from greenprof.benchmarking.rounds import RepeatedUsage, sensor_periods, take_rounds, usage_alone
from greenprof.benchmarking.timer import Timer, warm_timer
from greenprof.benchmarking.workload import Workload
from greenprof.errors import ArgumentError, GreenprofError, NotApplicableError, describe
from greenprof.results.comparison import Comparison, Status
from greenprof.results.records.notes import Failures, Note, warning
from greenprof.results.result import notes_of
from greenprof.runtimes.protocol import Runtime
from greenprof.runtimes.registry import runtime_for
from greenprof.torch_utils.example_inputs import Arguments
from greenprof.torch_utils.nested import Path
from greenprof.torch_utils.restoring import random_state_kept
from greenprof.totals.job_meter import JobMeter

Accuracy = Callable[[Any], float]  # it is given the user's own model

ENERGY_ROUNDS = 4
_MOST_REPEATS, _LONGEST_REPEATING_S = 20, 1.0  # of the baseline, to see whether its answers vary
_TRAINS = "Its output was not checked, because it trains, and so changes with every call."
_NOT_REPEATED = (latency.NOISY, latency.DRIFTING, verdicts.REJECTED)  # of the notes on the candidates' own results


def compare_models(
    models: Mapping[str, object], inputs: object, name: str | None, options: BenchmarkOptions, accuracy: Accuracy | None
) -> Comparison:
    """Carries out `compare()` for candidates that have yet to be run."""
    meter = JobMeter(name or "comparison", "comparison", energy=options.energy, estimate=options.estimate)
    with meter as job, progress("Comparing") as report, Interleaving(options, accuracy) as interleaving:
        for label, model in models.items():
            report(0, f"warming up {label}")
            interleaving.add(label, functools.partial(runtime_for, model, inputs, options.device))
        candidates = interleaving.run(report)
        interleaving.allow_for_varying_answers()
        AcceptanceRule(accuracy_tolerance=USUAL_ACCURACY_TOLERANCE if accuracy else None).apply(candidates)
        comparison = verdicts.build(candidates, name, notes_on(candidates) + interleaving.failures.notes)
        job.stop_for(comparison)
    return comparison


class Interleaving(contextlib.ExitStack):
    """A context in which candidates are loaded, and then measured in turn so that drift affects them alike.

    The first is the baseline. A candidate that fails at any stage drops out with its reason, and the others go on.
    """

    def __init__(self, options: BenchmarkOptions, accuracy: Accuracy | None) -> None:
        super().__init__()
        check_accuracy(accuracy)
        self.candidates: dict[str, Candidate] = {}
        self.timers: dict[str, Timer] = {}
        self._own_options: dict[str, BenchmarkOptions] = {}
        self._other_errors: dict[str, list[OutputError]] = {}
        self._first_level = kept_memory.level_now()
        self._own_memory: dict[str, kept_memory.MemoryLevel] = {}  # what loading and warming up each one added
        self._others_memory: dict[str, kept_memory.MemoryLevel] = {}
        self._options, self._accuracy = options, accuracy
        self.failures = Failures()
        self._periods = sensor_periods(options, self.failures)
        self.enter_context(random_state_kept())

    def add(self, name: str, load: Callable[[], Runtime], options: BenchmarkOptions | None = None) -> None:
        """Loads a candidate and warms it up. `options` replace the shared ones for this candidate."""
        options = self._own_options[name] = options or self._options
        candidate = self.candidates[name] = Candidate(name)
        level = kept_memory.level_now()
        with self._dropped_on_failure(name), random_state_kept():  # so that all first calls draw the same numbers
            timer = self.timers[name] = warm_timer(load(), options, self)
            self._own_memory[name] = kept_memory.level_now() - level
            if self._accuracy:
                candidate.accuracy, candidate.reason = accuracy_of(self._accuracy, timer.workload)

    def skip(self, name: str, reason: str) -> None:
        self.candidates[name] = Candidate(name, status="skipped", reason=reason)

    def check_on(self, others: Sequence[Arguments]) -> None:
        """Compares each candidate's outputs with the baseline's on these other inputs too."""
        baseline, *rest = self.timers
        for inputs in others:
            reference = self.timers[baseline].workload.outputs_for(inputs)
            for name in rest:
                try:
                    error = output_error.between(reference, self.timers[name].workload.outputs_for(inputs))
                except Exception as failure:
                    error = OutputError(problem=f"It fails on one of the other inputs ({describe(failure)}).")
                self._other_errors.setdefault(name, []).append(error)

    def run(self, report: Report, options: BenchmarkOptions | None = None) -> list[Candidate]:
        """Measures the candidates, and gives each with its result and its output error."""
        self._take_rounds(options or self._options, report)
        tokens = {name: timer.token_rates() for name, timer in self.timers.items()}
        for name, windows in self._measure_windows(report).items():
            candidate, timer = self.candidates[name], self.timers[name]
            energies_j = [window.energy_per_call_j for window in windows]
            energy_j = energies_j[-1]
            if all(energies_j):
                candidate.energies_j = list(filter(None, energies_j))
                candidate.energy_doubt = statistics.fmean(window.edge_error for window in windows)
                energy_j = statistics.fmean(candidate.energies_j)
            with self._dropped_on_failure(name):
                measured = Measurements(timer, self._periods, windows[-1], energy_j, tokens[name], candidate.accuracy)
                candidate.result = benchmark_from(measured, name, self._own_options[name], report)
                kept_memory.leave_out(candidate.result, self._others_memory[name])
                candidate.times_s = timer.times_s
        for name in self.timers:
            self.candidates[name].error = self._output_error(name)
        if not self.timers:
            reasons = " ".join(f"{one.name}: {one.reason}" for one in list(self.candidates.values())[:3])
            raise GreenprofError(f"Every candidate failed. {reasons}")
        return list(self.candidates.values())

    def allow_for_varying_answers(self) -> None:
        """Leaves out of the errors any output that the baseline itself does not repeat, such as a sampled token."""
        errors = {name: self.candidates[name].error for name in self.timers}
        differing = [
            name for name, one in errors.items() if not (one.is_close or one.is_broken or one.has_no_reference)
        ]
        if differing and self._is_training():
            for name in (name for name in differing if getattr(self.candidates[name].result, "backward_s", None)):
                self.candidates[name].error = OutputError(problem=_TRAINS, has_no_reference=True)
        elif differing and (varying := self._varying_outputs()):
            for name in differing:
                self.candidates[name].error = self._output_error(name, varying)

    def _is_training(self) -> bool:
        """Says whether the baseline makes a backward pass and then gives another output, as a falling loss is."""
        name, baseline = next(iter(self.timers.items()))
        with contextlib.suppress(Exception):  # it has been measured, and one more call of it must not cost that
            if getattr(self.candidates[name].result, "backward_s", None):
                return bool(output_error.between(baseline.output, baseline.workload.outputs_again()).max_abs)
        return False

    def _varying_outputs(self) -> set[Path]:
        baseline, varying = next(iter(self.timers.values())), set[Path]()
        for _ in range(max(1, min(_MOST_REPEATS, int(_LONGEST_REPEATING_S / max(baseline.usual_s, 1e-9))))):
            try:
                again = baseline.workload.outputs_again()
                varying |= output_error.varying_between(baseline.output, again)
            except Exception:  # it has been measured, and one more call of it must not cost that
                break
        return varying

    def _output_error(self, name: str, varying: Collection[Path] = ()) -> OutputError:
        try:
            error = output_error.between(next(iter(self.timers.values())).output, self.timers[name].output, varying)
        except Exception as failure:  # a large output can take more memory to compare than there is
            error = OutputError(problem=f"Its output could not be compared ({describe(failure)}).")
        return output_error.worst([error, *self._other_errors.get(name, ())])

    def _take_rounds(self, options: BenchmarkOptions, report: Report) -> None:
        timers = dict(self.timers)
        if len(timers) == 1:
            with self._dropped_on_failure(*timers):
                take_rounds(list(timers.values()), options, report)
        elif timers:
            take_rounds(list(timers.values()), options, report)
        for name, timer in timers.items():
            if timer.error:
                self._drop(name, timer.error)

    def _measure_windows(self, report: Report) -> dict[str, list[RepeatedUsage]]:
        """Measures energy and memory. A sensor cannot follow interleaved calls, so whole windows are interleaved."""
        periods = self._periods
        rounds = ENERGY_ROUNDS if periods.slowest_s else 1
        windows: dict[str, list[RepeatedUsage]] = {name: [] for name in self.timers}
        for number in range(rounds):
            for name in random.Random().sample(list(self.timers), len(self.timers)):
                report(number / rounds, "energy" if periods.slowest_s else "memory")
                if number == rounds - 1:  # the last window gives the memory
                    alone = self._first_level + self._own_memory[name]
                    self._others_memory[name] = kept_memory.growth(alone, kept_memory.level_now())
                with self._dropped_on_failure(name):
                    windows[name].append(usage_alone(self.timers[name], self._options, periods))
        return {name: windows[name] for name in self.timers}

    @contextlib.contextmanager
    def _dropped_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._drop(name, error)

    def _drop(self, name: str, error: Exception) -> None:
        self.timers.pop(name, None)
        status, reason = outcome_of(error)
        self.candidates[name] = Candidate(name, status=status, reason=reason)


def outcome_of(error: BaseException) -> tuple[Status, str]:
    """Gives the status and the reason of a candidate, trial or case that raised this error."""
    status: Status = "skipped" if isinstance(error, NotApplicableError | ImportError) else "failed"
    return status, str(error) if isinstance(error, GreenprofError) else describe(error)


def check_accuracy(accuracy: object) -> None:
    if accuracy is not None and not callable(accuracy):
        raise ArgumentError(f"accuracy must be a function from a model to a number, not {accuracy!r:.80}.")


def accuracy_of(accuracy: Accuracy, workload: Workload) -> tuple[float | None, str | None]:
    """Calls the user's accuracy function, and gives its value or else the reason why there is none."""
    try:
        with workload.calling():
            value: object = accuracy(workload.runtime.model)
        value = value.item() if hasattr(value, "item") else value
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise ValueError(f"it gave {value!r:.40}")
        return float(value), None
    except Exception as error:  # the user's own function
        return None, f"Its accuracy is unknown ({describe(error)})."


def notes_on(candidates: Sequence[Candidate]) -> list[Note]:
    """Gathers the notes of a comparison, among them those on each candidate's own result."""
    results = {one.name: one.result for one in candidates if one.result is not None}
    notes = []
    if candidates[0].result is None:
        text = f"{candidates[0].name} did not run, so {next(iter(results))} is the baseline."
        notes.append(warning("baseline_failed", text))
    notes += [note for note in differences.warnings(results) if note.code == differences.SENSORS_DIFFER]
    for name, result in results.items():
        notes += [note.about(name) for note in notes_of(result) if note.code not in _NOT_REPEATED]
    return notes
