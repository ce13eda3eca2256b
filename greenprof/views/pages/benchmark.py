"""Lays out the page of a `Benchmark`."""

import dataclasses
from collections.abc import Sequence
from functools import partial

from greenprof.analysis.green_score import score_parts
from greenprof.results.benchmark import Benchmark
from greenprof.results.records.layers import LayerRow
from greenprof.results.result import notes_of
from greenprof.results.units import quantity, shown
from greenprof.views.charts import series
from greenprof.views.page import (
    Block,
    Chart,
    Figure,
    Page,
    Paragraph,
    Tab,
    Table,
    first_of_each,
    known_columns,
    metric_figure,
    paragraphs_of,
)
from greenprof.views.sections import energy, headline, layers, machine, steps

_TIMES = ["min_s", "median_s", "mean_s", "p90_s", "p95_s", "p99_s", "max_s", "std_s", "first_call_s"]


def benchmark_page(result: Benchmark) -> Page:
    traced, call_s, scaling = _layers_of_a_usual_call(result)
    setting = [result.device, result.inputs and f"inputs {result.inputs}"]
    account = headline.time_of_model(traced, call_s)
    usual = "To learn which speed-ups pay on this machine, try `gp.optimize(model, inputs)`." if traced else ""
    advice = headline.advice_on(result, account.split, usual)
    reasons = []
    if result.kv_cache_bytes is not None:  # a Python generator has no cache, and may yield anything
        reasons.append(steps.prefill_against_decode(result.prefill_s, result.decode_s))
    tables, tabs = [_times(result)], [Tab("Times", partial(_times_tab, result))]
    if traced:
        tables.append(layers.top_blocks(traced, call_s) or layers.top_layers(traced, call_s))
        tabs.append(Tab("Layers", lambda: [*scaling, *layers.layers_tab(traced, call_s)]))
    if traced and (flops_per_s := result.peak_flops_per_s) and (bytes_per_s := result.peak_bytes_per_s):
        tabs.append(Tab("Roofline", partial(layers.roofline_tab, result.records.layers, flops_per_s, bytes_per_s)))
    tabs += [Tab("Energy", partial(energy.energy_tab, result))] * (result.energy_status != "off")
    tabs += [Tab("Score", partial(_score_tab, result)), Tab("System", partial(machine.system_tab, result))]
    return Page(
        title=result.name,
        subtitle=" · ".join(filter(None, [*setting, machine.subtitle(result.system, result.created)])),
        answer=account.sentence or f"A call takes {quantity(result.median_s, 's')}.",
        reasons=[*reasons, layers.bound_sentence(traced)],
        figures=_figures(result),
        picture=account.split,
        next_step=advice.next_step,
        notes=paragraphs_of([*notes_of(result), *energy.partial_note(result)]) + advice.notes + scaling,
        tabs=tabs,
        opens="Layers" * (account.tab == "Layers"),
        tables=tables,
        quotes_code=True,
        missing_sensor=energy.why_unmeasured(result),
    )


def _layers_of_a_usual_call(result: Benchmark) -> tuple[Sequence[LayerRow], float, list[Paragraph]]:
    """Gives the layers and the time that they share. They come from traced calls, which may have been slower."""
    traced = result.records.layers
    call_s = result.traced_call_s or sum(row.self_s for row in traced)
    if not traced or not call_s or abs((scale := result.median_s / call_s) - 1) < 0.05:
        return traced, call_s, []
    scaled = [
        dataclasses.replace(
            row,
            self_s=row.self_s * scale,
            total_s=row.total_s * scale,
            backward_s=row.backward_s and row.backward_s * scale,
        )
        for row in traced
    ]
    text = f"Layers were timed in separate calls of {quantity(call_s, 's')}, and are scaled to the median call here."
    return scaled, result.median_s, [Paragraph(text)]


def _figures(result: Benchmark) -> list[Figure]:
    interval = f"{shown('median_s', result.median_low_s)} to {shown('median_s', result.median_high_s)}"
    median = metric_figure("median_s", result.median_s, interval if result.median_low_s else "")
    held = [*machine.gpu_figures(result), machine.memory_figure(result)]
    per_token_j = result.energy_estimate_j / result.tokens if result.tokens and result.energy_estimate_j else None
    used = energy.energy_figures(result, f"per call, at {quantity(result.power_w, 'W')}", per_token_j)
    if result.tokens_per_s:
        between = f"one every {quantity(result.inter_token_s, 's')}, p99 {quantity(result.inter_token_p99_s, 's')}"
        first, *others = steps.token_figures(result, "", between if result.inter_token_s else "")
        return first_of_each([[median], [first], others + held, used])
    detail = "calls" if result.items == 1 else f"items, {result.items:g} a call"
    rate = Figure("Throughput", f"{quantity(result.items_per_s, 'count')}/s", "measured", detail)
    if result.model_bytes:
        detail = f"{quantity(result.macs, 'count')} MACs" if result.macs else f"{shown('params', result.params)} params"
        held.append(metric_figure("model_bytes", result.model_bytes, detail, "counted"))
    return first_of_each([[median], [rate], held, used])


def _times(result: Benchmark) -> Table:
    row = {tag: getattr(result, tag) for tag in _TIMES}
    batch = max((sample.calls for sample in result.records.samples), default=1)
    parts = [f"{result.calls:,} calls after {result.warmup_calls or 0:,} to warm up" if result.calls else ""]
    parts += [f"timed {batch:,} at a time, so the spread is that of their means" if batch > 1 else ""]
    footer = " · ".join(filter(None, parts))
    return Table("Time per call", known_columns(_TIMES, [row]), [row], footer=footer)


def _times_tab(result: Benchmark) -> list[Block]:
    if not (times := [sample.latency_s for sample in result.records.samples]):
        return [_times(result)]
    return [
        _times(result),
        Chart("Distribution", partial(series.distributions, {"": times}), series.outliers_caption([times])),
        Chart("In the order taken", partial(series.in_order, times)),
    ]


def _score_tab(benchmark: Benchmark) -> list[Block]:
    rows = [
        {
            "part": row.part,
            "value": "not measured" if row.value is None else quantity(row.value, row.unit),
            "scale": f"{quantity(row.best, row.unit)} to {quantity(row.worst, row.unit)}",
            "points": f"{row.points:.1f} of {row.most}",
        }
        for row in score_parts(benchmark)
    ]
    footer = (
        "A heuristic, for comparing models that do the same job on one machine. What is not measured earns nothing."
    )
    title = f"Green Score: {benchmark.green_score:.0f} of 100"
    labels = {"scale": "Best and worst of its log scale"}
    return [Table(title, list(rows[0]), rows, labels, footer, formats={"value": str, "points": str})]
