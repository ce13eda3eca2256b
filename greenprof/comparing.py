"""Defines `compare()`, which hands models, results or suite folders to the code that compares their kind."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

from greenprof._util.arguments import check_name
from greenprof._util.files import PathLike, as_path
from greenprof._util.names import default_name, distinct
from greenprof.analysis import verdicts
from greenprof.analysis.server_loads import compare_servers
from greenprof.benchmarking.interleaving import Accuracy, compare_models
from greenprof.benchmarking.options import BenchmarkOptions
from greenprof.errors import ArgumentError
from greenprof.formats.load import load
from greenprof.results.comparison import Comparison
from greenprof.results.history import remember
from greenprof.results.result import Result
from greenprof.results.server_benchmark import ServerBenchmark

if TYPE_CHECKING:
    from greenprof.notebook.comparison_picker import Picker
    from greenprof.results.suite import Suite


class _Options(TypedDict, total=False):
    """Lists the keywords of `compare`, for its overloads."""

    name: str | None
    accuracy: Accuracy | None
    items: float
    warmup: int | None
    iterations: int | None
    seconds: float | None
    device: str | None
    layers: bool
    energy: bool
    estimate: bool


@overload
def compare(candidates: None = None) -> "Picker": ...
@overload
def compare(  # type: ignore[overload-overlap]  # only paths can be the folders of suites
    candidates: Sequence[PathLike], inputs: object = None, **options: Unpack[_Options]
) -> "Comparison | Suite": ...
@overload
def compare(
    candidates: Mapping[Any, object] | Sequence[object], inputs: object = None, **options: Unpack[_Options]
) -> Comparison: ...
def compare(
    candidates: object = None,
    inputs: object = None,
    *,
    name: str | None = None,
    accuracy: Accuracy | None = None,
    items: float = 1,
    warmup: int | None = None,
    iterations: int | None = None,
    seconds: float | None = None,
    device: str | None = None,
    layers: bool = True,
    energy: bool = True,
    estimate: bool = True,
) -> "Comparison | Suite | Picker":
    """Sets candidates beside the first of them, as a `Comparison`.

    With no argument, it gives a widget in which you pick results. Its `comparison` attribute is what it shows.

    candidates: a mapping by name, or a list, of what `benchmark` takes; or of results, or the paths of saved ones.
        Server benchmarks are compared at the largest load that they share. Two output folders of suites give a `Suite`.
    inputs: as for `benchmark`.
    name: the result's name.
    accuracy: a function from a candidate to a number, where higher is better. A candidate may then be `best` whatever
        it returns, if it loses at most 0.01.
    iterations, seconds: the number of interleaved rounds, or the time for all candidates together.
    items, warmup, device, layers, energy, estimate: as for `benchmark`.

    >>> comparison = gp.compare({"fp32": model, "bf16": gp.transform(model, "bf16")}, batch, iterations=10)
    >>> verdicts = comparison.table[["speedup", "verdict", "output_check"]]
    """
    check_name(name)
    options = BenchmarkOptions(items, warmup, iterations, seconds, device, layers, energy, estimate)
    if candidates is None:
        from greenprof.notebook.comparison_picker import Picker

        return Picker()
    if isinstance(candidates, list | tuple) and len(candidates) == 2 and all(map(_is_suite_folder, candidates)):
        from greenprof.suites.output_folder import compare_folders

        return compare_folders(*map(as_path, candidates))
    named = _named(candidates)
    results = {label: one for label, one in named.items() if isinstance(one, Result)}
    servers = {label: one for label, one in named.items() if isinstance(one, ServerBenchmark)}
    if not results:
        comparison = compare_models(named, inputs, name, options, accuracy)
    elif len(servers) == len(named):
        comparison = compare_servers(servers, name)
    elif len(results) == len(named):
        comparison = verdicts.compare_results(results, name)
    else:
        raise ArgumentError("Give either results or things to run, not both. Benchmark the others first.")
    remember(comparison)
    return comparison


def _is_suite_folder(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and as_path(value).is_dir() and as_path(value).suffix != ".mlpackage"


def _named(candidates: object) -> dict[str, object]:
    if not isinstance(candidates, Mapping | list | tuple) or len(candidates) < 2:
        raise ArgumentError('Give two or more candidates, as in compare({"before": f, "after": g}).')
    if isinstance(candidates, Mapping):
        return dict(zip(distinct(map(str, candidates)), map(_loaded, candidates.values()), strict=True))
    values: list[object] = []
    for value in map(_loaded, candidates):
        values += list(value.results.values()) if isinstance(value, Comparison) else [value]
    names = (value.name if isinstance(value, Result) else default_name(value) for value in values)
    return dict(zip(distinct(names), values, strict=True))


def _loaded(candidate: object) -> object:
    """Loads a candidate that is the path of a saved result, which any path but that of an ONNX model is taken for."""
    if isinstance(candidate, str | os.PathLike) and not str(candidate).lower().endswith(".onnx"):
        return load(candidate)
    return candidate
