"""Defines `Benchmark`, the result of timing one piece of work many times."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from greenprof.results import upward
from greenprof.results.metered import Metered, MeteredRecords
from greenprof.results.migrations import input_sizes_in
from greenprof.results.records import record
from greenprof.results.records.energy import EnergyRow, energy_caveat
from greenprof.results.records.layers import LayerRow
from greenprof.results.records.usage import GpuRow, TimelinePoint
from greenprof.results.result import Frame, result_class

if TYPE_CHECKING:
    import pandas as pd


@record
class Sample:
    """Holds the mean time of `calls` calls in a row, which began `time_s` after the first sample."""

    time_s: float
    latency_s: float
    calls: int


@record
class ScorePart:
    """Holds the points, out of `most`, that one figure earns for the Green Score on its scale from best to worst."""

    part: str
    value: float | None
    unit: str
    best: float
    worst: float
    points: float
    most: float


@record
class InputSizes:
    """Describes a benchmark's arguments, so that a comparison can tell whether two results had like inputs."""

    shapes: Sequence[str] = ()  # of the arrays, such as "2×8"
    lengths: Sequence[int] = ()  # of the lists, sets and texts
    integers: Sequence[str] = ()  # as digits, since one may be of any size


@record
class BenchmarkRecords(MeteredRecords):
    """Holds a benchmark's tables."""

    samples: Sequence[Sample] = ()
    input_sizes: InputSizes | None = None


@result_class
class Benchmark(Metered):
    """Holds the distribution of one call's time, and its memory and energy. `benchmark()` makes it.

    median_s, median_low_s, median_high_s: the median time of a call, and its 95% interval.
    mean_s, std_s, min_s, p90_s, p95_s, p99_s, max_s: the rest of the distribution.
    first_call_s, cpu_per_call_s: the first call, which is in no other figure, and a call's CPU time.
    calls, warmup_calls: how many calls were timed, and how many came before them.
    items, items_per_s: the items in a call, and those over the mean time.
    first_token_s, inter_token_s, inter_token_p99_s, prefill_s, decode_s, tokens, tokens_per_s, kv_cache_bytes: as in a
        `Run`, per call. A stream's tokens are the server's own count, and without one its chunks.
    energy_per_call_j, energy_per_item_j, energy_per_token_j, power_w: the measured energy and power.
    energy_delay_js: the energy of a call times its mean time.
    layers_energy_j, unexplained_energy_j: with `layer_energy`, the layers' sum, and the rest of the whole.
    model_bytes, params, macs, device, inputs, accuracy: what was measured.
    traced_call_s, outside_s, backward_s: one call of the separate pass that gave `layers`.
    peak_flops_per_s, peak_bytes_per_s, dispatch_s: the roofline's ceilings, and the cost of starting an operation.
    green_score, score_parts: a heuristic from 0 to 100, and its parts. Time per item (0.1 ms to 10 s) and energy per
        item (1 mJ to 1 kJ) earn up to 30 points each, on a log scale. Working memory and model size (1 MiB to 16 GiB)
        earn up to 20 each. What was not measured earns nothing.
    samples: a row per timing, with `time_s`, `latency_s`, and the `calls` that it is the mean of.
    layers: as in a `Run`, per call, and for ONNX a row per kernel. `bound` is `compute`, `memory` or `python`.
        `layer_energy` fills `energy_per_call_j`, `uncertainty_j` and `power_w`.

    It also has a `Run`'s figures of resident memory, `energy_status`, `cpu_share` and `system`, its frames `advice`,
    `blocks`, `energy`, `gpus` and `timeline`, and per call its estimate, idle and carbon figures.
    """

    kind = "benchmark"

    median_s: float
    median_low_s: float | None = None
    median_high_s: float | None = None
    mean_s: float | None = None
    std_s: float | None = None
    min_s: float | None = None
    p90_s: float | None = None
    p95_s: float | None = None
    p99_s: float | None = None
    max_s: float | None = None
    first_call_s: float | None = None
    cpu_per_call_s: float | None = None
    calls: int | None = None
    warmup_calls: int | None = None
    items: float
    items_per_s: float
    first_token_s: float | None = None
    inter_token_s: float | None = None
    inter_token_p99_s: float | None = None
    prefill_s: float | None = None
    decode_s: float | None = None
    tokens: float | None = None
    tokens_per_s: float | None = None
    kv_cache_bytes: int | None = None
    model_bytes: int | None = None
    params: int | None = None
    macs: int | None = None
    accuracy: float | None = None
    energy_per_call_j: float | None = None
    energy_per_item_j: float | None = None
    energy_per_token_j: float | None = None
    energy_delay_js: float | None = None
    power_w: float | None = None
    layers_energy_j: float | None = None
    unexplained_energy_j: float | None = None
    traced_call_s: float | None = None
    outside_s: float | None = None
    backward_s: float | None = None
    peak_flops_per_s: float | None = None
    peak_bytes_per_s: float | None = None
    dispatch_s: float | None = None
    device: str | None = None
    inputs: str | None = None
    records: BenchmarkRecords

    samples = Frame(Sample)
    energy = Frame(EnergyRow)
    layers = Frame(LayerRow, without=["rank"])
    gpus = Frame(GpuRow)
    timeline = Frame(TimelinePoint)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.inputs and self.records.input_sizes is None:
            self.records = dataclasses.replace(self.records, input_sizes=InputSizes(**input_sizes_in(self.inputs)))

    @property
    def green_score(self) -> float:
        """Gives a heuristic score from 0 to 100. `score_parts` shows how it comes about."""
        return round(sum(part.points for part in upward.score_parts(self)), 1)

    @property
    def score_parts(self) -> "pd.DataFrame":
        """Gives a row for each part of the Green Score, with its value and its points."""
        return Frame(ScorePart).of(upward.score_parts(self))

    def _measured_j(self) -> float | None:
        return self.energy_per_call_j

    def _footprint_scales(self) -> dict[str, float]:
        scales = {"call": 1.0, "million calls": 1e6}
        if self.items and self.items != 1:
            scales |= {"item": 1 / self.items, "million items": 1e6 / self.items}
        return scales

    def _caveat(self, tag: str) -> str | None:
        if tag == "energy_per_call_j":
            return energy_caveat(self.energy_status, self.records.energy)
        return super()._caveat(tag)
