"""Defines `Comparison`, the result of setting candidates side by side."""

from collections.abc import Sequence
from typing import Any, Literal

from greenprof.results.benchmark import Benchmark
from greenprof.results.graph_analysis import Analysis
from greenprof.results.metrics import known_numbers, under_names
from greenprof.results.records import record
from greenprof.results.result import Frame, Records, SummaryRow, Tabular, contents_of, result_class
from greenprof.results.run import Run

Comparable = Run | Benchmark | Analysis
Basis = Literal["item", "sample", "step", "call", "run"]
ChangeKind = Literal["part", "function", "block"]
Status = Literal["ok", "failed", "skipped"]
Verdict = Literal["baseline", "faster", "slower", "same", "unclear"]
OutputCheck = Literal["same", "close", "different", "unchecked"]
EnergyVerdict = Literal["baseline", "less", "more", "same", "unclear"]


@record
class CandidateRow:
    """Holds one candidate's figures, and how they stand to the baseline's."""

    name: str
    median_s: float | None = None
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    verdict: Verdict | None = None
    break_even_calls: int | None = None
    mean_s: float | None = None
    p95_s: float | None = None
    p99_s: float | None = None
    items_per_s: float | None = None
    peak_rss_bytes: int | None = None
    peak_rss_delta_bytes: int | None = None
    peak_tensor_bytes: int | None = None
    peak_allocated_bytes: int | None = None
    model_bytes: int | None = None
    params: int | None = None
    macs: int | None = None
    flops: int | None = None
    peak_activation_bytes: int | None = None
    energy_per_call_j: float | None = None
    accuracy: float | None = None
    energy_ratio: float | None = None
    energy_ratio_low: float | None = None
    energy_ratio_high: float | None = None
    energy_verdict: EnergyVerdict | None = None
    max_abs_error: float | None = None
    relative_error: float | None = None
    cosine: float | None = None
    top1_agreement: float | None = None
    output_check: OutputCheck | None = None
    acceptable: bool
    status: Status
    reason: str | None = None
    code: str | None = None


@record
class LayerChange:
    """Holds how one layer of the candidate `name` differs from the baseline's layer of the same path."""

    name: str
    layer: str
    type: str
    metric: str
    baseline_value: float | None = None
    value: float | None = None
    change: float
    source: str | None = None


@record
class Change:
    """Holds how the time of one part, function or block of the candidate `name` differs from the baseline's."""

    name: str
    kind: ChangeKind
    subject: str
    baseline_s: float
    value_s: float
    change_s: float
    source: str


@record
class ComparisonRecords(Records):
    """Holds a comparison's tables, and each candidate's own result."""

    table: Sequence[CandidateRow]
    layers: Sequence[LayerChange] = ()
    changes: Sequence[Change] = ()
    results: dict[str, Comparable]


@result_class
class Comparison(Tabular):
    """Sets candidates beside a baseline, and names the best. `compare()` and `optimize()` make it.

    baseline, best: names. The best is one whose answers are acceptable. Where there are intervals, the baseline stays
        best until another is shown to beat it.
    fastest: the name with the highest speed-up, whatever it returns and however small its lead.
    basis: what times and energies are per, which is `item`, `sample`, `step`, `call` or `run`.
    rounds, goal: the number of interleaved rounds, and what `optimize` aimed at.
    results: each candidate's own result, by name.
    changes: where the candidate `name` differs from the baseline, with `kind` (`part`, `function` or `block`),
        `subject`, `baseline_s`, `value_s`, `change_s` and `source`. The parts add up to the whole difference.
    layers: the same by `layer` and `type`, with the `metric`, `baseline_value`, `value` and `change`.
    table: a row per candidate, with the columns below, and its result's `median_s`, `mean_s`, `p95_s`, `p99_s`,
        `items_per_s`, `peak_rss_bytes`, `peak_rss_delta_bytes`, `peak_tensor_bytes`, `peak_allocated_bytes`,
        `peak_activation_bytes`, `model_bytes`, `params`, `macs`, `flops`, `energy_per_call_j` and `accuracy`.

    The table's own columns:

    speedup, speedup_low, speedup_high, verdict: the speed-up, its 95% interval, and `baseline`, `faster`, `slower`,
        `same` or `unclear`.
    energy_ratio, energy_ratio_low, energy_ratio_high, energy_verdict: the same for energy, with `less` and `more`.
    break_even_calls: after how many calls a faster candidate has made up for a slow first one.
    max_abs_error, relative_error: the largest difference from the baseline's output, and that over its largest value.
    cosine, top1_agreement: the mean cosine similarity of the output's rows, and the share of labels or tokens that
        agree.
    output_check: `same`, `close`, `different` or `unchecked`.
    acceptable, status, reason: whether it may win; `ok`, `failed` or `skipped`; and why.
    code: plain code that builds a recipe of `optimize`.
    """

    kind = "comparison"

    baseline: str
    best: str
    basis: Basis | None = None
    rounds: int | None = None
    goal: str | None = None
    records: ComparisonRecords

    table = Frame(CandidateRow, index="name")
    layers = Frame(LayerChange)
    changes = Frame(Change)

    @property
    def fastest(self) -> str | None:
        """Names the fastest candidate, whatever it returns. It is None where nothing was timed to its end."""
        results = self.records.results
        unfinished = {name for name, result in results.items() if isinstance(result, Run) and result.status != "ok"}
        speedups = {row.name: row.speedup for row in self.records.table if row.speedup and row.name not in unfinished}
        return max(speedups, key=speedups.__getitem__, default=None)

    @property
    def results(self) -> dict[str, Any]:
        """Gives each candidate's own result, by name."""
        return dict(self.records.results)

    def metrics(self) -> dict[str, int | float]:
        """Gives the best candidate's row, and every candidate's figures as `candidate/metric`, for any tracker."""
        candidates = []
        for row in self.records.table:
            result = self.records.results.get(row.name)
            own_figures = result.metrics() if result else {}
            candidates.append(([row.name], own_figures | known_numbers(vars(row))))
        return super().metrics() | under_names(candidates)

    def _extra_contents(self, leave_out: str | None) -> dict[str, object]:
        members = {name: contents_of(result, leave_out=leave_out) for name, result in self.records.results.items()}
        return {"fastest": self.fastest, "results": members}

    def _summary_rows(self) -> list[SummaryRow]:
        """Gives the best candidate's figures."""
        return self._metric_rows(next((vars(row) for row in self.records.table if row.name == self.best), {}))
