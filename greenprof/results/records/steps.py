"""Describes the steps of a run, what the advice needs to know about them, and forecasts from them."""

from typing import Literal, NamedTuple

from greenprof.results.records import Shape, record

StepKind = Literal["train", "eval", "prefill", "decode", "marked", "rollout"]
PauseKind = Literal["evaluation", "rollout", "setup"]
Reason = Literal["warm-up", "outlier", "compile", "counted", "sampled"]  # counting FLOPs or timing layers slowed it


@record
class StepRow:
    """Holds one step, or in a thinned table several of one kind. The times and `flops` are sums over them."""

    kind: StepKind
    count: int
    start_s: float
    wall_s: float
    forward_s: float | None = None
    backward_s: float | None = None
    optimizer_s: float | None = None
    data_s: float | None = None
    other_s: float | None = None
    compile_s: float | None = None
    min_s: float
    max_s: float
    flops: int | None = None
    steady: bool
    reason: Reason | None = None
    samples: int | None = None  # the rows of its batches


@record
class Pause:
    """Work with a model that comes between training steps, or before the first. Several may share a record."""

    kind: PauseKind
    count: int
    after_step: int  # how many steps came before it, or before the last of several
    start_s: float
    wall_s: float
    forward_s: float = 0.0
    backward_s: float = 0.0
    data_s: float = 0.0


@record
class PartRow:
    """One part of a run's time."""

    part: str
    wall_s: float | None
    share: float | None


@record
class Generation:
    """Sums all of a run's calls of `generate`. The prefill ends with the first token, and the rest is decoding."""

    calls: int
    tokens: int
    wall_s: float  # less than the sum of the next two, where threads generate at once
    prefill_s: float
    decode_s: float
    decode_steps: int


@record
class Symptoms:
    """Holds counts that only the advice reads."""

    positions: int = 0  # in the attention masks that models were given
    padded_positions: int = 0
    cached_calls: int = 0  # of models that were given a KV cache, and so depend on the call before
    evaluations_with_graph: int = 0
    evaluation_with_graph_s: float = 0.0
    worker_starts: int = 0  # how often a DataLoader started its worker processes
    worker_start_s: float = 0.0
    workers: int = 0  # the most that a DataLoader had
    has_unfused_adam: bool = False
    state_shape: Shape | None = None  # of an input that is made anew for each call, and so may come from the last


@record
class ForecastRow:
    """Holds one metric of a longer job, with its interval."""

    metric: str
    value: float | None = None
    low: float | None = None
    high: float | None = None
    source: str
    note: str


class Forecast(NamedTuple):
    """Holds what a longer job would cost."""

    rows: list[ForecastRow]
    doubts: list[str]  # why it should not be trusted yet
    sentence: str
    assumptions: list[str]
