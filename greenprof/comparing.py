"""`compare()`."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any

from greenprof.arguments import check_name
from greenprof.benchmarking import differences
from greenprof.benchmarking import verdicts as comparing
from greenprof.benchmarking.interleaving import Contest
from greenprof.benchmarking.progress_bar import progress
from greenprof.benchmarking.timer import BenchmarkOptions
from greenprof.errors import ArgumentError
from greenprof.files import as_path
from greenprof.results.comparison import Comparison
from greenprof.results.history import remember
from greenprof.results.loading import load
from greenprof.results.result import Result
from greenprof.results.upward import later
from greenprof.static.analyze import default_name
from greenprof.tracing.restoring import random_state_kept


def compare(
    candidates: Any = None,
    inputs: Any = None,
    *,
    name: str | None = None,
    accuracy: Callable[[Any], float] | None = None,
    items: float = 1,
    warmup: int | None = None,
    iterations: int | None = None,
    seconds: float | None = None,
    device: str | None = None,
    layers: bool = True,
    energy: bool = True,
    estimate: bool = True,
) -> Any:
    """Set candidates beside the first of them, as a `Comparison`. With no argument, a widget for picking results.

    candidates: a mapping by name, or a list, of what `benchmark` takes; or of results, or paths of saved ones.
        Two output folders of suites give a `Suite`.
    accuracy: a function from a candidate to a number, where higher is better.
    The other options are `benchmark`'s. `iterations` counts rounds, and `seconds` is for all candidates together.
    """
    check_name(name)
    options = BenchmarkOptions(items, warmup, iterations, seconds, device, layers, energy, estimate)
    if candidates is None:
        return later("notebook.comparison_picker").Picker()
    if isinstance(candidates, list | tuple) and len(candidates) == 2 and all(map(_is_suite_folder, candidates)):
        return later("suites.output_folder").compare(*map(as_path, candidates))
    named = _named(candidates)
    are_results = [isinstance(candidate, Result) for candidate in named.values()]
    if all(are_results):
        comparison = comparing.of_results(named, name)
    elif any(are_results):
        raise ArgumentError("Give either results or things to run, not both. Benchmark the others first.")
    else:
        with contextlib.ExitStack() as undo:
            report = undo.enter_context(progress("Comparing"))
            undo.enter_context(random_state_kept())
            contest = Contest(options, accuracy, undo)
            for label, candidate in named.items():
                report(0, f"warming up {label}")
                contest.enter(label, lambda candidate=candidate: candidate, inputs)  # type: ignore[misc]
            entries = contest.run(report)
        comparison = comparing.build(entries, name, notes_on(entries))
    remember(comparison)
    return comparison


def notes_on(entries: list[comparing.Entry]) -> list[str]:
    results = {entry.name: entry.result for entry in entries if entry.result is not None}
    notes = [] if entries[0].result else [f"{entries[0].name} did not run, so {next(iter(results))} is the baseline."]
    # Pairing takes care of noise and drift.
    own = [f"{name}: {n}" for name, result in results.items() for n in result.notes if not n.startswith("The times")]
    return notes + [note for note in differences.warnings(results) if "energy" in note] + own


def _is_suite_folder(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and as_path(value).is_dir() and as_path(value).suffix != ".mlpackage"


def _named(candidates: Any) -> dict[str, Any]:
    if not isinstance(candidates, Mapping | list | tuple) or len(candidates) < 2:
        raise ArgumentError('Give two or more candidates, as in compare({"before": f, "after": g}).')
    values = list(candidates.values() if isinstance(candidates, Mapping) else candidates)
    values = [
        load(v) if isinstance(v, str | os.PathLike) and not str(v).lower().endswith(".onnx") else v for v in values
    ]
    if isinstance(candidates, list | tuple):
        values = [one for v in values for one in (v.results.values() if isinstance(v, Comparison) else [v])]
    names = (value.name if isinstance(value, Result) else default_name(value) for value in values)
    return dict(
        zip(
            differences.distinct(map(str, candidates) if isinstance(candidates, Mapping) else names),
            values,
            strict=True,
        )
    )
