"""Lays out the parts of a run's page about its steps, its forecast and its generation."""

import dataclasses
from functools import partial

from greenprof.analysis.forecast import forecast_of
from greenprof.analysis.steps import count_of, main_steps, mean_s, steady_steps
from greenprof.analysis.time_split import PHASES
from greenprof.results.benchmark import Benchmark
from greenprof.results.metrics import label_of
from greenprof.results.records.steps import ForecastRow, StepRow
from greenprof.results.result import PlainRow as Row
from greenprof.results.run import Run
from greenprof.results.units import UNKNOWN, quantity, shown
from greenprof.views.charts import bars
from greenprof.views.page import Block, Chart, Figure, Paragraph, Table, metric_figure

_PER = 1000
_KINDS = {
    "train": "Training",
    "eval": "Evaluation",
    "prefill": "Prefill",
    "decode": "Decode",
    "marked": "Marked",
    "rollout": "Rollout",
}
_REASONS = {
    None: "steady",
    "warm-up": "warm-up",
    "outlier": "outliers",
    "compile": "compiling",
    "sampled": "slowed by timing layers",
    "counted": "slowed by counting",
}
_LABELS = {
    "wall_s": "Total",
    "step_s": "Each",
    "optimizer_s": "Optimizer",
    "data_s": "Data",
}


def step_figures(run: Run) -> list[Figure]:
    """Gives the time of a step, or for generation the figures of tokens."""
    main, steady = main_steps(run.records.steps), steady_steps(run.records.steps)
    if run.tokens and (not main or main[0].kind in ("prefill", "decode")):
        calls = run.records.generation.calls if run.records.generation else 1
        apart = f", one every {quantity(run.inter_token_s, 's')}" if run.inter_token_s else ""
        return token_figures(run, f"median of {calls:,} calls" if calls > 1 else "", f"{run.tokens:,} tokens{apart}")
    if count_of(main) < 2 or not steady:
        return []
    label = {"train": "Training step", "eval": "Inference step"}.get(main[0].kind, "Step")
    detail = (
        f"the mean of {count_of(steady):,}, after warm-up"
        if count_of(steady) < count_of(main)
        else f"the mean of {count_of(steady):,}"
    )
    found = [Figure(label, quantity(run.step_s, "s"), "measured", detail)]
    if run.round_s:
        found.append(metric_figure("round_s", run.round_s, "a rollout and its updates"))
    return found


def token_figures(result: Run | Benchmark, on_first_token: str, on_rate: str) -> list[Figure]:
    """Gives the time to the first token and the rate of tokens, each with its detail, and the KV cache's size."""
    rate = Figure("Throughput", f"{quantity(result.tokens_per_s, 'count')} tokens/s", "measured", on_rate)
    found = [metric_figure("first_token_s", result.first_token_s, on_first_token), rate]
    if (size := result.kv_cache_bytes) is not None:
        cache = metric_figure("kv_cache_bytes", size, "at its largest" if size else "no cache was used", "counted")
        found.append(dataclasses.replace(cache, is_detail=True))
    return found


def prefill_against_decode(prefill_s: float | None, decode_s: float | None) -> str:
    """Says how generation's time divides between prefill and decoding."""
    if not decode_s or not prefill_s:
        return ""
    whole_s = prefill_s + decode_s
    return f"Generation is {prefill_s / whole_s:.0%} prefill and {decode_s / whole_s:.0%} decoding."


def steps_tab(run: Run) -> list[Block]:
    steps = run.records.steps
    caption = "Each bar is a step, or the mean of its neighbours in a long run."
    chart = Chart("Time per step", partial(bars.by_phase, list(steps)), caption)
    return [chart, _by_kind(run), *_forecast(run)]


def _kind_name(kind: str, run: Run) -> str:
    """Names a kind of step. Calls without gradients are an evaluation only beside training."""
    return "Inference" if kind == "eval" == main_steps(run.records.steps)[0].kind else _KINDS[kind]


def _by_kind(run: Run) -> Table:
    groups: dict[tuple[str, str | None], list[StepRow]] = {}
    for step in run.records.steps:
        groups.setdefault((step.kind, step.reason), []).append(step)
    kinds = list(dict.fromkeys(kind for kind, _ in groups))
    rows: list[Row] = []
    for kind, reason in sorted(groups, key=lambda key: (kinds.index(key[0]), key[1] is not None)):
        members = groups[kind, reason]
        count = count_of(members)
        row: Row = {"name": f"{_kind_name(kind, run)}, {_REASONS[reason]}", "count": count, "step_s": mean_s(members)}
        row |= {"max_s": max(one.max_s for one in members), "wall_s": sum(one.wall_s for one in members)}
        rows.append(row | {tag: sum(getattr(one, tag) or 0.0 for one in members) / count for tag in PHASES})
    phases = [tag for tag in PHASES if any(row[tag] for row in rows)]
    rest_s = run.wall_s - sum(row["wall_s"] for row in rows)
    footer = "The phases are those of one step."
    footer += f" Set-up and other work in no step took {quantity(rest_s, 's')}." if rest_s > 0.01 * run.wall_s else ""
    return Table(
        "Steps", ["name", "count", "wall_s", "step_s", "max_s", *phases], rows, _LABELS | {"name": "Kind"}, footer
    )


def _forecast(run: Run) -> list[Block]:
    forecast = forecast_of(run, _PER)
    rows = [
        {
            "metric": label_of(row.metric),
            "value": f"≈ {_amount(row.metric, row.value, run)}",
            "interval": _interval(row, run),
        }
        for row in forecast.rows
        if row.value is not None
    ]
    kind = main_steps(run.records.steps)[0].kind
    title = f"Forecast for {_PER:,} {_kind_name(kind, run).lower()} steps (estimated)"
    footer = " ".join([*forecast.assumptions, "For your own job, call .forecast(steps=N) or .forecast(epochs=N)."])
    table = Table(title, ["metric", "value", "interval"], rows, {"metric": "Figure"}, footer, formats={"value": str})
    return [table, *(Paragraph(doubt, is_warning=True) for doubt in forecast.doubts)]


def _amount(metric: str, value: float | None, run: Run) -> str:
    """Words a forecast figure. Without a sensor, carbon and cost are as rough as the CPU energy estimate."""
    return shown(metric, value, "estimated" if run.energy_j is None else None)


def _interval(row: ForecastRow, run: Run) -> str:
    if row.low is None:
        return UNKNOWN
    return f"{_amount(row.metric, row.low, run)} to {_amount(row.metric, row.high, run)}"
