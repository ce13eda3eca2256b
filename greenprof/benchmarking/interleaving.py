"""Compares candidates that have yet to be run."""

import contextlib
import functools
from collections.abc import Mapping, Sequence

from greenprof.analysis import differences, latency, verdicts
from greenprof.analysis.verdicts import Candidate
from greenprof.benchmarking.acceptance import USUAL_ACCURACY_TOLERANCE, AcceptanceRule
from greenprof.benchmarking.interleaving_interleaving import Accuracy, Interleaving
from greenprof.benchmarking.options import BenchmarkOptions
from greenprof.benchmarking.progress_bar import progress
from greenprof.results.comparison import Comparison
from greenprof.results.records.notes import Note, warning
from greenprof.results.result import notes_of
from greenprof.runtimes.registry import runtime_for
from greenprof.torch_utils.restoring import random_state_kept
from greenprof.totals.job_meter import JobMeter

_NOT_REPEATED = (latency.NOISY, latency.DRIFTING, verdicts.REJECTED)  # of the notes on the candidates' own results


def compare_models(
    models: Mapping[str, object], inputs: object, name: str | None, options: BenchmarkOptions, accuracy: Accuracy | None
) -> Comparison:
    with contextlib.ExitStack() as undo:
        job = undo.enter_context(
            JobMeter(name or "comparison", "comparison", energy=options.energy, estimate=options.estimate)
        )
        report = undo.enter_context(progress("Comparing"))
        undo.enter_context(random_state_kept())
        interleaving = Interleaving(options, accuracy, undo)
        for label, model in models.items():
            report(0, f"warming up {label}")
            interleaving.add(label, functools.partial(runtime_for, model, inputs, options.device))
        candidates = interleaving.run(report)
        interleaving.allow_for_varying_answers()
        AcceptanceRule(accuracy_tolerance=USUAL_ACCURACY_TOLERANCE if accuracy else None).apply(candidates)
        comparison = verdicts.build(candidates, name, notes_on(candidates) + interleaving.failures.notes)
        job.stop_for(comparison)
    return comparison


def notes_on(candidates: Sequence[Candidate]) -> list[Note]:
    results = {one.name: one.result for one in candidates if one.result is not None}
    notes = []
    if candidates[0].result is None:
        text = f"{candidates[0].name} did not run, so {next(iter(results))} is the baseline."
        notes.append(warning("baseline_failed", text))
    notes += [note for note in differences.warnings(results) if note.code == differences.SENSORS_DIFFER]
    for name, result in results.items():
        notes += [note.about(name) for note in notes_of(result) if note.code not in _NOT_REPEATED]
    return notes
