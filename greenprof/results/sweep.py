"""Defines `Sweep`, the result of searching a space of configurations."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from greenprof.results.comparison import Status
from greenprof.results.metrics import METRICS
from greenprof.results.records import Facts, record
from greenprof.results.result import Frame, Records, SummaryRow, Tabular, result_class

if TYPE_CHECKING:
    import pandas as pd

GPU_METRICS = ("peak_allocated_bytes", "peak_reserved_bytes", "used_bytes", "free_bytes", "gpu_percent")
# A key of `progress`, for the positions of trials whose work `spent` lacks because the sweep was killed.
UNCOUNTED = "uncounted"
# In the order of the columns: the most asked for first.
TRIAL_METRICS = """
    median_s p95_s items_per_s energy_per_item_j peak_rss_bytes
    energy_estimate_j energy_estimate_low_j energy_estimate_high_j idle_w above_idle_j cpu_share
    median_low_s median_high_s mean_s std_s min_s p90_s p99_s max_s first_call_s cpu_per_call_s calls warmup_calls items
    first_token_s inter_token_s inter_token_p99_s tokens_per_s
    peak_rss_delta_bytes rss_growth_bytes model_bytes params macs accuracy
    energy_per_call_j energy_per_token_j energy_delay_js power_w layers_energy_j unexplained_energy_j
    traced_call_s outside_s backward_s peak_flops_per_s peak_bytes_per_s dispatch_s
    peak_allocated_bytes peak_reserved_bytes used_bytes free_bytes gpu_percent
    carbon_g cost max_abs_error relative_error
""".split()  # noqa: SIM905


@record
class Trial:
    """Holds the outcome and the metrics of one configuration."""

    position: list[int] = dataclasses.field(default_factory=list)  # which value of each parameter
    status: Status
    feasible: bool = False
    rank: int | None = None
    verdict: Literal["best", "tie"] | None = None
    metrics: dict[str, float | None] = dataclasses.field(default_factory=dict)
    reason: str | None = None
    out_of_memory: bool = False
    raised: bool = False  # the user's own code did, so a resumed sweep tries it again
    remeasured: bool = False
    energy_status: str | None = None
    machine: str | None = None
    hardware: str | None = None
    left_out_bytes: int | None = None  # what earlier trials had kept, on the device where that was most


@record
class SweepRecords(Records):
    """Holds a sweep's trials."""

    trials: Sequence[Trial]
    # The objects that the labels in `space` stand for. They are not saved.
    values: Mapping[str, Sequence[object]] | None = None


@result_class
class Sweep(Tabular):
    """Holds a row per configuration, and the best of them. `sweep()` makes it, and a checkpoint is one too.

    best, ties: the best feasible parameters, or None; and those that could not be told from them. Once saved, a value
        that is no number or text is its label.
    space, objective, constraints, strategy, system: what was asked, and where.
    complete, progress: False if it was cut short; and what resuming needs, whose keys are not public.
    table: a row per trial, with its parameters, the columns below, a `Benchmark`'s figures, those of a `Run`'s `gpus`,
        and `max_abs_error` and `relative_error` against the original.
    trials: the same, with each parameter's `position` in `space` in place of its value.

    The table's own columns:

    status, reason, out_of_memory, raised: `ok`, `failed` or `skipped`; why, or which constraint it breaks; and how it
        failed.
    feasible, rank, verdict, remeasured: `verdict` is `best` or `tie`, and trials that were measured again rank first.
    left_out_bytes: what earlier trials had kept in the process, if over 8 MiB. It is subtracted from this one's peaks.
    machine, hardware, energy_status: where it ran, and `gaps` if a sensor failed. Unlike hardware is ranked apart.
    """

    kind = "sweep"

    space: dict[str, list[Any]]
    objective: dict[str, float]
    constraints: list[str]
    strategy: str
    complete: bool
    progress: dict[str, Any]
    system: Facts
    records: SweepRecords

    trials = Frame(Trial, metrics=TRIAL_METRICS)

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = [len(values) for values in self.space.values()]
        for trial in self.records.trials:
            places = trial.position
            if len(places) != len(sizes) or not all(0 <= p < n for p, n in zip(places, sizes, strict=True)):
                raise ValueError(f"a trial's position, {places}, is outside the space")
        if not self.objective or not self.objective.keys() <= METRICS.keys():
            raise ValueError("its objective is not a metric")

    @property
    def best(self) -> dict[str, Any] | None:
        """Gives the best feasible configuration's parameters, or None where none is feasible."""
        return next(iter(self._parameters_with("best")), None)

    @property
    def ties(self) -> list[dict[str, Any]]:
        """Gives the parameters of those that could not be told from the best."""
        return self._parameters_with("tie")

    @property
    def table(self) -> "pd.DataFrame":
        """Gives a row per trial: its parameters, its outcome and its metrics."""
        import pandas as pd

        parameters = [parameters_at(self.space, trial.position) for trial in self.records.trials]
        outcomes = self.trials.drop(columns=["position", *self.space], errors="ignore")
        return pd.concat([pd.DataFrame(parameters, columns=list(self.space)), outcomes], axis=1)

    def _parameters_with(self, verdict: str) -> list[dict[str, Any]]:
        values = self.records.values or self.space
        return [parameters_at(values, trial.position) for trial in self.records.trials if trial.verdict == verdict]

    def _frame_names(self) -> list[str]:
        return [*super()._frame_names(), "table"]

    def _summary_rows(self) -> list[SummaryRow]:
        """Gives the best configuration's figures."""
        best = next((trial.metrics for trial in self.records.trials if trial.verdict == "best"), {})
        return self._metric_rows({tag: best.get(tag) for tag in TRIAL_METRICS})


def parameters_at(space: Mapping[str, Sequence[object]], position: Sequence[int]) -> dict[str, object]:
    """Gives the configuration at a position, which holds the index of each parameter's value."""
    return {name: values[place] for (name, values), place in zip(space.items(), position, strict=True)}


def label_at(space: Mapping[str, Sequence[object]], position: Sequence[int]) -> str:
    """Words the configuration at a position, such as "batch_size=8, threads=2"."""
    return ", ".join(f"{name}={value}" for name, value in parameters_at(space, position).items())
